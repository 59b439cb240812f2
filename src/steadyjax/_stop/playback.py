"""A recording as a pure function, which can be traced and run again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.extend.source_info_util import user_context

from steadyjax._find.trace.function import is_inexact, is_number
from steadyjax._stop import arrays
from steadyjax._stop.programs import Precompiled
from steadyjax._stop.recording import Operation, Recording


@dataclass(frozen=True)
class Playback:
    """It maps slots to slots. Calls that went alike give equal ones."""

    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # The step's results, and after them any suspects.
    foreign: frozenset[int]
    refs: frozenset[int]

    def __call__(self, *values: Any) -> list[Any]:
        slots = dict(zip(self.inputs, values, strict=True))
        slots |= {slot: jax.new_ref(slots[slot]) for slot in self.refs}
        spared = {*self.inputs, *self.outputs}
        for operation in self.operations:
            site, inputs = operation.site, operation.inputs
            with user_context(site.traceback, name_stack=site.name_stack):
                outputs = operation.program.run(
                    [slots[i] for i in inputs], [i in spared for i in inputs]
                )
            slots.update(zip(operation.outputs, outputs, strict=True))
        return [slots[slot] for slot in self.outputs]

    def with_code(self, change: Callable[[Any], Any]) -> "Playback":
        """With the jaxpr of each operation changed."""
        changed = (
            replace(x, program=x.program.with_code(change)) for x in self.operations
        )
        return replace(self, operations=tuple(changed))

    @property
    def can_be_traced(self) -> bool:
        return not any(isinstance(x.program, Precompiled) for x in self.operations)


def playback_of(recording: Recording, results: list[Any]) -> tuple[Playback, list[Any]]:
    """With its inputs. A call that raised has no results, so any loose end counts."""
    if recording.obstacle:
        raise NotImplementedError(recording.obstacle)
    slots = [recording.slot_of(x if is_number(x) else 0) for x in results]
    suspects = _suspects(recording, set(slots)) if results else _loose_ends(recording)
    playback = Playback(
        operations=tuple(recording.operations),
        inputs=tuple(recording.inputs),
        outputs=(*slots, *sorted(suspects)),
        foreign=frozenset(recording.foreign),
        refs=frozenset(recording.refs),
    )
    return playback, list(recording.inputs.values())


def is_spoiled_by_numpy(recording: Recording, playback: Playback) -> bool:
    """Whether it has an infinite input that NumPy may have computed."""
    surroundings = recording.surroundings
    if not surroundings.has_signalled:
        return False
    bad = _bad_and_foreign(recording)
    used = {slot for operation in playback.operations for slot in operation.inputs}
    return surroundings.blames_numpy(
        operands=[recording.inputs[slot] for slot in bad & used],
        returned=[recording.inputs[slot] for slot in bad - used],
        computed=list(recording.computed().values()),
    )


def _bad_and_foreign(recording: Recording) -> set[int]:
    return arrays.not_finite({i: recording.inputs[i] for i in recording.foreign})


def _suspects(recording: Recording, results: set[int]) -> set[int]:
    """Outputs that may have left through `float` or NumPy, to return as foreign.

    A foreign infinity is a given one, unless one of these holds a computed one.
    """
    if not (bad := _bad_and_foreign(recording)):
        return set()

    shapes = {
        slot: aval.shape
        for operation in recording.operations
        for slot, aval in zip(
            operation.outputs, operation.program.output_types, strict=True
        )
        if is_inexact(aval.dtype) and slot not in results
    }
    alive = {slot: x for slot, x in recording.computed().items() if slot in shapes}
    possible = (shapes.keys() - alive.keys()) | arrays.not_finite(alive)
    # An eager step may well mask an infinity that it computed, so these go first.
    returned = {np.shape(recording.inputs[slot]) for slot in bad & results}
    alike = {slot for slot, shape in shapes.items() if shape in {(), *returned}}
    likely = possible & (alike | _loose_ends(recording))
    return likely or (possible if returned else set())


def _loose_ends(recording: Recording) -> set[int]:
    """The outputs that no later operation used."""
    made = {slot for operation in recording.operations for slot in operation.outputs}
    return made.difference(*(operation.inputs for operation in recording.operations))
