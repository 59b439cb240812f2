"""What we know of Flax, which we use only if the program has imported it."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax


def register_with_flax(cls: type, fields: tuple[str, ...]) -> None:
    """Let `flax.serialization` save and restore these fields of a dataclass."""
    serialization = sys.modules.get("flax.serialization")
    if serialization is None or serialization.is_serializable(cls):
        return

    def save(instance: Any) -> dict[str, Any]:
        return {name: getattr(instance, name) for name in fields}

    def restore(target: Any, stored: Any) -> Any:
        found = list(stored) if isinstance(stored, dict) else stored
        if not isinstance(stored, dict) or set(stored) != set(fields):
            raise ValueError(
                f"a stored {cls.__name__} has the fields {list(fields)}; got {found!r} "
                f"at {serialization.current_path()!r}."
            )
        return dataclasses.replace(target, **stored)

    serialization.register_serialization_state(cls, save, restore)


class Variable(NamedTuple):
    """What an NNX variable holds at one moment."""

    kind: type
    arrays: list[Any]


def nnx_state(tree: Any) -> dict[str, Variable]:
    """The NNX variables in `tree` that aren't parameters, by their paths."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return {}
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, nnx.Variable))
    return {
        jax.tree_util.keystr(path): Variable(type(node), jax.tree.leaves(node))
        for path, node in nodes
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
    }


def trained_leaves(tree: Any) -> list[bool]:
    """Whether `nnx.grad` would differentiate each leaf. A tied one counts once."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return [True] * len(jax.tree.leaves(tree))
    flags, seen = [], set()
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, nnx.Variable)):
        is_new_param = isinstance(node, nnx.Param) and id(node) not in seen
        is_trained = is_new_param or not isinstance(node, nnx.Variable)
        flags += [is_trained] * len(jax.tree.leaves(node))
        seen.add(id(node))
    return flags


def lost_updates(before: dict[str, Variable], tree: Any, aux: Any) -> list[str]:
    """The paths of the state in `tree` that has changed, and that `aux` doesn't return.

    `jax.grad` hands the function a copy of an NNX model, so what a layer writes into
    the model goes no further, unless the function returns it.
    """
    returned_arrays = {id(array) for array in jax.tree.leaves(aux)}
    returned_kinds = {variable.kind for variable in nnx_state(aux).values()}
    lost = []
    for path, variable in nnx_state(tree).items():
        if path not in before or variable.kind in returned_kinds:
            continue
        written = set(map(id, variable.arrays)) - set(map(id, before[path].arrays))
        if written - returned_arrays:
            lost.append(path)
    return lost


def tied_like(model: Any, tree: Any) -> Any:
    """`tree`, with one NNX variable wherever `model` has the same one in many places.

    Taking a pytree apart and putting it together again would untie shared weights.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return tree

    def is_leaf(node: Any) -> bool:  # JAX warns of an iterator that isn't named as one.
        return isinstance(node, nnx.Variable | Iterator)

    originals = dict(jax.tree.leaves_with_path(model, is_leaf))
    first: dict[int, Any] = {}

    def tie(path: Any, node: Any) -> Any:
        if not isinstance(node, nnx.Variable) or path not in originals:
            return node
        return first.setdefault(id(originals[path]), node)

    return jax.tree.map_with_path(tie, tree, is_leaf=is_leaf)
