"""NanError, and the errors that it may explain."""

import pickle
from typing import Any

import jax
import numpy as np

from steadyjax._find.nan.report import NanReport
from steadyjax._find.trace.internals import CALLBACK_ERROR


class NanError(FloatingPointError):
    """What :func:`stop_on_nan` raises. Its message holds the report.

    It can be pickled, as a process pool does. An argument that can't be, such as a
    Flax ``TrainState``, then becomes a dict of its arrays, by their paths.

    Attributes:
        report (NanReport): What :func:`find_nan` says of the call.
        number (int): The number of the call, counting from 0.
        inputs (tuple): Its positional arguments, as they were before it.
        kwargs (dict): Its keyword arguments, likewise.
    """

    def __init__(
        self,
        message: str,
        report: NanReport,
        number: int,
        inputs: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__(message)
        self.report = report
        self.number = number
        self.inputs = inputs
        self.kwargs = kwargs

    def __reduce__(self) -> tuple[Any, ...]:
        inputs = tuple(map(_portable, self.inputs))
        kwargs = {name: _portable(value) for name, value in self.kwargs.items()}
        fields = str(self), self.report, self.number, inputs, kwargs
        return type(self), fields, vars(self) | {"inputs": inputs, "kwargs": kwargs}


def is_failed_check(error: Exception) -> bool:
    """Whether a test of values raised it at run time, as `equinox.error_if` does."""
    from jax.experimental import checkify

    if type(error).__name__ == "EquinoxRuntimeError":
        return True
    text = str(error)
    return isinstance(error, checkify.JaxRuntimeError) or (
        CALLBACK_ERROR in text and "KeyboardInterrupt" not in text
    )


def _portable(tree: Any) -> Any:
    try:
        pickle.dumps(jax.tree.map(lambda x: None if _is_array(x) else x, tree))
    except Exception:  # Pickle raises errors of many types.
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path): x for path, x in leaves if _is_array(x)}
    return tree


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)
