"""Which of the worst line's calls, and which of its operations, are to blame.

A helper can have hundreds of callers, and an optimizer's line reads every weight. So
these too are tried in groups.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from steadyjax._find.rounding.search import MOST_GROUPS, Line, split
from steadyjax._find.rounding.spots import Spot, grouped
from steadyjax._find.rounding.trials import Trials

Suspect = list[Spot]  # Those of one caller, scope or operation.


@dataclass(frozen=True)
class Focus:
    """What is known of where in its line an error arises."""

    uses: list[Spot]  # Those of the calls and scopes that explain it.
    spots: list[Spot]  # Those of its worst operation there.


def focus_on(trials: Trials, line: Line) -> Focus:
    depth = max(len(spot.frames) for spot in line.spots)
    scope_depth = max(spot.scopes.count("/") + 1 for spot in line.spots)
    keys = [partial(_callers, level) for level in range(1, depth + 1)]
    keys += [partial(_scopes, level) for level in range(1, scope_depth + 1)]

    uses = line.spots
    for key in keys:
        guilty = _guilty(trials, list(grouped(uses, key).values()))
        uses = list(chain(*guilty))
        if len(guilty) > 1:
            break
    return Focus(uses, _worst(trials, list(grouped(uses, _operation).values())))


def _guilty(trials: Trials, suspects: Sequence[Suspect]) -> Sequence[Suspect]:
    """Those with a tenth of the largest error. If most groups have it, those whole."""
    if len(suspects) == 1:
        return suspects
    errors = _errors(trials, suspects)
    largest = max(errors.values())
    guilty = [suspects[i] for g in errors if errors[g] >= largest / 10 for i in g]
    if len(suspects) <= MOST_GROUPS or len(guilty) > len(suspects) / 2:
        return guilty
    return _guilty(trials, guilty)


def _worst(trials: Trials, suspects: Sequence[Suspect]) -> Suspect:
    while len(suspects) > 1:
        errors = _errors(trials, suspects)
        suspects = [suspects[index] for index in max(errors, key=errors.__getitem__)]
    return suspects[0]


def _errors(trials: Trials, suspects: Sequence[Suspect]) -> dict[range, float]:
    """That of each group. Each suspect has a group to itself, if they are few."""
    return {
        group: trials.error(spot for index in group for spot in suspects[index])
        for group in split(range(len(suspects)), MOST_GROUPS)
    }


def _callers(depth: int, spot: Spot) -> Hashable:
    return spot.frames[:depth]


def _scopes(depth: int, spot: Spot) -> Hashable:
    return tuple(spot.scopes.split("/")[:depth])


def _operation(spot: Spot) -> Hashable:
    if spot.operand is not None:  # Every operation must see the same value of it.
        return spot.operand
    return spot.operation, spot.library_function, spot.backward, spot.dtype
