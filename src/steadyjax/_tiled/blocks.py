"""Walking along an axis in blocks of one size, which need not divide its length."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.errors import InconclusiveDimensionOperation

State = TypeVar("State")
Index = Array | int


class Block(NamedTuple):
    """A run of positions. The last block slides back to fit, rather than be padded."""

    start: Array
    size: int
    fresh: Array | None  # Which of its positions no earlier block has covered.

    def positions(self) -> Array:
        return self.start + jnp.arange(self.size, dtype=self.start.dtype)

    def take(self, x: Array, axis: int) -> Array:
        if x.shape[axis] == 1:  # It broadcasts along this axis.
            return x
        start = self.start
        if x.dtype == jnp.bfloat16:
            # On a CPU, JAX 0.10 would otherwise keep a float32 copy of all of x.
            x, start = lax.optimization_barrier((x, start))
        return lax.dynamic_slice_in_dim(x, start, self.size, axis % x.ndim)

    def put(self, x: Array, part: Array, axis: int) -> Array:
        if x.shape[axis] == 1:
            return part
        return lax.dynamic_update_slice_in_dim(x, part, self.start, axis % x.ndim)

    def add(self, x: Array, part: Array, axis: int) -> Array:
        return self.put(x, self.take(x, axis) + part, axis)


class Blocks(NamedTuple):
    length: int
    size: int

    @classmethod
    def of(cls, length: int, largest: int) -> "Blocks":
        """Share the length out evenly, so that 513 doesn't cost two blocks of 512."""
        even = ceil_div(length, ceil_div(length, largest))
        aligned = 8 * ceil_div(even, 8)  # Matrix units work in multiples of 8.
        try:
            return cls(length, min(aligned, largest, length))
        except InconclusiveDimensionOperation as error:
            raise ValueError(
                f"steadyjax can't cut the symbolic length {length} into blocks. Export "
                "with a fixed length."
            ) from error

    @property
    def number(self) -> int:
        return ceil_div(self.length, self.size)

    def fold(
        self,
        visit: Callable[[Block, State], State],
        state: State,
        between: tuple[Index, Index] | None = None,
    ) -> State:
        """Pass `state` through `visit` for each block, or for a range of them."""

        def step(carry: tuple[Array, State]) -> tuple[Array, State]:
            number, state = carry
            start = number * self.size
            block = Block(jnp.minimum(start, self.length - self.size), self.size, None)
            if self.length % self.size:
                block = block._replace(fresh=block.positions() >= start)
            return number + 1, visit(block, state)

        first, end = between or (0, self.number)
        # Not a scan: inside a differentiated loop, JAX would compute every block's mask
        # ahead of time, and keep them all.
        carry = jnp.int32(first), state
        return lax.while_loop(lambda carry: carry[0] < end, step, carry)[1]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
