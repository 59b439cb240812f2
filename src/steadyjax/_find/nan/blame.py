"""Following bad entries back from the results, to the steps that first made them."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steadyjax._find.nan.bad_entries import (
    INFINITE,
    MINUS_INF,
    NAN,
    PLUS_INF,
    BadEntries,
    Computed,
    Decided,
    Entries,
    Given,
    Joined,
    Mask,
    Skipped,
    Split,
    Step,
    compact,
)
from steadyjax._find.nan.lineage import mixes
from steadyjax._find.nan.links import Masks, Selection
from steadyjax._find.nan.swallowing import can_swallow_nan, looked_for
from steadyjax._find.report.progress import Progress
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Operation

# The ways to explain a bad entry, best first: its kinds, and those of an operand.
EXPLANATIONS: list[tuple[tuple[int, ...], tuple[int, ...]]] = [
    ((NAN,), (NAN,)),
    ((PLUS_INF,), (PLUS_INF,)),
    ((MINUS_INF,), (MINUS_INF,)),
    (INFINITE, INFINITE),
    ((NAN,), INFINITE),
]


@dataclass(frozen=True)
class Fate:
    """What becomes of some bad entries, on all of their ways."""

    results: frozenset[str] = frozenset()
    is_used: bool = False  # An infinity is summed or the like, and not only passed on.
    ends_positive: bool = False
    is_differentiated: bool = False

    def __or__(self, other: "Fate") -> "Fate":
        return Fate(
            self.results | other.results,
            self.is_used or other.is_used,
            self.ends_positive or other.ends_positive,
            self.is_differentiated or other.is_differentiated,
        )


@dataclass(eq=False)
class Lead:
    """A step whose bad entries reach a result."""

    step: Step
    outputs: dict[int, Entries] = field(default_factory=dict)
    first_use: "Lead | str" = ""  # The earliest step to pass them on, or the result.
    then: "Lead | str" = ""  # The same, but on the way to a NaN if there is one.
    # If they are infinite, the earliest NaNs that were made of them.
    became_nan: Entries | None = None
    fate: Fate = Fate()

    def passes_on(self, entries: Entries) -> bool:
        """Whether these are infinities that reach the results as a mask would."""
        if entries.include(NAN) or self.became_nan:
            return False
        # A masked log-probability that is returned as a loss is no longer a mask.
        is_negated = self.fate.ends_positive and not entries.include(PLUS_INF)
        return not (self.fate.is_used or is_negated)

    def onwards(self) -> Iterator["Lead"]:
        lead: Lead | str = self
        while isinstance(lead, Lead):
            yield lead
            lead = lead.then


@dataclass(frozen=True)
class Source:
    """Bad entries that reach a result, and that no bad operand explains."""

    lead: Lead
    entries: Entries

    @property
    def is_known(self) -> bool:
        """Not if the way ends in iterations that were skipped."""
        return not isinstance(self.lead.step, Skipped)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.lead.step, Given) and self.lead.step.is_constant

    @property
    def is_meant(self) -> bool:
        """Whether it is a given infinity that is only passed on, or stays a mask."""
        return isinstance(self.lead.step, Given) and self.lead.passes_on(self.entries)

    @property
    def nan_maker(self) -> Step | None:
        return self.lead.became_nan.bad.step if self.lead.became_nan else None


def sources(
    results: Sequence[tuple[str, BadEntries]], progress: Progress
) -> list[Source]:
    search = _Search()
    for name, bad in reversed(results):
        fate = Fate(frozenset([name]), ends_positive=bad.entries.include(PLUS_INF))
        search.follow(bad, bad.entries.mask, name, None, fate)

    # The latest step first, so that all that it spoils is known when we come to it.
    while search.queue:
        progress.tick()
        _, lead = heapq.heappop(search.queue)
        match lead.step:
            case Given():
                search.sources.append(Source(lead, lead.outputs[0]))
            case Split() as step:
                search.through_split(step, lead)
            case Joined() as step:
                search.through_join(step, lead)
            case Skipped() as step:
                search.through_skipped(step, lead)
            case Decided() as step:
                search.through_decision(step, lead)
            # The logsumexp of a masked row is a mask too.
            case Computed(empty_rows=Entries() as rows) if lead.passes_on(rows):
                search.follow(rows.bad, rows.mask, lead, None, lead.fate)
            case Computed() as step:
                search.through_operation(step, lead)
        lead.outputs = {}

    # An overflow that meets a mask's -inf makes NaN, but the mask is not to blame.
    explained = search.due_to_nan | {
        source.nan_maker for source in search.sources if not source.is_constant
    }
    return [
        source
        for source in search.sources
        if not (
            source.is_constant and source.nan_maker and source.nan_maker in explained
        )
    ]


def results_of(sources: Iterable[Source]) -> set[str]:
    return {name for source in sources for name in source.lead.fate.results}


class _Search:
    def __init__(self) -> None:
        self.leads: dict[Step, Lead] = {}
        self.queue: list[tuple[int, Lead]] = []
        self.sources: list[Source] = []
        # Steps that made NaN of an infinity which an earlier NaN had chosen.
        self.due_to_nan: set[Step] = set()

    def follow(
        self,
        bad: BadEntries,
        mask: Mask,
        then: Lead | str,
        became_nan: Entries | None,
        fate: Fate,
    ) -> None:
        if not mask.any():
            return
        step = bad.step
        if step not in self.leads:
            self.leads[step] = Lead(step)
            heapq.heappush(self.queue, (-step.time, self.leads[step]))
        lead = self.leads[step]
        if known := lead.outputs.get(bad.position):
            mask = mask | known.mask
        lead.outputs[bad.position] = Entries(bad, compact(mask))
        lead.first_use = then
        lead.fate |= fate
        if became_nan or not lead.became_nan:
            lead.then = then
            lead.became_nan = became_nan

    def through_split(self, step: Split, lead: Lead) -> None:
        mask = np.zeros(step.whole.shape, bool)
        for number, entries in lead.outputs.items():
            mask[step.regions[number]] |= entries.mask
        self.follow(step.whole, mask, lead, lead.became_nan, lead.fate)

    def through_join(self, step: Joined, lead: Lead) -> None:
        entries = lead.outputs[0]
        mask = np.broadcast_to(entries.mask, entries.bad.shape)
        for part, region in zip(step.parts, step.regions, strict=True):
            if part is not None:
                self.follow(part, mask[region], lead, lead.became_nan, lead.fate)

    def through_skipped(self, step: Skipped, lead: Lead) -> None:
        entries = lead.outputs[0]
        unknown = entries.mask
        if step.before:
            same = step.before.kinds == entries.bad.kinds
            kept = same if step.lasting is None else step.lasting
            mask = np.asarray(unknown & kept & same)
            if (unknown & kept).any() and not mask.any():  # It has moved.
                mask = step.before.entries.mask
            self.follow(step.before, mask, lead, lead.became_nan, lead.fate)
            unknown = np.asarray(unknown & ~kept)
        if unknown.any():
            self.sources.append(Source(lead, Entries(entries.bad, unknown)))

    def through_decision(self, step: Decided, lead: Lead) -> None:
        reads = step.links.backward(_masks(lead.outputs, step.output_count))
        passed = [bad.entries if bad else None for bad in step.inputs]
        for operands in (passed, step.swallowed):
            for entries, read in zip(operands, reads, strict=True):
                if entries and read is not None:
                    mask = np.asarray(entries.mask & read)
                    self.follow(entries.bad, mask, lead, None, Fate(lead.fate.results))

    def through_operation(self, step: Computed, lead: Lead) -> None:
        unexplained = dict(lead.outputs)
        explanations = EXPLANATIONS
        if isinstance(step.links, Selection):  # A NaN may have chosen an infinity.
            explanations = [(INFINITE, (NAN,)), *EXPLANATIONS]
        for kinds, operand_kinds in explanations:
            suspects = [_of_kinds(bad, operand_kinds) for bad in step.inputs]
            wanted = _select(unexplained, lambda _, e, k=kinds: _of_kinds(e.bad, k))
            if not wanted or all(suspect is None for suspect in suspects):
                continue
            reached = step.links.forward(suspects)
            explained = _select(wanted, lambda position, _, r=reached: r[position])
            if not explained:
                continue

            became_nan = None if operand_kinds == (NAN,) else lead.became_nan
            if kinds == (NAN,) and operand_kinds == INFINITE:
                became_nan = next(iter(explained.values()))
            if kinds == INFINITE and operand_kinds == (NAN,) and lead.became_nan:
                self.due_to_nan.add(lead.became_nan.bad.step)
            is_used = marks_an_edge(step) or not _keeps_a_mask(step.name, operand_kinds)
            fate = lead.fate | Fate(
                is_used=is_used, is_differentiated=step.place.is_differentiated
            )
            reads = step.links.backward(_masks(explained, step.output_count))
            for bad, suspect, read in zip(step.inputs, suspects, reads, strict=True):
                if bad and suspect is not None and read is not None:
                    self.follow(bad, suspect & read, lead, became_nan, fate)
            unexplained = _without(unexplained, explained)

        if unexplained:
            self.sources.append(Source(lead, unexplained[min(unexplained)]))


def marks_an_edge(step: Computed) -> bool:
    """Whether one of JAX's functions chose a constant at a pole, as `ndtri(0)` does."""
    if not (step.chosen_by and isinstance(step.equation, Operation)):
        return False
    test = step.chosen_by.equation
    is_own = test.place.numerical_call == step.place.numerical_call
    return is_own and can_swallow_nan(test) and not looked_for(test)


def _keeps_a_mask(name: str, kinds: tuple[int, ...]) -> bool:
    """Whether this only passes on such an infinity. A mask may also be scaled."""
    if mixes(name):
        return name == "cumlogsumexp" and kinds == (MINUS_INF,)
    is_arithmetic = has(name, Trait.ELEMENTWISE) and not has(
        name, Trait.EXACT, Trait.ADDS, Trait.RECASTS
    )
    return kinds == (MINUS_INF,) or not is_arithmetic


def _of_kinds(bad: BadEntries | None, kinds: tuple[int, ...]) -> Mask | None:
    entries = bad and bad.of_kinds(kinds)
    return entries.mask if entries else None


def _select(
    outputs: Mapping[int, Entries], keep: Callable[..., Any]
) -> dict[int, Entries]:
    """The entries for which `keep(position, entries)` is true."""
    selected = {}
    for position, entries in outputs.items():
        kept = keep(position, entries)
        if kept is not None and (mask := np.asarray(entries.mask & kept)).any():
            selected[position] = Entries(entries.bad, mask)
    return selected


def _without(
    outputs: Mapping[int, Entries], removed: Mapping[int, Entries]
) -> dict[int, Entries]:
    return _select(outputs, lambda i, _: ~removed[i].mask if i in removed else True)


def _masks(outputs: Mapping[int, Entries], count: int) -> Masks:
    return [outputs[i].mask if i in outputs else None for i in range(count)]
