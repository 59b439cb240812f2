"""From sources to faults: which operation is to blame for each, and in what order."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from steadyjax._find.nan.bad_entries import NAN, Computed, Decided, Entries, Given
from steadyjax._find.nan.blame import Lead, Source, marks_an_edge
from steadyjax._find.nan.links import Elementwise
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.places import Frame, Place
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Operation

WHERE = {"where", "_where"}


@dataclass(frozen=True)
class Fault:
    source: Source

    @cached_property
    def way(self) -> list[Computed]:
        """The operations from the source to a result."""
        steps = (lead.step for lead in self.source.lead.onwards())
        return [step for step in steps if isinstance(step, Computed)]

    @property
    def result(self) -> str:
        *_, last = self.source.lead.onwards()
        return str(last.then)

    @property
    def swallower(self) -> Decided | None:
        """The operation after which it was no longer NaN or infinite, if any."""
        firsts = [
            step
            for before, step in itertools.pairwise([None, *self.way])
            if isinstance(step, Decided) and not isinstance(before, Decided)
        ]
        return next(
            (x for x in reversed(firsts) if not has(x.name, Trait.BITWISE)), None
        )

    @property
    def given(self) -> Given | None:
        step = self.source.lead.step
        return step if isinstance(step, Given) else None

    @property
    def became_nan(self) -> Entries | None:
        """If it began as an infinity, the NaNs that were made of it."""
        return None if self.source.entries.kind == NAN else self.source.lead.became_nan

    @property
    def entries(self) -> Entries:
        """The entries to show. A constant infinity is innocent until it becomes NaN."""
        if self.source.is_constant and self.became_nan:
            return self.became_nan
        return self.source.entries

    @property
    def culprit(self) -> Computed | None:
        """The operation that made those entries, or else the first to use them."""
        step = self.entries.bad.step
        if isinstance(step, Computed):
            return step
        if self.is_padding and self.chooser:  # It is the user's to mask.
            after = self.way[self.way.index(self.chooser) :]
            line = self.chooser.place.user_frames[:1]
            return next((x for x in after if x.place.user_frames[:1] != line), after[0])
        return next(iter(self.way), None)

    @cached_property
    def chooser(self) -> Computed | None:
        """The choice with which a library marks a failure, or leaves some padding."""
        step = next((step for step in self.way if step.chosen_by), None)
        if not (self.source.is_constant and step and step.place.library_function):
            return None
        if not isinstance(step.equation, Operation) or marks_an_edge(step):
            return step
        is_users = step.place.library_function in WHERE  # Or it may be a mask.
        return step if self.source.entries.kind == NAN and not is_users else None

    @property
    def is_padding(self) -> bool:
        if not self.chooser or isinstance(self.chooser.equation, Operation):
            return False
        return self.source.entries.kind != NAN

    @property
    def place(self) -> Place | None:
        return self.culprit.place if self.culprit else None

    @property
    def context(self) -> Context:
        return self.culprit.context if self.culprit else Context()

    @property
    def device(self) -> tuple[int, ...]:
        return tuple(self.context.device.indices.values())

    @property
    def is_backward(self) -> bool:
        return bool(self.place and (self.place.is_backward or self.place.slope_of))

    @property
    def spoils_only_gradient(self) -> bool:
        """Whether the forward pass hid it, and the backward pass used it."""
        use = self.source.lead.first_use
        while isinstance(use, Lead) and not isinstance(use.step, Computed):
            use = use.first_use
        if isinstance(use, Lead) and isinstance(use.step, Computed):
            return use.step.place.is_backward or bool(use.step.place.slope_of)
        return False

    def frames(self) -> tuple[Frame, ...]:
        """The user's. JAX drops them when it moves an operation out of a loop."""
        if self.culprit is None:
            return ()
        later = (step for step in self.way if step.time >= self.culprit.time)
        return next(filter(None, (step.place.user_frames for step in later)), ())

    def rank(self) -> tuple[bool, int, int]:
        """The earliest comes first, and last what was given and may be meant."""
        stays_infinite = self.source.entries.kind != NAN and not self.became_nan
        may_be_meant = bool(self.given) and (stays_infinite or not self.culprit)
        made = self.source.lead.step
        return may_be_meant, (self.culprit or made).time, made.time


def by_line(*searches: list[Source]) -> list[list[Fault]]:
    """The faults, with all iterations and devices of one line together.

    A line that two searches find is described as the first of them found it.
    """
    groups: dict[tuple[Frame, ...], list[Fault]] = {}
    lines: dict[Place | None, tuple[Frame, ...]] = {}
    for sources in searches:
        for fault in sorted(map(Fault, sources), key=Fault.rank):
            if fault.place not in lines:
                lines[fault.place] = fault.frames()
            groups.setdefault(lines[fault.place], []).append(fault)
    return sorted(groups.values(), key=lambda group: group[0].rank())


def operands_of(entries: Entries) -> tuple[Any, ...]:
    """The numbers that made the first entry, if each operand gave just one."""
    step = entries.bad.step
    if not (isinstance(step, Computed) and isinstance(step.links, Elementwise)):
        return ()
    arrays = (np.broadcast_to(x, entries.bad.shape) for x in step.operands or ())
    return tuple(array[entries.index].item() for array in arrays)
