"""Judging an infinity that came into a recorded step, and that JAX didn't compute.

It may be a mask or a placeholder, or else an overflow in NumPy.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from types import CodeType
from typing import Any

import numpy as np

from steadyjax._find.trace.function import is_float
from steadyjax._find.trace.leak_guard import in_reach, outer_variables
from steadyjax._find.trace.places import is_users
from steadyjax._stop.arrays import is_deleted, on_host


class Surroundings:
    """What a step holds and writes, and how many infinities NumPy computed in it."""

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.function, self.arguments = function, arguments
        self.overflows = 0
        self.poles = 0  # Divisions by zero, and logs of it.
        self.older: dict[int, Any] = {}  # By `id`, the floats from before any of those.

    def hear(self, used: Iterable[Any], is_overflow: bool) -> None:
        """NumPy is computing one, after JAX has used these."""
        if not (self.overflows or self.poles):
            floats = filter(is_float, itertools.chain(self.near(), used))
            self.older = {id(x): x for x in floats}
        self.overflows += is_overflow
        self.poles += not is_overflow

    def near(self) -> Iterator[Any]:
        return in_reach([self.function, *self.arguments])

    @cached_property
    def written(self) -> list[float]:
        """The infinities that its code may make anew. `np.inf` is always one object."""
        owners = [type(x) for x in (self.function, *self.arguments)]
        written = []
        for code in _plain_code([self.function, type(self.function).__call__], owners):
            texts = {x.lower() for x in code.co_consts if isinstance(x, str)}
            if "inf" in texts:
                written.append(math.inf)
            if {"inf", "-inf"} & texts or "inf" in code.co_names:
                written.append(-math.inf)
        return written

    def blames_numpy(
        self, operands: list[Any], returned: list[Any], computed: list[Any]
    ) -> bool:
        """Whether NumPy may have made one of these infinite, other than a mask.

        Python may have copied a `returned` one from what JAX `computed`.
        """
        operands, returned = self._newer(operands), self._newer(returned)
        masks = sum(map(_is_mask, operands))  # Each may be the log of some flags.

        def is_given(x: Any, others: list[Any], may_fill_a_mask: bool) -> bool:
            if _is_mask(x) and masks and not self.overflows:
                return True
            has_no_signal = not self.overflows and self.poles <= masks
            return (has_no_signal or may_fill_a_mask) and _has_twin(
                x, [*self.older.values(), *self.written, *others]
            )

        return not (
            all(is_given(x, [], _is_mask(x) or _is_filler(x)) for x in operands)
            and all(is_given(x, computed, False) for x in returned)
        )

    def _newer(self, floats: list[Any]) -> list[Any]:
        older = self.older.keys() | {id(np.inf), id(math.inf)}
        return [x for x in floats if id(x) not in older and np.isinf(on_host(x)).any()]


def _is_mask(x: Any) -> bool:
    x = on_host(x)
    return not (np.isinf(x).all() or (x == np.inf).any())


def _is_filler(x: Any) -> bool:
    """Whether it is what `jnp.where(keep, logits, -np.inf)` hands to JAX."""
    return isinstance(x, float) and not isinstance(x, np.generic) and x < 0


def _has_twin(x: Any, others: list[Any]) -> bool:
    """Whether a scalar, or an array of its shape, has all of its infinities."""
    x = on_host(x)
    alike = (y for y in others if np.shape(y) in {(), x.shape} and not is_deleted(y))
    return any(np.all((on_host(y) == x) | ~np.isinf(x)) for y in alike)


def _plain_code(functions: list[Any], owners: list[type]) -> Iterator[CodeType]:
    """That of the user's functions, and of those that they name, short of a `jit`."""
    seen = set()
    while functions:
        function = functions.pop()
        is_plain = inspect.isfunction(function) and not hasattr(function, "lower")
        if not is_plain or function in seen:
            continue
        seen.add(function)
        functions.append(getattr(function, "__wrapped__", None))
        if is_users(function.__code__.co_filename):
            functions += outer_variables(function)
            for code in _nested(function.__code__):
                yield code
                names = itertools.product(set(owners), code.co_names)
                functions += (getattr(owner, name, None) for owner, name in names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
