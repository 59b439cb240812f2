"""One operation of the wide twin."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from steadyjax._find.program import Collective, Operation, Widening
from steadyjax._find.rounding import convolutions, devices, operations
from steadyjax._find.rounding.formats import FLOAT32, Formats, bits
from steadyjax._find.rounding.spots import INTEGER_CAST, NOISE, Spot, spot_at
from steadyjax._find.rounding.switchboard import Switchboard, Transposed, Value
from steadyjax._find.source import Place


def operation(
    op: Operation,
    inputs: list[Value],
    place: Place,
    board: Switchboard,
    widening: Widening,
) -> list[Value]:
    board.progress.tick()
    if op.name == "conv_general_dilated" and jax.default_backend() == "cpu":
        op = convolutions.with_channels_last(op)
    assert op.widened is not None
    dtypes = [result.dtype for result in op.result_types]
    if op.name in operations.MOVES:
        moved, *indices = inputs
        results = op.widened(widening)(moved.array, *(i.array for i in indices))
        transposed = None
        if op.name == "transpose":
            transposed = Transposed(moved.array, op.params["permutation"])
        return [Value(x, moved.dtype, moved.uncast, place, transposed) for x in results]

    if operations.is_plain_product(op, board.formats):
        exact = board.applied(op.widened(widening), inputs, place, op.name)
        results = _switched_results(op, [], exact, place, board)
        return [Value(x, dtype) for x, dtype in zip(results, dtypes, strict=True)]

    operands = [board.used(value, place, op.name) for value in inputs]
    if operations.is_opaque(op) or op.name in operations.BITWISE:
        results = _in_narrow_dtypes(op, operands, board.formats)
        if board.key is not None and bits(dtypes[0]) < 32:
            results = [_with_more_noise(results[0], dtypes[0], place, board)]
    else:
        is_rounding = op.name == "reduce_precision"
        results = operands if is_rounding else op.widened(widening)(*operands)
        if not operations.is_exact(op):
            results = _switched_results(op, operands, results, place, board)
    return [Value(x, dtype) for x, dtype in zip(results, dtypes, strict=True)]


def collective(
    op: Collective, inputs: list[Value], place: Place, board: Switchboard
) -> list[Value]:
    if op.name == "axis_index":
        return [Value(devices.index(op.axes), jnp.dtype(jnp.int32))]

    def result(value: Value) -> Value:
        x = board.used(value, place, op.name)
        exact = devices.exchange(op, x)
        dtype = board.formats.rounds_to(value.dtype)
        if dtype is None or op.name not in ("psum", "reduce_scatter"):
            return Value(exact, value.dtype)

        def rough() -> Any:
            return devices.exchange(op, x.astype(dtype)).astype(x.dtype)

        spot = spot_at(place, op.name, dtype)._replace(is_running=True)
        return Value(board.round(spot, exact, rough), value.dtype)

    return list(map(result, inputs))


def _switched_results(
    op: Operation,
    operands: list[Any],
    exact: list[Any],
    place: Place,
    board: Switchboard,
) -> list[Any]:
    formats = board.formats
    is_running = operations.is_running(op, formats)
    drops_bits = operations.drops_bits(op)
    name = _name(op) if board.key is None else NOISE

    def rough(index: int) -> Any:
        return _in_narrow_dtypes(op, operands, formats)[index]

    results = list(exact)
    for index, result_type in enumerate(op.result_types):
        dtype = formats.rounds_to(result_type.dtype)
        if dtype is None and not drops_bits:
            continue
        spot = spot_at(place, name, result_type.dtype if dtype is None else dtype)
        if is_running or drops_bits:
            spot = spot._replace(is_running=is_running, drops_bits=drops_bits)
            results[index] = board.round(spot, exact[index], partial(rough, index))
        elif not (formats.assumed is not None and _is_sum_in_a_mean(spot)):
            results[index] = board.round(spot, exact[index])
    return results


def _name(op: Operation) -> str:
    is_cast = op.name == "convert_element_type"
    if is_cast and jnp.issubdtype(op.operand_dtypes[0], jnp.integer):
        return INTEGER_CAST
    return op.name


def _is_sum_in_a_mean(spot: Spot) -> bool:
    """In half precision, JAX would keep this in float32 until it has divided."""
    function = (spot.library_function or "").lstrip("_")
    return spot.operation == "reduce_sum" and function in ("mean", "var", "std")


def _in_narrow_dtypes(
    op: Operation, operands: list[Any], formats: Formats
) -> list[Any]:
    """Run the user's very operation, and widen what it gives."""
    dtypes = op.operand_dtypes
    narrow = [_cast(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    return [_cast(x, formats.widen(x.dtype)) for x in op.apply(*narrow)]


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)  # A key can't be cast at all.


def _with_more_noise(draw: Any, dtype: Any, place: Place, board: Switchboard) -> Any:
    """Fill in the low bits of a draw from [1, 2), as a wider draw would have them."""
    seed = jax.random.key_data(board.key).sum(dtype=jnp.uint32)
    low_bits = jax.random.uniform(jax.random.key(seed), draw.shape, FLOAT32)
    # The largest draw must stay below 2.
    exact = jnp.minimum(draw + float(jnp.finfo(dtype).eps) * low_bits, 2 - 2.0**-23)
    return board.round(spot_at(place, NOISE, dtype), exact, lambda: draw)
