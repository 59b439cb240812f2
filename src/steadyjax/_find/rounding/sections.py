"""Running a stretch of a long program in a branch of its own, which is always taken.

To order n kernels takes XLA n² steps, but it does each branch by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from steadyjax._find import jaxprs
from steadyjax._find.program import Atom, Variable
from steadyjax._find.rounding.store import Row, Store
from steadyjax._find.steps import Step


@dataclass(frozen=True)
class Section:
    steps: Sequence[Step]


def run(
    section: Section,
    store: Store,
    needed_later: list[Variable],
    only_returned: set[Atom],
    true: Any,
) -> None:
    """Add to the store those of its results that are needed later.

    XLA tries every value in the memory of every result of the program, and most results
    are peaks. So the scalars that no step reads are returned in one stack per dtype.
    """
    single: list[Variable] = []
    stacked: dict[Any, list[Variable]] = {}
    for variable in needed_later:
        kind = jaxprs.type_of(variable)
        is_number = kind.shape == () and jnp.issubdtype(kind.dtype, jnp.number)
        if is_number and variable in only_returned:
            stacked.setdefault(kind.dtype, []).append(variable)
        else:
            single.append(variable)

    def always() -> tuple[list[Any], list[Any]]:
        inner = store.inner()
        inner.run(section.steps)
        stacks = [jnp.stack(inner.read_all(each)) for each in stacked.values()]
        return inner.read_all(single), stacks

    def never() -> tuple[list[Any], list[Any]]:
        stacks = [jnp.zeros(len(each), dtype) for dtype, each in stacked.items()]
        kinds = map(jaxprs.type_of, single)
        return [jnp.zeros(kind.shape, kind.dtype) for kind in kinds], stacks

    arrays, stacks = lax.cond(true, always, never)
    store.arrays.update(zip(single, arrays, strict=True))
    for variables, stack in zip(stacked.values(), stacks, strict=True):
        store.rows.update({name: Row(stack, row) for row, name in enumerate(variables)})
