"""Tracing a long program in a form that XLA compiles quickly.

Its `repeats` become `loops`, and any other long run of steps is cut into sections.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from steadyjax._find import jaxprs
from steadyjax._find.program import Atom, Step, Steps, Variable
from steadyjax._find.rounding import loops
from steadyjax._find.rounding.repeats import Part, Repeat, folded
from steadyjax._find.rounding.store import Store

SECTION = 800  # Steps. Up to here, XLA takes about as long for each.


def run(program: Steps, store: Store, true: Any) -> None:
    """Add its results to the store. `true` is a True that XLA can't see through."""
    parts = list(_cut(folded(_without_dead_ends(program))))
    last_reader: dict[Atom, int] = {}
    for number, part in enumerate(parts):
        last_reader.update((x, number) for step in _steps(part) for x in step.inputs)
    last_reader.update((atom, len(parts)) for atom in program.outputs)

    for number, part in enumerate(parts):
        made = (variable for step in _steps(part) for variable in step.outputs)
        needed_later = [x for x in made if last_reader.get(x, number) > number]
        if isinstance(part, Repeat):
            loops.run(part, store, set(needed_later))
        elif len(part) == SECTION:
            _run_section(part, store, needed_later, true)
        else:
            store.run(part)


def _without_dead_ends(program: Steps) -> list[Step]:
    """XLA would drop these, but only after a loop had kept their operands."""
    needed = set(program.outputs)
    kept = []
    for step in reversed(program.steps):
        if step.has_effects or needed.intersection(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    return kept[::-1]


def _cut(parts: list[Part]) -> Iterable[Part]:
    for part in parts:
        if isinstance(part, Repeat):
            yield part
        else:
            yield from (part[i : i + SECTION] for i in range(0, len(part), SECTION))


def _run_section(
    steps: Sequence[Step], store: Store, outputs: list[Variable], true: Any
) -> None:
    """To order n kernels takes XLA n² steps, but it does each branch by itself."""

    def section() -> list[Any]:
        inner = store.inner()
        inner.run(steps)
        return list(map(inner.read, outputs))

    def never() -> list[Any]:
        return [jnp.zeros(x.shape, x.dtype) for x in map(jaxprs.type_of, outputs)]

    store.arrays.update(zip(outputs, lax.cond(true, section, never), strict=True))


def _steps(part: Part) -> Iterable[Step]:
    return itertools.chain(*part.turns) if isinstance(part, Repeat) else part
