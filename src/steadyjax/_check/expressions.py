"""Work out what an expression stands for, and judge the uses of JAX in it."""

import ast
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from steadyjax._check import guards, problems
from steadyjax._check.conditions import Conditions
from steadyjax._check.guards import Guard
from steadyjax._check.holes import Holes
from steadyjax._check.installed import is_jax
from steadyjax._check.ledger import Ledger
from steadyjax._check.project import Project
from steadyjax._check.records import Code, Kind, Located, Problem
from steadyjax._check.scopes import (
    NOTHING,
    OTHER,
    Meanings,
    Scope,
    ScopeKind,
    attributes,
    split_attributes,
)
from steadyjax._check.sources import MAX_DEPTH

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

PARTIALS = {"functools.partial", "functools.partialmethod", "jax.tree_util.Partial"}
OPTION_USERS = {"jax.config.update", "jax.config.read"}
SETATTR = "builtins.setattr"


class Postponed(NamedTuple):
    """A function's body, which is read after the code that defines it."""

    function: Function
    code: Code
    scope: Scope
    guard: Guard


class ExpressionReader:
    """`read_X` reads a node of the type `ast.X`, and returns its meanings."""

    evaluates_tests = True

    def __init__(self, cells: list[Code], project: Project) -> None:
        self.code = cells[0]
        self.conditions = Conditions(cells, project)
        self.holes = Holes(cells, project)
        self.scope = Scope()
        self.guard = Guard()
        self.ledger = Ledger()
        self.postponed: list[Postponed] = []
        self.top_calls: dict[str, list[Guard]] = {}  # Calls outside any function.
        self.depth = 0

    def read(self, node: ast.AST) -> Meanings:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise RecursionError
        method: Callable[[Any], Meanings | None]
        method = getattr(self, f"read_{type(node).__name__}", self.read_parts)
        meanings = method(node)
        self.depth -= 1
        return OTHER if meanings is None else meanings

    def read_parts(self, node: ast.AST) -> None:
        self.read_all(ast.iter_child_nodes(node))

    def read_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node:
                self.read(node)

    def holds(self, test: ast.expr) -> bool | None:
        return self.conditions.holds(test, self.scope) if self.evaluates_tests else None

    @contextlib.contextmanager
    def guarded(self, guard: Guard) -> Iterator[None]:
        outer = self.guard
        self.guard = guard
        yield
        self.guard = outer

    @contextlib.contextmanager
    def inside(self, kind: ScopeKind) -> Iterator[None]:
        outer = self.scope
        self.scope = Scope(outer, kind)
        yield
        self.scope = outer

    def judge(
        self, node: Located, meanings: Meanings, ask: Callable[[str], Problem | None]
    ) -> Meanings:
        """Record what `ask` finds wrong, and return the meanings that are not gone."""
        found = {name: p for name in meanings if is_jax(name) and (p := ask(name))}
        if not found:
            return meanings
        alive = meanings - {name for name, p in found.items() if p.kind is Kind.GONE}
        for problem in set(found.values()):
            is_doubtful = problem.kind is Kind.GONE and alive
            guard = self.guard.excusing(guards.BY_DOUBT if is_doubtful else "")
            self.ledger.add(self.code, node, problem, guard)
        return alive

    def follow(self, node: Located, starts: Meanings, path: str) -> Meanings:
        """The meanings of an expression, given those of its start and the rest."""
        if starts == OTHER:  # Most names have nothing to do with JAX.
            return OTHER

        def ask(name: str) -> Problem | None:
            problem = problems.of_name(name)
            if problem and problem.kind is Kind.GONE:
                return problem
            # One note, where the name was imported, is enough.
            start = name.removesuffix(path)
            return None if problem == problems.of_name(start) else problem

        return self.judge(node, attributes(starts, path), ask)

    def read_Constant(self, node: ast.Constant) -> Meanings:
        return NOTHING if node.value is None else OTHER

    def read_Name(self, node: ast.Name) -> Meanings:
        if not isinstance(node.ctx, ast.Load):
            is_deleted = isinstance(node.ctx, ast.Del)
            self.scope.bind(node.id, NOTHING if is_deleted else OTHER)
            return OTHER
        return self.follow(node, self.scope.look_up(node.id), "")

    def read_Attribute(self, node: ast.Attribute) -> Meanings:
        if not isinstance(node.ctx, ast.Load):
            self.note_assignment(self.read(node.value), node.attr)
            return OTHER
        start, path = split_attributes(node)
        if isinstance(start, ast.Name):
            return self.follow(node, self.scope.look_up(start.id), path)
        return self.follow(node, self.read(start), path)

    def note_assignment(self, owners: Meanings, name: str) -> None:
        self.ledger.assigned.update(f"{o}.{name}" for o in owners if is_jax(o))

    def read_Call(self, node: ast.Call) -> Meanings:
        function = self.read(node.func)
        if isinstance(node.func, ast.Name) and not self.scope.is_in_function:
            self.top_calls.setdefault(node.func.id, []).append(self.guard)
        arguments = [self.read(argument) for argument in node.args]
        for keyword in node.keywords:
            self.read(keyword.value)
        if arguments and function and function <= PARTIALS:
            self.judge_arguments(arguments[0], node.args[1:], node.keywords)
            return OTHER
        self.judge_arguments(function, node.args, node.keywords)
        named = [keyword.value for keyword in node.keywords if keyword.arg == "name"]
        match node.args or named:
            case [ast.Constant(value=str(text)) as literal, *_]:
                if function & OPTION_USERS:
                    self.judge(literal, function, lambda _: problems.of_option(text))
                elif is_jax(text) and function == {"importlib.import_module"}:
                    return self.judge(literal, frozenset([text]), problems.of_module)
            case [_, ast.Constant(value=str(text))] if function == {"builtins.getattr"}:
                return self.follow(node, arguments[0], f".{text}")
            case [_, ast.Constant(value=str(text)), _] if function == {SETATTR}:
                self.note_assignment(arguments[0], text)
        return OTHER

    def judge_arguments(
        self, function: Meanings, values: list[ast.expr], keywords: list[ast.keyword]
    ) -> None:
        if not any(map(is_jax, function)):
            return
        plain = [value for value in values if not isinstance(value, ast.Starred)]
        if plain:
            count = len(plain)
            self.judge(plain[-1], function, lambda f: problems.of_positions(f, count))
        for keyword in keywords:
            for name in keyword_names(keyword):
                self.judge_keyword(keyword, function, name)

    def judge_keyword(self, node: ast.keyword, function: Meanings, name: str) -> None:
        self.judge(node, function, lambda f: problems.of_keyword(f, name))

    def read_IfExp(self, node: ast.IfExp) -> Meanings:
        self.read(node.test)
        if (holds := self.holds(node.test)) is not None:
            return self.read(node.body if holds else node.orelse)
        return self.read(node.body) | self.read(node.orelse)

    def read_BoolOp(self, node: ast.BoolOp) -> Meanings:
        meanings = NOTHING
        for value in node.values:
            meanings |= self.read(value)
            if self.holds(value) == isinstance(node.op, ast.Or):
                break
        return meanings

    def read_NamedExpr(self, node: ast.NamedExpr) -> Meanings:
        meanings = self.read(node.value)
        scope = self.scope
        while scope.kind == "comprehension" and scope.parent:
            scope = scope.parent
        scope.bind(node.target.id, meanings)
        return meanings

    def read_comprehension_of(self, node: Comprehension) -> None:
        # Only the first iterable is evaluated outside the comprehension's own scope.
        self.read(node.generators[0].iter)
        with self.inside("comprehension"):
            for index, loop in enumerate(node.generators):
                if index:
                    self.read(loop.iter)
                self.read_all([loop.target, *loop.ifs])
            is_dict = isinstance(node, ast.DictComp)
            for field in ("key", "value") if is_dict else ("elt",):
                self.read(getattr(node, field))

    read_ListComp = read_SetComp = read_comprehension_of
    read_DictComp = read_GeneratorExp = read_comprehension_of

    def read_Lambda(self, node: ast.Lambda) -> None:
        self.define(node)

    def define(self, function: Function) -> None:
        self.read_all([*function.args.defaults, *function.args.kw_defaults])
        scope = Scope(self.scope, "function")
        for parameter in parameters_of(function):
            scope.bind(parameter.arg, OTHER)
            scope.parameters.add(parameter.arg)
        # A `try` around a definition catches nothing that a later call raises.
        guard = Guard(self.guard.excuse)
        self.postponed.append(Postponed(function, self.code, scope, guard))


def parameters_of(function: Function) -> list[ast.arg]:
    args = function.args
    starred = [arg for arg in (args.vararg, args.kwarg) if arg]
    return [*args.posonlyargs, *args.args, *args.kwonlyargs, *starred]


def keyword_names(keyword: ast.keyword) -> list[str]:
    """The name in `name=value`, or those in `**{"name": value}`."""
    if keyword.arg:
        return [keyword.arg]
    keys = keyword.value.keys if isinstance(keyword.value, ast.Dict) else []
    return [str(key.value) for key in keys if isinstance(key, ast.Constant)]
