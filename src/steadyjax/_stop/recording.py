"""What a plain Python step had JAX compute, for a `playback` without its Python code.

To call the step again would draw another batch, move its counters and log twice. And it
couldn't be traced at all with `float(loss)` in it.

Each array has a numbered slot. One that is neither an argument of the step nor the
output of an operation is *foreign*: a batch, a constant, or what NumPy made.
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core.primitives import jit_p

from steadyjax._stop import arrays, dispatch

CHANGES_REF = "it passes a `jax.Ref` to JAX"
TOO_LONG = "it loops over more than a gigabyte. Put stop_on_nan inside that loop"
MOST_LOOP_BYTES = 2**30
SLOT_BYTES = 500  # About what it takes to record an operand or an output.


@dataclass(frozen=True)
class Operation:
    """One call of a jitted function, or one eager operation."""

    params: tuple[tuple[str, Any], ...]  # Those of JAX's `jit` primitive.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    site: source_info_util.SourceInfo = field(compare=False)

    @property
    def output_types(self) -> list[Any]:
        return [variable.aval for variable in dict(self.params)["jaxpr"].outvars]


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
        self._programs: set[int] = set()  # The `id` of each that has run.
        self._loop_bytes = 0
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
        outputs = () if self.obstacle else self._add(operands, params)
        results: list[Any] = jit_p.impl(*operands, **params)
        for slot, x in zip(outputs, results, strict=False):
            self._slots[id(x)] = slot, weakref.ref(x)
            if arrays.is_scalar(x):
                self.scalars.append(x)
        return results

    def _add(self, operands: Sequence[Any], params: dict[str, Any]) -> tuple[int, ...]:
        """Return the slots for its outputs."""
        count = len(self.inputs)
        inputs = tuple(map(self.slot_of, operands))
        self._copy(list(itertools.compress(operands, params["donated_invars"])))
        jaxpr, site = params["jaxpr"], source_info_util.current()
        outputs = tuple(itertools.islice(self._new_slots, len(jaxpr.outvars)))
        self.operations.append(Operation(tuple(params.items()), inputs, outputs, site))

        # A loop over a whole epoch would leave all its batches here.
        if id(jaxpr) in self._programs:
            new = itertools.islice(reversed(self.inputs), len(self.inputs) - count)
            batch = (self.inputs[slot] for slot in self.foreign.intersection(new))
            self._loop_bytes += sum(getattr(x, "nbytes", 0) for x in batch)
            self._loop_bytes += SLOT_BYTES * (len(inputs) + len(outputs))
            if self._loop_bytes > MOST_LOOP_BYTES:
                self.miss(TOO_LONG)
        self._programs.add(id(jaxpr))
        return outputs

    def miss(self, reason: str) -> None:
        self.obstacle = reason

    def write(self, message: str) -> None:
        """NumPy calls this in place of its warning, when it computes an infinity."""
        self.numpy_overflowed = True
        warning = message.removeprefix("Warning: ").strip()
        warnings.warn(warning, RuntimeWarning, stacklevel=2)

    def slot_of(self, x: Any) -> int:
        slot = self._known_slot(x)
        if slot is not None and not self._was_overwritten(x, slot):
            return slot
        slot = next(self._new_slots)
        self._slots[id(x)] = slot, lambda: x
        is_numpy = isinstance(x, np.ndarray)  # The step may fill its buffer again.
        self.inputs[slot] = np.array(x) if is_numpy else self.arguments.get(id(x), x)
        if id(x) not in self.arguments:
            self.foreign.add(slot)
        if type(x) is jax.Ref:
            self.miss(CHANGES_REF)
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

    def survivors(self) -> list[jax.Array]:
        """The outputs that the step has kept. Scalars are alive for our own sake."""
        alive = sorted(arrays.floats(self.alive()).items())
        return [x for i, x in alive if i not in self.inputs and not arrays.is_scalar(x)]

    def alive(self) -> dict[int, Any]:
        """What each slot holds, or None if that has been freed."""
        return {slot: get() for slot, get in self._slots.values()}
