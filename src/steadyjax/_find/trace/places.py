"""Finding the user's line for an equation."""

import inspect
import itertools
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from steadyjax._find.trace import internals

# A line in one of these is never the user's, wherever they are installed.
FRAMEWORKS = ("jax", "jaxlib", "optax", "flax", "equinox", "steadyjax", "numpy")
PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
OUR_NUMERICS = tuple(str(Path(__file__).parents[2] / x) for x in ("_softmax", "_tiled"))


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def package(self) -> str:
        return _from_package(self.file).parts[0]

    @property
    def is_installed(self) -> bool:
        return _is_installed(self.file)

    @property
    def library_address(self) -> str:
        """Such as `diffrax/_integrate.py:12`."""
        return f"{_from_package(self.file).as_posix()}:{self.line}"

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


@dataclass(frozen=True, eq=False)
class Origin:
    """Where an equation was written."""

    traceback: Any  # Only as far out as the function whose jaxpr holds the equation.
    name_stack: str
    function: str | None = None  # The name of the jitted function that it calls.
    # JAX reuses the jaxpr of a function like `norm`, with its first caller's traceback.
    in_jax_numerics: bool = False
    slope_of: str | None = None  # The primitive whose derivative it is part of.

    def frames(self) -> list[Frame]:
        if self.in_jax_numerics:
            return []
        return list(map(Frame._make, internals.frames(self.traceback)))


@dataclass(frozen=True, eq=False)
class Place:
    """An equation's origin, with the calls, loops and device maps around it."""

    origin: Origin
    outer: "Place | None"

    def outwards(self) -> Iterator["Place"]:
        place: Place | None = self
        while place is not None:
            yield place
            place = place.outer

    def frames(self) -> list[Frame]:
        """The whole call stack, innermost first."""
        return [frame for place in self.outwards() for frame in place.origin.frames()]

    @cached_property
    def user_frames(self) -> tuple[Frame, ...]:
        """Those outside any installed package, unless the user's code is in one."""
        distinct = dict.fromkeys(self.frames())
        frames = tuple(frame for frame in distinct if not is_framework(frame.file))
        return tuple(f for f in frames if not _is_installed(f.file)) or frames

    @cached_property
    def library_function(self) -> str | None:
        """What the user's line called, such as `norm` or `scale_by_adam`."""
        if self.library_frames and not is_framework(self.library_frames[0].file):
            return self.library_frames[-1].function.partition(".<locals>")[0]
        name = None
        for place in self.outwards():
            name = place.origin.function or name
            for frame in place.origin.frames():
                if frame in self.user_frames:
                    return name
                function = frame.function.partition(".<locals>")[0]
                if function.endswith(".__call__"):  # Flax's `Conv` runs as `_Conv`.
                    function = function.lstrip("_")
                if function.startswith(("_", "<", "ufunc.")):
                    continue
                if _is_installed(frame.file) and not internals.is_jax(frame.file):
                    return function  # Further out, such a library has only wrappers.
                if internals.is_jax_numerics(frame.file):
                    name = function
        return name

    @cached_property
    def scopes(self) -> str:
        """The names from `jax.named_scope`, which Flax and Equinox give to layers."""
        return internals.named_scopes(self._name_stack)

    @cached_property
    def is_backward(self) -> bool:
        return internals.is_backward(self._name_stack)

    @property
    def is_differentiated(self) -> bool:
        return internals.is_differentiated(self._name_stack)

    @property
    def vmap_depth(self) -> int:
        return internals.vmap_depth(self._name_stack)

    @property
    def slope_of(self) -> str | None:
        """The primitive whose derivative this computes, if that can be infinite."""
        if not self.is_differentiated or self.is_in_backward_rule:
            return None
        slopes = [place.origin.slope_of for place in self.outwards()]
        return next(filter(None, reversed(slopes)), None)

    @cached_property
    def is_in_backward_rule(self) -> bool:
        """Before JAX 0.12.2, a `custom_vjp`'s rule has only the line that called it."""
        if not self.is_backward:
            return False
        inside = itertools.takewhile(lambda f: f not in self.user_frames, self.frames())
        return any(frame.function == internals.CUSTOM_VJP_CALL for frame in inside)

    @cached_property
    def is_in_custom_backward(self) -> bool:
        """Whether a `custom_vjp`'s backward rule holds it, with or without lines."""
        functions = (frame.function for frame in self.frames())
        has_lines = not internals.BACKWARD_RULE_CALLS.isdisjoint(functions)
        return has_lines or self.is_in_backward_rule

    @cached_property
    def numerical_call(self) -> Hashable:
        """The same for all steps of one call to JAX, or to one of our softmaxes."""
        return self._instruction_outside(is_numerical)

    @cached_property
    def framework_call(self) -> Hashable:
        """The same for all steps of one call to JAX, optax, Flax or the like."""
        return self._instruction_outside(is_framework)

    @cached_property
    def skips_nan(self) -> bool:
        """Whether it is inside `nansum`, `nan_to_num` or the like."""
        inside = (place for place in self.outwards() if place.origin.in_jax_numerics)
        names = (place.outer.origin.function for place in inside if place.outer)
        return any(name and internals.SKIPS_NAN.match(name) for name in names)

    @cached_property
    def library_frames(self) -> list[Frame]:
        """Those of the library, other than JAX, that the user's line called.

        If one such as diffrax is built on a framework, the framework's are left out.
        """
        inside = itertools.takewhile(lambda f: f not in self.user_frames, self.frames())
        installed = [
            f for f in inside if _is_installed(f.file) and not is_numerical(f.file)
        ]
        built_on = [frame for frame in installed if not is_framework(frame.file)]
        frames = built_on or installed
        return [frame for frame in frames if frame.package == frames[0].package]

    @property
    def outside_grad(self) -> list[Frame]:
        """The user's lines from the one that called `jax.grad` or the like."""
        outside = itertools.dropwhile(
            lambda f: not (internals.is_jax(f.file) and f.function in internals.VJPS),
            self.frames(),
        )
        return [frame for frame in dict.fromkeys(outside) if frame in self.user_frames]

    @property
    def own_frame(self) -> Frame | None:
        """The line that wrote it, even in a function of JAX's such as `expm`."""
        frames = map(Frame._make, internals.frames(self.origin.traceback))
        written = (frame for frame in frames if not internals.is_jax_basics(frame.file))
        return next(itertools.chain(self.library_frames, written), None)

    def _instruction_outside(self, is_inside: Callable[[str], bool]) -> Hashable:
        origins = (place.origin for place in self.outwards())
        found = (
            internals.instruction_outside(origin.traceback, is_inside)
            for origin in origins
            if not origin.in_jax_numerics
        )
        return next(filter(None, found), self)

    @property
    def _name_stack(self) -> str:
        stacks = [place.origin.name_stack for place in self.outwards()]
        return "/".join(reversed(stacks))


def calling_line() -> Frame:
    """The line that called the function that calls this."""
    caller = inspect.stack(0)[2]
    return Frame(caller.filename, caller.lineno, caller.function)


def definition_of(function: Any) -> Frame | None:
    """Its first line, if it is the user's."""
    code = getattr(function, "__code__", None)
    if code is None or not is_users(code.co_filename):
        return None
    return Frame(code.co_filename, code.co_firstlineno, code.co_qualname)


def is_users(file: str) -> bool:
    return not (_is_installed(file) or is_framework(file))


def _from_package(file: str) -> Path:
    """Without the folder that packages are installed in."""
    path = Path(file)
    folder = next((x for x in path.parents if x.name in PACKAGE_FOLDERS), None)
    return path.relative_to(folder) if folder else Path(path.name)


def is_numerical(file: str) -> bool:
    return internals.is_jax(file) or file.startswith(OUR_NUMERICS)


@cache
def is_framework(file: str) -> bool:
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
