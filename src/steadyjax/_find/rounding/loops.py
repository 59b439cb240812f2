"""Running a repeat as a loop, so that XLA compiles only one of its turns."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find import jaxprs
from steadyjax._find.program import Atom, Variable, identity
from steadyjax._find.rounding.repeats import Repeat, Wire
from steadyjax._find.rounding.store import Row, Store, choose


class _Kept(NamedTuple):
    """An output of one step, which is read after the loop for some of the turns."""

    step: int
    output: int
    rows: dict[Variable, int]
    # Where each turn writes. One that isn't wanted is overwritten by the next that is.
    row_of_turn: np.ndarray


def run(repeat: Repeat, store: Store, needed_later: set[Variable]) -> None:
    """Add to the store those of its results that are needed later."""
    kept = _kept(repeat, needed_later)
    # What one turn hands to the next, and what the first turn has in its place.
    carried: dict[Hashable, tuple[Wire, Atom]] = {
        (wire, identity(atom)): (wire, atom)
        for step, wires in zip(repeat.turns[0], repeat.wiring, strict=True)
        for atom, wire in zip(step.inputs, wires, strict=True)
        if wire and wire.turns_back
    }

    def turn(state: Any, numbers: Any) -> tuple[Any, None]:
        carry, stacks = state
        number, rows = numbers
        handed_on = dict(zip(carried, carry, strict=True))
        results = _one_turn(repeat, store, number, handed_on)
        carry = [results[wire.step][wire.output] for wire, _ in carried.values()]
        stacks = [
            lax.dynamic_update_index_in_dim(stack, results[k.step][k.output], row, 0)
            for k, stack, row in zip(kept, stacks, rows, strict=True)
        ]
        return (carry, stacks), None

    carry = [store.read(atom) for _, atom in carried.values()]
    stacks = list(map(_empty_stack, kept))
    numbers = np.arange(len(repeat.turns), dtype=np.uint32)
    rows = [each.row_of_turn for each in kept]
    (_, stacks), _ = lax.scan(turn, (carry, stacks), (numbers, rows))
    for each, stack in zip(kept, stacks, strict=True):
        store.rows.update({name: Row(stack, row) for name, row in each.rows.items()})


def _one_turn(
    repeat: Repeat, store: Store, number: Any, handed_on: dict[Hashable, Any]
) -> list[list[Any]]:
    """The results of each of its steps."""
    results: list[list[Any]] = []
    picked: dict[Hashable, Any] = {}

    def operand(wire: Wire | None, atoms: tuple[Atom, ...]) -> Any:
        if wire is None:
            if atoms not in picked:
                picked[atoms] = store.pick(atoms, number)
            return picked[atoms]
        if wire.turns_back:
            return handed_on[wire, identity(atoms[0])]
        return results[wire.step][wire.output]

    for wires, *steps in zip(repeat.wiring, *repeat.turns, strict=True):
        inputs = zip(*(step.inputs for step in steps), strict=True)
        operands = list(map(operand, wires, inputs))
        # They may differ, as the slices of a stack of weights do.
        kinds = {step.kind: partial(step.apply, *operands) for step in steps}
        results.append(choose(kinds, [step.kind for step in steps], number))
    return results


def _kept(repeat: Repeat, needed_later: set[Variable]) -> list[_Kept]:
    kept = []
    for index, steps in enumerate(zip(*repeat.turns, strict=True)):
        outputs = zip(*(step.outputs for step in steps), strict=True)
        for output, variables in enumerate(outputs):
            is_wanted = np.array([variable in needed_later for variable in variables])
            if is_wanted.any():
                wanted = [x for x in variables if x in needed_later]
                rows = {variable: row for row, variable in enumerate(wanted)}
                wanted_before = np.cumsum(is_wanted) - is_wanted
                kept.append(_Kept(index, output, rows, wanted_before.astype(np.uint32)))
    return kept


def _empty_stack(kept: _Kept) -> Any:
    kind = jaxprs.type_of(next(iter(kept.rows)))
    return jnp.zeros((int(kept.row_of_turn[-1]) + 1, *kind.shape), kind.dtype)
