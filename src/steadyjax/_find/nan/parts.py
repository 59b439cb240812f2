"""The marks of an array that iterations or devices take apart, or put together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from steadyjax._find.nan.bad_entries import (
    FINITE,
    BadEntries,
    Joined,
    Split,
    bad_entries,
    classify,
    compact,
)
from steadyjax._find.nan.lineage import merged
from steadyjax._find.nan.marks import NO_MARKS, Marked, Marks, marked


def splitter(whole: Marks, regions: Sequence[Any]) -> Callable[[Any, int], Marked]:
    records = whole.bad, whole.decided, whole.flag.entries if whole.flag else None
    steps = [Split(record, regions) if record else None for record in records]

    def as_part(part: Any, number: int) -> Marked:
        bad, decided, found = (_part(x, part, number) if x else None for x in steps)
        flag = whole.flag._replace(entries=found) if whole.flag and found else None
        return marked(part, whole._replace(bad=bad, decided=decided, flag=flag))

    return as_part


def joined(whole: Any, tags: Sequence[Marks | None], regions: Sequence[Any]) -> Marked:
    parts = [tag or NO_MARKS for tag in tags]
    flag = next((part.flag for part in parts if part.flag), None)
    found = _whole(whole, [x.flag.entries if x.flag else None for x in parts], regions)
    bad = None
    if lineages := [part.bad.lineage for part in parts if part.bad]:
        step = Joined([part.bad for part in parts], regions)
        bad = bad_entries(whole, classify(whole), step, 0, merged(lineages))
    marks = Marks(
        bad=bad,
        decided=_whole(whole, [part.decided for part in parts], regions),
        flag=flag._replace(entries=found) if flag and found else None,
        huge=next((part.huge for part in parts if part.huge), None),
    )
    return marked(whole, marks)


def _part(step: Split, part: Any, number: int) -> BadEntries | None:
    whole = step.whole
    kinds = np.broadcast_to(whole.kinds, whole.shape)[step.regions[number]]
    if not kinds.any():
        return None
    return bad_entries(part, compact(kinds), step, number, whole.lineage)


def _whole(
    whole: Any, parts: Sequence[BadEntries | None], regions: Sequence[Any]
) -> BadEntries | None:
    """For the marks of finite entries, which the array itself doesn't show."""
    if not (first := next(filter(None, parts), None)):
        return None
    kinds = np.full(np.shape(whole), FINITE, np.int8)
    for part, region in zip(parts, regions, strict=True):
        if part:
            kinds[region] = part.kinds
    return bad_entries(whole, compact(kinds), Joined(parts, regions), 0, first.lineage)
