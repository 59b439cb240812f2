"""What a mask's infinities look like."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyjax._find.nan.bad_entries import compact
from steadyjax._stop.arrays import on_host

Entries = NDArray[np.bool_]


def is_mask(x: Any) -> bool:
    """Whether an array that holds an infinity has only -inf, and not everywhere."""
    x = on_host(x)
    return not (np.isinf(x).all() or (x == np.inf).any())


def follows(entries: Entries, masks: Iterable[Entries]) -> bool:
    """Whether they are those of one of these, give or take a broadcast."""
    pattern = compact(entries).squeeze()
    return not entries.all() and any(
        np.array_equal(pattern, compact(mask).squeeze()) for mask in masks
    )
