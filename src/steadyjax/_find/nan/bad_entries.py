"""The record of a replay: which entries were NaN or infinite, and what they came from.

Only an array with a bad entry has a record, which holds those of its operands. So a
record that no live array descends from, such as a masked NaN's, is freed.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from steadyjax._find.nan.clues import Comparison, Huge
from steadyjax._find.nan.lineage import Lineage
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.function import is_float
from steadyjax._find.trace.places import Place
from steadyjax._find.trace.program import Equation

if TYPE_CHECKING:
    from steadyjax._find.nan.links import Links

FINITE, PLUS_INF, MINUS_INF, NAN = range(4)
INFINITE = (PLUS_INF, MINUS_INF)
# Both have size 1 along any axis where they are constant. Most are one number.
Kinds = NDArray[np.int8]
Mask = NDArray[np.bool_]

LARGE = 2**18  # Too many entries to copy from a device for each check.
_clock = itertools.count()


@dataclass(frozen=True, eq=False, slots=True)
class Step:
    """Something that gave a NaN or an infinity."""

    time: int = field(default_factory=lambda: next(_clock), init=False)


@dataclass(frozen=True, eq=False, slots=True)
class BadEntries:
    """The bad entries of one of a step's outputs.

    An entry that a NaN decided has a record of its own, in which its kind is `NAN`.
    """

    step: Step
    position: int
    kinds: Kinds
    shape: tuple[int, ...]
    dtype: Any
    lineage: Lineage

    def of_kinds(self, kinds: Sequence[int]) -> "Entries | None":
        mask = np.asarray(reduce(operator.or_, [self.kinds == kind for kind in kinds]))
        return Entries(self, mask) if mask.any() else None

    @property
    def entries(self) -> "Entries":
        return Entries(self, np.asarray(self.kinds != FINITE))

    @property
    def is_mask(self) -> bool:
        """Whether all are infinities that were given, and have spoiled nothing."""
        return self.lineage.is_given and not self.of_kinds([NAN])


@dataclass(frozen=True)
class Entries:
    """Some bad entries of one array."""

    bad: BadEntries
    mask: Mask

    @property
    def index(self) -> tuple[int, ...]:
        """That of the first."""
        return tuple(map(int, np.unravel_index(self.mask.argmax(), self.mask.shape)))

    @property
    def count(self) -> int:
        copies = np.prod(self.bad.shape) // self.mask.size
        return int(self.mask.sum() * copies)

    @property
    def kind(self) -> int:
        """That of the first."""
        return int(np.broadcast_to(self.bad.kinds, self.bad.shape)[self.index])

    def include(self, kind: int) -> bool:
        return bool((self.mask & (self.bad.kinds == kind)).any())


@dataclass(frozen=True, eq=False, slots=True)
class Given(Step):
    """An argument or a constant, which was bad before the function ran."""

    argument: str | None
    is_constant: bool


@dataclass(frozen=True, eq=False, slots=True)
class Computed(Step):
    """An operation was run."""

    equation: Equation
    context: Context
    inputs: Sequence[BadEntries | None]
    output_count: int
    links: "Links"
    operands: Sequence[Any] | None = None  # Kept only where the fault may be new.
    huge: Huge | None = None
    chosen_by: Comparison | None = None
    # For the log(0) in a logsumexp, the -inf maxima of the rows that had nothing else.
    empty_rows: Entries | None = None

    @property
    def name(self) -> str:
        return self.equation.name

    @property
    def place(self) -> Place:
        return self.equation.place


@dataclass(frozen=True, eq=False, slots=True)
class Decided(Computed):
    """A NaN decided some results, here or through the entries in `inputs`."""

    swallowed: Sequence[Entries | None] = ()  # For each operand.


@dataclass(frozen=True, eq=False, slots=True)
class Skipped(Step):
    """Some iterations of a loop ran compiled, so we don't know what they did."""

    loop: Equation
    numbers: range  # For a stack, the iteration that made each row.
    is_stack: bool
    before: BadEntries | None = None  # What the carry held, and has held since.
    # If that is a decision, the entries that still depend on it.
    lasting: Mask | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Split(Step):
    """An array was cut into a part for each iteration or device."""

    whole: BadEntries
    regions: Sequence[Any]  # The index of each part in the whole.


@dataclass(frozen=True, eq=False, slots=True)
class Joined(Step):
    """The parts from each iteration or device were put together."""

    parts: Sequence[BadEntries | None]
    regions: Sequence[Any]


def bad_entries(
    array: Any, kinds: Kinds | None, step: Step, position: int, lineage: Lineage
) -> BadEntries | None:
    if kinds is None:
        return None
    return BadEntries(step, position, kinds, np.shape(array), array.dtype, lineage)


def largest(array: Any) -> float:
    """The size of the largest entry, which is finite only if they all are."""
    if not (is_float(array) and np.size(array)):
        return 0.0
    if not _suits_numpy(array):
        return float(_largest_on_device(array))
    numbers = _without_repeats(array)
    if numbers.dtype.kind == "c":
        numbers = np.stack([numbers.real, numbers.imag])
    elif numbers.dtype.itemsize < 4:
        numbers = numbers.astype(np.float32)
    return float(max(numbers.max(), -numbers.min()))


def classify(array: Any, size: float | None = None) -> Kinds | None:
    """The kind of each entry, or None if all are finite. `size` is the largest's."""
    if math.isfinite(largest(array) if size is None else size):
        return None
    if _suits_numpy(array):
        with np.errstate(invalid="ignore"):
            return compact(_kinds(_without_repeats(array), np))
    return compact(np.asarray(_kinds_on_device(array)))


def as_nan(mask: Mask | None, ndim: int) -> Kinds | None:
    """The kinds to record for entries that a NaN decided."""
    if mask is None or not mask.any():
        return None
    kinds = compact(np.where(mask, np.int8(NAN), np.int8(FINITE)))
    return kinds.reshape(kinds.shape or (1,) * ndim)


def numpy_or_tracer(array: Any) -> Any:
    """In NumPy, unless it is part of a loop that is being compiled."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def compact(array: Any) -> NDArray[Any]:
    """Keep one entry of each axis along which the array doesn't change."""
    kept: NDArray[Any] = numpy_or_tracer(array)
    if not isinstance(kept, np.ndarray):
        return kept
    if kept.size and kept.min() == kept.max():
        return np.full((1,) * kept.ndim, kept.flat[0])
    for axis in range(kept.ndim):
        if kept.shape[axis] > 1:
            first = kept.take([0], axis)
            if (kept == first).all():
                kept = first
    return kept


def _suits_numpy(array: Any) -> bool:
    """Whether NumPy can check it sooner than JAX could compile a check."""
    if not isinstance(array, jax.Array) or array.size < LARGE:
        return True
    return [device.platform for device in array.devices()] == ["cpu"]


def _kinds(array: Any, xp: Any) -> Any:
    plus, minus, finite, nan = map(np.int8, (PLUS_INF, MINUS_INF, FINITE, NAN))
    infinity = xp.where(array.real < 0, minus, plus)
    return xp.where(xp.isnan(array), nan, xp.where(xp.isinf(array), infinity, finite))


@jax.jit
def _kinds_on_device(array: jax.Array) -> Any:
    return _kinds(array, jnp)


@jax.jit
def _largest_on_device(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), abs(array), jnp.inf).max()


def _without_repeats(array: Any) -> NDArray[Any]:
    numbers = np.asarray(array)
    if numbers.size > 1 and not any(numbers.strides):  # It is one number, broadcast.
        return numbers[(slice(1),) * numbers.ndim]
    return numbers
