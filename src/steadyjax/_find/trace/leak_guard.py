"""Protecting the objects that a function can reach without being given them as pytrees.

Tracing a function that stores an array in one would leave a tracer in its place.
"""

import contextlib
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from steadyjax._find.trace.places import is_users

# We look at the nearest objects, and don't walk through a whole data set.
MOST_OBJECTS = 20_000
STORES_ARRAYS = (
    "This function stores arrays outside its arguments, or in one that is not a "
    "pytree, so it can't be traced. Pass what it changes, such as a model or a state, "
    "as a pytree argument."
)


@contextlib.contextmanager
def protected(roots: Iterable[Any]) -> Iterator[None]:
    """Put back each list or dict near these that tracing spoils, and say so."""
    saved = [(container, container.copy()) for container in _containers(roots)]
    failure = None
    try:
        yield
    except Exception as error:
        failure = error

    spoiled = [
        (container, old)
        for container, old in saved
        # Flax NNX empties a model in order to update it, and may then fail.
        if _has_new_tracer(container, old) or (failure and len(container) < len(old))
    ]
    for container, old in spoiled:
        _restore(container, old)
    if spoiled:
        raise TypeError(STORES_ARRAYS) from failure
    if failure:
        raise failure


def _restore(container: Any, old: Any) -> None:
    if isinstance(container, list):
        container[:] = old
    elif isinstance(container, _Nonlocal):
        container.restore(old)
    else:
        container.update(old)
        for key in container.keys() - old.keys():
            del container[key]


@dataclass(frozen=True)
class _Nonlocal:
    """A variable of an outer function, as a list of its value if it has one."""

    cell: Any

    def copy(self) -> list[Any]:
        with contextlib.suppress(ValueError):
            return [self.cell.cell_contents]
        return []

    def restore(self, old: list[Any]) -> None:
        if old:
            self.cell.cell_contents = old[0]
        else:
            del self.cell.cell_contents

    def __len__(self) -> int:
        return len(self.copy())


def _containers(roots: Iterable[Any]) -> Iterator[Any]:
    """The lists and dicts in reach, with each object's dict of attributes."""
    for item in in_reach(roots):
        if isinstance(item, list | dict):
            yield item
        elif inspect.isfunction(item) and is_users(item.__code__.co_filename):
            yield item.__globals__
            yield from map(_Nonlocal, item.__closure__ or ())


def in_reach(roots: Iterable[Any]) -> Iterator[Any]:
    queue = deque(roots)
    seen: dict[int, Any] = {}
    while queue and len(seen) < MOST_OBJECTS:
        item = queue.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        yield item
        if len(queue) < MOST_OBJECTS:
            queue.extend(_neighbours(item))


def _neighbours(item: Any) -> Iterable[Any]:
    if isinstance(item, list | tuple | dict | deque):
        return _contents(item)
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if inspect.ismethod(item):
        return item.__self__, item.__func__
    if inspect.isfunction(item) and is_users(item.__code__.co_filename):
        return *outer_variables(item), vars(item)
    if inspect.ismodule(item) or inspect.isclass(item) or isinstance(item, jax.Array):
        return ()
    return [vars(item)] if hasattr(item, "__dict__") else ()


def outer_variables(function: Any) -> Iterator[Any]:
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        yield from _Nonlocal(cell).copy()


def _contents(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _has_new_tracer(container: Any, old: Any) -> bool:
    before = set(map(id, _contents(old)))
    new = [item for item in _contents(container.copy()) if id(item) not in before]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(new))
