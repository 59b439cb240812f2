"""Running a stretch of a long program in a branch of its own, which is always taken.

To order n kernels takes XLA n² steps, but it does each branch by itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from steadyjax._find import jaxprs
from steadyjax._find.program import Variable
from steadyjax._find.rounding.store import Store
from steadyjax._find.steps import Step


@dataclass(frozen=True)
class Section:
    steps: Sequence[Step]


def run(
    section: Section, store: Store, needed_later: list[Variable], true: Any
) -> None:
    """Add to the store those of its results that are needed later."""

    def always() -> list[Any]:
        inner = store.inner()
        inner.run(section.steps)
        return inner.read_all(needed_later)

    def never() -> list[Any]:
        kinds = map(jaxprs.type_of, needed_later)
        return [jnp.zeros(kind.shape, kind.dtype) for kind in kinds]

    arrays = lax.cond(true, always, never)
    store.arrays.update(zip(needed_later, arrays, strict=True))
