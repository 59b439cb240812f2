"""What JAX recorded of where each equation of a jaxpr came from."""

import os
from pathlib import Path
from typing import Any

import jax

from steadyjax._find.program import Origin

JAX_FOLDER = jax.__path__[0] + os.sep
NUMERICAL_FOLDERS = {"nn", "numpy", "ops", "scipy"}  # Not JAX's plumbing.
# Primitives whose derivative can be infinite where their value is not, and the steps of
# that derivative which can make it so.
STEEP = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log1p", "abs"), ("div",)),
    **dict.fromkeys(("atanh", "div"), ("div", "integer_pow")),
    **dict.fromkeys(("acos", "asin", "acosh"), ("rsqrt",)),
    **dict.fromkeys(("cbrt", "integer_pow"), ("integer_pow",)),
    **dict.fromkeys(("eig", "eigh", "svd"), ("div", "integer_pow")),
    **dict.fromkeys(("qr", "cholesky", "lu"), ("triangular_solve",)),
    "atan2": ("div", "integer_pow", "custom_jvp_call"),
    "pow": ("pow", "log"),
}


class Slopes:
    """Recognises the equations of a derivative, if it is shown them all in order.

    They share their primitive's traceback, or at least its call site.
    """

    def __init__(self) -> None:
        self.primitives: dict[Any, str] = {}
        self.seen: set[tuple[int, int]] = set()

    def primitive_of(self, name: str, origin: Origin, jaxpr_id: int) -> str | None:
        """The steep primitive whose derivative this equation is part of."""
        if origin.traceback is None:
            return None
        key = id(origin.traceback)
        steep = self.primitives.get(key)
        if "transpose(" in origin.name_stack:
            steep = steep or self.primitives.get(call_site(origin))
            return steep if steep and name in STEEP[steep] else None

        # A checkpoint repeats the primitive itself, in another jaxpr.
        is_repeat = steep == name and (key, jaxpr_id) not in self.seen
        if steep and name in STEEP[steep] and not is_repeat:
            return steep
        if name in STEEP:
            self.primitives[key] = name
            self.primitives[call_site(origin)] = name
            self.seen.add((key, jaxpr_id))
        return None


def call_site(origin: Origin) -> Any:
    """The innermost instruction outside JAX. To hash its code would read all of it."""
    if origin.traceback is None:
        return None
    for code, instruction in zip(*origin.traceback.raw_frames(), strict=True):
        if not code.co_filename.startswith(JAX_FOLDER):
            return id(code), instruction
    return id(origin.traceback)


def is_jax_numerics(file: str) -> bool:
    """Whether this file is part of `jax.numpy`, `jax.nn` or the like."""
    folders = Path(file.removeprefix(JAX_FOLDER)).parts
    return file.startswith(JAX_FOLDER) and not NUMERICAL_FOLDERS.isdisjoint(folders)
