"""Where a loop holds the values that one turn hands to a later one.

A bank is a stack of arrays of one type. A value has a row until it has last been read.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from steadyjax._find import jaxprs
from steadyjax._find.program import Atom
from steadyjax._find.rounding.blocks import Turn, Wire
from steadyjax._find.rounding.store import Row, entry


class Bank(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    outlives_loop: bool  # These are apart, so that the others' memory can be freed.


class Slot(NamedTuple):
    bank: Bank
    row: int


class Banks:
    """The layout. The arrays themselves are passed in, as a list of `stacks`."""

    def __init__(self, turns: Sequence[Turn], needed_later: set[Atom]) -> None:
        last_reader = {
            atom: number
            for number, turn in enumerate(turns)
            for step in turn.steps
            for atom in step.inputs
        }
        last_reader.update(dict.fromkeys(needed_later, len(turns)))
        self.written = _written(turns, last_reader)
        self.heights: Counter[Bank] = Counter()
        self.slots: dict[Atom, Slot] = {}
        self._hand_out_rows(turns, last_reader)

    def empty(self) -> list[Any]:
        return [
            jnp.zeros((height, *bank.shape), bank.dtype)
            for bank, height in self.heights.items()
        ]

    def rows(self, atoms: Iterable[Atom], stacks: list[Any]) -> dict[Atom, Row]:
        """For those of the atoms that are in a bank."""
        stack_of = dict(zip(self.heights, stacks, strict=True))
        slots = {atom: self.slots[atom] for atom in atoms if atom in self.slots}
        return {atom: Row(stack_of[bank], row) for atom, (bank, row) in slots.items()}

    def updated(
        self, stacks: list[Any], turns: Sequence[Turn], number: Any, values: list[Any]
    ) -> list[Any]:
        """Write the values that `turns[number]` hands on. All are of one block."""
        stack_of = dict(zip(self.heights, stacks, strict=True))
        written = self.written[turns[0].block]
        for (wire, bank), value in zip(written.items(), values, strict=True):
            variables = (turn.steps[wire.step].outputs[wire.output] for turn in turns)
            row = entry([self.slots[variable].row for variable in variables], number)
            stack = stack_of[bank]
            stack_of[bank] = lax.dynamic_update_index_in_dim(stack, value, row, 0)
        return list(stack_of.values())

    def _hand_out_rows(
        self, turns: Sequence[Turn], last_reader: dict[Atom, int]
    ) -> None:
        """A turn reads before it writes, so it may take the row of what it reads."""
        free: dict[Bank, list[int]] = defaultdict(list)
        freed_by: dict[int, list[Slot]] = defaultdict(list)
        for number, turn in enumerate(turns):
            for bank, row in freed_by.pop(number, []):
                free[bank].append(row)
            for wire, bank in self.written[turn.block].items():
                if not free[bank]:
                    free[bank].append(self.heights[bank])
                    self.heights[bank] += 1
                variable = turn.steps[wire.step].outputs[wire.output]
                self.slots[variable] = slot = Slot(bank, free[bank].pop())
                # It is written even if only another turn's is wanted.
                freed_by[max(last_reader.get(variable, 0), number + 1)].append(slot)


def _written(
    turns: Sequence[Turn], last_reader: dict[Atom, int]
) -> dict[int, dict[Wire, Bank]]:
    """For each block, the results that any of its turns hands on, and their banks."""
    written: dict[int, dict[Wire, Bank]] = {}
    for number, turn in enumerate(turns):
        banks = written.setdefault(turn.block, {})
        for index, step in enumerate(turn.steps):
            for output, variable in enumerate(step.outputs):
                wire, reader = Wire(index, output), last_reader.get(variable, number)
                outlives_loop = reader == len(turns)
                if outlives_loop or (reader > number and wire not in banks):
                    kind = jaxprs.type_of(variable)
                    banks[wire] = Bank(kind.shape, kind.dtype, outlives_loop)
    return written
