"""How to run each operation in a wide dtype, and where it would have rounded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find.rounding.formats import FLOAT32, Formats, bits
from steadyjax._find.rounding.sites import INTEGER_CAST, NOISE, Site, site_at
from steadyjax._find.trace import internals
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.evaluator import Evaluator
from steadyjax._find.trace.hooks import arrays_of
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Literal, Operation, Value
from steadyjax._find.trace.reader import read

HIGHEST = (lax.Precision.HIGHEST,) * 2
Apply = Callable[..., list[Any]]


class Rule(NamedTuple):
    apply: Apply  # It takes and gives wide arrays.
    sites: dict[int, Site]  # For the index of each result that rounds.


def rule(op: Operation, formats: Formats, is_in_a_draw: bool = False) -> Rule:
    if op.is_opaque or has(op.name, Trait.BITWISE):
        return Rule(partial(_unwidened, op, formats), {})
    sites = {} if _is_exact(op) else _sites(op, formats, is_in_a_draw)
    if op.name == "reduce_precision":
        return Rule(lambda x: [x], sites)
    params = {key: _wide_param(key, op.params[key], formats) for key in op.params}
    apply = internals.applier(op.primitive, params)
    if op.name == "eig":
        return Rule(partial(_in_the_same_order, op, formats, apply), sites)
    return Rule(apply, sites)


def _in_the_same_order(
    eig: Operation, formats: Formats, apply: Apply, matrix: Any
) -> list[Any]:
    """Another dtype may give the eigenvalues in another order."""
    narrow = in_narrow_dtypes(eig, formats, matrix)[0]
    values, *vectors = apply(matrix)
    order = abs(narrow[..., :, None] - values[..., None, :]).argmin(-1)
    columns = (jnp.take_along_axis(x, order[..., None, :], -1) for x in vectors)
    return [jnp.take_along_axis(values, order, -1), *columns]


def in_narrow_dtypes(op: Operation, formats: Formats, *operands: Any) -> list[Any]:
    """Run the user's very operation, and widen what it gives."""
    pairs = zip(operands, op.operand_types, strict=True)
    results = op.apply(*(_cast(x, kind.dtype) for x, kind in pairs))
    return [_cast(x, formats.widen(x.dtype)) for x in results]


def _unwidened(op: Operation, formats: Formats, *operands: Any) -> list[Any]:
    """For one that takes only its own dtypes, in the reference too.

    If an operand overflowed there as it does in the real run, the two would agree.
    """
    dtypes = [kind.dtype for kind in op.operand_types]
    return in_narrow_dtypes(op, formats, *map(_kept_in_range, operands, dtypes))


def _kept_in_range(x: Any, dtype: Any) -> Any:
    if x.dtype == dtype or not jnp.issubdtype(dtype, jnp.floating):
        return x
    largest = float(jnp.finfo(dtype).max)
    return jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x)


def _cast(x: Any, dtype: Any) -> Any:
    # A key can't be cast at all.
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


def _wide_param(key: str, value: Any, formats: Formats) -> Any:
    if key == "precision":
        return HIGHEST
    if key in internals.DTYPE_PARAMS and value is not None:
        return formats.widen(value)
    return (
        _WideCombiner(formats).retraced(value) if internals.is_jaxpr(value) else value
    )


@dataclass(frozen=True)
class _WideCombiner(Evaluator[None]):
    """For the function that a scatter or a reduction holds. It has no sites."""

    formats: Formats

    def retraced(self, jaxpr: Any) -> Any:
        program = read(jaxpr)
        kinds = internals.input_types(jaxpr)
        scalars = [np.zeros((), self.formats.widen(kind.dtype)) for kind in kinds]

        def combine(*operands: Any) -> list[Any]:
            values = list(map(Value, operands))
            return arrays_of(self.run(program, values, is_traced=True))

        return internals.in_form_of(jaxpr, jax.make_jaxpr(combine)(*scalars))

    def literal(self, literal: Literal) -> Value[None]:
        return Value(literal.value.astype(self.formats.widen(literal.value.dtype)))

    def operation(
        self, op: Operation, inputs: list[Value[None]], context: Context
    ) -> list[Value[None]]:
        return list(map(Value, rule(op, self.formats).apply(*arrays_of(inputs))))


def _sites(op: Operation, formats: Formats, is_in_a_draw: bool) -> dict[int, Site]:
    is_running, drops_bits = _is_running(op, formats), _drops_bits(op)
    name = NOISE if is_in_a_draw else _name(op)
    sites = {}
    for index, kind in enumerate(op.result_types):
        dtype = formats.rounds_to(kind.dtype)
        if dtype is None and not drops_bits:
            continue
        site = site_at(op.place, name, kind.dtype if dtype is None else dtype)
        if not (formats.assumed is not None and _is_sum_in_a_mean(site)):
            sites[index] = site._replace(is_running=is_running, drops_bits=drops_bits)
    return sites


def _name(op: Operation) -> str:
    is_cast = op.name == "convert_element_type"
    if is_cast and jnp.issubdtype(op.operand_types[0].dtype, jnp.integer):
        return INTEGER_CAST
    return op.name


def _is_sum_in_a_mean(site: Site) -> bool:
    """In half precision, JAX would keep this in float32 until it has divided."""
    function = (site.library_function or "").lstrip("_")
    return site.operation == "reduce_sum" and function in ("mean", "var", "std")


def _is_exact(op: Operation) -> bool:
    """Whether it would lose nothing, given narrow operands."""
    if op.name == "convert_element_type":
        return op.operand_types[0].dtype in (jnp.bool, op.params["new_dtype"])
    if op.name == "reduce_precision":  # `checkpoint` adds ones that keep every bit.
        own = jnp.finfo(op.operand_types[0].dtype)
        keeps_digits = op.params["mantissa_bits"] >= own.nmant
        return bool(keeps_digits and op.params["exponent_bits"] >= own.nexp)
    if op.name == "scatter":  # It holds a function if it comes from `at[].apply`.
        return not any(map(internals.is_jaxpr, op.params.values()))
    return has(op.name, Trait.EXACT)


def _drops_bits(op: Operation) -> bool:
    """Whether it may use fewer bits than its dtype has."""
    if not (has(op.name, Trait.PRODUCT) and op.operand_types[0].dtype == FLOAT32):
        return op.name == "reduce_precision"
    precision = op.params["precision"]
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return True
    # A GPU or a TPU narrows a float32 product, unless it is asked not to.
    return precision != HIGHEST and jax.default_backend() != "cpu"


def _is_running(op: Operation, formats: Formats) -> bool:
    """Whether it may round at each of many steps, and not just once at the end."""
    dtype = op.result_types[0].dtype
    if formats.rounds_to(dtype) is None or formats.assumed is not None:
        return False
    if op.name == "integer_pow":
        return bool(abs(op.params["y"]) > 2)
    if op.name == "select_and_scatter_add":  # It adds only where windows overlap.
        return False
    if has(op.name, Trait.PRODUCT):  # One in half precision is added up in float32.
        return bits(dtype) >= 32
    return has(op.name, Trait.RUNNING)
