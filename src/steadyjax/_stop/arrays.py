"""Adding up and copying many arrays, in one compiled call for each set of devices."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from steadyjax._find.trace.function import is_float


def is_scalar(leaf: Any) -> bool:
    """Whether it is one number, or one on each device as `pmap` returns."""
    if isinstance(leaf, Array):
        return math.prod(leaf.sharding.shard_shape(leaf.shape)) == 1
    return np.size(leaf) == 1


def is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, Array) and leaf.is_deleted()


def floats(leaves: dict[int, Any]) -> dict[int, Any]:
    return {i: x for i, x in leaves.items() if is_float(x) and not is_deleted(x)}


def layout(leaf: Any) -> int:
    """A hash of what `jit` knows of a leaf, less a number, which may keep changing."""
    if isinstance(leaf, Array):
        return hash((leaf.shape, leaf.dtype, leaf.sharding))
    if isinstance(leaf, np.ndarray):
        return hash((leaf.shape, leaf.dtype))
    return hash(leaf if isinstance(leaf, bool) else type(leaf))


def on_host(leaf: Any) -> NDArray[Any]:
    if isinstance(leaf, Array) and not leaf.is_fully_addressable:
        from jax.experimental import multihost_utils

        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(jax.device_get(leaf))


def totals(floats: dict[int, Any]) -> dict[int, float]:
    """The sum of each. It is not finite if an entry is not, or if it overflows.

    On a CPU a sum is six times quicker than `isfinite(x).all()`, and needs no memory.
    A max would be quick too, but there it can pass over a NaN.
    """
    sums = {}
    arrays = {}
    for position, leaf in floats.items():
        if isinstance(leaf, Array):
            arrays[position] = leaf
        else:
            sums[position] = 0.0 if np.isfinite(leaf).all() else math.nan
    with jax.set_mesh(None), plain_settings():
        for group in _by_devices(arrays.items()):
            found = _totals([arrays[position] for position in group])
            sums.update(zip(group, np.asarray(found).tolist(), strict=True))
    return sums


def not_finite(leaves: dict[int, Any]) -> set[int]:
    """The keys of those that may hold a NaN or an infinity."""
    sums = totals(floats(leaves))
    return {key for key, total in sums.items() if not math.isfinite(total)}


@jax.jit
def _totals(arrays: list[Array]) -> Array:
    def total(x: Array) -> Array:
        x = jax.device_put(x, jax.memory.Space.Device) if _is_offloaded(x) else x
        if jnp.iscomplexobj(x):
            return total(x.real) + total(x.imag)
        return x.astype(jnp.float32).sum()

    return jnp.stack([total(x) for x in arrays])


class Copier:
    """Copies arrays into the memory of the last copies that it made.

    On a CPU, to fill new memory takes four times as long.
    """

    def __init__(self) -> None:
        self.layouts: list[int] = []
        self.spare: list[tuple[list[int], list[Array]]] = []  # Positions, copies.

    def __call__(self, arrays: list[Array], layouts: list[int]) -> list[Array]:
        """The copies last until the next call."""
        spare, self.spare = self.spare, []
        if not arrays:
            return []
        if layouts != self.layouts or not spare:
            spare = [(group, []) for group in _by_devices(enumerate(arrays))]
        self.layouts = layouts

        made = list(arrays)
        with jax.set_mesh(None), plain_settings():
            for group, old in spare:
                new = [arrays[position] for position in group]
                if old and not _is_offloaded(new[0]):
                    old[:] = _overwrite(old, new, True)
                else:
                    old.clear()  # So that there are never two copies.
                    old += copies(new)
                for position, copy in zip(group, old, strict=True):
                    made[position] = copy
        self.spare = spare
        return made


def copies(arrays: list[Array]) -> list[Array]:
    # To name a sharding would commit an array, but one that spans processes needs it.
    places = [None if x.is_fully_addressable else x.sharding for x in arrays]
    return list(jax.device_put(arrays, places, may_alias=False))


@jax.jit(donate_argnums=0)
def _overwrite(old: list[Array], new: list[Array], true: Array) -> list[Array]:
    # With a plain copy, the compiler of JAX 0.12 goes through a temporary.
    return [lax.select(true, x, y) for x, y in zip(new, old, strict=True)]


def _by_devices(arrays: Iterable[tuple[int, Array]]) -> Iterable[list[int]]:
    """The positions of the arrays that one compiled call can take together."""
    groups = defaultdict(list)
    for position, array in arrays:
        sharding = array.sharding
        devices = getattr(sharding, "mesh", None) or frozenset(sharding.device_set)
        groups[devices, sharding.memory_kind].append(position)
    return groups.values()


def _is_offloaded(x: Array) -> bool:
    return bool(jax.typeof(x).memory_space != jax.memory.Space.Device)


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """The user's checks and guards are for the step, and not for these calls."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield
