"""Tracing a long program in a form that XLA compiles quickly.

The `blocks` that recur are run by `loops`. Any other long run is cut into `sections`.
The same is done inside the program's own scans and branches, with `flows`.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from steadyjax._find.program import Atom
from steadyjax._find.rounding import blocks, flows, loops, sections
from steadyjax._find.rounding.blocks import Turn
from steadyjax._find.rounding.loops import Loop
from steadyjax._find.rounding.sections import Section
from steadyjax._find.rounding.store import Store
from steadyjax._find.steps import Step, Steps

FEWEST_SAVED = 100  # Steps that need no compiling. Any fewer are not worth a loop.

Part = Loop | Section | Step | Sequence[Step]  # A step alone has a long body.


def run(program: Steps, store: Store, true: Any) -> None:
    """Add its results to the store. `true` is a True that XLA can't see through."""
    parts = list(_parts(_without_dead_ends(program)))
    last_reader: dict[Atom, int] = {}
    for number, part in enumerate(parts):
        last_reader.update((x, number) for step in _steps(part) for x in step.inputs)
    last_reader.update((atom, len(parts)) for atom in program.outputs)

    for number, part in enumerate(parts):
        made = (variable for step in _steps(part) for variable in step.outputs)
        needed_later = [x for x in made if last_reader.get(x, number) > number]
        if isinstance(part, Loop):
            loops.run(part, store, set(needed_later))
        elif isinstance(part, Section):
            sections.run(part, store, needed_later, true)
        elif isinstance(part, Step):
            flows.run(part, store, partial(run, true=true))
        else:
            store.run(part)


def is_long(program: Steps) -> bool:
    steps = program.steps
    return len(steps) > blocks.LONGEST or any(map(flows.is_worth_opening, steps))


def _without_dead_ends(program: Steps) -> list[Step]:
    """XLA would drop these, but only after a loop had kept their operands."""
    needed = set(program.outputs)
    kept = []
    for step in reversed(program.steps):
        if step.has_effects or needed.intersection(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    return kept[::-1]


def _parts(steps: Sequence[Step]) -> Iterator[Part]:
    counts = Counter(step.kind for step in steps)

    def is_opened(step: Step) -> bool:
        """One that recurs is left whole, for the layers to share."""
        return counts[step.kind] == 1 and flows.is_worth_opening(step)

    for opened, group in itertools.groupby(steps, is_opened):
        stretch = list(group)
        yield from stretch if opened else _loops_and_sections(stretch)


def _loops_and_sections(steps: Sequence[Step]) -> Iterator[Part]:
    candidates = _possible_loops(blocks.turns_of(steps))
    for is_worth_it, group in itertools.groupby(candidates, _is_worth_it):
        if is_worth_it:
            yield from group
        else:
            yield from _cut([step for loop in group for step in _steps(loop)])


def _possible_loops(turns: Sequence[Turn]) -> Iterator[Loop]:
    """Cut wherever no block has turns on both sides."""
    last_turn = {turn.block: number for number, turn in enumerate(turns)}
    start = end = 0
    for number, turn in enumerate(turns):
        end = max(end, last_turn[turn.block])
        if number == end:
            yield Loop(turns[start : end + 1])
            start = end + 1


def _is_worth_it(loop: Loop) -> bool:
    return blocks.saved_by_a_loop(loop.turns) >= FEWEST_SAVED


def _cut(steps: Sequence[Step]) -> Iterator[Part]:
    if len(steps) <= blocks.LONGEST:
        yield steps
    else:
        for start in range(0, len(steps), blocks.LONGEST):
            yield Section(steps[start : start + blocks.LONGEST])


def _steps(part: Part) -> Iterable[Step]:
    if isinstance(part, Loop):
        return (step for turn in part.turns for step in turn.steps)
    if isinstance(part, Step):
        return [part]
    return part.steps if isinstance(part, Section) else part
