"""Noticing an update that is rounded away, which hardly shows in the new weights."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from steadyjax._find.rounding.distance import Reference, Results
from steadyjax._find.rounding.formats import bits

SAMPLE = 1000  # Entries of each array.
SMALL_CHANGE = 0.05
MUCH_OF_IT = 0.3


def spoiled_updates(
    arguments: list[np.ndarray], results: Results, reference: Reference
) -> Iterator[str]:
    """Name each narrow result that spoils a small change to some argument."""
    for name, wide in reference.arrays.items():
        if name not in results or bits(jnp.result_type(results[name])) >= 32:
            continue
        new = _sample(wide)
        changes = [_size(new - _sample(a)) for a in arguments if a.shape == wide.shape]
        change = min(changes, default=0.0)
        error = _size(_sample(results[name]) - new)
        if 0 < change < SMALL_CHANGE * _size(new) and error > MUCH_OF_IT * change:
            yield name


def _sample(array: np.ndarray) -> np.ndarray:
    entries = np.ravel(np.asarray(array))
    spread_out = entries[:: 1 + entries.size // SAMPLE].astype(np.float64)
    return np.where(np.isfinite(spread_out), spread_out, 0)


def _size(entries: np.ndarray) -> float:
    return float(np.linalg.norm(entries))
