"""Judge import statements, and bind the names that they bring in."""

import ast
import builtins

from steadyjax._check import changes, installed, problems
from steadyjax._check.attempts import problem_of_import
from steadyjax._check.expressions import ExpressionReader
from steadyjax._check.installed import is_jax
from steadyjax._check.project import Project
from steadyjax._check.records import Code, Kind, Problem
from steadyjax._check.scopes import NOTHING, OTHER, Meanings

# Only the import of this needs mending: the object is what `jax.config` is today.
OLD_CONFIG = "jax.config.config"


class ImportReader(ExpressionReader):
    def __init__(self, cells: list[Code], project: Project) -> None:
        super().__init__(cells, project)
        self.starred: dict[str, Meanings] = {}  # What `from jax... import *` bound.
        self.has_other_star = False

    def read_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            problem = problems.of_module(alias.name) if is_jax(alias.name) else None
            meanings = self.imported(alias, alias.name, problem)
            if alias.asname:
                self.scope.bind(alias.asname, meanings)
            else:
                package = alias.name.partition(".")[0]
                self.scope.bind(package, frozenset([package]))

    def read_ImportFrom(self, node: ast.ImportFrom) -> None:
        # With its dots, the user's own `.jax` is not taken for JAX.
        module = "." * node.level + (node.module or "")
        for alias in node.names:
            if alias.name == "*":
                self.import_all(alias, module)
                continue
            name = f"{module}.{alias.name}"
            problem = problem_of_import(module, alias.name) if is_jax(module) else None
            meanings = self.imported(alias, name, problem)
            if name == OLD_CONFIG:
                meanings = frozenset(["jax.config"])
            self.scope.bind(alias.asname or alias.name, meanings)

    def imported(self, node: ast.alias, name: str, problem: Problem | None) -> Meanings:
        if problem:
            use = self.ledger.add(self.code, node, problem, self.guard)
            if problem.kind is Kind.GONE and use.excuse:
                return NOTHING  # The program allows for its absence.
        return frozenset([name])

    def import_all(self, node: ast.alias, module: str) -> None:
        if not is_jax(module):
            # Nothing says which names this brings in, so it may replace any of JAX's.
            self.has_other_star = True
            for name, meanings in self.starred.items():
                if self.scope.own(name) == meanings:
                    self.scope.bind(name, OTHER)
            return
        if not self.imported(node, module, problems.of_module(module)):
            return
        names = installed.exported_names(module)
        if not self.has_other_star:
            # The star once brought these in too, and nothing else provides them.
            for name in changes.names_in(module):
                if self.scope.own(name) is None and not hasattr(builtins, name):
                    names.append(name)
        for name in names:
            self.starred[name] = frozenset([f"{module}.{name}"])
            self.scope.bind(name, self.starred[name])
