"""The functions that a test of JAX's version or features may call.

Each stands in for the function of that name, and none calls anything of JAX's or of the
user's. Where one can't be sure of the answer, it raises a ValueError.
"""

import dataclasses
import inspect
import operator
import re
from collections.abc import Callable
from importlib import metadata
from types import ModuleType, SimpleNamespace

from steadyjax._check import installed
from steadyjax._check.records import Kind

VERSION = re.compile(r"(\d+(?:\.\d+){0,3})(\.?(?:dev|rc).*)?")
CLAUSE = re.compile(r"\s*([<>]=?|[=!~]=)\s*([\w.]+?)(\.\*)?\s*")
ORDERS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


@dataclasses.dataclass(frozen=True)
class Feature:
    """One of JAX's modules, classes or functions, which this way can't be called."""

    name: str


@dataclasses.dataclass(frozen=True, order=True)
class Version:
    """As in `packaging`, which JAX doesn't install."""

    major: int
    minor: int
    micro: int
    patch: int
    is_released: bool
    base_version: str = dataclasses.field(compare=False)

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.base_version.split(".")))


def parse(text: str) -> Version:
    if not (match := VERSION.fullmatch(text)):
        raise ValueError(text)
    major, minor, micro, patch, *_ = map(int, f"{match[1]}.0.0.0".split("."))
    return Version(major, minor, micro, patch, not match[2], match[1])


@dataclasses.dataclass(frozen=True)
class SpecifierSet:
    """As in `packaging`, for a released version. Its rules for the rest have varied."""

    text: str
    prereleases: bool | None = None

    def contains(self, item: str | Version, prereleases: bool | None = None) -> bool:
        version = item if isinstance(item, Version) else parse(item)
        if not version.is_released:
            raise ValueError(item)
        return all(satisfies(version, clause) for clause in self.text.split(","))

    __contains__ = contains


def satisfies(version: Version, clause: str) -> bool:
    if not (match := CLAUSE.fullmatch(clause)):
        raise ValueError(clause)
    sign, text, star = match.groups()
    bound = parse(text)
    parts = (version.major, version.minor, version.micro, version.patch)
    if sign == "~=":
        prefix = bound.release[:-1]
        return version >= bound and parts[: len(prefix)] == prefix
    if star:
        return bool(ORDERS[sign](parts[: len(bound.release)], bound.release))
    return bool(ORDERS[sign](version, bound))


def value_of(name: str) -> object:
    """A version or a feature. Anything else, such as an option, can change in a run."""
    value = installed.look_up(name).value
    if "version" in name.rpartition(".")[2] and isinstance(value, str | tuple | int):
        return value
    if callable(value) or isinstance(value, ModuleType):
        return Feature(name)
    raise ValueError(name)


def has(owner: Feature, last: str) -> bool:
    parent = installed.look_up(owner.name).value
    answer = installed.look_up(f"{owner.name}.{last}")
    if not installed.is_namespace(parent) or answer.kind is Kind.NOT_CHECKED:
        raise ValueError(last)
    if isinstance(answer.value, ModuleType) and isinstance(parent, ModuleType):
        is_always_there = re.search(rf"(import|as) {last}\b", inspect.getsource(parent))
        if not is_always_there:  # It depends on what the program has imported so far.
            raise ValueError(last)
    return answer.kind is not Kind.GONE


@dataclasses.dataclass(frozen=True)
class Listing:
    """What `dir` gives. It lacks a deprecated name, which `hasattr` finds."""

    owner: Feature

    def __contains__(self, last: str) -> bool:
        parent = installed.look_up(self.owner.name).value
        return has(self.owner, last) and last in dir(parent)


def get(owner: Feature, last: str, default: object) -> object:
    return value_of(f"{owner.name}.{last}") if has(owner, last) else default


def find_spec(name: str) -> Feature | None:
    if not installed.is_jax(name):
        raise ValueError(name)
    return None if installed.module(name).kind is Kind.GONE else Feature(name)


def signature(function: Feature) -> SimpleNamespace:
    parameters = installed.parameters(function.name)
    if parameters is None:
        raise ValueError(function.name)
    return SimpleNamespace(parameters=dict.fromkeys(p.name for p in parameters))


def version(package: str) -> str:
    if package not in installed.PACKAGES:
        raise ValueError(package)
    return metadata.version(package)


# These ask about the installed JAX.
QUESTIONS: dict[str, Callable[..., object]] = {
    "builtins.dir": Listing,
    "builtins.hasattr": has,
    "builtins.getattr": get,
    "importlib.util.find_spec": find_spec,
    "importlib.metadata.version": version,
    "importlib_metadata.version": version,
    "inspect.signature": signature,
    "pkg_resources.get_distribution": lambda p: SimpleNamespace(version=version(p)),
}
# These only work on an answer.
CONVERSIONS: dict[str, Callable[..., object]] = {
    **{f"builtins.{f.__name__}": f for f in (bool, int, len, list, map, tuple)},
    **{f"operator.{f.__name__}": f for f in ORDERS.values()},
    "re.findall": re.findall,
    "re.split": re.split,
    "distutils.version.LooseVersion": parse,
    "distutils.version.StrictVersion": parse,
    "packaging.specifiers.SpecifierSet": SpecifierSet,
    "packaging.version.Version": parse,
    "packaging.version.parse": parse,
    "pkg_resources.parse_version": parse,
}
ATTRIBUTES = {
    *("base_version", "major", "micro", "minor", "release", "version"),
    *("contains", "isdigit", "keys", "parameters", "partition", "split", "startswith"),
}
