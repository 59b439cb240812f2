"""Which dtypes are narrow, what stands in for them, and rounding at a switch."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DType = np.dtype[Any]
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

# A switch has one bit for each way in which rounding can change an entry.
OVERFLOW = 1
UNDERFLOW = 2
LOST_DIGITS = 4
EVERY_WAY = OVERFLOW | UNDERFLOW | LOST_DIGITS
MEASURE = 8  # This setting rounds nothing, but has the largest entry recorded.
KINDS = {OVERFLOW: "overflow", UNDERFLOW: "underflow", LOST_DIGITS: "lost digits"}


@dataclass(frozen=True)
class Formats:
    wide: DType  # The reference is computed in this.
    assumed: DType | None = None  # If set, every float32 value is taken to be in this.

    def widen(self, dtype: Any) -> Any:
        if bits(dtype) >= bits(self.wide):
            return dtype
        is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
        return np.dtype(np.complex128) if is_complex else self.wide

    def rounds_to(self, dtype: Any) -> DType | None:
        """The narrow dtype of a value that is traced with this one, if it is narrow."""
        if self.assumed is not None and dtype == FLOAT32:
            return self.assumed
        return np.dtype(dtype) if bits(dtype) < bits(self.wide) else None


def available(dtype: DType) -> AbstractContextManager[Any]:
    """Let this thread compute in `dtype`, until the block ends."""
    return jax.enable_x64(True) if dtype == FLOAT64 else nullcontext()


def bits(dtype: Any) -> float:
    """The width of a float, or of each half of a complex one. Others never round."""
    return jnp.finfo(dtype).bits if jnp.issubdtype(dtype, jnp.inexact) else np.inf


def rounded(x: jax.Array, dtype: DType) -> jax.Array:
    # Without the barrier, XLA would remove the round trip.
    narrow: jax.Array = lax.optimization_barrier(x.astype(dtype))
    return narrow.astype(x.dtype)


def switched(switch: Any, exact: Any, rough: Any, dtype: DType) -> jax.Array:
    """Take each entry from `rough` if the switch is on for the way that it differs."""
    tiny = float(jnp.finfo(dtype).tiny)
    in_range = jnp.where(abs(exact) < tiny, UNDERFLOW, LOST_DIGITS)
    way = jnp.where(jnp.isfinite(rough), in_range, OVERFLOW)
    return jnp.where(switch & way != 0, rough, exact)
