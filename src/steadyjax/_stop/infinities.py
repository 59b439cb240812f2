"""Telling, without a replay, that a call's infinities are meant."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from steadyjax._find.nan.bad_entries import compact
from steadyjax._stop.arrays import on_host
from steadyjax._stop.call import Call, Infinity, Results, is_deleted
from steadyjax._stop.stand_ins import StandIns

Entries = NDArray[np.bool_]


class MeantInfinities:
    """Those that a replay has cleared. They may move, while they are still given."""

    def __init__(self) -> None:
        self.stand_ins = StandIns()
        # If stand-ins can't follow one, the entries in which it has to stay.
        self.cleared: dict[Infinity, Entries | None] = {}

    def learn(self, new: set[Infinity], results: Results) -> None:
        given = self.stand_ins.given(new, results)
        for each in new:
            self.cleared[each] = None if each in given else results.infinities[each]

    def unexplained(self, results: Results) -> set[Infinity]:
        moved = {
            each
            for each, entries in results.infinities.items()
            if (old := self.cleared.get(each)) is None
            or not np.array_equal(old, entries)
        }
        return moved - self.stand_ins.given(moved & self.cleared.keys(), results)


def not_in_arguments(results: Results, losses: set[int]) -> set[Infinity]:
    """Those that no argument holds too, or masks. This doesn't run the step."""
    call = results.call
    infinite = {i: on_host(call.kept[i]) for i in call.infinite}
    owners: dict[int, int] = {}  # An argument explains one array, and not a loss too.

    def is_in_arguments(each: Infinity, entries: Entries) -> bool:
        array = id(results.floats[each.position])
        held = {i: x == each.value for i, x in infinite.items()}
        is_passed_on = any(
            x.shape == entries.shape
            and x[entries].all()
            and owners.setdefault(i, array) == array
            for i, x in held.items()
        )
        return is_passed_on or (each.value < 0 and _is_mask(entries, call, held))

    return {
        each
        for each, entries in results.infinities.items()
        if each.position in losses or not is_in_arguments(each, entries)
    }


def _is_mask(entries: Entries, call: Call, additive: dict[int, Any]) -> bool:
    """It follows booleans or an additive mask. Zeros would explain a log(0) too."""
    arrays = [x for x in call.kept if isinstance(x, jax.Array | np.ndarray)]
    flags = [on_host(x) for x in arrays if x.dtype == bool and not is_deleted(x)]
    pattern = compact(entries).squeeze()
    return not entries.all() and any(
        np.array_equal(pattern, compact(mask).squeeze())
        for mask in (*additive.values(), *flags, *(~x for x in flags))
    )
