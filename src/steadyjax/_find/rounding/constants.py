"""Recovering the constants that tracing rounds, as it does 0.999 to 1 in bfloat16.

A jaxpr keeps only the rounded number. So we trace the function again on wide arguments,
and look there for the same operation. That doesn't help where the code names its own
dtype, so meanwhile we also watch which numbers each line passes to JAX.
"""

import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from steadyjax._find import jaxprs
from steadyjax._find.function import Invocation
from steadyjax._find.origins import JAX_FOLDER, call_site
from steadyjax._find.program import Equation, Literal, Program, programs_in
from steadyjax._find.rounding.formats import Formats, available

# JAX reuses a trace only under the same value of this, so a new one reruns the Python.
TRACE_KEY = jax.make_user_context()


class Constants:
    def __init__(self, invocation: Invocation, formats: Formats) -> None:
        with TRACE_KEY(object()), _watching_calls() as self.passed:
            wide = _wide_program(invocation, formats)
            if wide is None:
                invocation.trace()

        self.in_wide_trace: dict[Any, set[float]] = defaultdict(set)
        for program in programs_in(wide) if wide else ():
            for equation in program.equations:
                for position, atom in enumerate(equation.inputs):
                    if isinstance(atom, Literal) and _is_number(atom.value):
                        key = _key(equation, position)
                        self.in_wide_trace[key].add(float(atom.value))

    def as_written(self, equation: Equation, position: int, value: Any) -> float | None:
        """The number that was rounded to this operand, if it differs and is certain."""
        if not _is_number(value):
            return None
        written = _rounded_to(value, self.in_wide_trace[_key(equation, position)])
        # A derivative broadcasts a 0 or a 1 of its own, on behalf of the same line.
        if written is None and equation.name != "broadcast_in_dim":
            return _rounded_to(value, self.passed[call_site(equation.origin)])
        return written


def _rounded_to(value: np.ndarray, numbers: set[float]) -> float | None:
    with np.errstate(over="ignore"):
        matches = [n for n in numbers if np.asarray(n).astype(value.dtype) == value]
    return matches[0] if len(matches) == 1 and matches[0] != float(value) else None


@contextmanager
def _watching_calls() -> Iterator[dict[Any, set[float]]]:
    """Record the Python numbers that each `call_site` passes to JAX."""
    passed: dict[Any, set[float]] = defaultdict(set)

    def record(frame: FrameType, event: str, _: Any) -> None:
        caller = frame.f_back
        if event != "call" or caller is None or _is_jax(caller) or not _is_jax(frame):
            return
        for argument in frame.f_locals.values():
            values = argument if isinstance(argument, tuple) else (argument,)
            numbers = [float(x) for x in values if type(x) in (int, float)]
            passed[id(caller.f_code), caller.f_lasti].update(numbers)

    if sys.getprofile() is not None:  # The user's profiler couldn't be put back.
        yield passed
        return
    sys.setprofile(record)
    try:
        yield passed
    finally:
        sys.setprofile(None)


def _is_jax(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(JAX_FOLDER)


def _wide_program(invocation: Invocation, formats: Formats) -> Program | None:
    def widened(array: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(array)
        sharding = getattr(array, "sharding", None)
        dtype = formats.widen(kind.dtype)
        return jax.ShapeDtypeStruct(kind.shape, dtype, sharding=sharding)

    try:
        with available(formats.wide), warnings.catch_warnings(action="ignore"):
            return jaxprs.read(invocation.trace(traced_as=widened).jaxpr)
    except Exception:  # The function may refuse other dtypes, with any error.
        return None


def _key(equation: Equation, position: int) -> Any:
    return call_site(equation.origin), equation.name, position


def _is_number(value: np.ndarray) -> bool:
    return value.ndim == 0 and bool(jnp.issubdtype(value.dtype, jnp.floating))
