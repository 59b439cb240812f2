"""linear_cross_entropy: its arguments, and the loss that it makes of each row."""

import math
from functools import partial
from numbers import Real
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from steadyjax._inputs import (
    as_real,
    as_size,
    as_strength,
    hide,
    result_dtype,
    working_dtype,
)
from steadyjax._sharding import on_mesh_of, sharded_like, varying_alike
from steadyjax._softmax.labels import class_indices, nan_if_out_of_range, smoothed
from steadyjax._tiled.blocks import Blocks
from steadyjax._tiled.classwise import Layer, Plan, RowLosses, row_losses
from steadyjax._tiled.products import Products

REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: ArrayLike = 0.0,
    label_smoothing: ArrayLike = 0.0,
    ignore_index: int | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    chunk_size: int = 128,
) -> Array:
    """Compute the cross-entropy of ``hidden @ weights``, without holding the logits.

    It takes a block of classes at a time, for all the examples, and computes each
    block's logits again in the backward pass. Each example is treated as
    :func:`cross_entropy` would treat it. Chapter 14 explains the method.

    Args:
        hidden: Shape ``(..., features)``. Its leading axes may be sharded.
        weights: Shape ``(features, classes)``. If the classes are sharded, every device
            gathers them, so use :func:`cross_entropy` on sharded logits instead.
        labels: Class indices, with the shape of ``hidden`` less its last axis.
        bias: Shape ``(classes,)``, added to the logits. Give a class ``-inf`` to rule
            it out, as for a padded vocabulary. A label on such a class has loss
            ``+inf``, and the gradient of a very low logit.
        softcap: A static number. Each logit becomes ``softcap * tanh(logit /
            softcap)``, after the bias is added. A logit of ``-inf`` stays ``-inf``.
        z_loss: Add this times the square of each example's logsumexp to its loss.
        label_smoothing: Spread this share of each label evenly over the classes whose
            logit is not ``-inf``.
        ignore_index: A class index that marks padding. Such an example has loss 0 and
            is left out of the mean, whatever its row of ``hidden`` holds.
        reduction: ``"mean"``, ``"sum"``, or ``"none"`` for each example's loss. Over
            microbatches, add up sums and then divide by the number of real labels.
        chunk_size: Hold at most as many logits at a time as this many examples have,
            or as ``hidden`` has entries if that is more. A block never has more than
            ``8 * chunk_size`` classes.

    Returns:
        The loss in at least float32. The mean is 0 if no example counts.

    Raises:
        TypeError: If an input is complex or the labels are not integers.
        ValueError: If the shapes disagree, a setting makes no sense, or a label is out
            of range. A traced label or setting gives NaN instead.

    Example:
        >>> import jax.numpy as jnp
        >>> from steadyjax import linear_cross_entropy
        >>> hidden, weights = jnp.ones((3, 8)), jnp.zeros((8, 1000))
        >>> labels = jnp.array([7, 999, -100])
        >>> loss = linear_cross_entropy(hidden, weights, labels, ignore_index=-100)
        >>> print(f"{loss:.4f}")
        6.9078
    """
    layer = Layer(
        hidden=as_real(hidden, "hidden"),
        weights=as_real(weights, "weights"),
        bias=None if bias is None else as_real(bias, "bias"),
    )
    _check_shapes(layer)
    if reduction not in REDUCTIONS:
        raise ValueError(f"`reduction` must be one of {REDUCTIONS}; got {reduction!r}.")
    if softcap is not None and not (
        isinstance(softcap, Real) and 0 < softcap < math.inf
    ):
        raise ValueError(
            f"`softcap` must be a positive, static number; got {softcap!r}."
        )
    classes = layer.weights.shape[1]
    indices, counted = class_indices(
        labels, (*layer.hidden.shape[:-1], classes), ignore_index
    )
    smoothing = as_strength("label_smoothing", label_smoothing, most=1)
    plan = Plan(
        classes=Blocks.of(classes, _block_size(chunk_size, indices.size, layer)),
        products=Products.of(_common_dtype(layer)),
        softcap=None if softcap is None else float(softcap),
        is_smoothed=smoothing is not None,
    )
    z_strength = as_strength("z_loss", z_loss)
    with on_mesh_of(layer):
        loss: Array = _loss(
            layer, indices, counted, smoothing, z_strength, plan, reduction
        )
    return loss


def _check_shapes(layer: Layer) -> None:
    hidden, weights = layer.hidden.shape, layer.weights.shape
    if not hidden or len(weights) != 2 or hidden[-1] != weights[0] or weights[1] == 0:
        raise ValueError(
            "expected hidden of shape (..., features) and weights of shape "
            f"(features, classes); got {hidden} and {weights}."
        )
    if layer.bias is not None and layer.bias.shape != weights[1:]:
        raise ValueError(
            f"`bias` must have shape {weights[1:]}; got {layer.bias.shape}."
        )


def _block_size(chunk_size: int, examples: int, layer: Layer) -> int:
    chunk_size = as_size("chunk_size", chunk_size)
    features, classes = layer.weights.shape
    affordable = chunk_size * classes // max(examples, 1)
    # Each block goes over all of `hidden`, so a narrower one would save little memory
    # and cost much time.
    return min(max(affordable, features, 1), 8 * chunk_size)


def _common_dtype(layer: Layer) -> jnp.dtype:
    """Narrow only if the hidden states and the weights are narrow in the same way."""
    hidden, weights = result_dtype(layer.hidden), result_dtype(layer.weights)
    if hidden == weights:
        return hidden
    return max(working_dtype(hidden), working_dtype(weights))


@partial(jax.jit, static_argnames=("plan", "reduction"))
def _loss(
    layer: Layer,
    indices: Array,
    counted: Array | None,
    smoothing: Array | None,
    z_loss: Array | None,
    plan: Plan,
    reduction: str,
) -> Array:
    layer = jax.tree.map(plan.products.as_float, layer)
    inputs = varying_alike(layer, indices, counted)
    model = jnp.zeros_like(layer.hidden, bool).any(-1)  # One entry for each example.
    rows: RowLosses = sharded_like(model, partial(row_losses, plan=plan), *inputs)

    losses = smoothed(rows.label, rows.uniform, smoothing)
    if z_loss is not None:
        losses += z_loss.astype(losses.dtype) * rows.logsumexp**2
    losses = nan_if_out_of_range(losses, hide(indices, counted, 0), plan.classes.length)
    losses = hide(losses, counted, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    count = indices.size if counted is None else counted.sum()
    return losses.sum() / jnp.maximum(count, 1).astype(losses.dtype)
