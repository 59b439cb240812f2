"""What a report may want to know of finite values, before anything has gone wrong."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Equation

HUGE = 1e15  # No healthy model holds such a number, unless it is a mask.
MOST_KEPT = 4096  # Entries of a comparison's operand.


class Comparison(NamedTuple):
    """The comparison behind a choice, which may be of a constant that marks failure."""

    equation: Equation
    operands: Sequence[Any]  # Empty if they are large.
    result: Any


class Huge(NamedTuple):
    """Where a huge value, which may go on to overflow, first became so."""

    size: float
    equation: Equation | None = None  # None for an argument or a constant.
    operands: tuple[Any, ...] = ()
    argument: str | None = None


def comparison_behind(
    equation: Equation,
    operands: Sequence[Any],
    result: Any,
    earlier: Sequence[Comparison | None],
) -> Comparison | None:
    """For a result that is a boolean or an integer."""
    if has(equation.name, Trait.DECIDES) and operands[0].dtype != bool:
        if np.size(result) > MOST_KEPT:
            return Comparison(equation, (), None)
        return Comparison(equation, operands, result)
    known = [(x, test) for x, test in zip(operands, earlier, strict=True) if test]
    if equation.name in ("and", "or"):  # One that settles it, if any does.
        settles = equation.name == "or"
        known = [(x, y) for x, y in known if (np.asarray(x) == settles).any()] or known
    return known[-1][1] if known else None


def huge_behind(
    equation: Equation,
    operands: Sequence[Any],
    result: Any,
    size: float,
    earlier: Sequence[Huge | None],
) -> Huge | None:
    """For a result whose largest entry has this size, which may not be finite."""
    if size < HUGE:
        return None
    if inherited := largest_of(earlier):
        return inherited
    if not np.isfinite(size):
        return None
    if not has(equation.name, Trait.ELEMENTWISE):
        return Huge(size, equation)
    shape = np.shape(result)
    index = np.unravel_index(np.abs(np.asarray(result)).argmax(), shape)
    numbers = tuple(np.broadcast_to(x, shape)[index].item() for x in operands)
    return Huge(size, equation, numbers)


def largest_of(several: Sequence[Huge | None]) -> Huge | None:
    """One that was computed comes before a constant, which is probably a mask."""
    known = filter(None, several)
    return max(known, key=lambda x: (bool(x.equation), x.size), default=None)


def is_choice(array: Any) -> bool:
    return bool(array.dtype == bool or jnp.issubdtype(array.dtype, jnp.integer))
