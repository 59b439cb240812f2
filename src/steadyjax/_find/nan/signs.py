"""What can be seen of a fault, to choose its cure by."""

from enum import Flag, auto

from steadyjax._find.nan.bad_entries import NAN, Computed
from steadyjax._find.nan.faults import Fault, operands_of
from steadyjax._find.nan.lineage import is_sum_product_or_cast
from steadyjax._find.trace.primitives import Trait, has

# Besides sums, products and casts, these can be too large away from any pole.
GROWING = {"cosh", "cumprod", "div", "pow", "reduce_prod", "sinh"}
GROWING |= {"exp", "exp2", "exp2m1", "expm1"}


class Sign(Flag):
    ANY = 0
    # Where it came from.
    ARGUMENT = auto()
    CONSTANT = auto()
    OWN_CONSTANT = auto()  # It is first used outside any library.
    COMPUTED = auto()
    PADDING = auto()  # A library's loop stopped before it overwrote this.
    # What the operation did.
    MADE_NAN = auto()
    OF_INFINITY = auto()  # It made NaN of an infinite constant, such as a mask's.
    AT_ZERO = auto()  # An operand is 0.
    NEAR_ZERO = auto()  # Its last operand, such as a denominator, is small.
    OVERFLOW = auto()
    FLOAT16 = auto()
    FLOAT8 = auto()
    # What it is part of.
    SLOPE = auto()  # The derivative of a primitive, where that can be infinite.
    BACKWARD = auto()
    OPTIMISER = auto()
    SOFTMAX = auto()
    # What came next.
    IN_GRADIENT = auto()  # A derivative made it, or was the first to use it.
    TIMES_ZERO = auto()  # It was infinite, and a product made it NaN.
    MAY_BE_MASKED = auto()


def names_of(fault: Fault) -> set[str | None]:
    """Its primitive, or the one whose derivative it is in, and its library function."""
    if fault.culprit is None:
        return set()
    place = fault.culprit.place
    names = {place.slope_of or fault.culprit.name, place.library_function}
    if fault.given:  # A constant may be a library's, and do its harm much later.
        names.add(fault.way[0].place.library_function)
    return names


def signs_of(fault: Fault) -> Sign:
    culprit, given = fault.culprit, fault.given
    if culprit is None:
        return Sign.ANY
    if given and not given.is_constant:
        return Sign.ARGUMENT

    place, dtype = culprit.place, str(fault.entries.bad.dtype)
    operands = operands_of(fault.entries)
    is_nan = fault.entries.kind == NAN
    is_pole = is_nan or 0 in operands
    in_gradient = fault.is_backward or fault.spoils_only_gradient
    later = [step.name for step in fault.way if step.time > culprit.time]
    nan_maker = fault.became_nan.bad.step if fault.became_nan else None
    times_zero = isinstance(nan_maker, Computed) and _multiplies(nan_maker.name)
    seen = {
        Sign.CONSTANT: given,
        Sign.OWN_CONSTANT: given and not place.library_function,
        Sign.COMPUTED: not given,
        Sign.PADDING: fault.is_padding,
        Sign.MADE_NAN: is_nan,
        Sign.OF_INFINITY: given and fault.became_nan,
        Sign.AT_ZERO: 0 in operands,
        Sign.NEAR_ZERO: operands and abs(operands[-1]) < 1e-3,
        Sign.OVERFLOW: not given and not is_pole and _grows(culprit.name),
        Sign.FLOAT16: dtype == "float16",
        Sign.FLOAT8: dtype.startswith("float8"),
        Sign.SLOPE: place.slope_of,
        Sign.BACKWARD: place.is_backward,
        Sign.OPTIMISER: (place.library_function or "").startswith("scale_by_"),
        Sign.SOFTMAX: "exp" in later[:2] and "reduce_sum" in later[:4],
        Sign.IN_GRADIENT: in_gradient,
        Sign.TIMES_ZERO: times_zero,
        Sign.MAY_BE_MASKED: in_gradient or times_zero or later[:1] == ["mul"],
    }
    return Sign(sum(sign.value for sign, is_seen in seen.items() if is_seen))


def _multiplies(name: str) -> bool:
    return has(name, Trait.MULTIPLIES, Trait.PRODUCT)


def _grows(name: str) -> bool:
    return name in GROWING or is_sum_product_or_cast(name)
