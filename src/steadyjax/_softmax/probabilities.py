"""softmax and log_softmax."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from steadyjax._inputs import (
    Axes,
    Axis,
    as_mask,
    as_real,
    hide,
    masked_logits,
    reduction_axes,
    result_dtype,
    working_dtype,
)
from steadyjax._softmax.shift import log_total, repair, shifted, subtract_max


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    r"""Turn logits into probabilities, :math:`e^{x_i} / \sum_j e^{x_j}`.

    A drop-in for ``jax.nn.softmax``. It also takes integers and rows with nothing in
    them, and keeps the small gradient of a probability that rounds to 1.

    Args:
        x: Real logits.
        axis: The axis or axes to normalise over; ``None`` for all.
        where: Boolean mask that broadcasts with ``x``. Where it is False the
            probability is 0, and the logit affects no value or gradient.

    Returns:
        Probabilities, in the dtype of ``x`` if that is a float.

    Raises:
        TypeError: If ``x`` is complex or ``where`` is not boolean.
        ValueError: If an axis is out of range or the shapes do not broadcast.

    Example:
        >>> import jax.numpy as jnp
        >>> from steadyjax import softmax
        >>> print(softmax(jnp.array([[-200.0, -200.0], [-jnp.inf, -jnp.inf]])))
        [[0.5 0.5]
         [0.  0. ]]
    """
    x, mask = as_real(x), as_mask(where)
    return _masked(probabilities, 0.0, reduction_axes(axis, x, mask), x, mask)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    r"""Turn logits into log-probabilities, :math:`x_i - \log \sum_j e^{x_j}`.

    A drop-in for ``jax.nn.log_softmax``. It also takes integers and rows with nothing
    in them, and rounds neither a confident prediction's loss nor its gradient to 0.

    Args:
        x: Real logits.
        axis: The axis or axes to normalise over; ``None`` for all.
        where: Boolean mask that broadcasts with ``x``. Where it is False the result
            is ``-inf``, and the logit affects no value or gradient.

    Returns:
        Log-probabilities, in the dtype of ``x`` if that is a float.

    Raises:
        TypeError: If ``x`` is complex or ``where`` is not boolean.
        ValueError: If an axis is out of range or the shapes do not broadcast.

    Example:
        >>> import jax.numpy as jnp
        >>> from steadyjax import log_softmax
        >>> print(f"{log_softmax(jnp.array([20.0, 0.0]))[0]:.4e}")
        -2.0612e-09
    """
    x, mask = as_real(x), as_mask(where)
    return _masked(_log_probabilities, -jnp.inf, reduction_axes(axis, x, mask), x, mask)


def _apply_masked(
    normalise: Callable[[Array, Axes], Array],
    fill: float,
    axes: Axes,
    x: Array,
    mask: Array | None,
) -> Array:
    """Mask and widen `x`, normalise it, and round the result once."""
    dtype = result_dtype(x)
    logits = masked_logits(x, mask, axes, working_dtype(dtype))
    return hide(normalise(logits, axes), mask, fill).astype(dtype)


_masked: Callable[..., Array] = jax.jit(_apply_masked, static_argnums=(0, 1, 2))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def probabilities(x: Array, axes: Axes) -> Array:
    """The softmax of masked, widened logits."""
    row = subtract_max(x, axes)
    return row.terms / repair(row.total, row.total, empty=1)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_probabilities(x: Array, axes: Axes) -> Array:
    row = subtract_max(x, axes)
    return shifted(x, row.shift, repair(log_total(row, axes), row.total, empty=0))


@probabilities.defjvp
def _probabilities_jvp(
    axes: Axes, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    p = probabilities(primals[0], axes)
    return p, p * _centre(tangents[0], p, axes)


@_log_probabilities.defjvp
def _log_probabilities_jvp(
    axes: Axes, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    p = probabilities(primals[0], axes)
    empty = p.sum(axes, keepdims=True) == 0
    tangent = jnp.where(empty, 0, _centre(tangents[0], p, axes))
    return _log_probabilities(primals[0], axes), tangent


def _centre(tangent: Array, p: Array, axes: Axes) -> Array:
    """`tangent` minus its mean under `p`: the tangent of log_softmax."""
    # For an entry with p near 1 this difference would cancel to nothing. Any shift
    # of the tangent is allowed, so measure it from that entry, where there is one.
    dominant = p > 0.75
    origin = jnp.where(dominant, tangent, 0).sum(axes, keepdims=True)
    tangent = jnp.where(dominant, 0, tangent - origin)
    return tangent - (p * tangent).sum(axes, keepdims=True)
