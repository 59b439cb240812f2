"""Not running an operation whose result can only be all NaN.

After a fault that is most of a backward pass, and each would have to be compiled.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from steadyjax._find.nan.bad_entries import NAN
from steadyjax._find.nan.marks import Marked, Marks, marks_of
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Equation, Operation

# Some 8-bit and 4-bit floats have no NaN, and a complex number may be half NaN.
DTYPES = tuple(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))


def all_nan_results(op: Operation, inputs: Sequence[Marked]) -> list[Any] | None:
    """The results, as views that take no memory, or None if it has to be run."""
    if not is_spoiled(op, list(map(marks_of, inputs))):
        return None
    if not all(kind.dtype in DTYPES for kind in op.result_types):
        return None
    return [
        np.broadcast_to(np.array(np.nan, kind.dtype), kind.shape)
        for kind in op.result_types
    ]


def is_spoiled(equation: Equation, operands: Sequence[Marks]) -> bool:
    """Whether every entry of its results reads a NaN, and keeps it."""
    return has(equation.name, Trait.KEEPS_NAN) and any(
        bad and bad.dtype in DTYPES and (bad.kinds == NAN).all() for bad, *_ in operands
    )
