"""Telling, without a replay, that a call's infinities are meant."""

from typing import Any

import jax
import numpy as np

from steadyjax._stop.arrays import is_deleted, on_host
from steadyjax._stop.call import Call, Infinity, Results
from steadyjax._stop.masks import Entries, follows
from steadyjax._stop.stand_ins import StandIns


class MeantInfinities:
    """Those that have been cleared. They may move, while they are still given."""

    def __init__(self) -> None:
        self.stand_ins = StandIns()
        self.cleared: set[Infinity] = set()
        # The entries of each mask that stand-ins can't follow, until it first moves.
        self.fixed: dict[Infinity, Entries] = {}

    def learn(self, new: set[Infinity], given: set[Infinity], results: Results) -> None:
        """An overflow doesn't happen to hit a fixed mask's entries and no others.

        But it may well hit a placeholder, or a place that the state keeps free.
        """
        for each in new - given - self.cleared:
            entries = results.infinities[each]
            if not (entries.all() or _holders(each, results)):
                self.fixed[each] = entries
        self.cleared |= new

    def unexplained(self, results: Results) -> set[Infinity]:
        self.fixed = {
            each: entries
            for each, entries in self.fixed.items()
            if np.array_equal(entries, results.infinities.get(each, ()))
        }
        if not results.infinities:
            return set()
        handed_back = {
            id(x) for x in results.call.given if not isinstance(x, np.ndarray)
        }
        moved = {
            each
            for each in results.infinities.keys() - self.fixed.keys()
            if id(results.floats[each.position]) not in handed_back
        }
        return moved - self.stand_ins.given(moved & self.cleared, results)


def not_in_arguments(results: Results, losses: set[int]) -> set[Infinity]:
    """Those that no argument holds too, or masks. This doesn't run the step."""
    call = results.call
    owners: dict[int, int] = {}  # An argument explains one array, and not a loss too.

    def is_in_arguments(each: Infinity) -> bool:
        array, entries = id(results.floats[each.position]), results.infinities[each]
        if any(owners.setdefault(i, array) == array for i in _holders(each, results)):
            return True
        return each.value < 0 and follows(
            entries, [*_held(call, each.value).values(), *_flags(call)]
        )

    # A placeholder from Python must not take the argument that explains an array.
    ordered = sorted(
        results.infinities,
        key=lambda x: not isinstance(results.floats[x.position], jax.Array),
    )
    return {x for x in ordered if x.position in losses or not is_in_arguments(x)}


def masked_by_flags(results: Results) -> set[Infinity]:
    """The -inf that follow a boolean array. Zeros would explain a log(0) too."""
    flags, masks = _flags(results.call), filter(results.is_mask, results.infinities)
    return {x for x in masks if follows(results.infinities[x], flags)}


def _holders(each: Infinity, results: Results) -> list[int]:
    """The arguments that have this infinity in the same entries, if not in more."""
    entries = results.infinities[each]
    held = _held(results.call, each.value)
    return [i for i, x in held.items() if x.shape == entries.shape and x[entries].all()]


def _held(call: Call, infinity: float) -> dict[int, Any]:
    """Where each argument that may hold this infinity does."""
    return {i: on_host(call.kept[i]) == infinity for i in call.infinite}


def _flags(call: Call) -> list[Entries]:
    """Each boolean array that the step took or drew, and its opposite."""
    drawn = call.recording.inputs.values() if call.recording else ()
    arrays = [x for x in (*call.kept, *drawn) if isinstance(x, jax.Array | np.ndarray)]
    flags = [on_host(x) for x in arrays if x.dtype == bool and not is_deleted(x)]
    return flags + [~x for x in flags]
