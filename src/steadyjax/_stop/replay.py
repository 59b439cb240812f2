"""Giving a call to `find_nan`."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from steadyjax._find.nan import examined
from steadyjax._find.nan.report import NanReport
from steadyjax._find.trace.function import Invocation, Trace, is_float, is_number
from steadyjax._find.trace.places import calling_line
from steadyjax._stop.call import Call, Results
from steadyjax._stop.callbacks import require_tapped

SUSPECT = "a value that Python read"
NOT_KEPT = (
    "The step deleted an argument that it had never donated before, so there is no "
    "copy to replay. Put stop_on_nan around the jitted function that donates."
)


def replayed(
    call: Call, results: Results | None, with_suspects: bool = True
) -> NanReport | str:
    """The report, or why there is none. A call that raised has no results."""
    if not call.is_whole:
        return NOT_KEPT
    try:
        # The call has given its own warnings.
        with warnings.catch_warnings(action="ignore"), call.callbacks_played():
            if call.recording is None:
                invocation = Repeated(call)
            else:
                invocation = Played(call, results, with_suspects)
            report = examined(invocation, calling_line())
        if report.error and results:  # Memory may have run out.
            raise report.error
    except NotImplementedError as error:
        return f"The step couldn't be replayed, because {error}."
    except Exception as error:  # Whatever it is, the user must still get the inputs.
        reason = str(error).partition("\n\n")[0]
        return f"The step couldn't be replayed. {type(error).__name__}: {reason}"
    if report.spoiled and not report._was_checked:
        return report.notes[0]
    return _without_suspects(report, results) if results else report


def _without_suspects(report: NanReport, results: Results) -> NanReport:
    """In their place, it names the results that they may have spoiled."""
    spoiled = [name for name in report.spoiled if not name.startswith(SUSPECT)]
    if len(spoiled) == len(report.spoiled):
        return report
    spoiled += results.names(results.foreign)
    names = tuple(dict.fromkeys(spoiled)) or results.names(set(results.infinities))
    return dataclasses.replace(report, spoiled=names)


class Repeated(Invocation):
    """The step, with its arguments as they were."""

    def __init__(self, call: Call) -> None:
        before = call.with_leaves(call.kept)
        step = before.bind(call.function)
        super().__init__(step, before.args, before.kwargs, counts=is_number)

    def trace(self, *args: Any) -> Trace:
        trace = super().trace(*args)
        require_tapped(trace.jaxpr)
        return trace


class Played(Repeated):
    """Its recording in its place, under the names of its arguments and results."""

    def __init__(
        self, call: Call, results: Results | None, with_suspects: bool
    ) -> None:
        super().__init__(call)
        repeatable = results.repeatable if results else call.repeatable([])
        self.playback, *self.inputs = repeatable.given
        self.sources = list(map(self._position_of, self.inputs))
        self.output_names = results.all_names() if results else []
        if with_suspects:
            others = range(2, len(self.playback.outputs) + 1)
            self.output_names += [SUSPECT, *(f"{SUSPECT} ({n})" for n in others)]

    def results(self, leaves: list[Any]) -> dict[str, Any]:
        pairs = zip(self.inputs, self.sources, strict=True)
        outputs = self.playback(
            *(x if i is None else _as(x, leaves[i]) for x, i in pairs)
        )
        named = zip(self.output_names, self.playback.outputs, outputs, strict=False)
        foreign = self.playback.foreign  # These have no line to name.
        return {name: x for name, slot, x in named if slot not in foreign}

    def _position_of(self, x: Any) -> int | None:
        def is_x(leaf: Any) -> bool:
            # `jnp.asarray` hands JAX a view or a copy of a NumPy array.
            if all(isinstance(y, np.ndarray) and is_float(y) for y in (x, leaf)):
                is_alike = leaf.shape == x.shape
                return is_alike and np.array_equal(x, leaf.astype(x.dtype), True)
            return leaf is x

        return next((i for i, leaf in enumerate(self.leaves) if is_x(leaf)), None)


def _as(recorded: Any, leaf: Any) -> Any:
    """`jnp.asarray(x, dtype)` casts a NumPy array before JAX gets it."""
    if not isinstance(recorded, np.ndarray):
        return leaf
    return leaf.astype(jax.dtypes.canonicalize_dtype(recorded.dtype))
