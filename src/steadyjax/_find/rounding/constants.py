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
from itertools import product
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steadyjax._find.rounding.formats import FLOAT32, FLOAT64, Formats, available
from steadyjax._find.trace.function import Invocation
from steadyjax._find.trace.internals import JAX_FOLDER, call_site
from steadyjax._find.trace.program import (
    Literal,
    Program,
    equations_in,
    literals_in,
    programs_in,
)
from steadyjax._find.trace.reader import read

# JAX reuses a trace only under the same value of this, so a new one reruns the Python.
TRACE_KEY = jax.make_user_context()


class AsWritten(NamedTuple):
    """For each constant that has lost digits, or would, the one with all of them."""

    numbers: dict[Literal, float]
    arrays: dict[int, np.ndarray]  # By the `id` of the float32 array in the program.


def as_written(program: Program, invocation: Invocation, formats: Formats) -> AsWritten:
    if formats.assumed is not None:
        numbers = (each for each in literals_in(program) if _is_number(each.value))
        return AsWritten(
            {x: float(x.value) for x in numbers if np.isfinite(x.value)}, {}
        )

    with TRACE_KEY(object()), _watching_calls() as (passed, arrays):
        wide = _traced_wide(invocation, formats)
        if wide is None:
            invocation.trace()
    in_wide_trace: dict[_Use, set[float]] = defaultdict(set)
    for use, literal in _numbers_used(wide) if wide else ():
        in_wide_trace[use].add(float(literal.value))

    found = {}
    for use, literal in _numbers_used(program):
        written = _rounded_to(literal.value, in_wide_trace[use])
        # A derivative broadcasts a 0 or a 1 of its own, on behalf of the same line.
        if written is None and use.operation != "broadcast_in_dim":
            written = _rounded_to(literal.value, passed[use.call_site])
        if written is not None and formats.rounds_to(literal.value.dtype) is not None:
            found[literal] = written
    return AsWritten(found, dict(_in_float64(program, list(arrays.values()))))


def _in_float64(program: Program, arrays: list[Any]) -> Iterator[tuple[int, Any]]:
    """Pair each array that it closes over with the one of NumPy's that it came from."""
    for inner in programs_in(program):
        for constant, array in product(inner.constants.values(), arrays):
            if (constant.shape, constant.dtype) == (array.shape, FLOAT32):
                with np.errstate(over="ignore"):
                    if np.array_equal(constant, array.astype(FLOAT32)):
                        yield id(constant), array


class _Use(NamedTuple):
    """It is the same for an operand in any trace of the function."""

    call_site: Any
    operation: str
    position: int


def _numbers_used(program: Program) -> Iterator[tuple[_Use, Literal]]:
    for equation in equations_in(program):
        for position, atom in enumerate(equation.inputs):
            if isinstance(atom, Literal) and _is_number(atom.value):
                site = call_site(equation.place.origin.traceback)
                yield _Use(site, equation.name, position), atom


def _rounded_to(value: np.ndarray, numbers: set[float]) -> float | None:
    """The number that was rounded to this value, if it differs and is certain."""
    with np.errstate(over="ignore"):
        matches = [n for n in numbers if np.asarray(n).astype(value.dtype) == value]
    return matches[0] if len(matches) == 1 and matches[0] != float(value) else None


@contextmanager
def _watching_calls() -> Iterator[tuple[dict[Any, set[float]], dict[int, Any]]]:
    """Record the numbers that each `call_site` passes to JAX, and NumPy's float64s."""
    passed: dict[Any, set[float]] = defaultdict(set)
    arrays: dict[int, Any] = {}

    def record(frame: FrameType, event: str, _: Any) -> None:
        caller = frame.f_back
        if event != "call" or caller is None or _is_jax(caller) or not _is_jax(frame):
            return
        for argument in frame.f_locals.values():
            values = argument if isinstance(argument, tuple) else (argument,)
            numbers = [float(x) for x in values if type(x) in (int, float)]
            passed[id(caller.f_code), caller.f_lasti].update(numbers)
            for x in values:
                if type(x) is np.ndarray and x.dtype == FLOAT64:
                    arrays[id(x)] = x

    if sys.getprofile() is not None:  # The user's profiler couldn't be put back.
        yield passed, arrays
        return
    sys.setprofile(record)
    try:
        yield passed, arrays
    finally:
        sys.setprofile(None)


def _is_jax(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(JAX_FOLDER)


def _traced_wide(invocation: Invocation, formats: Formats) -> Program | None:
    def widened(array: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(array)
        sharding = getattr(array, "sharding", None)
        dtype = formats.widen(kind.dtype)
        return jax.ShapeDtypeStruct(kind.shape, dtype, sharding=sharding)

    try:
        with available(formats.wide), warnings.catch_warnings(action="ignore"):
            return read(invocation.trace(traced_as=widened).jaxpr)
    except Exception:  # The function may refuse other dtypes, with any error.
        return None


def _is_number(value: np.ndarray) -> bool:
    return value.ndim == 0 and bool(jnp.issubdtype(value.dtype, jnp.floating))
