"""An `except` that leaves a name as None or unbound, for later code to fall into."""

import ast
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steadyjax._check.definitions import bindings, is_none
from steadyjax._check.project import Project
from steadyjax._check.records import Code


class Names(NamedTuple):
    """How often each name is bound, read, and read for a call or an attribute."""

    bound: Counter[str]
    read: Counter[str]
    used: Counter[str]


class Holes:
    """Those of one file."""

    def __init__(self, cells: list[Code], project: Project) -> None:
        self.cells = cells
        self.project = project

    def left_by(self, handler: ast.ExceptHandler, node: ast.Try | ast.TryStar) -> bool:
        """Whether a file uses such a name, and never asks if the `try` worked."""
        filled = {name for name, value in bindings(handler) if not is_none(value)}
        # Of the statements that can fail, all but the last may have run.
        risky = [each for each in node.body if not _sets_a_flag(each)]
        missing = count_names(risky[-1:]).bound.keys() - filled
        if not missing:
            return False
        inside = count_names([node])
        bound, read, used = (a - b for a, b in zip(self.names, inside, strict=True))
        is_asked = any(read[name] > used[name] for name in inside.bound)
        holes = {name for name in missing if not bound[name]}
        return not is_asked and any(used[x] or self.is_used_elsewhere(x) for x in holes)

    def is_used_elsewhere(self, name: str) -> bool:
        """By a file that imports it, and calls it with no test on the way."""
        for block in self.project.importers(self.cells[0].origin.path, name):
            names = count_names(block)
            if names.read[name] == names.used[name] > 0 and name in unguarded(block):
                return True
        return False

    @functools.cached_property
    def names(self) -> Names:
        return count_names([each for cell in self.cells for each in cell.statements])


def unguarded(block: Sequence[ast.AST]) -> Iterator[str]:
    """The names that are read before, and outside, any `if` or `try` of their block."""
    for node in block:
        if isinstance(node, ast.If | ast.IfExp | ast.BoolOp | ast.Try):
            return
        if isinstance(node, ast.Name):
            yield node.id
        yield from unguarded(list(ast.iter_child_nodes(node)))


def _sets_a_flag(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and isinstance(
        statement.value, ast.Constant
    )


def count_names(block: list[ast.stmt]) -> Names:
    tree = ast.Module(block, [])
    names = Names(Counter(name for name, _ in bindings(tree)), Counter(), Counter())
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()):
                names.read[name] += 1
            case ast.Attribute(ast.Name(name)) | ast.Call(ast.Name(name)):
                names.used[name] += 1
    return names
