"""The values of a program's variables, while it is traced in parts."""

from collections import ChainMap
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find.program import Atom, Literal, Variable, identity
from steadyjax._find.steps import Body, Step

MOST_BRANCHES = 32  # JAX hands each branch of a switch the operands of all the others.

# A name and a function. Those with the same name do the same, and only one is traced.
Branch = tuple[Hashable, Callable[[], Any]]


class Row(NamedTuple):
    """A value that is held in a stack, along with others of its type."""

    stack: Any
    number: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """A loop's stack is returned whole, since each slice of it would need a kernel."""

    arrays: list[Any]
    # For each value, the number of its array, and its row if that is a stack.
    places: tuple[tuple[int, int | None], ...] = field(metadata={"static": True})

    def unpacked(self) -> list[np.ndarray]:
        arrays = jax.device_get(self.arrays)
        return [arrays[n] if row is None else arrays[n][row] for n, row in self.places]


@dataclass(frozen=True)
class Store:
    arrays: MutableMapping[Variable, Any]
    rows: MutableMapping[Variable, Row]

    def inner(self) -> "Store":
        """For a branch, whose own values must not outlive it."""
        return Store(ChainMap({}, self.arrays), self.rows)

    def for_body(self, body: Body, operands: Sequence[Any]) -> "Store":
        """Its inputs. What it is given stays in its stack, for a loop to read there."""
        inputs, count = body.program.inputs, len(body.given)
        inner = Store(dict(body.program.constants), {})
        inner.arrays.update(zip(inputs[count:], operands, strict=True))
        for variable, atom in zip(inputs[:count], body.given, strict=True):
            if atom in self.rows:
                inner.rows[variable] = self.rows[atom]
            if atom in self.arrays or atom not in self.rows:
                inner.arrays[variable] = self.read(atom)
        return inner

    def read(self, atom: Atom) -> Any:
        if isinstance(atom, Literal):
            return atom.value
        if atom in self.arrays:
            return self.arrays[atom]
        return lax.index_in_dim(*self.rows[atom], keepdims=False)

    def read_all(self, atoms: Sequence[Atom]) -> list[Any]:
        return list(map(self.read, atoms))

    def packed(self, atoms: Sequence[Atom]) -> Packed:
        held = [self.rows.get(atom) or (self.read(atom), None) for atom in atoms]
        distinct = {id(array): array for array, _ in held}
        numbers = {name: number for number, name in enumerate(distinct)}
        places = tuple((numbers[id(array)], row) for array, row in held)
        return Packed(list(distinct.values()), places)

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            results = step.apply(*self.read_all(step.inputs))
            self.arrays.update(zip(step.outputs, results, strict=True))

    def pick(self, atoms: Sequence[Atom], turn: Any) -> Any:
        """The value of `atoms[turn]`, inside a loop.

        It is copied when its turn comes. To stack the layers' weights beforehand would
        take as much memory again as the model does.
        """
        if len(set(map(identity, atoms))) == 1:
            return self.read(atoms[0])
        literals = [atom.value for atom in atoms if isinstance(atom, Literal)]
        if len(literals) == len(atoms):
            return _row(np.stack(literals), turn)

        rows = [self.rows[atom].number if atom in self.rows else 0 for atom in atoms]
        row = entry(rows, turn)
        return choose([self._source(atom, row) for atom in atoms], turn)

    def _source(self, atom: Atom, row: Any) -> Branch:
        """The way to read it, named after the array or stack that holds it."""
        if atom in self.rows:
            stack = self.rows[atom].stack
            return id(stack), partial(_row, stack, row)
        return id(atom), partial(self.read, atom)


def choose(branches: Sequence[Branch], turn: Any) -> Any:
    """Run `branches[turn]`, inside a loop."""
    distinct = dict(branches)
    if len(distinct) == 1:
        return distinct.popitem()[1]()
    numbers = {name: number for number, name in enumerate(distinct)}
    choice = entry([numbers[name] for name, _ in branches], turn)
    return _switch(choice, list(distinct.values()))


def _switch(choice: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    if len(branches) <= MOST_BRANCHES:
        return lax.switch(choice, branches)
    group, place = jnp.divmod(choice, MOST_BRANCHES)
    groups = [
        partial(lax.switch, place, branches[start : start + MOST_BRANCHES])
        for start in range(0, len(branches), MOST_BRANCHES)
    ]
    return _switch(group, groups)


def entry(numbers: list[int], turn: Any) -> Any:
    """`numbers[turn]`, inside a loop."""
    return _row(np.array(numbers, np.uint32), turn)


def _row(stack: Any, number: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, number, keepdims=False)
