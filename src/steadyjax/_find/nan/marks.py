"""All that a replay knows of one array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from steadyjax._find.nan.bad_entries import (
    BadEntries,
    Given,
    Kinds,
    Mask,
    bad_entries,
    classify,
    largest,
)
from steadyjax._find.nan.clues import HUGE, Comparison, Huge
from steadyjax._find.nan.lineage import Lineage
from steadyjax._find.nan.links import Links
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.places import Place
from steadyjax._find.trace.program import Equation, Value


class Reach(IntEnum):
    """What one answer of a test is about, or is used for."""

    ENTRY = 0
    ROW = 1  # Under `vmap`, that may be a whole example.
    WHOLE = 2


class Flag(NamedTuple):
    """Where a test such as `isnan` found a bad value. Its use says if that counts."""

    entries: BadEntries
    test: Place
    found: Lineage
    reach: Reach = Reach.ENTRY


class Marks(NamedTuple):
    bad: BadEntries | None = None  # Its NaNs and infinities.
    decided: BadEntries | None = None  # Other entries, which a NaN decided.
    flag: Flag | None = None
    comparison: Comparison | None = None
    huge: Huge | None = None


Marked = Value[Marks]
NO_MARKS = Marks()


@dataclass(frozen=True)
class Applied:
    """One run of an operation, whose results have no marks yet."""

    equation: Equation
    context: Context
    operands: Sequence[Any]
    marks: Sequence[Marks]
    results: Sequence[Any]
    find_links: Callable[[], Links]

    @cached_property
    def links(self) -> Links:
        return self.find_links()

    @cached_property
    def sizes(self) -> list[float]:
        return list(map(largest, self.results))

    @cached_property
    def kinds(self) -> list[Kinds | None]:
        return list(map(classify, self.results, self.sizes))


def marks_of(value: Marked) -> Marks:
    return value.tag or NO_MARKS


def marked(array: Any, marks: Marks) -> Marked:
    return Value(array, marks if any(marks) else None)


def mask_of(bad: BadEntries | None) -> Mask | None:
    return bad.entries.mask if bad else None


def given(array: Any, argument: str | None = None) -> Marked:
    """An argument with this name, or else a constant."""
    size = largest(array)
    kinds = classify(array, size)
    if kinds is None:
        return marked(
            array, Marks(huge=Huge(size, argument=argument) if size >= HUGE else None)
        )
    step = Given(argument, is_constant=argument is None or _is_additive_mask(array))
    lineage = Lineage(is_given=True, is_constant=step.is_constant)
    return Value(array, Marks(bad_entries(array, kinds, step, 0, lineage)))


def _is_additive_mask(array: Any) -> bool:
    values = np.asarray(array)
    return bool(((values == 0) | (values == -np.inf)).all())
