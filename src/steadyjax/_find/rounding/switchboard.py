"""The switches of the wide twin, and the values that wait to be rounded."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find.program import Equation
from steadyjax._find.progress import Progress
from steadyjax._find.rounding.constants import Constants
from steadyjax._find.rounding.formats import (
    EVERY_WAY,
    MEASURE,
    DType,
    Formats,
    rounded,
    switched,
)
from steadyjax._find.rounding.spots import Spot, spot_at
from steadyjax._find.source import Place

# A `cond` copies a value that it skips, so one with more entries than this is rounded
# in a loop of one turn or none. A long scan over tiny arrays is quicker with a `cond`.
SMALL = 4096
# From this many entries, it pays to compile a branch that skips finding the peak.
LARGE = 2**18


class Transposed(NamedTuple):
    """How a value was made from another."""

    source: Any
    permutation: Sequence[int]


@dataclass
class Gauge:
    """The size of the largest finite value so far, at the spots that are measured."""

    peak: Any


@dataclass(frozen=True)
class Value:
    array: Any  # In a wide dtype.
    dtype: Any  # The one that the user's program has for it.
    # An argument's name, or a constant, if it holds more digits than the program gets.
    # It is rounded at each use, so that a line answers for the weights that it reads.
    uncast: str | float | None = None
    place: Place | None = None  # Where an uncast value was last moved.
    transposed: Transposed | None = None  # If that move was a transpose.

    def part(self, array: Any) -> "Value":
        """The same value, as one turn of a loop or one device has it."""
        return replace(self, array=array, transposed=None)


@dataclass(frozen=True)
class Switchboard:
    formats: Formats
    constants: Constants
    progress: Progress
    switches: Any  # One for each spot, or None if nothing is to be rounded.
    wide_arrays: Mapping[int, Any]  # For the `id` of each array that is closed over.
    numbers: dict[Spot, int]  # Each spot gets the next switch when it is first met.
    gauge: Gauge
    key: Any = None  # That of the `jax.random.uniform` which we are inside.

    def starting_from(self, peak: Any) -> "Switchboard":
        """For a branch or a loop's body, which has to return its peak."""
        return replace(self, gauge=Gauge(peak))

    def switched_off(self) -> "Switchboard":
        return replace(self, switches=None)

    def drawing_with(self, key: Any) -> "Switchboard":
        return replace(self, key=key)

    def closed_over(self, array: Any) -> Value:
        is_assumed = self.formats.assumed is not None
        uncast = "an array that it closes over" if is_assumed else None
        return Value(self.wide_arrays[id(array)], jax.typeof(array).dtype, uncast)

    def literal(self, value: Any, user: Equation | None, position: int) -> Value:
        wide = self.formats.widen(value.dtype)
        written = None
        if self.formats.rounds_to(value.dtype) is not None and value.ndim == 0:
            written = self.constants.as_written(user, position, value) if user else None
            if self.formats.assumed is not None and np.isfinite(value):
                written = float(value)
        if written is None:
            return Value(jnp.asarray(value.astype(wide)), value.dtype)
        array = jnp.asarray(np.asarray(written, wide))
        return Value(array, value.dtype, written)

    def used(self, value: Value, place: Place | None, operation: str) -> Any:
        """The array that an operation gets."""
        return self.applied(lambda array: array, [value], place, operation)

    def applied(
        self,
        function: Callable[..., Any],
        values: Sequence[Value],
        place: Place | None,
        operation: str,
    ) -> Any:
        """Call `function` on the arrays, with a switch on each that is still uncast.

        Going over every weight in every trial would take longer than the model does.
        So the whole call has a second branch, which doesn't even copy them.
        """
        spots = {
            index: spot_at(place, operation, dtype)._replace(operand=value.uncast)
            for index, value in enumerate(values)
            if value.uncast is not None
            and (dtype := self.formats.rounds_to(value.dtype)) is not None
        }
        if not spots or self.switches is None:
            return function(*(value.array for value in values))

        switches = {i: self.switches[self._number(spot)] for i, spot in spots.items()}

        def branch(is_casting: bool) -> tuple[Any, Any]:
            arrays, peak = [], self.gauge.peak
            for index, value in enumerate(values):
                # XLA folds a transpose into a product only if nothing is between them.
                array = value.transposed.source if value.transposed else value.array
                if is_casting and index in spots:
                    dtype = spots[index].dtype
                    array, peak = _round(switches[index], array, peak, None, dtype)
                if value.transposed:
                    array = lax.transpose(array, value.transposed.permutation)
                arrays.append(array)
            return function(*arrays), peak

        is_on = reduce(operator.or_, switches.values()) != 0
        cast, uncast = partial(branch, True), partial(branch, False)
        result, self.gauge.peak = lax.cond(is_on, cast, uncast)
        return result

    def round(
        self, spot: Spot, exact: Any, rough: Callable[[], Any] | None = None
    ) -> Any:
        """Put a switch here. `rough` computes the narrow result, if a cast wouldn't."""
        if self.switches is None:
            return exact
        switch = self.switches[self._number(spot)]
        narrow = None
        if rough is not None:
            narrow = lax.cond(switch & EVERY_WAY != 0, rough, lambda: exact)
        peak = self.gauge.peak
        result, self.gauge.peak = _round_if_on(switch, exact, peak, narrow, spot.dtype)
        return result

    def _number(self, spot: Spot) -> int:
        return self.numbers.setdefault(spot, len(self.numbers))


@partial(jax.jit, static_argnames="dtype")
def _round_if_on(
    switch: Any, exact: Any, peak: Any, narrow: Any | None, dtype: DType
) -> tuple[Any, Any]:
    """The value that the next operation gets, and the new peak.

    XLA doesn't fuse across a branch. Without one, each peak's kernel would repeat all
    the elementwise work before it, and compiling would grow as the square of the lines.
    """
    on = partial(_round, switch, narrow=narrow, dtype=dtype)
    if exact.size <= SMALL:
        result, peak = lax.cond(switch != 0, on, lambda *same: same, exact, peak)
        return result, peak
    # One value that passed through all these loops would cost XLA time and memory.
    _, (result, own_peak) = lax.while_loop(
        lambda state: state[0],
        lambda state: (False, on(*state[1])),
        (switch != 0, (exact, jnp.zeros_like(peak))),
    )
    return result, lax.max(peak, own_peak)


@partial(jax.jit, static_argnames="dtype")
def _round(
    switch: Any, exact: Any, peak: Any, narrow: Any | None, dtype: DType
) -> tuple[Any, Any]:
    """Round in the ways that the switch says, or else measure if it says that."""
    rough = rounded(exact if narrow is None else narrow, dtype)

    def measured() -> Any:
        return lax.max(peak, _largest(exact).astype(peak.dtype))

    if exact.size < LARGE:
        peak = lax.select(switch == MEASURE, measured(), peak)
    else:
        peak = lax.cond(switch == MEASURE, measured, lambda: peak)
    return switched(switch, exact, rough, dtype), peak


def _largest(x: Any) -> Any:
    sizes = jnp.where(jnp.isfinite(x), abs(x), 0)
    return lax.reduce(sizes, np.zeros((), sizes.dtype), lax.max, range(x.ndim))
