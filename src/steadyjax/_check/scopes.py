"""What each name may stand for, at each point in a program."""

import ast
import bisect
import contextlib
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

# The dotted names, such as "jax.numpy", that an expression may stand for.
Meanings = frozenset[str]
Bindings = dict[str, Meanings]
ScopeKind = Literal["module", "function", "class", "comprehension"]

OTHER: Meanings = frozenset(["?"])
# `None`, or an import that failed: no program that works goes on to use it.
NOTHING: Meanings = frozenset()
# Each `if c: x = x.attribute` can double the meanings of `x`. Past this, give up on it.
MAX_MEANINGS = 32


@functools.lru_cache(maxsize=10_000)
def attributes(owners: Meanings, path: str) -> Meanings:
    """What a path such as ".a.b" leads to. On an unknown value, that is unknown."""
    return frozenset(o if o in OTHER else o + path for o in owners)


def split_attributes(node: ast.expr) -> tuple[ast.expr, str]:
    """For `start.a.b`, these are `start` and ".a.b"."""
    path = ""
    while isinstance(node, ast.Attribute):
        path = f".{node.attr}{path}"
        node = node.value
    return node, path


class Replaced(NamedTuple):
    """What a name stood for until it was bound again."""

    time: int
    meanings: Meanings


class Scope:
    def __init__(
        self, parent: "Scope | None" = None, kind: ScopeKind = "module"
    ) -> None:
        self.parent = parent
        self.kind = kind
        self.module: Scope = parent.module if parent else self
        self.is_in_function: bool = kind == "function" or bool(
            parent and parent.is_in_function
        )
        self.clock: int = 0  # A module's counts the bindings in all of its scopes.
        self.born = self.module.clock
        self.layers: list[Bindings] = [{}]  # One more for each open branch.
        self.replaced: dict[str, list[Replaced]] = {}
        self.parameters: set[str] = set()
        self.shared: dict[str, Scope] = {}  # Names declared global or nonlocal.

    def own(self, name: str) -> Meanings | None:
        for layer in reversed(self.layers):
            if name in layer:
                return layer[name]
        return None

    def bind(self, name: str, meanings: Meanings) -> None:
        if owner := self.shared.get(name):
            # Nothing says whether, or when, this function is called.
            owner.layers[-1][name] = meanings | (owner.own(name) or NOTHING)
        self.module.clock += 1
        if previous := self.own(name):
            history = self.replaced.setdefault(name, [])
            history.append(Replaced(self.module.clock, previous))
        self.layers[-1][name] = meanings

    def look_up(self, name: str) -> Meanings:
        scope: Scope | None = self
        defined = None  # When the outermost function so far was defined.
        if name in self.shared and self.own(name) is None:
            scope = self.shared[name]
        while scope:
            # Code inside a class's methods doesn't see the class's names.
            is_visible = scope is self or scope.kind != "class"
            if is_visible and (meanings := scope.own(name)) is not None:
                return meanings | scope.earlier(name, defined)
            if scope.kind == "function":
                defined = scope.born
            scope = scope.parent
        return frozenset([f"builtins.{name}"])

    def earlier(self, name: str, defined: int | None) -> Meanings:
        """A function may be called before a name that it reads is bound again."""
        if defined is None:
            return NOTHING
        history = self.replaced.get(name, [])
        index = bisect.bisect(history, defined, key=lambda entry: entry.time)
        return history[index].meanings if index < len(history) else NOTHING

    def share(self, name: str, is_global: bool) -> None:
        owner = self.module if is_global else self.parent
        while owner and owner.parent and owner.own(name) is None:
            owner = owner.parent
        if owner and owner is not self:
            self.shared[name] = owner

    @contextlib.contextmanager
    def branch(self) -> Iterator[Bindings]:
        """Set aside what is bound in code that may not run, until `merge`."""
        self.layers.append({})
        try:
            yield self.layers[-1]
        finally:
            self.layers.pop()

    def merge(self, branches: list[Bindings]) -> None:
        """Go on from the end of any one of the branches."""
        for name in set().union(*branches):
            before = self.own(name) or NOTHING
            ends = [branch.get(name, before) for branch in branches]
            meanings = NOTHING.union(*ends)
            self.layers[-1][name] = meanings if len(meanings) <= MAX_MEANINGS else OTHER
