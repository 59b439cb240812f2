"""Find what defines each name in a file, without evaluating anything."""

import ast
import builtins
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from steadyjax._check.installed import is_jax
from steadyjax._check.records import Code
from steadyjax._check.scopes import Scope

# The statements that can be followed, to see which of a name's definitions is the last.
STEPS = (ast.If, ast.Try, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LEAVES = (ast.Name, ast.Constant)
ON_SELF = "self:"  # `self.flag` is followed as if it were a variable, "self:flag".


class Imported(NamedTuple):
    name: str  # With its module, as in "pkg.compat.FLAG".
    level: int = 0  # The number of dots that a relative import starts with.


class Branches(NamedTuple):
    """The statements that bind a name in several ways, before anything reads it."""

    name: str
    block: list[ast.stmt]


Definition = ast.AST | Imported | Branches | None  # None if it isn't plain to see.


class Candidate(NamedTuple):
    position: int  # Of the statement that it is in.
    definition: Definition


class Definitions:
    """Those of a file, or of a part of one. A name means one thing throughout."""

    def __init__(self, path: Path, block: list[ast.stmt]) -> None:
        self.path = path
        self.block = block
        self.found: dict[str, Definition] = {}

    @classmethod
    def in_file(cls, cells: list[Code]) -> "Definitions":
        return cls(cells[0].origin.path, [s for cell in cells for s in cell.statements])

    def of(self, name: str) -> Definition:
        if name not in self.found:
            self.found[name] = self.find(name)
        return self.found[name]

    def find(self, name: str) -> Definition:
        candidates = self.candidates.get(name, [])
        definitions = [candidate.definition for candidate in candidates]
        if not definitions or None in definitions:
            return None
        if all(is_same(definitions[0], other) for other in definitions[1:]):
            return definitions[0]
        if any(map(is_none, definitions)) and (value := self.set_lazily(name)):
            return value
        start, end = candidates[0].position, candidates[-1].position + 1
        before, steps = self.block[:start], self.block[start:end]
        first = steps[0]
        if isinstance(first, ast.FunctionDef | ast.ClassDef) and len(steps) == 1:
            local = Definitions(self.path, first.body).of(name)
            is_local = local and not reads(before + self.block[end:], name)
            return local if is_local else None
        if not all(isinstance(self.block[c.position], STEPS) for c in candidates):
            return None
        # A function from further up may be called while the name has its default.
        calls = any(isinstance(node, ast.Call) for node in walk(steps))
        if reads(steps, name) or (calls and reads(before, name)):
            return None
        if name.startswith(ON_SELF) and uses_self(steps):  # A method may read it.
            return None
        is_overwritten = not isinstance(steps[-1], ast.If | ast.Try)
        return definitions[-1] if is_overwritten else Branches(name, steps)

    def set_lazily(self, name: str) -> ast.expr | None:
        """Its value, if it is read only after `if name is None: name = value`."""
        values, covered = [], set[ast.AST]()
        for body in self.function_bodies if name in self.candidates else ():
            for index, line in enumerate(body):
                if (cached := lazy_binding(line)) and cached[0] == name:
                    values.append(cached[1])
                    covered.update(walk(body[index:]))
        if not values or any(x not in covered for x in readers(self.block, name)):
            return None
        others = (d for _, d in self.candidates[name] if not is_none(d))
        return values[0] if all(is_same(values[0], d) for d in others) else None

    def starred(self, name: str) -> Imported | None:
        """For a name that only the file's one `import *` can have bound."""
        if len(self.stars) != 1 or name in self.candidates or hasattr(builtins, name):
            return None
        (star,) = self.stars
        return star._replace(name=star.name.removesuffix("*") + name)

    @functools.cached_property
    def classes(self) -> list[ast.ClassDef]:
        found = (d for candidates in self.candidates.values() for _, d in candidates)
        return [each for each in found if isinstance(each, ast.ClassDef)]

    @functools.cached_property
    def function_bodies(self) -> list[list[ast.stmt]]:
        found = (d for candidates in self.candidates.values() for _, d in candidates)
        return [each.body for each in found if isinstance(each, ast.FunctionDef)]

    @functools.cached_property
    def stars(self) -> list[Imported]:
        imports = (line for line in self.block if isinstance(line, ast.ImportFrom))
        found = (d for line in imports for name, d in bindings(line) if name == "*")
        return [x for x in found if isinstance(x, Imported) and not is_standard(x)]

    @functools.cached_property
    def candidates(self) -> dict[str, list[Candidate]]:
        found: dict[str, list[Candidate]] = {}
        for position, statement in enumerate(self.block):
            for name, definition in bindings(statement):
                if name != "*":
                    candidate = Candidate(position, definition)
                    found.setdefault(name.partition(".")[0], []).append(candidate)
                elif isinstance(definition, Imported) and not (
                    is_jax(definition.name) or is_standard(definition)
                ):
                    for candidates in found.values():  # It may replace any name so far.
                        candidates.append(Candidate(position, None))
        return found

    @functools.cached_property
    def imports(self) -> Scope:
        """Stands in for the scope of a file whose statements aren't being followed."""
        scope = Scope()
        for name, candidates in self.candidates.items():
            meanings = (
                d.name if isinstance(d, Imported) and not d.level else "?"
                for _, d in candidates
                if not is_none(d)
            )
            scope.bind(name, frozenset(meanings))
        return scope


def lazy_binding(line: ast.stmt) -> tuple[str, ast.expr] | None:
    """The name and the value in `if name is None: name = value`."""
    match line:
        case ast.If(
            ast.Compare(tested, [ast.Is()], [ast.Constant(None)]),
            [ast.Assign([target], value)],
            [],
        ) if (name := name_of(target)) and name == name_of(tested):
            return name, value
    return None


def name_of(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name("self" | "cls"), name):
            return ON_SELF + name
    return None


def is_standard(imported: Imported) -> bool:
    library = imported.name.partition(".")[0]
    return not imported.level and library in sys.stdlib_module_names


def is_same(first: Definition, second: Definition) -> bool:
    if isinstance(first, ast.AST) and isinstance(second, ast.AST):
        return type(first) is type(second) and ast.dump(first) == ast.dump(second)
    return first == second


def is_none(definition: Definition) -> bool:
    return isinstance(definition, ast.Constant) and definition.value is None


def walk(block: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Each node, in order and before its parts. This is faster than `ast.walk`."""
    stack = list(reversed(block))
    while stack:
        node = stack.pop()
        if isinstance(node, ast.AST):
            yield node
            if not isinstance(node, LEAVES):
                for field in reversed(node._fields):
                    part = getattr(node, field)
                    stack += reversed(part) if isinstance(part, list) else (part,)


def binds(tree: ast.AST, name: str) -> bool:
    return any(bound == name for bound, _ in bindings(tree))


def readers(block: list[ast.stmt], name: str) -> Iterator[ast.AST]:
    """Any object with such an attribute may be the one that is `self` elsewhere."""
    for node in walk(block):
        match node:
            case ast.Name(read, ast.Load()) if read == name:
                yield node
            case ast.Attribute(_, read, ast.Load()) if ON_SELF + read == name:
                yield node


def reads(block: list[ast.stmt], name: str) -> bool:
    return any(isinstance(node, ast.Name) for node in readers(block, name))


def uses_self(block: list[ast.stmt]) -> bool:
    """Whether it does more with `self` than to set attributes."""
    nodes = list(walk(block))
    attributes = (node for node in nodes if isinstance(node, ast.Attribute))
    owners = {node.value for node in attributes if isinstance(node.ctx, ast.Store)}
    names = (node for node in nodes if isinstance(node, ast.Name))
    return any(node.id in ("self", "cls") and node not in owners for node in names)


def bindings(tree: ast.AST) -> Iterator[tuple[str, Definition]]:
    """Each name that is bound, with what defines it."""
    assigned: dict[ast.AST, ast.expr] = {}
    for node in walk([tree]):  # It reaches an assignment before its target.
        match node:
            case ast.Name(name, ast.Store()):
                yield name, assigned.get(node)
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield ON_SELF + name, assigned.get(node)
            case ast.Call(
                ast.Attribute(attr="__setattr__"),  # As in a frozen dataclass.
                [ast.Name("self"), ast.Constant(str(name)), value],
            ):
                yield ON_SELF + name, value
            case ast.expr():  # Most nodes are, so this saves time.
                pass
            case ast.Assign([ast.Tuple(targets)], value):
                items = ast.Call(ast.Name("tuple"), [value], [])
                for index, target in enumerate(targets):
                    if isinstance(target, ast.Starred):
                        break
                    assigned[target] = ast.Subscript(items, ast.Constant(index))
            case ast.Assign(targets, value):
                assigned.update(dict.fromkeys(targets, value))
            case ast.AnnAssign(target, _, ast.expr() as value):
                assigned[target] = value
            case ast.FunctionDef(name) | ast.ClassDef(name):
                yield name, node
            case ast.Import(aliases):
                for alias in aliases:
                    name = alias.name if alias.asname else alias.name.partition(".")[0]
                    yield alias.asname or alias.name, Imported(name)
            case ast.ImportFrom(module, aliases, level):
                for alias in aliases:
                    name = f"{module}.{alias.name}" if module else alias.name
                    yield alias.asname or alias.name, Imported(name, level)
            case ast.arg(name) | ast.MatchAs(name=str(name)):
                yield name, None
