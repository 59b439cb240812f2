"""Telling apart the calls that train and those that may only evaluate."""

import re
from collections import deque
from typing import Any, Generic, TypeVar

import jax

from steadyjax._stop.call import Call
from steadyjax._stop.guards import is_iterator

MOST_CALLS = 16
MODES = re.compile("train|eval")
Mode = dict[object, Any]  # What each argument says of it.
Entry = TypeVar("Entry")


class ByMode(Generic[Entry]):
    """An entry for each of the latest calls that had one to add."""

    def __init__(self) -> None:
        # The hash of a pytree's structure leaves out its static fields.
        self.calls: deque[tuple[Mode, Entry]] = deque(maxlen=MOST_CALLS)

    def add(self, call: Call, entry: Entry) -> None:
        self.calls.append((_mode_of(call), entry))

    def __getitem__(self, call: Call) -> list[Entry]:
        mode = _mode_of(call)
        return [entry for old, entry in self.calls if _is_same(old, mode)]


def _mode_of(call: Call) -> Mode:
    """What may say not to train: `train=False`, "eval", `key=None` or `model.eval()`.

    It leaves out what may be new on each call, such as a count, a path or a log.
    """

    def described(argument: Any) -> Any:
        if isinstance(argument, str):
            return argument.isidentifier() and argument
        leaves, structure = jax.tree.flatten(argument, is_iterator)
        has_arrays = any(isinstance(x, jax.Array) for x in leaves)
        is_a_model = has_arrays and not isinstance(argument, list)
        flags = [x for x in leaves if isinstance(x, bool)]
        flags += (x for leaf in leaves for x in _own_flags(leaf))
        return flags, argument is None, structure if is_a_model else ()

    bound, args, kwargs, _ = call.arguments
    named = *enumerate(bound + args), *kwargs.items()
    return {name: described(x) for name, x in named}


def _own_flags(leaf: Any) -> list[bool]:
    """Such as `self.training`. Another bool may only say how the last call went."""
    attributes = getattr(leaf, "__dict__", {}).items()
    return [x for name, x in attributes if type(x) is bool and MODES.search(name)]


def _is_same(first: Mode, second: Mode) -> bool:
    try:
        return first == second
    except ValueError:  # A static field holds an array.
        return True
