"""Following a NaN that is swallowed: by a comparison, an `argmax`, a sort or a cast.

The result is finite, and means nothing. So it is marked as decided by the NaN, as is
all that is made of it.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from steadyjax._find.nan.bad_entries import (
    INFINITE,
    NAN,
    BadEntries,
    Decided,
    Entries,
    as_nan,
    bad_entries,
    compact,
)
from steadyjax._find.nan.lineage import Lineage
from steadyjax._find.nan.links import (
    Choice,
    Links,
    Masks,
    Selection,
    ordering_links,
    union,
)
from steadyjax._find.nan.marks import Applied, mask_of
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._find.trace.program import Equation, Operation

# An operand with this value settles the result, whatever the others are.
DECISIVE = {"and": 0, "or": 1, "reduce_and": 0, "reduce_or": 1, "mul": 0}
INEQUALITIES = {"lt", "le", "gt", "ge"}
# On a CPU, some versions of XLA pass over a NaN in a long row.
EXTREMES = {"reduce_max", "reduce_min"}


def can_swallow(equation: Equation) -> bool:
    """Whether a NaN may go in, change the results, and not come out."""
    if not (
        isinstance(equation, Operation) and any(map(_is_float, equation.operand_types))
    ):
        return False
    return (
        not any(map(_is_float, equation.result_types))
        or equation.name in EXTREMES
        or _orders(equation)
        or equation.is_opaque
    )


def swallowed_by(applied: Applied) -> list[Entries | None]:
    """For each operand, the bad entries that decide something here."""
    equation, place = applied.equation, applied.equation.place

    def deciding(bad: BadEntries | None) -> Entries | None:
        if not (bad and can_swallow(equation)):
            return None
        if bad.lineage.made_in == place.framework_call:
            return None  # A sampler or a line search does this on purpose.
        # A solver makes a NaN error infinite, so that it rejects the step.
        is_rejected = bad.lineage.stands_for_nan and equation.name in INEQUALITIES
        return bad.of_kinds([NAN, *INFINITE] if is_rejected else [NAN])

    keys = _keys(equation)
    return [deciding(m.bad) if i in keys else None for i, m in enumerate(applied.marks)]


def decided(
    applied: Applied,
    inputs: Sequence[BadEntries | None],
    swallowed: Sequence[Entries | None],
) -> list[BadEntries | None]:
    """For each result, the entries that depend on any of these, and aren't NaN."""
    results = applied.results
    live = [np.True_ if kinds is None else kinds != NAN for kinds in applied.kinds]
    if not ((any(inputs) or any(swallowed)) and any(map(np.any, live))):
        return [None] * len(results)

    masks = [
        union([mask_of(passed), entries.mask if entries else None])
        for passed, entries in zip(inputs, swallowed, strict=True)
    ]
    links = _links(applied)
    step = Decided(
        applied.equation,
        applied.context,
        inputs,
        len(results),
        links,
        swallowed=swallowed,
    )
    reached = list(links.forward(masks))
    if reached[0] is not None and applied.equation.name in DECISIVE:
        reached[0] = reached[0] & ~_settled(applied, masks)
    records = []
    for position, (result, mask) in enumerate(zip(results, reached, strict=True)):
        if mask is not None:
            mask = mask & live[position]
        kinds = as_nan(mask, np.ndim(result))
        records.append(bad_entries(result, kinds, step, position, Lineage()))
    return records


def _orders(op: Operation) -> bool:
    return has(op.name, Trait.ORDERS) or op.name == "approx_top_k"


def _keys(equation: Equation) -> range:
    """The operands that it looks at. A sort only moves the others."""
    if isinstance(equation, Operation) and equation.name == "sort":
        return range(equation.params["num_keys"])
    return range(equation.name.startswith("select_and_"), len(equation.inputs))


def _links(applied: Applied) -> Links:
    equation = applied.equation
    if isinstance(equation, Operation) and _orders(equation):
        return ordering_links(equation)
    if isinstance(applied.links, Selection):
        return Choice(applied.links.choice, applied.links.case_count)
    return applied.links


def _settled(applied: Applied, masks: Masks) -> np.ndarray:
    """The entries that a sound operand settles alone, as a mask of 0 does.

    A flag is sound beside a decision, as in `isfinite(x) & (x > 0)`, but not the other
    way round.
    """
    decisive = DECISIVE[applied.equation.name]
    sound = []
    for operand, marks, own in zip(applied.operands, applied.marks, masks, strict=True):
        mask = union([own, mask_of(marks.decided)])
        if decisive and operand.dtype != bool:  # No integer settles a bitwise `or`.
            return np.zeros((), bool)
        settles = compact(np.asarray(operand) == decisive)
        sound.append(settles if mask is None else settles & ~mask)
    return np.asarray(applied.links.forward(sound)[0])


def _is_float(kind: object) -> bool:
    dtype = getattr(kind, "dtype", None)
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))
