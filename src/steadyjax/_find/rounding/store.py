"""The values of a program's variables, while it is traced with its repeats as loops."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find.program import Atom, Literal, Step, Variable, identity

MOST_BRANCHES = 32  # JAX hands each branch of a switch the operands of all the others.


class Row(NamedTuple):
    """A value that is held in a stack, along with others of its type."""

    stack: Any
    number: int


@dataclass(frozen=True)
class Store:
    arrays: MutableMapping[Variable, Any]
    rows: dict[Variable, Row]

    def inner(self) -> "Store":
        """For a branch, whose own values must not outlive it."""
        return Store(ChainMap({}, self.arrays), self.rows)

    def read(self, atom: Atom) -> Any:
        if isinstance(atom, Literal):
            return atom.value
        if atom in self.arrays:
            return self.arrays[atom]
        return lax.index_in_dim(*self.rows[atom], keepdims=False)

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            results = step.apply(*map(self.read, step.inputs))
            self.arrays.update(zip(step.outputs, results, strict=True))

    def pick(self, atoms: Sequence[Atom], turn: Any) -> Any:
        """The value of `atoms[turn]`, inside a loop.

        A layer's weights are copied when its turn comes. To stack them beforehand would
        take as much memory again as the model does.
        """
        if len(set(map(identity, atoms))) == 1:
            return self.read(atoms[0])
        literals = [atom.value for atom in atoms if isinstance(atom, Literal)]
        if len(literals) == len(atoms):
            return _row(np.stack(literals), turn)

        rows = [self.rows[atom].number if atom in self.rows else 0 for atom in atoms]
        row = _entry(rows, turn)
        sources = [self._source(atom, row) for atom in atoms]
        return choose(dict(sources), [name for name, _ in sources], turn)

    def _source(self, atom: Atom, row: Any) -> tuple[int, Callable[[], Any]]:
        """A name for the array or stack that holds it, and the way to read that."""
        if atom in self.rows:
            stack = self.rows[atom].stack
            return id(stack), partial(_row, stack, row)
        return id(atom), partial(self.read, atom)


def choose(
    branches: Mapping[int, Callable[[], Any]], names: list[int], turn: Any
) -> Any:
    """Run `branches[names[turn]]`, inside a loop."""
    if len(branches) == 1:
        return branches[names[0]]()
    numbers = {name: number for number, name in enumerate(branches)}
    choice = _entry([numbers[name] for name in names], turn)
    return _switch(choice, list(branches.values()))


def _switch(choice: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    if len(branches) <= MOST_BRANCHES:
        return lax.switch(choice, branches)
    group, place = jnp.divmod(choice, MOST_BRANCHES)
    groups = [
        partial(lax.switch, place, branches[start : start + MOST_BRANCHES])
        for start in range(0, len(branches), MOST_BRANCHES)
    ]
    return _switch(group, groups)


def _entry(numbers: list[int], turn: Any) -> Any:
    return _row(np.array(numbers, np.uint32), turn)


def _row(stack: Any, number: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, number, keepdims=False)
