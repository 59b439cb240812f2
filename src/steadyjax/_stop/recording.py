"""What a step had JAX compute, for a `playback` without its Python code.

To call the step again would draw another batch, move its counters and log twice. And it
couldn't be traced at all with `float(loss)` in it.

Each array has a numbered slot. One that is neither an argument of the step nor the
output of an operation is *foreign*: a batch, a constant, or what NumPy made.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core.primitives import jit_p

from steadyjax._find.trace.internals import refs_in
from steadyjax._stop import arrays, dispatch, numpy_signals
from steadyjax._stop.callbacks import Tape
from steadyjax._stop.foreign import Surroundings
from steadyjax._stop.programs import Jitted, Precompiled

TOO_LONG = "it loops over more than a gigabyte. Put stop_on_nan inside that loop"
HAS_EFFECTS = (
    "it runs a function that was compiled ahead of time, and that prints, calls back "
    "or closes over a `jax.Ref`"
)
MOST_LOOP_BYTES = 2**30
SLOT_BYTES = 500  # About what it takes to record an operand or an output.


@dataclass(frozen=True)
class Operation:
    """One call of a compiled function, or one eager operation."""

    program: Jitted | Precompiled
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    site: source_info_util.SourceInfo = field(compare=False)


class Recording:
    """It keeps alive what went in, and of what was computed only the scalars."""

    def __init__(
        self, function: Callable[..., Any], given: list[Any], kept: list[Any]
    ) -> None:
        # A NumPy argument counts as foreign, since the step can write to it.
        self.arguments = {
            id(x): copy
            for x, copy in zip(given, kept, strict=True)
            if isinstance(x, jax.Array | jax.Ref | float)
        }
        self.kept = kept
        self.operations: list[Operation] = []
        self.inputs: dict[int, Any] = {}  # Of a ref, what it held at first.
        self.foreign: set[int] = set()
        self.refs: dict[int, jax.Ref] = {}
        self.scalars: list[jax.Array] = []
        self.tape = Tape(MOST_LOOP_BYTES)
        self.surroundings = Surroundings(function, given)
        self.obstacle = ""  # Why it can't be played back.
        self._programs: set[int] = set()  # The `id` of each that has run.
        self._loop_bytes = 0
        self._new_slots = itertools.count()
        self._slots: dict[int, tuple[int, Any]] = {}  # By `id`, with a way to get it.

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        hear = partial(self.surroundings.hear, self.inputs.values())
        with dispatch.listening(self), numpy_signals.listening(hear):
            yield
        self.tape.wait()
        if self.tape.room < 0:
            self.miss(TOO_LONG)

    def run(self, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        try:
            params = params | {"jaxpr": self.tape.tapped(params["jaxpr"])}
        except Exception:  # Whatever a new JAX has changed, the step must still run.
            self.miss(dispatch.DEAF)
        refs = refs_in(params["jaxpr"])
        outputs = self._add(Jitted(tuple(params.items())), [*operands, *refs])
        results: list[Any] = jit_p.impl(*operands, **params)
        self._fill(outputs, results)
        return results

    def run_compiled(self, compiled: Any, args: Any, kwargs: Any) -> Any:
        operands = jax.tree.leaves((args, kwargs))
        is_pure = dispatch.is_pure(compiled)
        outputs = self._add(Precompiled(compiled), operands) if is_pure else ()
        returned = compiled(*args, **kwargs)
        results = jax.tree.leaves(returned)
        self._fill(outputs, results)
        if not is_pure:  # Its results are foreign, which will do for finite ones.
            may_write = self.refs or jax.Ref in map(type, operands)
            if may_write or arrays.not_finite(dict(enumerate(results))):
                self.miss(HAS_EFFECTS)
        return returned

    def miss(self, reason: str) -> None:
        self.obstacle = reason

    def _add(self, program: Jitted | Precompiled, operands: list[Any]) -> Sequence[int]:
        """Return the slots for its outputs."""
        if self.obstacle:
            return ()
        count = len(self.inputs)
        inputs = tuple(map(self.slot_of, operands))
        self._copy(list(itertools.compress(operands, program.donated)))
        outputs = tuple(itertools.islice(self._new_slots, len(program.output_types)))
        site = source_info_util.current()
        self.operations.append(Operation(program, inputs, outputs, site))

        # A loop over a whole epoch would leave all its batches here.
        if id(program.code) in self._programs:
            new = itertools.islice(reversed(self.inputs), len(self.inputs) - count)
            batch = (self.inputs[slot] for slot in self.foreign.intersection(new))
            self._loop_bytes += sum(getattr(x, "nbytes", 0) for x in batch)
            self._loop_bytes += SLOT_BYTES * (len(inputs) + len(outputs))
            if self._loop_bytes > MOST_LOOP_BYTES:
                self.miss(TOO_LONG)
        self._programs.add(id(program.code))
        return outputs

    def _fill(self, slots: Sequence[int], results: list[Any]) -> None:
        for slot, x in zip(slots, results, strict=False):
            self._slots[id(x)] = slot, weakref.ref(x)
            if arrays.is_scalar(x):
                self.scalars.append(x)

    def slot_of(self, x: Any) -> int:
        slot = self._known_slot(x)
        if slot is not None and not self._was_overwritten(x, slot):
            return slot
        slot = next(self._new_slots)
        self._slots[id(x)] = slot, lambda: x
        if id(x) in self.arguments:
            self.inputs[slot] = self.arguments[id(x)]
        else:
            self.inputs[slot] = _as_it_is_now(x)
            self.foreign.add(slot)
        if type(x) is jax.Ref:
            self.refs[slot] = x
        return slot

    def _known_slot(self, x: Any) -> int | None:
        """A new array may have the `id` of one that has been freed."""
        slot, get = self._slots.get(id(x), (None, None))
        return slot if get is not None and get() is x else None

    def _was_overwritten(self, x: Any, slot: int) -> bool:
        return isinstance(x, np.ndarray) and x.tobytes() != self.inputs[slot].tobytes()

    def made(self, x: Any) -> bool:
        """Whether one of its operations did."""
        slot = self._known_slot(x)
        return slot is not None and slot not in self.inputs

    def _copy(self, donated: list[Any]) -> None:
        """Those that can't be computed again, and have no copy yet."""
        slots = {self.slot_of(x): x for x in donated if isinstance(x, jax.Array)}
        lost = {slot: x for slot, x in slots.items() if self.inputs.get(slot) is x}
        if lost:
            self.inputs.update(zip(lost, arrays.copies([*lost.values()]), strict=True))
            copies = {id(x): self.inputs[slot] for slot, x in lost.items()}
            self.kept[:] = [copies.get(id(x), x) for x in self.kept]

    def survivors(self) -> list[Any]:
        """What the step has written and kept. Scalars are alive for our own sake."""
        computed = sorted(self.computed().items())
        large = [x for _, x in computed if not arrays.is_scalar(x)]
        return [*large, *self.refs.values()]

    def computed(self) -> dict[int, Any]:
        """The floats that its operations made, and that have not been freed."""
        alive = {i: get() for i, get in self._slots.values() if i not in self.inputs}
        return arrays.floats(alive)


def _as_it_is_now(x: Any) -> Any:
    if isinstance(x, np.ndarray):  # The step may fill its buffer again.
        return np.array(x)
    return x[...] if type(x) is jax.Ref else x
