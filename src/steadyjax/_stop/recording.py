"""What a plain Python step had JAX compute, so that it can be repeated without Python.

To call the step again would draw another batch, move its counters and log twice. And it
couldn't be traced at all with `float(loss)` in it.

Each array has a numbered slot. One that is neither an argument of the step nor the
output of an operation is *foreign*: a batch, a constant, or what NumPy made.
"""

import contextlib
import itertools
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core.primitives import jit_p

from steadyjax._find.trace.function import is_inexact, is_number
from steadyjax._stop import arrays, dispatch

CHANGES_REF = "it passes a `jax.Ref` to JAX"
MADE_ELSEWHERE = "the bad value was made outside JAX, or in another thread"


@dataclass(frozen=True)
class Operation:
    """One call of a jitted function, or one eager operation."""

    params: tuple[tuple[str, Any], ...]  # Those of JAX's `jit` primitive.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    site: source_info_util.SourceInfo = field(compare=False)


@dataclass(frozen=True)
class Playback:
    """A pure function from slots to slots. Calls that went alike give equal ones."""

    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    foreign: frozenset[int]

    def __call__(self, *values: Any) -> list[Any]:
        slots = dict(zip(self.inputs, values, strict=True))
        wanted = set(self.outputs)
        for operation in self.operations:
            params, site = dict(operation.params), operation.site
            donations = zip(operation.inputs, params["donated_invars"], strict=True)
            params["donated_invars"] = tuple(
                d and i not in wanted for i, d in donations
            )
            with (
                source_info_util.user_context(
                    site.traceback, name_stack=site.name_stack
                ),
                jax.sharding.use_abstract_mesh(params["ctx_mesh"].abstract_mesh),
            ):
                outputs = jit_p.bind(*(slots[i] for i in operation.inputs), **params)
            slots.update(zip(operation.outputs, outputs, strict=True))
        return [slots[slot] for slot in self.outputs]


class Recording:
    """It keeps alive what went in, and of what was computed only the scalars."""

    def __init__(self, given: list[Any], kept: list[Any]) -> None:
        # A NumPy argument counts as foreign, since the step can write to it.
        self.arguments = {
            id(x): copy
            for x, copy in zip(given, kept, strict=True)
            if isinstance(x, jax.Array | float)
        }
        self.kept = kept
        self.operations: list[Operation] = []
        self.inputs: dict[int, Any] = {}
        self.foreign: set[int] = set()
        self.scalars: list[jax.Array] = []
        self.obstacle = ""  # Why it can't be played back.
        self.numpy_overflowed = False
        self._new_slots = itertools.count()
        self._slots: dict[int, tuple[int, Any]] = {}  # By `id`, with a way to get it.

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        numpy: Any = {}
        if np.geterrcall() is None:  # The user's own settings stay.
            warns = (x for x in ("over", "divide") if np.geterr()[x] == "warn")
            numpy = dict.fromkeys(warns, "log") | {"call": self}
        with dispatch.listening(self), np.errstate(**numpy):
            yield

    def run(self, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        inputs = tuple(map(self._slot_of, operands))
        self._copy(list(itertools.compress(operands, params["donated_invars"])))
        outputs = tuple(itertools.islice(self._new_slots, len(params["jaxpr"].outvars)))
        site = source_info_util.current()
        self.operations.append(Operation(tuple(params.items()), inputs, outputs, site))

        results: list[Any] = jit_p.impl(*operands, **params)
        for slot, x in zip(outputs, results, strict=True):
            self._slots[id(x)] = slot, weakref.ref(x)
        self.scalars += [x for x in results if arrays.is_scalar(x)]
        return results

    def miss(self, reason: str) -> None:
        self.obstacle = reason

    def write(self, message: str) -> None:
        """NumPy calls this in place of its warning, when it computes an infinity."""
        self.numpy_overflowed = True
        warning = message.removeprefix("Warning: ").strip()
        warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def _slot_of(self, x: Any) -> int:
        slot, get = self._slots.get(id(x), (0, None))
        if get is not None and get() is x:
            return slot
        slot = next(self._new_slots)
        self._slots[id(x)] = slot, lambda: x
        self.inputs[slot] = self.arguments.get(id(x), x)
        if id(x) not in self.arguments:
            self.foreign.add(slot)
        if type(x) is jax.Ref:
            self.obstacle = CHANGES_REF
        return slot

    def _copy(self, donated: list[Any]) -> None:
        """Those that can't be computed again, and have no copy yet."""
        slots = {self._slot_of(x): x for x in donated if isinstance(x, jax.Array)}
        lost = {slot: x for slot, x in slots.items() if self.inputs.get(slot) is x}
        if lost:
            self.inputs.update(zip(lost, arrays.copies([*lost.values()]), strict=True))

    def playback(self, results: list[Any]) -> tuple[Playback, list[Any]]:
        """With its inputs. It returns these results, and after them any suspects."""
        if self.obstacle:
            raise NotImplementedError(self.obstacle)
        slots = [self._slot_of(x if is_number(x) else 0) for x in results]
        suspects = self._suspects(slots) if results else self._unused()
        outputs = *slots, *suspects
        inputs = tuple(self.inputs)
        playback = Playback(
            tuple(self.operations), inputs, outputs, frozenset(self.foreign)
        )
        return playback, [self.inputs[slot] for slot in inputs]

    def _suspects(self, results: list[int]) -> list[int]:
        """Outputs that may have left through `float` or NumPy, to return as foreign.

        A foreign infinity is a given one, unless one of these holds a computed one.
        """
        bad = self._bad({slot: self.inputs[slot] for slot in self.foreign})
        if not bad:
            return []
        shapes = {np.shape(self.inputs[slot]) for slot in bad.intersection(results)}
        # With no operation, only an argument could have been their source.
        has_source = self.operations or self._bad(dict(enumerate(self.kept)))
        if self.numpy_overflowed or not has_source:
            raise NotImplementedError(MADE_ELSEWHERE)

        types = {
            slot: variable.aval
            for operation in self.operations
            for slot, variable in zip(
                operation.outputs, dict(operation.params)["jaxpr"].outvars, strict=True
            )
        }
        alive = arrays.floats({slot: get() for slot, get in self._slots.values()})
        finite = alive.keys() - self._bad(alive)
        unknown = [
            slot
            for slot, aval in types.items()
            if is_inexact(aval.dtype) and slot not in finite
        ]
        unused = set(self._unused())
        likely = [
            slot
            for slot in unknown
            if slot in unused or types[slot].shape in {(), *shapes}
        ]
        return likely or (unknown if shapes else [])

    def _bad(self, values: dict[int, Any]) -> set[int]:
        totals = arrays.totals(arrays.floats(values))
        return {slot for slot, total in totals.items() if not math.isfinite(total)}

    def _unused(self) -> list[int]:
        used = {slot for operation in self.operations for slot in operation.inputs}
        made = (slot for operation in self.operations for slot in operation.outputs)
        return [slot for slot in made if slot not in used]
