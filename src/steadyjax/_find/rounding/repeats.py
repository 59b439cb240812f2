"""Finding where a program repeats itself, as an unrolled model does with each layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steadyjax._find.program import Step

FEWEST_TURNS = 3
FEWEST_SAVED = 100  # Steps that need no compiling. Any fewer are not worth a loop.
LONGEST_TURN = 10_000


class Wire(NamedTuple):
    """Where an input comes from, if that is inside the repeat."""

    turns_back: int  # 0 or 1.
    step: int  # Within that turn.
    output: int


Wiring = list[list[Wire | None]]  # For each input of each step in a turn.


class Repeat(NamedTuple):
    """Turns whose steps have the same signatures, and pass on values alike."""

    turns: list[Sequence[Step]]
    wiring: Wiring


Part = Repeat | Sequence[Step]


class _Stretch(NamedTuple):
    """Steps whose signatures recur with this period."""

    start: int
    stop: int
    period: int

    @property
    def turn_starts(self) -> range:
        return range(self.start, self.stop - self.period + 1, self.period)

    @property
    def saved(self) -> int:
        return (len(self.turn_starts) - 1) * self.period

    @property
    def is_worth_a_loop(self) -> bool:
        return len(self.turn_starts) >= FEWEST_TURNS and self.saved >= FEWEST_SAVED

    def within(self, start: int, stop: int) -> "_Stretch":
        return _Stretch(max(self.start, start), min(self.stop, stop), self.period)


def folded(steps: Sequence[Step]) -> list[Part]:
    """The same steps in the same order, with those that repeat gathered up."""
    return _Folder(steps).fold(list(_stretches(steps)), 0, len(steps))


def _stretches(steps: Sequence[Step]) -> Iterator[_Stretch]:
    signatures = np.array([step.signature for step in steps])
    for period in range(1, min(len(steps) // FEWEST_TURNS, LONGEST_TURN) + 1):
        recurs = np.r_[False, signatures[:-period] == signatures[period:], False]
        edges = np.flatnonzero(recurs[:-1] != recurs[1:]).reshape(-1, 2)
        shortest = max(FEWEST_SAVED, (FEWEST_TURNS - 1) * period)
        for start, stop in edges[edges[:, 1] - edges[:, 0] >= shortest].tolist():
            yield _Stretch(start, stop + period, period)


class _Folder:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.makers = {
            variable: (index, output)
            for index, step in enumerate(steps)
            for output, variable in enumerate(step.outputs)
        }

    def fold(self, stretches: list[_Stretch], start: int, stop: int) -> list[Part]:
        """Take the repeat that saves most, and go on to either side of it."""
        clipped = (stretch.within(start, stop) for stretch in stretches)
        stretches = [stretch for stretch in clipped if stretch.is_worth_a_loop]
        for stretch in sorted(stretches, key=lambda stretch: -stretch.saved):
            # The first layer may make something for all the others, such as a mask.
            for skipped in 0, stretch.period:
                part = self._wired_alike(stretch.within(stretch.start + skipped, stop))
                if part.is_worth_a_loop:
                    before = self.fold(stretches, start, part.start)
                    after = self.fold(stretches, part.stop, stop)
                    return [*before, self._repeat(part), *after]
        return [self.steps[start:stop]]

    def _wired_alike(self, stretch: _Stretch) -> _Stretch:
        """Its first turns, up to one that gets its inputs in another way."""
        first, second, *others = stretch.turn_starts
        wiring = self._wiring(stretch, second)
        # What a later turn takes from the one before, the first takes from outside.
        opening = [
            [None if wire and wire.turns_back else wire for wire in wires]
            for wires in wiring
        ]
        if self._wiring(stretch, first) != opening:
            return stretch._replace(stop=first)
        stop = second + stretch.period
        for start in others:
            if self._wiring(stretch, start) != wiring:
                break
            stop += stretch.period
        return stretch._replace(stop=stop)

    def _wiring(self, stretch: _Stretch, turn_start: int) -> Wiring:
        def wire(index: int, output: int) -> Wire | None:
            if index < stretch.start:
                return None
            turn, step = divmod(index - turn_start, stretch.period)
            return Wire(-turn, step, output)

        return [
            [wire(*self.makers[x]) if x in self.makers else None for x in step.inputs]
            for step in self.steps[turn_start : turn_start + stretch.period]
        ]

    def _repeat(self, stretch: _Stretch) -> Repeat:
        starts = stretch.turn_starts
        turns = [self.steps[start : start + stretch.period] for start in starts]
        return Repeat(turns, self._wiring(stretch, starts[1]))
