"""Telling, without a replay, that a call's infinities are where they are meant to be.

Once `find_nan` has cleared a result's infinities, we list each rule that would have
predicted their entries from the arguments. A later call passes if all those rules hold.
Otherwise it is replayed, and if it is cleared too, the rules that failed are dropped.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from steadyjax._stop.arrays import is_float, on_host
from steadyjax._stop.call import Call, Results

Entries = NDArray[np.bool_]
Shape = tuple[int, ...]


class Fixed(NamedTuple):
    """The same entries every time, as from a mask that the step holds."""

    entries: Entries

    def holds(self, entries: Entries, call: Call) -> bool:
        return np.array_equal(entries, self.entries)


class PassedOn(NamedTuple):
    """Only entries in which an argument has that infinity, such as a best loss."""

    position: int
    infinity: float

    def holds(self, entries: Entries, call: Call) -> bool:
        x = _argument(call, self.position, entries.shape)
        return x is not None and bool((x[entries] == self.infinity).all())


class Masked(NamedTuple):
    """Just the entries in which an argument is `value`, such as False or padding."""

    position: int
    shape: Shape
    axes: Shape  # Those of the result that the argument lacks.
    value: Any

    def holds(self, entries: Entries, call: Call) -> bool:
        x = _argument(call, self.position, self.shape)
        if x is None:
            return False
        return bool((entries == np.expand_dims(x == self.value, self.axes)).all())


class Beyond(NamedTuple):
    """Just the entries along `axis` from a length in an argument, plus `gap`."""

    position: int
    shape: Shape
    axes: Shape
    axis: int
    gap: int

    def holds(self, entries: Entries, call: Call) -> bool:
        x = _argument(call, self.position, self.shape)
        if x is None:
            return False
        index: Any = np.indices(entries.shape, sparse=True)[self.axis]
        return bool(
            (entries == (index - self.gap >= np.expand_dims(x, self.axes))).all()
        )


Rule = Fixed | PassedOn | Masked | Beyond


class MeantInfinities:
    def __init__(self) -> None:
        self.rules: dict[tuple[int, float, Shape], list[Rule]] = {}

    def unexplained(self, call: Call, results: Results) -> set[int]:
        """The results that have an infinity which the rules don't predict."""
        found = set()
        for (position, infinity), entries in results.infinities.items():
            rules = self.rules.get((position, infinity, entries.shape))
            if not rules or not all(rule.holds(entries, call) for rule in rules):
                found.add(position)
        return found

    def learn(self, call: Call, results: Results) -> None:
        """Take all of these infinities to be meant."""
        for (position, infinity), entries in results.infinities.items():
            key = position, infinity, entries.shape
            rules = [r for r in self.rules.get(key, ()) if r.holds(entries, call)]
            self.rules[key] = (
                rules
                or [*_passed_on(entries, infinity, call)]
                or [*_masks(entries, call), Fixed(entries)]
            )


def are_plainly_meant(positions: set[int], call: Call, results: Results) -> bool:
    """Without a replay: whether these only pass on infinities, or are masked."""
    if not positions or positions & results.nans:
        return not positions
    owners: dict[int, int] = {}  # An argument explains one array, and not a loss too.
    # Those that are expected come first, and claim their arguments.
    for key in sorted(results.infinities, key=lambda key: key[0] in positions):
        position, infinity = key
        entries = results.infinities[key]
        array = id(results.floats[position])
        given = _passed_on(entries, infinity, call)
        if any(owners.setdefault(rule.position, array) == array for rule in given):
            continue
        if position in positions and not _is_plain_mask(entries, infinity, call):
            return False
    return True


def _is_plain_mask(entries: Entries, infinity: float, call: Call) -> bool:
    """It follows booleans or an additive mask. Zeros would explain a log(0) too."""
    if infinity > 0 or entries.all():
        return False
    return any(
        isinstance(rule, Masked) and (rule.value.dtype == bool or rule.value == -np.inf)
        for rule in _masks(entries, call)
    )


def _passed_on(entries: Entries, infinity: float, call: Call) -> Iterator[PassedOn]:
    for position, leaf in enumerate(call.kept):
        rule = PassedOn(position, infinity)
        if is_float(leaf) and rule.holds(entries, call):
            yield rule


def _masks(entries: Entries, call: Call) -> Iterator[Rule]:
    first = np.unravel_index(entries.argmax(), entries.shape)
    for position, leaf in enumerate(call.kept):
        if not _is_numbers(leaf):
            continue
        shape = np.shape(leaf)
        for axes in _ways_to_broadcast(shape, entries.shape):
            x = _argument(call, position, shape)
            if x is None:
                continue
            value = np.broadcast_to(np.expand_dims(x, axes), entries.shape)[first]
            rules: list[Rule] = []
            if not is_float(leaf) or value in (0, 1, np.inf, -np.inf):
                rules.append(Masked(position, shape, axes, value))
            if np.issubdtype(x.dtype, np.integer):
                ways = itertools.product(range(entries.ndim), (0, 1))
                rules += [Beyond(position, shape, axes, *way) for way in ways]
            yield from (rule for rule in rules if rule.holds(entries, call))


def _ways_to_broadcast(shape: Shape, whole: Shape) -> Iterator[Shape]:
    """Each choice of new axes with which `shape` broadcasts to `whole`."""
    for own in itertools.combinations(range(len(whole)), len(shape)):
        if all(size in (1, whole[axis]) for size, axis in zip(shape, own, strict=True)):
            yield tuple(axis for axis in range(len(whole)) if axis not in own)


def _argument(call: Call, position: int, shape: Shape) -> NDArray[Any] | None:
    """That leaf of the arguments, if there still is one with this shape."""
    leaf: Any = call.kept[position] if position < len(call.kept) else None
    if not _is_numbers(leaf) or np.shape(leaf) != shape:
        return None
    return on_host(leaf)


def _is_numbers(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        return False
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool
    return isinstance(leaf, int | float)
