"""Counting the skipped steps of a call, which may hold a loop over many."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from steadyjax._stop import arrays

# A guard of the user's own has no limit that we can read. This is `LossScale`'s.
PATIENCE = 10
# For each step of a call, whether it counts towards that. Empty if none was skipped.
Skips = list[bool]


def bad_steps(results: Iterable[Any], loops: tuple[float, ...]) -> Skips:
    """Those of some nested loops that may be bad, in the order in which they ran."""
    if math.inf in loops:
        return [True] * PATIENCE
    lengths = tuple(map(int, loops))
    stacks = [stack for x in results for stack in _by_step(x, lengths)]
    is_bad = reduce(np.logical_or, stacks) if stacks else True
    return list(np.broadcast_to(is_bad, lengths).flat)


def _by_step(result: Any, lengths: tuple[int, ...]) -> Iterator[Any]:
    """Where it is bad, for each way to see it as a stack from the outer loops."""
    is_bad = ~np.isfinite(arrays.on_host(result))
    shape = is_bad.shape
    for depth in reversed(range(len(lengths) + 1)):
        choices = itertools.combinations(range(is_bad.ndim), depth)
        fits = [x for x in choices if tuple(shape[i] for i in x) == lengths[:depth]]
        for axes in fits:
            others = tuple(set(range(is_bad.ndim)).difference(axes))
            yield np.expand_dims(is_bad.any(others), tuple(range(depth, len(lengths))))
        if fits:
            return
