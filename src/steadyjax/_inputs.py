"""Checking, masking and widening the arguments of the public functions."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

Axis = int | Sequence[int] | None
Axes = tuple[int, ...]


def reduction_axes(axis: Axis, *arrays: Array | None) -> Axes:
    """`axis` as a tuple of non-negative axes of the arrays' broadcast shape."""
    shapes = [array.shape for array in arrays if array is not None]
    ndim = len(jnp.broadcast_shapes(*shapes))
    if axis is None:
        return tuple(range(ndim))
    try:
        return tuple(normalize_axis_tuple(axis, ndim))
    except TypeError:
        raise TypeError(
            f"`axis` must be None, an int or a tuple of ints, and static under jit; "
            f"got {axis!r}."
        ) from None


def as_mask(where: ArrayLike | None, name: str = "where") -> Array | None:
    """`where` as an array. Only booleans pass: 0 means "keep" in an additive mask."""
    if where is None:
        return None
    mask = jnp.asarray(where)
    if mask.dtype != bool:
        raise TypeError(
            f"`{name}` must be boolean, True for the entries to keep; got "
            f"{mask.dtype}. For a mask of ones and zeros, pass `mask != 0`."
        )
    return mask


def check_fits(name: str, array: Array | None, shape: tuple[int, ...]) -> None:
    """Raise unless `array` broadcasts to `shape` without enlarging it."""
    if array is None:
        return
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"`{name}` must broadcast to {shape}; got {array.shape}.")


def as_real(x: ArrayLike, name: str = "logits") -> Array:
    """`x` as an array of real numbers."""
    logits = jnp.asarray(x)
    if jnp.iscomplexobj(logits):
        raise TypeError(f"{name} must be real; got {logits.dtype}.")
    return logits


def as_size(name: str, size: int) -> int:
    """`size` as a positive int."""
    if not isinstance(size, Integral) or size < 1:
        raise ValueError(f"`{name}` must be a positive, static int; got {size!r}.")
    return int(size)


def as_strength(name: str, strength: ArrayLike, most: float = np.inf) -> Array | None:
    """The weight of an extra term in a loss, or None if it is known to be 0."""
    if strength is None or jnp.ndim(strength) != 0:
        raise ValueError(f"`{name}` must be a scalar; got {strength!r}.")
    if isinstance(strength, jax.core.Tracer):  # We can't raise, so spoil the loss.
        traced = strength.astype(result_dtype(strength))
        return nan_where((traced < 0) | (traced > most), traced)
    number = float(np.asarray(strength))
    if not (0 <= number <= most and np.isfinite(number)):
        raise ValueError(f"`{name}` must be from 0 to {most}; got {number}.")
    return jnp.asarray(number) if number else None


def result_dtype(*arrays: Array) -> np.dtype[Any]:
    """The floating dtype that `jax.nn` returns for these arguments."""
    dtype = jnp.result_type(*arrays)
    if jnp.issubdtype(dtype, jnp.floating):
        return dtype
    return working_dtype(dtype)


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype to compute in: float32, unless the data has 64 bits."""
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def hide(x: Array, mask: Array | None, fill: float) -> Array:
    """`x` with `fill` wherever the mask is False."""
    return x if mask is None else jnp.where(mask, x, fill)


def masked_logits(
    x: Array, mask: Array | None, axes: Axes, dtype: np.dtype[Any]
) -> Array:
    """Logits in `dtype` with the same softmax as `x`, and -inf where masked."""
    if not jnp.issubdtype(x.dtype, jnp.integer) or x.dtype.itemsize < 4:
        return hide(x.astype(dtype), mask, -jnp.inf)
    # A float would round large integers, and lose their differences. So subtract first.
    lowest = np.array(jnp.iinfo(x.dtype).min, x.dtype)
    x = x if mask is None else jnp.where(mask, x, lowest)
    gap = x.max(axes, keepdims=True, initial=lowest) - x
    unsigned = gap.astype(f"uint{8 * x.dtype.itemsize}")  # It may have wrapped round.
    return hide(-unsigned.astype(dtype), mask, -jnp.inf)


def nan_where(condition: Array, x: Array) -> Array:
    """`x`, with a NaN value and gradient wherever the condition holds."""
    # A constant NaN would trip `debug_nans` even if it were never selected.
    poison = 0 * jnp.where(condition, jnp.inf, jnp.zeros_like(x))
    # A product, unlike a selection, carries the NaN into the gradient.
    return x * (1 + poison)
