"""Compiling the wide twin once, and running it with any of its switches on."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from steadyjax._find.function import is_float
from steadyjax._find.one_device import on_one_device
from steadyjax._find.program import Program, programs_in
from steadyjax._find.progress import Progress
from steadyjax._find.rounding import twin
from steadyjax._find.rounding.compiled import Compiled
from steadyjax._find.rounding.constants import Constants
from steadyjax._find.rounding.distance import Reference, Results
from steadyjax._find.rounding.formats import EVERY_WAY, MEASURE, Formats
from steadyjax._find.rounding.plan import Plan
from steadyjax._find.rounding.spots import Spot
from steadyjax._find.rounding.switchboard import Gauge, Switchboard, Value


class Trials:
    def __init__(self, plan: Plan, constants: Constants, progress: Progress) -> None:
        program, inputs, formats = plan.program, plan.inputs, plan.formats
        self.output_names = plan.output_names
        self.progress = progress
        # The twin must not hold `self`: that cycle would keep the wide weights alive.
        numbers: dict[Spot, int] = {}
        self.numbers = numbers
        self.switch_count = _most_spots(program)
        # Closed-over arrays are inputs too, or XLA would copy them into the program.
        closed_over = {
            id(array): array
            for inner in programs_in(program)
            for array in inner.constants.values()
        }
        self.arguments = [_widened(value.array, formats) for value in inputs]
        self.closed_over = {i: _widened(x, formats) for i, x in closed_over.items()}

        def wide_twin(switches: Any, arguments: Any, closed_over: Any) -> Any:
            gauge = Gauge(np.zeros((), formats.wide))
            board = Switchboard(
                formats, constants, progress, switches, closed_over, numbers, gauge
            )
            values = [
                Value(array, value.dtype, value.uncast)
                for array, value in zip(arguments, inputs, strict=True)
            ]
            return twin.run(program, values, board)

        all_off = np.zeros(self.switch_count, np.int32)
        arrays = self.arguments, self.closed_over
        progress.begin("widening operation")
        self.compiled = Compiled(wide_twin, all_off, arrays, progress)
        self.reference = Reference(self.results([]))

    @property
    def spots(self) -> list[Spot]:
        """In the order in which the program reaches them."""
        return list(self.numbers)

    def results(self, spots: Iterable[Spot]) -> Results:
        return self._run(self._switches(spots, EVERY_WAY))

    def nudged(self) -> Results:
        """The wide results, if the last few bits of each input are changed."""
        inputs = jax.tree.map(_nudged, (self.arguments, self.closed_over))
        results, _ = self.compiled(self._switches([], EVERY_WAY), *inputs)
        return dict(zip(self.output_names, results, strict=True))

    def error(self, spots: Iterable[Spot], ways: int = EVERY_WAY) -> float:
        """The error if only these spots round, and only in these ways."""
        self.progress.tick()
        return self.reference.error(self._run(self._switches(spots, ways)))

    def peak(self, spots: Iterable[Spot]) -> float:
        """The size of the largest finite value at these spots, when nothing rounds."""
        self.progress.tick()
        switches = self._switches(spots, MEASURE)
        _, peak = self.compiled(switches, self.arguments, self.closed_over)
        return float(peak)

    def _switches(self, spots: Iterable[Spot], ways: int) -> np.ndarray:
        switches = np.zeros(self.switch_count, np.int32)
        switches[[self.numbers[spot] for spot in spots]] = ways
        return switches

    def _run(self, switches: np.ndarray) -> Results:
        results, _ = self.compiled(switches, self.arguments, self.closed_over)
        return dict(zip(self.output_names, results, strict=True))


def _widened(array: Any, formats: Formats) -> Any:
    """On the default device. NumPy casts it, since JAX would compile for each shape."""
    array = on_one_device(array)
    if is_float(array) and array.dtype != formats.widen(array.dtype):
        array = np.asarray(array).astype(formats.widen(array.dtype))
    return jax.device_put(array)


def _nudged(array: Any) -> Any:
    if not is_float(array):
        return array
    return jax.device_put(np.asarray(array) * (1 - 7 * np.finfo(array.dtype).eps))


def _most_spots(program: Program) -> int:
    """A bound, since the twin needs its switches before it is traced."""
    return sum(
        len(inner.outputs)
        + sum(len(each.inputs) + len(each.outputs) for each in inner.equations)
        for inner in programs_in(program)
    )
