"""Stopping a `while_loop` that doesn't end, as may happen once other values round."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from steadyjax._find.trace.program import Program, While


class EndlessLoopError(ValueError):
    def __init__(self, loop: While, limit: int) -> None:
        at = "".join(f" at {frame.address}" for frame in loop.place.user_frames[:1])
        super().__init__(f"The while_loop{at} has not ended after {limit:,} iterations")


@dataclass(frozen=True)
class Limits:
    loops: Mapping[Program, tuple[int, While]]  # For each loop's test, with a number.
    left: Any = None  # A `jax.Ref`, with the number of tests that each loop has left.
    limit: int = 0

    def of(self, limit: int) -> "Limits":
        """For one run."""
        return Limits(
            self.loops, jax.new_ref(np.full(len(self.loops), limit, "i4")), limit
        )

    def goes_on(self, test: Program, answer: Any, is_traced: bool) -> Any:
        """Count one test. A compiled loop can't raise, so it is only stopped."""
        has_more = _count(self.left, self.loops[test][0])
        if not is_traced and not has_more:
            self.most_used()
        return answer & has_more

    def most_used(self) -> int:
        """How many tests the longest loop has made. It raises if one was stopped."""
        left = np.asarray(self.left[...])
        for number, loop in self.loops.values():
            if left[number] < 0:
                raise EndlessLoopError(loop, self.limit)
        return self.limit - int(left.min(initial=self.limit))


@jax.jit
def _count(left: Any, number: Any) -> Any:
    left[number] = jnp.maximum(left[number] - 1, -1)
    return left[number] >= 0
