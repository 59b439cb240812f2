"""Tracing a long program in a form that XLA compiles quickly.

Its `repeats` become `loops`, and any other long run of steps is cut into `sections`.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from steadyjax._find.program import Atom, Step, Steps
from steadyjax._find.rounding import loops, sections
from steadyjax._find.rounding.repeats import Part, Repeat, folded
from steadyjax._find.rounding.sections import Section
from steadyjax._find.rounding.store import Store

SECTION = 800  # Steps. Up to here, XLA takes about as long for each.


def run(program: Steps, store: Store, true: Any) -> None:
    """Add its results to the store. `true` is a True that XLA can't see through."""
    parts = list(_cut(folded(_without_dead_ends(program))))
    last_reader: dict[Atom, int] = {}
    for number, part in enumerate(parts):
        last_reader.update((x, number) for step in _steps(part) for x in step.inputs)
    only_returned = set(program.outputs) - last_reader.keys()
    last_reader.update((atom, len(parts)) for atom in program.outputs)

    for number, part in enumerate(parts):
        made = (variable for step in _steps(part) for variable in step.outputs)
        needed_later = [x for x in made if last_reader.get(x, number) > number]
        if isinstance(part, Repeat):
            loops.run(part, store, set(needed_later))
        elif isinstance(part, Section):
            sections.run(part, store, needed_later, only_returned, true)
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


def _cut(parts: list[Part]) -> Iterable[Part | Section]:
    for part in parts:
        if isinstance(part, Repeat) or len(part) <= SECTION:
            yield part
        else:
            for start in range(0, len(part), SECTION):
                yield Section(part[start : start + SECTION])


def _steps(part: Part | Section) -> Iterable[Step]:
    if isinstance(part, Repeat):
        return itertools.chain(*part.turns)
    return part.steps if isinstance(part, Section) else part
