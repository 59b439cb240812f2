"""Follow a program's statements in order, through its branches and definitions."""

import ast
import contextlib
import sys
from collections.abc import Iterator, Sequence

from steadyjax._check import guards
from steadyjax._check.attempts import imports_another_library, imports_only_jax
from steadyjax._check.expressions import Postponed, parameters_of
from steadyjax._check.guards import Guard
from steadyjax._check.imports import ImportReader
from steadyjax._check.installed import is_jax
from steadyjax._check.project import Project
from steadyjax._check.records import Code, Use
from steadyjax._check.scopes import OTHER, Bindings, Meanings
from steadyjax._check.sources import MAX_DEPTH

FRAMES_PER_LEVEL = 5
SKIPS_WHEN = {"skipif": True, "skipIf": True, "skipUnless": False}


class RefusalError(Exception):
    """A test of JAX's version stops the file, by raising an error or by exiting."""


def find_uses(cells: list[Code], project: Project) -> list[Use]:
    """The uses of old JAX in a file, or in cells that run one after another.

    Raises RecursionError for code that is nested more than MAX_DEPTH deep.
    """
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + FRAMES_PER_LEVEL * MAX_DEPTH)
    try:
        return StatementReader(cells, project).read_cells(cells)
    except RefusalError:
        # The file can't run here, so it is the code for other versions that needs work.
        reader = StatementReader(cells, project)
        reader.evaluates_tests = False
        return [in_refusing_file(use) for use in reader.read_cells(cells)]
    finally:
        sys.setrecursionlimit(limit)


def in_refusing_file(use: Use) -> Use:
    """No fallback keeps such a file running."""
    is_guarded = use.excuse in (guards.BY_TRY, guards.BY_FALLBACK)
    return use._replace(excuse="" if is_guarded else use.excuse, hint=guards.REFUSED)


class StatementReader(ImportReader):
    skips_annotations = False
    # What surrounds each way in which the top level reaches the code being read.
    callers: Sequence[Guard] = (Guard(),)

    def read_cells(self, cells: list[Code]) -> list[Use]:
        for self.code in cells:
            self.read_block(self.code.statements)
        self.read_postponed()
        return self.ledger.in_order()

    def read_block(self, block: list[ast.stmt]) -> bool:
        """Return whether the installed JAX is sure to leave the block early."""
        with self.guarded(self.guard):  # A `try` may guard the rest of its block.
            for index, node in enumerate(block):
                holds = self.holds(node.test) if isinstance(node, ast.If) else None
                if isinstance(node, guards.Try):
                    self.read_try(
                        node,
                        block[max(0, index - 5) : index],
                        block[index + 1 : index + 2],
                    )
                elif isinstance(node, ast.If) and holds is not None:
                    self.read(node.test)
                    branch = node.body if holds else node.orelse
                    leaves = guards.leaves(branch) or guards.skips_the_test(branch)
                    if self.read_block(branch) or leaves:
                        return True
                    if guards.stops(branch):
                        self.refuse(branch[-1])
                        return True
                else:
                    self.read(node)
        return False

    def refuse(self, stop: ast.stmt) -> None:
        """Follow a version test's `raise` or exit, to see if it stops the file."""
        if self.guard.excuse:
            return
        if self.guard.survives(stop):
            self.ledger.refusals.append(guards.error_raised(stop))
        elif not all(caller.survives(stop) for caller in self.callers):
            raise RefusalError

    def read_branch(self, block: list[ast.stmt], guard: Guard) -> list[Bindings]:
        """What the block binds, in a list that is empty if nothing follows it."""
        with self.guarded(guard), self.scope.branch() as bindings:
            self.read_block(block)
        return [bindings] if guards.falls_through(block) else []

    def read_postponed(self) -> None:
        while self.postponed:
            # A function that binds a global goes before those that may read it.
            batch = sorted(self.postponed, key=declares_globals, reverse=True)
            self.postponed = []
            for function, self.code, self.scope, self.guard in batch:
                if isinstance(function, ast.Lambda):
                    self.read(function.body)
                else:
                    self.callers = self.top_calls.get(function.name, [])
                    self.read_block(function.body)

    # Bindings

    def read_ImportFrom(self, node: ast.ImportFrom) -> None:
        if node.module == "__future__":
            self.skips_annotations |= any(a.name == "annotations" for a in node.names)
        super().read_ImportFrom(node)

    def read_Assign(self, node: ast.Assign) -> None:
        if pairs := paired(node):
            values = [self.read(value) for _, value in pairs]
            for (target, _), meanings in zip(pairs, values, strict=True):
                self.assign(target, meanings)
        else:
            meanings = self.read(node.value)
            for target in node.targets:
                self.assign(target, meanings)

    def assign(self, target: ast.expr, meanings: Meanings) -> None:
        if isinstance(target, ast.Name):
            self.scope.bind(target.id, meanings)
        else:
            self.read(target)

    def read_AnnAssign(self, node: ast.AnnAssign) -> None:
        # Python never evaluates the annotation of a local variable.
        self.read_annotation(node.annotation, self.scope.kind == "function")
        if node.value:
            self.assign(node.target, self.read(node.value))

    def read_annotation(self, node: ast.expr | None, is_skipped: bool = False) -> None:
        excuse = guards.BY_TYPING if is_skipped or self.skips_annotations else ""
        if node:
            with self.guarded(self.guard.excusing(excuse)):
                self.read(node)

    def read_TypeAlias(self, node: ast.stmt) -> None:
        name, *_, value = ast.iter_child_nodes(node)
        with self.guarded(self.guard.excusing(guards.BY_TYPING)):
            self.read(value)
        self.read(name)

    def read_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        for name in node.names:
            self.scope.share(name, is_global=isinstance(node, ast.Global))

    read_Nonlocal = read_Global

    def read_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self.read_all(node.decorator_list)
        for parameter in parameters_of(node):
            self.read_annotation(parameter.annotation)
        self.read_annotation(node.returns)
        with self.unless_skipped(node.decorator_list):
            self.define(node)
        self.scope.bind(node.name, OTHER)

    read_AsyncFunctionDef = read_FunctionDef

    def read_ClassDef(self, node: ast.ClassDef) -> None:
        self.read_all([*node.decorator_list, *node.bases, *node.keywords])
        with self.unless_skipped(node.decorator_list), self.inside("class"):
            self.read_block(node.body)
        self.scope.bind(node.name, OTHER)

    @contextlib.contextmanager
    def unless_skipped(self, decorators: list[ast.expr]) -> Iterator[None]:
        """Leave unread the functions defined in this, if they are skipped tests."""
        count = len(self.postponed)
        yield
        if any(map(self.skips, decorators)):
            del self.postponed[count:]

    def skips(self, decorator: ast.expr) -> bool:
        match decorator:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [test, *_]):
                return name in SKIPS_WHEN and self.holds(test) is SKIPS_WHEN[name]
        return False

    def read_MatchAs(
        self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping
    ) -> None:
        self.read_parts(node)
        if name := node.rest if isinstance(node, ast.MatchMapping) else node.name:
            self.scope.bind(name, OTHER)

    read_MatchStar = read_MatchMapping = read_MatchAs

    # Branches

    def read_If(self, node: ast.If) -> None:
        test = node.test
        body, orelse = node.body, node.orelse
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test = test.operand
            body, orelse = orelse, body
        is_for_types = bool(self.read(test) & guards.TYPE_CHECKING)
        guard = self.guard.inside_if(self.code.lines[test.lineno - 1 : test.end_lineno])
        body_guard = guard.excusing(guards.BY_TYPING if is_for_types else "")
        body_ends = self.read_branch(body, body_guard)
        other_ends = self.read_branch(orelse, guard)
        if is_for_types and body_ends and other_ends:
            self.scope.merge([body_ends[0] | other_ends[0]])  # What runs wins.
        else:
            self.scope.merge(body_ends + other_ends)

    def read_For(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        is_while = isinstance(node, ast.While)
        for field in ("test",) if is_while else ("iter", "target"):
            self.read(getattr(node, field))
        self.scope.merge([*self.read_branch(node.body, self.guard), {}])
        self.scope.merge([*self.read_branch(node.orelse, self.guard), {}])

    read_AsyncFor = read_While = read_For

    def read_Match(self, node: ast.Match) -> None:
        self.read(node.subject)
        ends: list[Bindings] = [{}]
        for case in node.cases:
            with self.scope.branch() as bindings:
                self.read_all([case.pattern, case.guard])
                self.read_block(case.body)
            ends.append(bindings)
        self.scope.merge(ends)

    def read_With(self, node: ast.With | ast.AsyncWith) -> None:
        guard = self.guard
        for item in node.items:
            self.read(item)
            guard = guard.inside_with(item.context_expr)
        with self.guarded(guard):
            self.read_block(node.body)

    read_AsyncWith = read_With

    def read_try(
        self, node: guards.Try, preceding: list[ast.stmt], following: list[ast.stmt]
    ) -> None:
        """With the last few statements, and the next one if there is one."""
        goes_on = guards.leaves(node.body) or guards.leaves(node.orelse)
        whole = guards.with_defaults(node, preceding)
        guard = self.guard.inside_try(whole, following if goes_on else [], self.holes)
        count = len(self.ledger.raised)
        refusal_count = len(self.ledger.refusals)
        with self.scope.branch() as bindings:
            with self.guarded(guard):
                self.read_block(node.body)
            for_old_jax = self.handlers_for_old_jax(node)
            raised = self.ledger.raised[count:]
            escaping = [e for e in raised if not guards.handler_of(e, node.handlers)]
            self.ledger.raised[count:] = escaping
            fails = len(escaping) < len(raised)
            with self.guarded(self.guard.excusing(guards.BY_TRY if fails else "")):
                self.read_block(node.orelse)

        ends = [bindings]
        errors = [*raised, *self.ledger.refusals[refusal_count:]]
        is_sure_to_work = imports_only_jax(node.body) and not errors
        for handler in node.handlers:
            handler_ends = self.read_handler(handler, errors, handler in for_old_jax)
            if not is_sure_to_work:
                ends += handler_ends
        self.scope.merge(ends)
        self.read_block(node.finalbody)
        is_handled = any(
            guards.handler_of(e, for_old_jax) for e in guards.OLD_CODE_ERRORS
        )
        if goes_on and is_handled and not errors:
            self.guard = self.guard.excusing(guards.BY_FALLBACK)

    def handlers_for_old_jax(self, node: guards.Try) -> list[ast.ExceptHandler]:
        """The other handlers may run on any JAX, so they have to work."""
        if not self.involves_jax(node.body):
            return []
        handlers = node.handlers
        if imports_another_library(node.body):
            handlers = [
                h for h in handlers if not guards.catches(h, ModuleNotFoundError)
            ]
        if not self.tries_only_jax(node.body):  # Such as loading a file.
            handlers = [h for h in handlers if not guards.catches(h, Exception)]
        return handlers

    def involves_jax(self, block: list[ast.stmt]) -> bool:
        """An import may be the project's own, and fail for an old JAX."""
        imports = any(isinstance(s, ast.Import | ast.ImportFrom) for s in block)
        return imports or self.uses_jax(ast.Module(block, []))

    def tries_only_jax(self, block: list[ast.stmt]) -> bool:
        """Whether the block calls nothing else."""
        nodes = ast.walk(ast.Module(block, []))
        return all(self.uses_jax(x.func) for x in nodes if isinstance(x, ast.Call))

    def uses_jax(self, tree: ast.AST) -> bool:
        names = guards.names_in(tree)
        return any(is_jax(m) for name in names for m in self.scope.look_up(name))

    def read_handler(
        self,
        handler: ast.ExceptHandler,
        raised: list[type[BaseException]],
        is_for_old_jax: bool,
    ) -> list[Bindings]:
        errors = guards.errors_named(handler.type)
        # Once the `try` has failed, its handler is the code that has to work.
        is_reached = any(issubclass(error, errors) for error in raised)
        is_fallback = is_for_old_jax and any(
            issubclass(error, errors) for error in guards.OLD_CODE_ERRORS
        )
        excuse = guards.BY_FALLBACK if is_fallback and not is_reached else ""
        guard = self.guard.excusing(excuse)
        with self.guarded(guard), self.scope.branch() as bindings:
            self.read_all([handler.type])
            if handler.name:
                self.scope.bind(handler.name, OTHER)
            self.read_block(handler.body)
        return [bindings] if guards.falls_through(handler.body) else []


def paired(node: ast.Assign) -> list[tuple[ast.expr, ast.expr]]:
    """Each target with its value, if the statement is like `a, b = x, y`."""
    match node:
        case ast.Assign([ast.Tuple(left)], ast.Tuple(right)) if len(left) == len(right):
            return list(zip(left, right, strict=True))
    return []


def declares_globals(postponed: Postponed) -> bool:
    if isinstance(postponed.function, ast.Lambda):
        return False
    body = postponed.function.body
    return any(isinstance(line, ast.Global | ast.Nonlocal) for line in body)
