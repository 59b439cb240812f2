"""The usual cure for each kind of rounding that the book teaches."""

from steadyjax import _chapters as book
from steadyjax._find.cure import Cure
from steadyjax._find.rounding.formats import LOST_DIGITS, OVERFLOW, UNDERFLOW, bits
from steadyjax._find.rounding.operations import PRODUCTS
from steadyjax._find.rounding.spots import INTEGER_CAST, NOISE, Spot

SAMPLING = Cure(
    "Draw in float32. For categorical, cast the logits to float32 first.", book.SAMPLING
)
PRECISION = Cure('Ask for precision="highest" in this product.', book.MATMUL_PRECISION)
LOGS = Cure("Work with the logs of these numbers.", book.ADDING_LOGS)
REARRANGE = Cure(
    "Rearrange the formula so that it doesn't subtract nearly equal numbers, add small "
    "ones to a large one, or take the sine of a large angle. Common cures are to "
    "subtract the mean first, or to use log1p, expm1 or log_sigmoid.",
    book.ROUNDING_OR_BUG,
)
LOSS_SCALE = Cure("Scale the loss, or use bfloat16.", book.DYNAMIC_SCALING)
LOOKUP = Cure(
    "The gradient of a lookup is a running sum. Look up in float32, and then cast.",
    book.EMBEDDING_GRADIENTS,
)
SQUARES = Cure(
    "Cast to float32 before you multiply, and back once the value is small again.",
    book.SQUARES,
)
LOSS = Cure("Cast the logits to float32 first.", book.THE_LOSS)
PRODUCT = Cure(
    "Keep this product's result in float32, and if need be its operands too.",
    book.OUTPUT_LAYER,
)
POSITIONS = Cure(
    "Keep positions, and what you compute from them, in float32.", book.ROTARY_ANGLES
)
TOTAL = Cure(
    "Keep this sum in float32. If it is carried from step to step, as weights and "
    "averages are, store it in float32 too.",
    book.RUNNING_SUMS,
)
CAST = Cure(
    "Keep this value in float32: drop the cast, or make it later. If it is a weight or "
    "an optimiser's state, store it in float32.",
    book.RANGE,
)
REDUCTION = Cure(
    "This function casts its result to the dtype of its input. Give it float32.",
    book.RANGE,
)
CONSTANT = Cure(
    "A Python number takes the dtype of the array that it meets. Keep that array in "
    "float32.",
    book.RANGE,
)
UNCAST = Cure("Leave this out of the cast, and use it in float32.", book.RANGE)
WIDEN = Cure("Compute this line in float32.", book.RANGE)

MULTIPLICATIONS = {"mul", "square", "integer_pow"}
# These work in float32, with casts of their own.
REDUCTIONS = {"sum", "prod", "mean", "var", "std", "norm"}
SUMS = {
    "add",
    "sub",
    "add_any",
    "psum",
    "cumsum",
    "reduce",
    "reduce_sum",
    "scatter-add",
}


def for_spot(spot: Spot, way: int) -> list[str]:
    return _cure(spot, way).lines()


def _cure(spot: Spot, way: int) -> Cure:
    if spot.drops_bits and spot.operation in PRODUCTS:
        return PRECISION
    if bits(spot.dtype) >= 32:
        return REARRANGE if way == LOST_DIGITS else LOGS
    if spot.operation == NOISE:
        return SAMPLING
    if spot.backward and way == UNDERFLOW:
        return LOSS_SCALE
    if spot.operation in PRODUCTS and way == LOST_DIGITS:
        return PRODUCT
    if spot.operand is not None:
        return UNCAST if isinstance(spot.operand, str) else CONSTANT
    if spot.backward and spot.operation == "scatter-add":
        return LOOKUP
    if any(word in (spot.library_function or "") for word in ("softmax", "logsumexp")):
        return LOSS
    if spot.operation in MULTIPLICATIONS and way == OVERFLOW:
        return SQUARES
    if spot.operation in ("iota", INTEGER_CAST):
        return POSITIONS
    if spot.operation == "convert_element_type":
        function = (spot.library_function or "").lstrip("_")
        return REDUCTION if function in REDUCTIONS and not spot.backward else CAST
    return TOTAL if spot.operation in SUMS else WIDEN
