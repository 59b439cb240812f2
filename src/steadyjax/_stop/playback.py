"""A recording as a pure function, which can be traced and run again."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core.primitives import jit_p
from jax.extend.source_info_util import user_context

from steadyjax._find.trace.function import is_inexact, is_number
from steadyjax._stop import arrays
from steadyjax._stop.recording import Operation, Recording

BY_NUMPY = "NumPy computed an infinity in it, outside JAX"


@dataclass(frozen=True)
class Playback:
    """It maps slots to slots. Calls that went alike give equal ones."""

    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]  # The step's results, and after them any suspects.
    foreign: frozenset[int]

    def __call__(self, *values: Any) -> list[Any]:
        slots = dict(zip(self.inputs, values, strict=True))
        wanted = set(self.outputs)
        for operation in self.operations:
            params, site = dict(operation.params), operation.site
            donations = zip(operation.inputs, params["donated_invars"], strict=True)
            params["donated_invars"] = tuple(
                is_donated and slot not in wanted for slot, is_donated in donations
            )
            with (
                user_context(site.traceback, name_stack=site.name_stack),
                jax.sharding.use_abstract_mesh(params["ctx_mesh"].abstract_mesh),
            ):
                outputs = jit_p.bind(*(slots[i] for i in operation.inputs), **params)
            slots.update(zip(operation.outputs, outputs, strict=True))
        return [slots[slot] for slot in self.outputs]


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
    )
    return playback, list(recording.inputs.values())


def _suspects(recording: Recording, results: set[int]) -> set[int]:
    """Outputs that may have left through `float` or NumPy, to return as foreign.

    A foreign infinity is a given one, unless one of these holds a computed one.
    """
    bad = arrays.not_finite(
        {slot: recording.inputs[slot] for slot in recording.foreign}
    )
    if not bad:
        return set()
    if recording.numpy_overflowed:
        raise NotImplementedError(BY_NUMPY)

    shapes = {
        slot: aval.shape
        for operation in recording.operations
        for slot, aval in zip(operation.outputs, operation.output_types, strict=True)
        if is_inexact(aval.dtype) and slot not in results
    }
    alive = arrays.floats({i: x for i, x in recording.alive().items() if i in shapes})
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
