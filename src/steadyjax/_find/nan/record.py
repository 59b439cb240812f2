"""Marking the results of each operation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steadyjax._find.nan import clues, decisions, flags
from steadyjax._find.nan.bad_entries import (
    INFINITE,
    MINUS_INF,
    NAN,
    PLUS_INF,
    BadEntries,
    Computed,
    Entries,
    bad_entries,
)
from steadyjax._find.nan.lineage import Lineage, descended
from steadyjax._find.nan.links import Axes, Links, Selection, union
from steadyjax._find.nan.marks import Applied, Flag, Marked, Marks, marked, marks_of
from steadyjax._find.nan.shortcut import is_spoiled
from steadyjax._find.nan.swallowing import looked_for, swallowed_by
from steadyjax._find.trace.places import Place
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Value


class Recorder:
    def __init__(self) -> None:
        self.replaced: dict[Place, BadEntries] = {}  # The first flag used at each.
        # Where a bad value has decided something, and whether it was NaN.
        self.deciders: set[tuple[Place, bool]] = set()
        self.last_max: BadEntries | None = None

    def results(self, applied: Applied) -> list[Marked]:
        results = self._results(applied)
        if applied.equation.name == "reduce_max":
            self.last_max = marks_of(results[0]).bad
        return results

    def _results(self, applied: Applied) -> list[Marked]:
        is_plain = all(size < clues.HUGE for size in applied.sizes)
        is_marked = any(map(any, applied.marks))
        if is_plain and not (is_marked or has(applied.equation.name, Trait.DECIDES)):
            return list(map(Value, applied.results))

        if looked_for(applied.equation):
            decided, raised = self._tested(applied)
        else:
            decided, raised = self._decided(applied), flags.passed_on(applied)
        bad = _bad(applied, self.last_max)
        parts = zip(bad, decided, raised, *_clues(applied), strict=True)
        return list(map(marked, applied.results, map(Marks._make, parts)))

    def _tested(
        self, applied: Applied
    ) -> tuple[list[BadEntries | None], list[Flag | None]]:
        flag = flags.raised(applied)
        if flag and flags.is_of_gradient(flag):
            return [self._as_guard(flag)], [None]
        if flag and flag.test.skips_nan:
            self.replaced.setdefault(flag.test, flag.entries)
        return [None], [flag]

    def _decided(self, applied: Applied) -> list[BadEntries | None]:
        place, swallowed = applied.equation.place, swallowed_by(applied)
        inputs = [marks.decided for marks in applied.marks]
        if any(swallowed) and place.skips_nan:
            nothing = [None] * len(inputs)
            if passed_over := decisions.decided(applied, nothing, swallowed)[0]:
                self.replaced.setdefault(place, passed_over)
            swallowed = list(nothing)
        self.deciders |= {
            (place, entries.include(NAN)) for entries in swallowed if entries
        }

        if applied.equation.name == "select_n" and (flag := applied.marks[0].flag):
            match flags.use_of(flag, applied):
                case flags.Use.GUARD:
                    swallowed[0] = self._as_guard(flag).entries
                case flags.Use.REPLACEMENT:
                    self.replaced.setdefault(place, flag.entries)
        return decisions.decided(applied, inputs, swallowed)

    def _as_guard(self, flag: Flag) -> BadEntries:
        self.deciders |= {(flag.test, True), (flag.test, False)}
        return flag.entries


def _bad(applied: Applied, last_max: BadEntries | None) -> list[BadEntries | None]:
    """The record of each result's NaNs and infinities."""
    if all(kinds is None for kinds in applied.kinds):
        return [None] * len(applied.results)
    is_selection = isinstance(applied.links, Selection)
    step, lineage = _selected(applied) if is_selection else _computed(applied)
    if last_max and step.name in ("log", "log1p"):
        step = replace(step, empty_rows=_empty_rows(applied, last_max))
    outputs = enumerate(zip(applied.results, applied.kinds, strict=True))
    return [bad_entries(y, kinds, step, i, lineage) for i, (y, kinds) in outputs]


def _empty_rows(log: Applied, row_max: BadEntries) -> Entries | None:
    """Those of a logsumexp, if they account for every bad entry of its log."""
    assert isinstance(row_max.step, Computed)
    if row_max.step.place.numerical_call != log.equation.place.numerical_call:
        return None
    empty, (logs,) = row_max.of_kinds([MINUS_INF]), log.results
    return empty if empty and empty.count == (~np.isfinite(logs)).sum() else None


def _computed(applied: Applied) -> tuple[Computed, Lineage]:
    equation, links = applied.equation, applied.links
    inputs = [marks.bad for marks in applied.marks]
    if has(equation.name, Trait.BITWISE):  # `ldexp` takes a NaN apart, and rebuilds it.
        inputs = [marks.bad or marks.decided for marks in applied.marks]
    is_new = _is_new(applied, links, inputs)
    step = Computed(
        equation,
        applied.context,
        inputs,
        len(applied.results),
        links,
        operands=applied.operands if is_new or _may_overflow(links, inputs) else None,
        huge=clues.largest_of([marks.huge for marks in applied.marks]),
    )
    parents = [bad.lineage for bad in inputs if bad]
    return step, descended(equation.name, equation.place, parents, is_new)


def _selected(applied: Applied) -> tuple[Computed, Lineage]:
    """For a `where`. A constant is not to blame if a NaN chose it.

    `median` has `where(isnan(x).any(), nan, x)`, and top-k sampling has
    `where(x >= limit, x, -inf)`.
    """
    equation, selection = applied.equation, applied.links
    assert isinstance(selection, Selection)
    choice, *cases = applied.marks
    chosen = _chosen(selection, [marks.bad for marks in cases])
    parents = [entries.bad.lineage for entries in chosen]
    constants = [entries for entries in chosen if entries.bad.lineage.is_constant]

    chooser, found = choice.decided, Lineage()
    if (
        not chooser
        and choice.flag
        and flags.is_to_blame(choice.flag, applied, constants)
    ):
        chooser, found = choice.flag.entries, choice.flag.found
    where = chooser.entries.mask if chooser else np.False_
    due_to_nan = [Entries(x.bad, np.asarray(x.mask & where)) for x in constants]
    if any(entries.mask.any() for entries in due_to_nan):
        is_cost = choice.flag and any(x.include(PLUS_INF) for x in due_to_nan)
        parents.append(replace(found, stands_for_nan=bool(is_cost)))

    step = Computed(
        equation,
        applied.context,
        [chooser, *(marks.bad for marks in cases)],
        1,
        replace(selection, due_to_choice=union([x.mask for x in due_to_nan])),
        chosen_by=choice.comparison if constants else None,
    )
    return step, descended(equation.name, equation.place, parents, is_new=False)


def _chosen(selection: Selection, cases: Sequence[BadEntries | None]) -> list[Entries]:
    """The bad entries that it lets through."""
    each = [
        Entries(bad, np.asarray(bad.entries.mask & (selection.choice == case)))
        for case, bad in enumerate(cases)
        if bad
    ]
    return [entries for entries in each if entries.mask.any()]


def _is_new(
    applied: Applied, links: Links, inputs: Sequence[BadEntries | None]
) -> bool:
    """Whether some bad entry has no operand of its kind."""
    if not isinstance(links, Axes):  # An exact answer would cost another run.
        return not any(inputs)
    if is_spoiled(applied.equation, applied.marks):  # As most are, after a fault.
        return False
    for sort in ((NAN,), INFINITE):
        found = [bad and bad.of_kinds(sort) for bad in inputs]
        inherited = links.forward([x.mask if x else None for x in found])
        for kinds, old in zip(applied.kinds, inherited, strict=True):
            if kinds is not None:
                mask = np.isin(kinds, sort)
                if (mask if old is None else mask & ~old).any():
                    return True
    return False


def _may_overflow(links: Links, inputs: Sequence[BadEntries | None]) -> bool:
    """Whether a report may need the operands. Keeping all would double the memory."""
    if isinstance(links, Axes):
        return False
    return not any(bad and bad.of_kinds([NAN]) for bad in inputs)


def _clues(
    applied: Applied,
) -> tuple[list[clues.Comparison | None], list[clues.Huge | None]]:
    equation, operands = applied.equation, applied.operands
    compared = [marks.comparison for marks in applied.marks]
    large = [marks.huge for marks in applied.marks]
    comparisons = [
        clues.comparison_behind(equation, operands, result, compared)
        if clues.is_choice(result)
        else None
        for result in applied.results
    ]
    huge = [
        clues.huge_behind(equation, operands, result, size, large)
        for result, size in zip(applied.results, applied.sizes, strict=True)
    ]
    return comparisons, huge
