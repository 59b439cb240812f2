"""The program's wide twin: the same operations, with each rounding behind a switch.

This module follows the calls, loops and devices. `step` does each operation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax import lax

from steadyjax._find import jaxprs
from steadyjax._find import program as ir
from steadyjax._find.rounding import devices, step
from steadyjax._find.rounding.switchboard import Switchboard, Value
from steadyjax._find.source import Place


def run(
    program: ir.Program, inputs: Sequence[Value], board: Switchboard
) -> tuple[list[Any], Any]:
    """Trace the twin. It gives the results, and the peak of the measured spots."""
    twin = _Twin(board, None)
    return twin.arrays(twin.program(program, inputs)), board.gauge.peak


@dataclass(frozen=True)
class _Twin:
    board: Switchboard
    place: Place | None

    def apart(
        self, program: ir.Program, inputs: Sequence[Value], peak: Any
    ) -> tuple[list[Any], Any]:
        """Run a program from which only arrays can be returned, as a loop's body."""
        twin = replace(self, board=self.board.starting_from(peak))
        return twin.arrays(twin.program(program, inputs)), twin.board.gauge.peak

    def arrays(self, values: Sequence[Value]) -> list[Any]:
        return [self.board.used(v, v.place or self.place, "cast") for v in values]

    def program(self, program: ir.Program, inputs: Sequence[Value]) -> list[Value]:
        values = dict(zip(program.inputs, inputs, strict=True))
        for variable, constant in program.constants.items():
            values[variable] = self.board.closed_over(constant)

        def read(atom: Any, user: ir.Equation | None, position: int) -> Value:
            if isinstance(atom, ir.Literal):
                return self.board.literal(atom.value, user, position)
            return values[atom]

        for equation in program.equations:
            operands = [read(x, equation, i) for i, x in enumerate(equation.inputs)]
            inside = replace(self, place=Place(equation.origin, self.place))
            results = inside.equation(equation, operands)
            values.update(zip(equation.outputs, results, strict=True))
        return [read(atom, None, 0) for atom in program.outputs]

    def equation(self, equation: ir.Equation, inputs: list[Value]) -> list[Value]:
        assert self.place is not None
        match equation:
            case ir.Operation():
                widening = ir.Widening(self.board.formats.widen, self.combiner)
                return step.operation(
                    equation, inputs, self.place, self.board, widening
                )
            case ir.Collective():
                return step.collective(equation, inputs, self.place, self.board)
            case ir.Call():
                return self.called(equation, inputs)
            case ir.Cond():
                return self.cond(equation, inputs)
            case ir.Scan():
                return self.scan(equation, inputs)
            case ir.While():
                return self.loop(equation, inputs)
            case ir.Mapped():
                return self.mapped(equation, inputs)
            case _:
                assert isinstance(equation, ir.Identity)
                return inputs

    def combiner(self, program: ir.Program, *scalars: Any) -> list[Any]:
        """Run the function that a scatter or a reduction holds, with no rounding."""
        twin = replace(self, board=self.board.switched_off())
        return twin.apart(program, [Value(x, x.dtype) for x in scalars], None)[0]

    def called(self, call: ir.Call, inputs: list[Value]) -> list[Value]:
        if call.origin.function != "_uniform":
            return self.program(call.body, inputs)
        board = self.board.drawing_with(inputs[0].array)
        return replace(self, board=board).program(call.body, inputs)

    def cond(self, cond: ir.Cond, inputs: list[Value]) -> list[Value]:
        choice, *operands = inputs
        branches = [partial(self.apart, body, operands) for body in cond.branches]
        gauge = self.board.gauge
        results, gauge.peak = lax.switch(choice.array, branches, gauge.peak)
        return _values(results, cond)

    def scan(self, scan: ir.Scan, inputs: list[Value]) -> list[Value]:
        constants = inputs[: scan.constant_count]
        first = inputs[scan.constant_count :][: scan.carry_count]
        stacks = inputs[scan.constant_count + scan.carry_count :]

        def turn(state: Any, rows: list[Any]) -> tuple[Any, Any]:
            carry, peak = state
            operands = constants + _like(first, carry)
            operands += [v.part(x) for v, x in zip(stacks, rows, strict=True)]
            results, peak = self.apart(scan.body, operands, peak)
            return (results[: scan.carry_count], peak), results[scan.carry_count :]

        start, gauge = self.arrays(first), self.board.gauge
        xs = [stack.array for stack in stacks]
        (last, gauge.peak), ys = lax.scan(
            turn, (start, gauge.peak), xs, scan.length, scan.reverse
        )
        return _values(last + ys, scan)

    def loop(self, loop: ir.While, inputs: list[Value]) -> list[Value]:
        test_constants = inputs[: loop.test_constant_count]
        body_constants = inputs[loop.test_constant_count :][: loop.body_constant_count]
        first = inputs[loop.test_constant_count + loop.body_constant_count :]

        def test(carry: list[Any], peak: Any) -> tuple[Any, Any]:
            operands = test_constants + _like(first, carry)
            (goes_on,), peak = self.apart(loop.test, operands, peak)
            return goes_on, peak

        def turn(state: Any) -> Any:
            carry, peak = state
            goes_on, peak = test(carry, peak)
            operands = body_constants + _like(first, carry)
            new_carry, peak = self.apart(loop.body, operands, peak)
            # Under `vmap` the test has an entry for each example.
            return jax.tree.map(partial(_where, goes_on), new_carry, carry), peak

        start, gauge = self.arrays(first), self.board.gauge
        last, gauge.peak = lax.while_loop(
            lambda state: test(*state)[0].any(), turn, (start, gauge.peak)
        )
        return _values(last, loop)

    def mapped(self, mapped: ir.Mapped, inputs: list[Value]) -> list[Value]:
        def on_one_device() -> tuple[list[Any], Any]:
            shares = [
                value.part(devices.share(value.array, partition))
                for value, partition in zip(
                    inputs, mapped.input_partitions, strict=True
                )
            ]
            return self.apart(mapped.body, shares, self.board.gauge.peak)

        results, peaks = devices.on_each(on_one_device, mapped.axis_sizes)
        self.board.gauge.peak = peaks.max()
        wholes = [
            devices.joined(parts, partition, mapped.axis_sizes)
            for parts, partition in zip(results, mapped.output_partitions, strict=True)
        ]
        return _values(wholes, mapped)


def _values(arrays: Sequence[Any], equation: ir.Equation) -> list[Value]:
    dtypes = map(jaxprs.dtype_of, equation.outputs)
    return [Value(*pair) for pair in zip(arrays, dtypes, strict=True)]


def _like(values: Sequence[Value], arrays: Sequence[Any]) -> list[Value]:
    return [Value(x, value.dtype) for value, x in zip(values, arrays, strict=True)]


def _where(goes_on: Any, new: Any, old: Any) -> Any:
    choice = lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim))
    return lax.select(choice, new, old)
