"""One device's way through a `scan` or a `while_loop`, an iteration at a time."""

from abc import ABC, abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Any, Generic

import jax
import numpy as np

from steadyjax._find.trace import program as ir
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.devices import Pausing
from steadyjax._find.trace.program import Tag, Value

if TYPE_CHECKING:
    from steadyjax._find.trace.evaluator import Evaluator


class LoopRun(ABC, Generic[Tag]):
    """Its iterations are numbered in the order in which they run."""

    evaluator: "Evaluator[Tag]"
    context: Context
    carry: list[Value[Tag]]
    stacks: list[Any]  # The arrays in which each iteration fills a row.

    def iterate(self, number: int) -> Pausing[list[Value[Tag]] | None]:
        """The new carry and rows, or None if the loop has ended."""
        test = yield from self.test(number)
        if not np.any(test.array):
            return None
        return (yield from self.advance(number, test))

    @property
    @abstractmethod
    def inputs(self) -> list[Value[Tag]]:
        """Those of a loop that would go on from here."""

    @abstractmethod
    def test(self, number: Any) -> Pausing[Value[Tag]]:
        """Whether it goes on. Under `vmap` there is an answer for each example."""

    @abstractmethod
    def advance(self, number: Any, test: Value[Tag]) -> Pausing[list[Value[Tag]]]: ...

    @abstractmethod
    def results(self) -> list[Value[Tag]]: ...


class ScanRun(LoopRun[Tag]):
    def __init__(
        self,
        evaluator: "Evaluator[Tag]",
        scan: ir.Scan,
        inputs: list[Value[Tag]],
        context: Context,
        stacks: list[Any] | None,
    ) -> None:
        self.evaluator, self.scan, self.context = evaluator, scan, context
        self.constants, carry, self.xs = scan.split(inputs)
        self.carry = evaluator.crossing(carry, scan.place)
        self.splitters = [evaluator.splitter(x, range(scan.length)) for x in self.xs]
        _, stacked_types = scan.split_results(scan.result_types)
        self.stacks = stacks or list(map(evaluator.zeros, stacked_types))
        self.rows: list[Any] = []  # Those that are filled.
        self.tags: list[list[Tag | None]] = [[] for _ in self.stacks]

    @property
    def inputs(self) -> list[Value[Tag]]:
        return self.constants + self.carry + self.xs

    def row(self, number: Any) -> Any:
        return self.scan.length - 1 - number if self.scan.reverse else number

    def test(self, number: Any) -> Pausing[Value[Tag]]:
        yield from ()
        return Value(number < self.scan.length)

    def advance(self, number: Any, test: Value[Tag]) -> Pausing[list[Value[Tag]]]:
        scan, row = self.scan, self.row(number)
        parts = [
            as_part(_row(x.array, row), row)
            for x, as_part in zip(self.xs, self.splitters, strict=True)
        ]
        inputs = self.constants + self.carry + parts
        inside = self.context.at(scan, row)
        results = yield from self.evaluator.body(scan, scan.body, inputs, inside)
        self.carry, ys = scan.split_results(results)
        self.rows.append(row)
        for i, y in enumerate(ys):
            self.stacks[i] = _with_row(self.stacks[i], y.array, row)
            self.tags[i].append(y.tag)
        return results

    def results(self) -> list[Value[Tag]]:
        return self.carry + [
            self.evaluator.joined(stack, tags, self.rows)
            for stack, tags in zip(self.stacks, self.tags, strict=True)
        ]


class WhileRun(LoopRun[Tag]):
    def __init__(
        self,
        evaluator: "Evaluator[Tag]",
        loop: ir.While,
        inputs: list[Value[Tag]],
        context: Context,
    ) -> None:
        self.evaluator, self.loop, self.context = evaluator, loop, context
        self.test_constants, self.constants, carry = loop.split(inputs)
        self.carry = evaluator.crossing(carry, loop.place)
        self.stacks = []

    @property
    def inputs(self) -> list[Value[Tag]]:
        return self.test_constants + self.constants + self.carry

    def test(self, number: Any) -> Pausing[Value[Tag]]:
        evaluator, loop = self.evaluator, self.loop
        inside = self.context.at(loop, number)
        inputs = self.test_constants + self.carry
        (test,) = yield from evaluator.program(loop.test, inputs, inside)
        self.carry = evaluator.chosen(loop, test, self.carry, inside)
        return test

    def advance(self, number: Any, test: Value[Tag]) -> Pausing[list[Value[Tag]]]:
        evaluator, loop = self.evaluator, self.loop
        inside = self.context.at(loop, number)
        inputs = self.constants + self.carry
        carry = yield from evaluator.body(loop, loop.body, inputs, inside)
        if np.ndim(test.array):
            carry = evaluator.carried(loop, test.array, self.carry, carry, inside)
        self.carry = carry
        return carry

    def results(self) -> list[Value[Tag]]:
        return self.carry


def started(
    evaluator: "Evaluator[Tag]",
    loop: ir.Scan | ir.While,
    inputs: list[Value[Tag]],
    context: Context,
    stacks: list[Any] | None = None,
) -> LoopRun[Tag]:
    if isinstance(loop, ir.Scan):
        return ScanRun(evaluator, loop, inputs, context, stacks)
    return WhileRun(evaluator, loop, inputs, context)


@jax.jit
def _row(stack: jax.Array, row: int) -> jax.Array:
    return stack[row]


@partial(jax.jit, donate_argnums=0)
def _with_row(stack: jax.Array, value: jax.Array, row: int) -> jax.Array:
    return stack.at[row].set(value)
