"""The places where a program rounds, and the user's lines that they belong to."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from steadyjax._find.rounding.formats import DType
from steadyjax._find.rounding.operations import PRODUCTS
from steadyjax._find.source import Frame, Place

Key = TypeVar("Key", bound=Hashable)
# Operations of our own naming: all that makes a uniform draw, and a cast of integers.
NOISE = "random noise"
INTEGER_CAST = "the cast of integers"
# All that a helper like `dense` does, going forward and back.
IN_A_PRODUCT_HELPER = PRODUCTS | {
    "add",
    "add_any",
    "reduce_sum",
    "convert_element_type",
}


class Spot(NamedTuple):
    """A rounding with a switch of its own. The turns of a loop share one."""

    frames: tuple[Frame, ...]  # The user's, innermost first.
    scopes: str
    library_function: str | None
    backward: bool
    operation: str
    dtype: DType
    # What it rounds, if not the operation's result: a named argument, or a constant.
    operand: str | float | None = None
    is_running: bool = False  # It rounds at each step inside the operation.
    drops_bits: bool = False  # It may use fewer bits than `dtype` has.
    in_backward_rule: bool = False  # Of a `custom_vjp`, whose own lines JAX forgets.


def spot_at(place: Place | None, operation: str, dtype: DType) -> Spot:
    if place is None:
        return Spot((), "", None, False, operation, dtype)
    backward = place.is_backward()
    return Spot(
        frames=tuple(place.user_frames()),
        scopes=place.scopes(),
        library_function=place.library_function(),
        backward=backward,
        operation=operation,
        dtype=dtype,
        in_backward_rule=backward and place.is_in_backward_rule(),
    )


def grouped(spots: Iterable[Spot], key: Callable[[Spot], Key]) -> dict[Key, list[Spot]]:
    groups = defaultdict(list)
    for spot in spots:
        groups[key(spot)].append(spot)
    return dict(groups)


def by_line(spots: Iterable[Spot], otherwise: Frame) -> dict[Frame, list[Spot]]:
    """Group them by the line to name, in the order in which the program gets there.

    A helper that only multiplies matrices has no fault of its own. If several lines
    call it, each of them answers for its own product.
    """
    stacks = {spot: spot.frames or (otherwise,) for spot in spots}
    while helper := _in_a_shared_product_helper(stacks):
        for spot in helper:
            stacks[spot] = stacks[spot][1:]
    # A line's lambdas and comprehensions are part of it.
    lines = grouped(stacks, lambda spot: (stacks[spot][0].file, stacks[spot][0].line))
    return {stacks[group[0]][0]: group for group in lines.values()}


def _in_a_shared_product_helper(stacks: dict[Spot, tuple[Frame, ...]]) -> list[Spot]:
    functions = grouped(stacks, lambda s: (stacks[s][0].file, stacks[s][0].function))
    for spots in functions.values():
        operations = {spot.operation for spot in spots}
        callers = {stacks[spot][1:2] for spot in spots}
        only_multiplies = operations & PRODUCTS and operations <= IN_A_PRODUCT_HELPER
        if only_multiplies and len(callers) > 1 and () not in callers:
            return spots
    return []
