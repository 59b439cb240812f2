"""The switches of the wide twin, and the values that wait to be rounded."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find.program import Equation
from steadyjax._find.progress import Progress
from steadyjax._find.rounding.constants import Constants
from steadyjax._find.rounding.formats import (
    EVERY_WAY,
    DType,
    Formats,
    rounded,
    switched,
)
from steadyjax._find.rounding.spots import Spot, spot_at
from steadyjax._find.source import Place

# From the number of a spot to the size of the largest finite value that it rounds.
Peaks = dict[int, Any]
# A `cond` copies a value that it skips, so one with more entries than this is rounded
# in a loop of one turn or none. A long scan over tiny arrays is quicker with a `cond`.
SMALL = 4096


@dataclass(frozen=True)
class Value:
    array: Any  # In a wide dtype.
    dtype: Any  # The one that the user's program has for it.
    # An argument's name, or a constant, if it holds more digits than the program gets.
    # It is rounded at each use, so that a line answers for the weights that it reads.
    uncast: str | float | None = None
    place: Place | None = None  # Where an uncast value was last moved.
    move: Callable[[], Any] | None = None  # Traces that move again.

    def part(self, array: Any) -> "Value":
        """The same value, as one turn of a loop or one device has it."""
        return replace(self, array=array, move=None)


@dataclass(frozen=True)
class Switchboard:
    formats: Formats
    constants: Constants
    progress: Progress
    switches: Any  # One for each spot, or None if nothing is to be rounded.
    wide_arrays: Mapping[int, Any]  # For the `id` of each array that is closed over.
    numbers: dict[Spot, int]  # Each spot gets the next switch when it is first met.
    # Those of each use. To take their maximum now would tie each layer to the last.
    peaks: dict[int, list[Any]] = field(default_factory=dict)
    key: Any = None  # That of the `jax.random.uniform` which we are inside.

    def with_no_peaks(self) -> "Switchboard":
        return replace(self, peaks={})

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

        def branch(is_casting: bool) -> tuple[Any, Peaks]:
            board = self.with_no_peaks()
            # XLA can fold a transpose into a product only inside the same branch.
            arrays = [value.move() if value.move else value.array for value in values]
            for index, spot in spots.items():
                if is_casting:
                    arrays[index] = board.round(spot, arrays[index])
                else:
                    board.record({self._number(spot): _no_peak(arrays[index])})
            return function(*arrays), board.highest_peaks()

        switches = [self.switches[self._number(spot)] for spot in spots.values()]
        is_on = reduce(operator.or_, switches) != 0
        result, peaks = lax.cond(is_on, partial(branch, True), partial(branch, False))
        self.record(peaks)
        return result

    def round(
        self, spot: Spot, exact: Any, rough: Callable[[], Any] | None = None
    ) -> Any:
        """Put a switch here. `rough` computes the narrow result, if a cast wouldn't."""
        if self.switches is None:
            return exact
        number = self._number(spot)
        switch = self.switches[number]
        narrow = None
        if rough is not None:
            narrow = lax.cond(switch & EVERY_WAY != 0, rough, lambda: exact)
        result, peak = _round_if_on(switch, exact, narrow, spot.dtype)
        self.record({number: peak})
        return result

    def record(self, peaks: Peaks) -> None:
        """Take these in. Each may have an entry for every turn or device."""
        for number, sizes in peaks.items():
            self.peaks.setdefault(number, []).append(sizes)

    def highest_peaks(self) -> Peaks:
        return {
            number: reduce(jnp.maximum, map(_highest, each))
            for number, each in self.peaks.items()
        }

    def _number(self, spot: Spot) -> int:
        return self.numbers.setdefault(spot, len(self.numbers))


@partial(jax.jit, static_argnames="dtype")
def _round_if_on(
    switch: Any, exact: Any, narrow: Any | None, dtype: DType
) -> tuple[Any, Any]:
    """The value that the next operation gets, and its peak if the switch is on.

    XLA doesn't fuse across a branch. Without one, each peak's kernel would repeat all
    the elementwise work before it, and compiling would grow as the square of the lines.
    """

    def on(x: Any) -> tuple[Any, Any]:
        rough = rounded(x if narrow is None else narrow, dtype)
        return switched(switch, x, rough, dtype), _peak(x)

    off = exact, _no_peak(exact)
    if exact.size <= SMALL:
        result, peak = lax.cond(switch != 0, lambda: on(exact), lambda: off)
    else:
        _, result, peak = lax.while_loop(
            lambda state: state[0],
            lambda state: (False, *on(state[1])),
            (switch != 0, *off),
        )
    return result, peak


def _highest(sizes: Any) -> Any:
    return jnp.max(sizes, initial=0) if sizes.ndim else sizes


def _no_peak(x: Any) -> Any:
    return jnp.zeros((), jnp.finfo(x.dtype).dtype)


def _peak(x: Any) -> Any:
    sizes = jnp.where(jnp.isfinite(x), abs(x), 0)
    return lax.reduce(sizes, np.zeros((), sizes.dtype), lax.max, range(x.ndim))
