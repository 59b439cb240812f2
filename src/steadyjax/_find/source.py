"""Finding the user's line for an equation, wherever it was run."""

import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steadyjax._find.origins import JAX_FOLDER, is_jax_numerics
from steadyjax._find.program import Axis, Operation, Origin, Program, bodies

# A line in one of these is never the user's, wherever they are installed.
FRAMEWORKS = ("jax", "jaxlib", "optax", "flax", "equinox", "steadyjax", "numpy")
PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
TRANSFORMS = re.compile(r"\b(?:jvp|transpose|vmap|jit|pmap)\(|\)")
REPEATED = re.compile(r"(/.+)(?=\1/)")
JAX_SCOPES = {"", "checkpoint", "rematted_computation", "shard_map"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def address(self) -> str:
        """Such as `model.py:12`, or in a notebook `In[3]:12`."""
        ipython = sys.modules.get("IPython")
        shell = ipython and ipython.get_ipython()
        # Before IPython 8, the file's own name is what a traceback shows.
        name_of = shell and getattr(shell.compile, "format_code_name", None)
        if cell := name_of and name_of(self.file):
            return f"{cell[1]}:{self.line}"
        path = Path(self.file)
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        return f"{path}:{self.line}"

    def __str__(self) -> str:
        function = self.function.rpartition("<locals>.")[2]
        return f"{self.address}, in {function}"


@dataclass(frozen=True, slots=True)
class Place:
    """One run of an equation, with the calls, loops and devices around it."""

    origin: Origin
    outer: "Place | None"
    iteration: int | None = None
    device: Mapping[Axis, int] | None = None

    def outwards(self) -> Iterator["Place"]:
        place: Place | None = self
        while place is not None:
            yield place
            place = place.outer

    def on_all_devices(self) -> "Place":
        outer = self.outer and self.outer.on_all_devices()
        return Place(self.origin, outer, self.iteration)

    def frames(self) -> list[Frame]:
        """The whole call stack, innermost first."""
        return [
            Frame(frame.file_name, frame.line_num, frame.function_name)
            for place in self.outwards()
            if place.origin.traceback is not None and not place.origin.in_jax_numerics
            for frame in place.origin.traceback.frames
        ]

    def user_frames(self) -> list[Frame]:
        """Those outside any installed package, unless the user's code is in one."""
        distinct = dict.fromkeys(self.frames())
        frames = [frame for frame in distinct if not _is_framework(frame.file)]
        return [frame for frame in frames if not _is_installed(frame.file)] or frames

    def library_function(self) -> str | None:
        """What the user's line called, such as `norm` or `scale_by_adam`."""
        users = self.user_frames()
        name = None
        for place in self.outwards():
            name = place.origin.function or name
            for frame in Place(place.origin, None).frames():
                if frame in users:
                    return name
                function = frame.function.partition(".<locals>")[0]
                if function.endswith(".__call__"):  # Flax's `Conv` runs as `_Conv`.
                    function = function.lstrip("_")
                if function.startswith(("_", "<", "ufunc.")):
                    continue
                if _is_installed(frame.file) and not frame.file.startswith(JAX_FOLDER):
                    return function  # Further out, such a library has only wrappers.
                if is_jax_numerics(frame.file):
                    name = function
        return name

    def name_stack(self) -> str:
        stacks = [place.origin.name_stack for place in self.outwards()]
        return "/".join(reversed(stacks))

    def scopes(self) -> str:
        """The names from `jax.named_scope`, which Flax and Equinox give to layers."""
        stack = self.name_stack()
        names = TRANSFORMS.sub("", stack).split("/")
        # An einsum makes a scope of its formula.
        scopes = "/".join(n for n in names if n not in JAX_SCOPES and "->" not in n)
        if stack.count("jvp(") > 1:  # The backward pass of a checkpoint repeats them.
            scopes = REPEATED.sub("", f"/{scopes}/", count=1).strip("/")
        return scopes

    def is_backward(self) -> bool:
        # A checkpoint runs its forward pass again, inside the backward pass.
        return "transpose(" in self.name_stack().rpartition("rematted_computation")[2]

    def slope_of(self) -> str | None:
        """The primitive whose derivative this computes, if that can be infinite."""
        if "jvp(" not in self.name_stack() or self.is_in_backward_rule():
            return None
        slopes = [place.origin.slope_of for place in self.outwards()]
        return next(filter(None, reversed(slopes)), None)

    def is_in_backward_rule(self) -> bool:
        """JAX gives every equation of a `custom_vjp`'s rule the line that called it."""
        users = self.user_frames()
        inside = itertools.takewhile(lambda frame: frame not in users, self.frames())
        is_custom = any(frame.function == "custom_vjp.__call__" for frame in inside)
        return is_custom and self.is_backward()


def placed_operations(
    program: Program, outer: Place | None = None
) -> Iterator[tuple[Operation, Place]]:
    """Every operation in a program, however deep, once for each call of it."""
    for equation in program.equations:
        place = Place(equation.origin, outer)
        if isinstance(equation, Operation):
            yield equation, place
        for body in bodies(equation):
            yield from placed_operations(body, place)


def calling_line() -> Frame:
    """The line that called the function that calls this."""
    caller = inspect.stack(0)[2]
    return Frame(caller.filename, caller.lineno, caller.function)


def is_users(file: str) -> bool:
    return not (_is_installed(file) or _is_framework(file))


@cache
def _is_framework(file: str) -> bool:
    modules = filter(None, map(sys.modules.get, FRAMEWORKS))
    folders = [folder for module in modules for folder in module.__path__]
    # Packages may be installed inside the standard library's folder.
    if not _is_installed(file):
        folders.append(sysconfig.get_path("stdlib"))
    in_folder = file.startswith(tuple(folder + os.sep for folder in folders))
    return in_folder or file.startswith("<frozen ")


@cache
def _is_installed(file: str) -> bool:
    return not PACKAGE_FOLDERS.isdisjoint(Path(file).parts)
