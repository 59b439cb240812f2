"""Which switches to try: each line alone, and then each way that it rounds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from steadyjax._find.rounding.report import MOST_SHOWN
from steadyjax._find.rounding.sites import Site, by_line
from steadyjax._find.rounding.switches import LOST_DIGITS, OVERFLOW, UNDERFLOW
from steadyjax._find.rounding.trials import Trials
from steadyjax._find.trace.places import Frame

MOST_CAUSES = 10
MOST_GROUPS = 32
ALIKE = 1.3  # The largest ratio between two errors that count as about the same.
# One way of rounding explains a line's error if it alone causes this much of it.
MOST_OF_IT = 0.7


@dataclass(frozen=True)
class Line:
    frame: Frame
    sites: list[Site]
    error: float


class Ranking(NamedTuple):
    lines: list[Line]  # Those that matter, worst first. A tie goes to the earlier.
    unopened: float | None  # The largest error of a group that may hold others.


def ranked(trials: Trials, tolerance: float, caller: Frame) -> Ranking:
    by_frame = by_line(trials.sites, caller)
    if len(by_frame) <= MOST_GROUPS:
        trials.progress.begin("trying line", len(by_frame))
    else:
        trials.progress.begin("trying group")
    groups = _Groups(trials, list(by_frame.values()))
    groups.search()

    lines = [
        Line(frame, sites, groups.line_errors[index])
        for index, (frame, sites) in enumerate(by_frame.items())
        if groups.line_errors.get(index)
    ]
    lines.sort(key=lambda line: -line.error)
    enough = min(tolerance, lines[0].error / 10) if lines else 0.0
    left = groups.worst_of(groups.unopened)
    return Ranking(
        lines=[line for line in lines[:MOST_CAUSES] if line.error >= enough],
        unopened=groups.unopened[left] if left else None,
    )


class _Groups:
    """More lines also make each trial longer, so a long program is tried in groups."""

    def __init__(self, trials: Trials, lines: list[list[Site]]) -> None:
        self.trials = trials
        self.lines = lines
        self.line_errors: dict[int, float] = {}  # By index, for each one tried alone.
        self.unopened: dict[range, float] = {}
        self._try_parts(range(len(lines)), MOST_GROUPS)

    def search(self) -> None:
        """Follow the worst groups, until one holds only small roundings that add up.

        In a deep model every group does, and opening them all would take a trial for
        each line. So we go on past such a group only if the worst line may be next.
        """
        for _ in range(MOST_CAUSES):
            if (group := self.worst_of(self.unopened)) is None:
                return
            error = self.unopened[group]
            found = self._follow(group)
            if found < self._worst_line / 10 and error < self._worst_line:
                return

    def worst_of(self, groups: Iterable[range]) -> range | None:
        """None, if they all have under a tenth of the worst line's error."""
        large = [g for g in groups if self.unopened[g] >= self._worst_line / 10]
        return max(large, key=self.unopened.__getitem__, default=None)

    @property
    def _worst_line(self) -> float:
        """Its error, but at most 1, so that an infinite one doesn't hide the rest."""
        return min(max(self.line_errors.values(), default=0.0), 1.0)

    def _follow(self, group: range) -> float:
        """Halve it, then its worse half, and so on. Give the worst line's error."""
        del self.unopened[group]
        halves = self._try_parts(group, 2)
        alone = [self.line_errors[half.start] for half in halves if len(half) == 1]
        groups = [half for half in halves if half in self.unopened]
        worse = None if self._is_spread_evenly(groups) else self.worst_of(groups)
        return max([*alone, self._follow(worse) if worse else 0.0])

    def _is_spread_evenly(self, halves: list[range]) -> bool:
        """Whether no line stands out in them, and none of theirs can be the worst."""
        if len(halves) < 2:
            return False
        smaller, larger = sorted(self.unopened[half] for half in halves)
        return larger < min(ALIKE * smaller, self._worst_line)

    def _try_parts(self, whole: range, count: int) -> list[range]:
        parts = split(whole, count)
        for part in parts:
            error = self.trials.error(s for index in part for s in self.lines[index])
            if len(part) == 1:
                self.line_errors[part.start] = error
            elif error > 0:
                self.unopened[part] = error
        return parts


def split(whole: range, count: int) -> list[range]:
    """Into at most that many parts."""
    size = max(1, math.ceil(len(whole) / count))
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def ways(trials: Trials, lines: list[Line]) -> list[int]:
    """For each line, whether its error is overflow, underflow or lost digits."""
    # For most programs, two runs show that no line overflows or underflows.
    sites = [site for line in lines for site in line.sites]
    peak, all_underflow = trials.peak(sites), trials.error(sites, UNDERFLOW)

    def way(line: Line) -> int:
        enough = MOST_OF_IT * line.error
        may_overflow = any(
            site.is_running or peak > float(jnp.finfo(site.dtype).max)
            for site in line.sites
        )
        if may_overflow and trials.error(line.sites, OVERFLOW) >= enough:
            return OVERFLOW
        if all_underflow >= enough and trials.error(line.sites, UNDERFLOW) >= enough:
            return UNDERFLOW
        return LOST_DIGITS

    return list(map(way, lines))


def errors_left(trials: Trials, lines: list[Line], tolerance: float) -> list[float]:
    """The error with the first line widened, then the first two, until it is small."""
    widened: list[Site] = []
    errors = []
    for line in lines[:MOST_SHOWN]:
        widened += line.sites
        errors.append(max(trials.errors_without(widened).values()))
        if errors[-1] <= tolerance:
            break
    return errors
