"""What sort of bad value an array holds, which decides if it may be replaced."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from steadyjax._find.trace.places import Place
from steadyjax._find.trace.primitives import Trait, has


class Stage(IntEnum):
    FORWARD = 0
    RULE = 1  # It was made in a custom backward rule, and hasn't left it.
    GRADIENT = 2


@dataclass(frozen=True, slots=True)
class Lineage:
    # It was given, and has spoiled no other entry: a mask, or a mark of missing data.
    is_given: bool = False
    is_constant: bool = False
    stage: Stage = Stage.FORWARD
    made_in: Hashable = None  # The call to a framework that made it, and still has it.
    is_overflow: bool = False  # A product, a sum or a cast was too large.
    is_summed: bool = False  # It has spoiled a total, such as a loss or a norm.
    stands_for_nan: bool = False  # It is an infinite cost, put in place of a NaN.

    def stage_at(self, place: Place) -> Stage:
        has_left_rule = self.stage == Stage.RULE and not place.is_in_custom_backward
        return Stage.GRADIENT if has_left_rule else self.stage


def descended(
    name: str, place: Place, parents: Sequence[Lineage], is_new: bool
) -> Lineage:
    """That of an operation's bad entries, given that of each bad operand."""
    is_given = not (is_new or mixes(name)) and all(p.is_given for p in parents)
    call = place.framework_call
    is_own = all(p.made_in == call or p.is_constant for p in parents)
    return Lineage(
        is_given=is_given,
        is_constant=is_given and all(p.is_constant for p in parents),
        stage=max([_stage_of(place), *(p.stage_at(place) for p in parents)]),
        made_in=call if is_own else None,
        is_overflow=(is_new and is_sum_product_or_cast(name))
        or any(p.is_overflow for p in parents),
        is_summed=mixes(name) or any(p.is_summed for p in parents),
        stands_for_nan=any(p.stands_for_nan for p in parents),
    )


def merged(parts: Sequence[Lineage]) -> Lineage:
    """That of an array which is put together from these."""
    makers = {part.made_in for part in parts}
    return Lineage(
        is_given=all(part.is_given for part in parts),
        is_constant=all(part.is_constant for part in parts),
        stage=max(part.stage for part in parts),
        made_in=makers.pop() if len(makers) == 1 else None,
        is_overflow=any(part.is_overflow for part in parts),
        is_summed=any(part.is_summed for part in parts),
        stands_for_nan=any(part.stands_for_nan for part in parts),
    )


def mixes(name: str) -> bool:
    """Whether one bad entry spoils what many good ones would have given."""
    return has(name, Trait.RUNNING, Trait.PRODUCT) and not has(name, Trait.SCATTERS)


def is_sum_product_or_cast(name: str) -> bool:
    return has(name, Trait.ADDS, Trait.MULTIPLIES, Trait.PRODUCT, Trait.RECASTS)


def _stage_of(place: Place) -> Stage:
    if place.slope_of:
        return Stage.GRADIENT
    if place.is_backward:
        return Stage.RULE if place.is_in_custom_backward else Stage.GRADIENT
    return Stage.FORWARD
