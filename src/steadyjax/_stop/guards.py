"""Reading the state of a guard that skips bad steps, such as a `LossScale`."""

from functools import cache
from typing import Any

import jax

from steadyjax._loss_scale import LossScale
from steadyjax._stop.arrays import on_host


def leaves_and_guards(tree: Any) -> tuple[list[Any], list[Any]]:
    guards = []

    def visit(node: Any) -> bool:
        if is_guard(node):
            guards.append(node)
        return is_iterator(node)

    return jax.tree.leaves(tree, is_leaf=visit), guards


def is_iterator(node: Any) -> bool:
    """JAX warns of one in a pytree, unless it is named as a leaf."""
    return hasattr(node, "__next__")


def is_stuck(guard: Any) -> bool:
    return isinstance(guard, LossScale) and bool(
        (on_host(guard.floor_failures) >= guard.patience).any()
    )


def skipped(old: list[Any], new: list[Any]) -> bool:
    """Whether any guard has refused a step, between these two states."""
    for kind in set(map(type, new)):
        before, after = ([g for g in side if type(g) is kind] for side in (old, new))
        if any(map(_skip_test(kind), before, after)):
            return True
    return False


def has_just_skipped(guard: Any) -> bool:
    """From its new state alone. A scale that has just grown looks the same."""
    if hasattr(guard, "notfinite_count"):
        return bool(_value(guard.notfinite_count).any())
    count = guard.good_steps if isinstance(guard, LossScale) else guard.fin_steps
    return not _value(count).all()


def is_guard(node: Any) -> bool:
    kind: Any = type(node)
    return _skip_test(kind) is not None


@cache
def _skip_test(kind: type) -> Any:
    """Other libraries' guards are known by name, so that we needn't import them."""
    if issubclass(kind, LossScale):
        return lambda old, new: _shrank(old, new) or _value(new.floor_failures).any()
    library = kind.__module__.partition(".")[0]
    tests = {
        ("flax", "DynamicScale"): _shrank,
        ("optax", "ApplyIfFiniteState"): _counted,
    }
    return tests.get((library, kind.__name__))


def _shrank(old: Any, new: Any) -> bool:
    return bool((_value(new.scale) < _value(old.scale)).any())


def _counted(old: Any, new: Any) -> bool:
    return bool((_value(new.total_notfinite) > _value(old.total_notfinite)).any())


def _value(field: Any) -> Any:
    (leaf,) = jax.tree.leaves(field)  # An NNX optimiser wraps it in a variable.
    return on_host(leaf)
