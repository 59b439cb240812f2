"""Where a finder joins the evaluator. As they stand, these only run the program."""

from collections.abc import Callable, Sequence
from typing import Any, Generic

import jax.numpy as jnp
from jax import lax

from steadyjax._find.trace import program as ir
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.devices import exchanged, on_one_device
from steadyjax._find.trace.places import Place
from steadyjax._find.trace.program import Tag, Value


class Hooks(Generic[Tag]):
    """Every value of a run is made by one of these, which can give it a tag."""

    def literal(self, literal: ir.Literal) -> Value[Tag]:
        return Value(literal.value)

    def constant(self, array: Any) -> Value[Tag]:
        """An array that the function closes over."""
        return Value(on_one_device(array))

    def compiles(self, equation: ir.Equation) -> bool:
        """Whether to keep this loop as JAX's own. Hooks inside it then see tracers."""
        return False

    def operation(
        self, op: ir.Operation, inputs: list[Value[Tag]], context: Context
    ) -> list[Value[Tag]]:
        return list(map(Value, op.apply(*arrays_of(inputs))))

    def exchange(
        self, collective: ir.Collective, inputs: list[Value[Tag]], context: Context
    ) -> list[Value[Tag]]:
        """From each device's operand, each device's result."""
        return list(map(Value, exchanged(collective, *arrays_of(inputs))))

    def crossing(self, values: list[Value[Tag]], place: Place) -> list[Value[Tag]]:
        """These become a loop's carry, or leave a loop's body, a branch or a device."""
        return values

    def splitter(
        self, whole: Value[Tag], regions: Sequence[Any]
    ) -> Callable[[Any, int], Value[Tag]]:
        """A function from one iteration's or device's part, and its number."""
        return lambda part, _: Value(part, whole.tag)

    def joined(
        self, whole: Any, tags: Sequence[Tag | None], regions: Sequence[Any]
    ) -> Value[Tag]:
        """An array that iterations or devices made, with the tags of its parts."""
        return Value(whole)

    def zeros(self, kind: Any) -> Any:
        """An array for those parts to fill, given its shape and dtype as traced."""
        return jnp.zeros(kind.shape, kind.dtype)

    def chosen(
        self,
        flow: ir.Cond | ir.While,
        choice: Value[Tag],
        values: list[Value[Tag]],
        context: Context,
    ) -> list[Value[Tag]]:
        """The results of the branch that was chosen, or a loop's carry at its test."""
        return values

    def carried(
        self,
        loop: ir.While,
        goes_on: Any,
        old: list[Value[Tag]],
        new: list[Value[Tag]],
        context: Context,
    ) -> list[Value[Tag]]:
        """Under `vmap`, the new carry for the examples that go on, or else the old."""
        return [
            Value(lax.select_n(by_example(goes_on, after), before, after))
            for before, after in zip(arrays_of(old), arrays_of(new), strict=True)
        ]


def arrays_of(values: Sequence[Value[Any]]) -> list[Any]:
    return [value.array for value in values]


def by_example(choices: Any, like: Any) -> Any:
    """Spread each example's choice over all of its entries."""
    return lax.broadcast_in_dim(choices, jnp.shape(like), range(jnp.ndim(choices)))
