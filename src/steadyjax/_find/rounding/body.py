"""Tracing the steps of a block once, for whichever of its turns is being taken."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

from steadyjax._find.program import Atom
from steadyjax._find.rounding.blocks import Turn, Wire
from steadyjax._find.rounding.store import Branch, Store, choose
from steadyjax._find.steps import Step

LARGE = 2**18  # Entries. To compile a step again is quicker than to keep copying these.


def run(turns: Sequence[Turn], number: Any, store: Store) -> list[list[Any]]:
    """The results of each step of `turns[number]`."""
    results: list[list[Any]] = []
    pick = cache(lambda atoms: store.pick(atoms, number))

    def shared_operand(wire: Wire | None, atoms: tuple[Atom, ...]) -> Any | None:
        """None for large weights, which each turn reads where they are."""
        if wire is not None:
            return results[wire.step][wire.output]
        if all(x in store.arrays and store.arrays[x].size >= LARGE for x in atoms):
            return None
        return pick(atoms)

    for index, wires in enumerate(turns[0].wiring):
        steps = [turn.steps[index] for turn in turns]
        inputs = zip(*(step.inputs for step in steps), strict=True)
        shared = list(map(shared_operand, wires, inputs))
        branches = [_branch(step, shared, store) for step in steps]
        results.append(choose(branches, number))
    return results


def _branch(step: Step, shared: list[Any | None], store: Store) -> Branch:
    """Turns need branches of their own if their steps or their large weights differ."""
    name: list[Hashable] = [step.kind]
    operands = []
    for atom, operand in zip(step.inputs, shared, strict=True):
        if operand is None:
            name.append(atom)
        operands.append(store.read(atom) if operand is None else operand)
    return tuple(name), partial(step.apply, *operands)
