"""Which operations make something finite of a bad value, and when that is a fault.

It always is for a NaN. An infinity is an ordinary number to a comparison or a sigmoid,
so one counts only where it is known to give a wrong answer or to hide one.
"""

import jax.numpy as jnp
import numpy as np

from steadyjax._find.nan.bad_entries import (
    INFINITE,
    NAN,
    PLUS_INF,
    BadEntries,
    Decided,
    Entries,
    Mask,
)
from steadyjax._find.nan.lineage import Lineage, Stage
from steadyjax._find.nan.marks import Applied
from steadyjax._find.trace.function import is_inexact
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Equation, Literal, Operation

INEQUALITIES = {"lt", "le", "gt", "ge"}
CLIPS = {"clamp", "max", "min", "sign"}
DIVISIONS = {"div", "rsqrt"}
# On a CPU, some versions of XLA pass over a NaN in a long row.
EXTREMES = {"reduce_max", "reduce_min"}


def can_swallow_nan(equation: Equation) -> bool:
    """Whether a NaN may go in, change the results, and not come out."""
    return _takes_floats(equation) and (
        not any(map(_is_float, equation.result_types))
        or equation.name in EXTREMES
        or orders(equation)
        or (isinstance(equation, Operation) and equation.is_opaque)
    )


def can_swallow_infinity(equation: Equation) -> bool:
    if equation.name in CLIPS and equation.place.is_differentiated:
        return False
    names = INEQUALITIES | CLIPS | DIVISIONS | {"argmax"}
    is_one = equation.name in names or _casts_to_integer(equation)
    return is_one and _takes_floats(equation)


def looked_for(equation: Equation) -> tuple[int, ...]:
    """The kinds of bad value that it tests for: none if it isn't such a test."""
    name, inputs = equation.name, equation.inputs
    if name == "is_finite":
        return NAN, *INFINITE
    if not (has(name, Trait.DECIDES) and len(inputs) == 2):
        return ()
    if inputs[0] is inputs[1]:
        return (NAN,)
    if not any(isinstance(x, Literal) and np.isinf(x.value).all() for x in inputs):
        return ()
    return (NAN, *INFINITE) if name in INEQUALITIES else INFINITE


def orders(equation: Equation) -> bool:
    return has(equation.name, Trait.ORDERS) or equation.name == "approx_top_k"


def swallowed_by(applied: Applied) -> list[Entries | None]:
    """For each operand, the bad entries that decide something here."""
    equation = applied.equation

    def deciding(bad: BadEntries | None) -> Entries | None:
        # A sampler or a line search may compare a NaN of its own, on purpose.
        if not bad or bad.lineage.made_in == equation.place.framework_call:
            return None
        kinds = [NAN] if can_swallow_nan(equation) else []
        if can_swallow_infinity(equation) and not bad.lineage.is_given:
            kinds += _infinities_that_count(equation, bad.lineage)
        return bad.of_kinds(kinds) if kinds else None

    keys = _keys(equation)
    return [deciding(m.bad) if i in keys else None for i, m in enumerate(applied.marks)]


def unclipped(applied: Applied, position: int) -> Mask:
    """False where a clip mends an infinity that was cast, to the nearest integer."""
    operand, record = applied.operands[position], applied.marks[position].decided
    if not (applied.equation.name in CLIPS and record and _is_cast_infinity(record)):
        return np.asarray(True)
    is_kept = np.asarray(applied.results[0]) == np.asarray(operand)
    return np.asarray(is_kept if is_kept.shape == record.shape else is_kept.any())


def _is_cast_infinity(record: BadEntries, may_be_clipped: bool = True) -> bool:
    """Whether only that decided it, or that and the first half of a clip."""
    step = record.step
    if not isinstance(step, Decided):
        return False
    swallowed = list(filter(None, step.swallowed))
    if _casts_to_integer(step.equation):
        return not (any(step.inputs) or any(x.include(NAN) for x in swallowed))
    is_clip = may_be_clipped and step.name in CLIPS and not swallowed
    return is_clip and all(_is_cast_infinity(x, False) for x in step.inputs if x)


def _infinities_that_count(equation: Equation, lineage: Lineage) -> tuple[int, ...]:
    name, place = equation.name, equation.place
    if _casts_to_integer(equation):  # No integer stands for it.
        return INFINITE
    if name in DIVISIONS:  # A norm overflows, and all that it divides becomes 0.
        return (PLUS_INF,) if lineage.is_overflow and lineage.is_summed else ()
    if name == "argmax":  # Scores that differed are now tied.
        return (PLUS_INF,) if lineage.is_overflow else ()
    if lineage.stage_at(place) == Stage.GRADIENT and not place.is_differentiated:
        return INFINITE  # It is clipped, or tested against a limit.
    if name in INEQUALITIES and lineage.stands_for_nan:
        return INFINITE  # A solver makes a NaN error infinite, to reject the step.
    result = equation.result_types[0]
    is_one_answer = result.size == 1 or result.ndim <= place.vmap_depth
    is_guard = name in INEQUALITIES and is_one_answer
    return (PLUS_INF,) if is_guard and lineage.is_summed else ()


def _keys(equation: Equation) -> range:
    """The operands that it looks at. A sort only moves the others."""
    if isinstance(equation, Operation) and equation.name == "sort":
        return range(equation.params["num_keys"])
    skips_first = equation.name == "div" or equation.name.startswith("select_and_")
    return range(skips_first, len(equation.inputs))


def _casts_to_integer(equation: Equation) -> bool:
    return (
        isinstance(equation, Operation)
        and equation.name == "convert_element_type"
        and bool(jnp.issubdtype(equation.params["new_dtype"], jnp.integer))
    )


def _takes_floats(equation: Equation) -> bool:
    is_operation = isinstance(equation, Operation)
    return is_operation and any(map(_is_float, equation.operand_types))


def _is_float(kind: object) -> bool:
    dtype = getattr(kind, "dtype", None)
    return dtype is not None and is_inexact(dtype)
