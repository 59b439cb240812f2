"""Convolutions in the one layout for which XLA has a quick kernel on a CPU.

XLA transposes to that layout by itself, but not inside a loop or a branch, where the
twin has most of its work (https://github.com/jax-ml/jax/issues/12868). A convolution's
gradient has another layout even if the model doesn't.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from steadyjax._find.program import Operation, Widening


def with_channels_last(op: Operation) -> Operation:
    """The same convolution, which takes and gives arrays in its own layout."""
    apply = partial(_convolve, **op.params)

    def widened(widening: Widening) -> Callable[..., list[Any]]:
        return partial(
            apply,
            precision=lax.Precision.HIGHEST,
            preferred_element_type=widening.dtype(op.result_types[0].dtype),
        )

    return replace(op, apply=apply, widened=widened)


def _convolve(
    images: Any, kernel: Any, dimension_numbers: lax.ConvDimensionNumbers, **params: Any
) -> list[Any]:
    batch, channels, *space = dimension_numbers.lhs_spec
    images = lax.transpose(images, (batch, *space, channels))
    outputs, inputs, *window = dimension_numbers.rhs_spec
    kernel = lax.transpose(kernel, (*window, inputs, outputs))

    last = images.ndim - 1
    channels_last = (0, last, *range(1, last))
    window_first = (last, last - 1, *range(last - 1))
    layout = lax.ConvDimensionNumbers(channels_last, window_first, channels_last)
    result = lax.conv_general_dilated(
        images, kernel, dimension_numbers=layout, **params
    )

    batch, channels, *space = dimension_numbers.out_spec
    return [lax.transpose(result, np.argsort([batch, *space, channels]).tolist())]
