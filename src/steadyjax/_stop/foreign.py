"""Judging an infinity that came into a recorded step, and that JAX didn't compute.

It may be a mask or a placeholder, or else an overflow in NumPy.
"""

import contextlib
import dis
import inspect
import itertools
import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from types import CodeType, ModuleType
from typing import Any

import jax
import numpy as np

from steadyjax._find.trace.function import is_float
from steadyjax._find.trace.internals import TRACING
from steadyjax._find.trace.leak_guard import in_reach, outer_variables
from steadyjax._find.trace.places import Frame, is_users
from steadyjax._stop.arrays import is_deleted, on_host
from steadyjax._stop.masks import follows, is_mask

MOST_PLACES = 3


class Surroundings:
    """What a step holds and writes, and where NumPy computed an infinity in it."""

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        self.function, self.arguments = function, arguments
        self.overflows = 0
        self.poles = 0  # Divisions by zero, and logs of it.
        self.places: dict[Frame, None] = {}  # The first few of either, in order.
        self.older: dict[int, Any] = {}  # By `id`, the numbers from before all of them.

    @property
    def has_signalled(self) -> bool:
        return bool(self.overflows or self.poles)

    def hear(self, used: Iterable[Any], is_overflow: bool) -> None:
        """NumPy is computing one, after JAX has used these."""
        frames = _frames()
        if any(frame.function.startswith(TRACING) for frame in frames):
            return  # It will be one of a program's constants.
        if not self.has_signalled:
            self.remember(used)
        self.overflows += is_overflow
        self.poles += not is_overflow
        if len(self.places) < MOST_PLACES:
            self.places |= dict.fromkeys([x for x in frames if is_users(x.file)][:1])

    def remember(self, others: Iterable[Any] = ()) -> None:
        """The numbers that the step holds now, which it may go on to replace."""
        self.older |= {id(x): x for x in (*self.held(), *others)}

    def _near(self) -> list[Any]:
        near: list[Any] = []
        with contextlib.suppress(Exception):  # A proxy may raise when it is looked at.
            near += in_reach([self.function, *self.arguments])
        return near

    def code_in_reach(self) -> Iterator[CodeType]:
        """Its own, and that of the functions, objects and modules that it names."""
        near = self._near()
        modules = (x for x in near if type(x) is ModuleType)
        files = {module: vars(module).get("__file__") for module in modules}
        own = (module for module, file in files.items() if file and is_users(file))
        calls = [type(x).__call__ for x in near if callable(x)]
        return _plain_code([*near, *calls], [*map(type, near), *own])

    def held(self) -> list[Any]:
        near = self._near()
        classes = {x if issubclass(type(x), type) else type(x) for x in near}
        bases = {base for each in classes for base in inspect.getmro(each)}
        attributes = (x for base in bases for x in vars(base).values())
        return [x for x in (*near, *attributes) if _is_number(type(x))]

    @cached_property
    def _code(self) -> list[CodeType]:
        owners = [type(x) for x in (self.function, *self.arguments)]
        return list(_plain_code([self.function, type(self.function).__call__], owners))

    @cached_property
    def written(self) -> list[float]:
        """The infinities that its code may make anew. `np.inf` is always one object."""
        names = {name for code in self._code for name in code.co_names}
        constants = (x for code in self._code for x in code.co_consts)
        texts = {x.lower() for x in constants if isinstance(x, str)}
        if "inf" in texts:
            return [math.inf, -math.inf]
        return [-math.inf] if "-inf" in texts or "inf" in names else []

    def explains(self, x: Any, was_finite: bool) -> bool:
        """Whether the step may have held or written a result that is infinite.

        A result that used to be finite may be an overflow that gave no signal.
        """
        if was_finite and isinstance(x, np.generic):  # As SciPy gives.
            return any(_casts_infinity(code, type(x)) for code in self._code)
        held = [*self.held(), *self.older.values()]
        if self.written or any(x is y for y in (*held, np.inf, math.inf)):
            return True
        return not was_finite and _has_twin(x, held)

    def blames_numpy(
        self, operands: list[Any], returned: list[Any], computed: list[Any]
    ) -> bool:
        """Whether NumPy may have made one of these infinite, other than a mask.

        Python may have copied a `returned` one from what JAX `computed`.
        """
        operands, returned = self._newer(operands), self._newer(returned)
        # Each of these may be the log of some flags.
        masks = sum(map(is_mask, operands)) or sum(map(self._is_a_log, returned))

        def is_given(x: Any, others: list[Any], may_fill_a_mask: bool) -> bool:
            if is_mask(x) and masks and not self.overflows:
                return True
            has_no_signal = not self.overflows and self.poles <= masks
            return (has_no_signal or may_fill_a_mask) and _has_twin(
                x, [*self.older.values(), *self.written, *others]
            )

        return not (
            all(is_given(x, [], is_mask(x) or _is_filler(x)) for x in operands)
            and all(is_given(x, computed, False) for x in returned)
        )

    def _newer(self, floats: list[Any]) -> list[Any]:
        older = self.older.keys() | {id(np.inf), id(math.inf)}
        return [x for x in floats if id(x) not in older and np.isinf(on_host(x)).any()]

    def _is_a_log(self, x: Any) -> bool:
        """Whether it is -inf where an array that the step had is 0."""
        small = (y for y in self.older.values() if 1 < np.size(y) <= np.size(x))
        zeros = (on_host(y) == 0 for y in small if _can_be_read(y))
        return is_mask(x) and follows(np.isinf(on_host(x)), zeros)


def _frames() -> list[Frame]:
    """Innermost first."""
    stack = traceback.walk_stack(inspect.currentframe())
    return [Frame(x.f_code.co_filename, line, x.f_code.co_name) for x, line in stack]


def _is_number(kind: type) -> bool:
    return issubclass(kind, float | np.generic | np.ndarray | jax.Array)


def _can_be_read(x: Any) -> bool:
    kind = getattr(getattr(x, "dtype", None), "kind", "")  # A random key has none.
    has_values = not (isinstance(x, jax.core.Tracer) or is_deleted(x))
    return has_values and (is_float(x) or kind in {"b", "i", "u"})


def _is_filler(x: Any) -> bool:
    """Whether it is what `jnp.where(keep, logits, -np.inf)` hands to JAX."""
    return isinstance(x, float) and not isinstance(x, np.generic) and x < 0


def _has_twin(x: Any, others: list[Any]) -> bool:
    """Whether a scalar, or an array of its shape, has all of its infinities."""
    x = on_host(x)
    alike = (y for y in others if np.shape(y) in {(), x.shape} and _can_be_read(y))
    return any(np.all((on_host(y) == x) | ~np.isinf(x)) for y in alike)


def _plain_code(functions: list[Any], owners: list[Any]) -> Iterator[CodeType]:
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


def _casts_infinity(code: CodeType, kind: type) -> bool:
    """Whether it has the likes of `np.float32(np.inf)`."""
    words = [x.argval for x in dis.get_instructions(code) if isinstance(x.argval, str)]
    starts = (i for i, word in enumerate(words) if word == kind.__name__)
    return any({"inf", "-inf"}.intersection(words[i : i + 3]) for i in starts)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
