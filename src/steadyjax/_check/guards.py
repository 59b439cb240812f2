"""Recognise the ways in which a program allows for more than one version of JAX."""

import ast
import builtins
import re
from typing import NamedTuple

from steadyjax._check.definitions import bindings
from steadyjax._check.holes import Holes
from steadyjax._check.installed import is_jax
from steadyjax._check.records import Kind, Problem

Errors = tuple[type[BaseException], ...]
Try = ast.Try | ast.TryStar

TYPE_CHECKING = {"typing.TYPE_CHECKING", "typing_extensions.TYPE_CHECKING"}
# What an old name or keyword raises.
OLD_CODE_ERRORS = (ModuleNotFoundError, ImportError, AttributeError, TypeError)
ERROR_TESTS = ("raises", "assertRaises", "assertRaisesRegex")
# Part of the name of a call that only tells someone, such as `self.logger.info`.
REPORTS = re.compile(
    r"(?<![a-z])(p?print|log(ger|ging)?|warn(ings?)?|traceback|std(err|out)|echo"
    r"|debug|info|error|exception)(?![a-z])",
    re.IGNORECASE,
)
EXITS = ("sys.exit", "exit", "quit", "os._exit")

BY_TRY = "The error is caught here"
BY_FALLBACK = "This is a fallback that may never run"
BY_TYPING = "Only a type checker reads this"
BY_DOUBT = "This alias may stand for another library here"
BY_PATCH = "This file assigns to it"
UNDECIDED = (
    "The version test above can't be evaluated, so if this branch is for another JAX, "
    "end the line with `# steadyjax: ignore`"
)
REFUSED = "This file stops on the installed JAX, so all its branches are checked"


class Guard(NamedTuple):
    """What surrounds a piece of code."""

    excuse: str = ""  # Why the code may never run.
    caught: Errors = ()  # Those of OLD_CODE_ERRORS that the program allows for.
    hint: str = ""  # For the reader of a broken use. It excuses nothing.
    expected: tuple[ast.expr | None, ...] = ()  # What each `except` survives.

    def excusing(self, excuse: str) -> "Guard":
        return self._replace(excuse=self.excuse or excuse)

    def inside_if(self, lines: list[str]) -> "Guard":
        """For both branches of a test, in these lines, that JAX doesn't decide."""
        test = "".join(lines).lower()
        return (
            self._replace(hint=UNDECIDED)
            if "jax" in test and "version" in test
            else self
        )

    def inside_try(self, node: Try, following: list[ast.stmt], holes: Holes) -> "Guard":
        """The first handler that keeps an error decides, and it needs a fallback."""

        def is_allowed_for(error: type[Exception]) -> bool:
            handler = handler_of(error, node.handlers)
            if handler is None:
                return error in self.caught
            if issubclass(error, ImportError) and does_without_jax(node.body, handler):
                return False
            if not leaves(handler.body) and holes.left_by(handler, node):
                return False
            return has_fallback(node.body, handler, following)

        caught = tuple(error for error in OLD_CODE_ERRORS if is_allowed_for(error))
        expected = [h.type for h in node.handlers if not stops(h.body)]
        return self._replace(caught=caught, expected=(*self.expected, *expected))

    def inside_with(self, manager: ast.expr) -> "Guard":
        """`with pytest.raises(...)` wants the error."""
        match manager:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [errors, *_]) if (
                name in ERROR_TESTS
            ):
                wanted = errors_named(errors) + self.caught
                caught = tuple(e for e in OLD_CODE_ERRORS if issubclass(e, wanted))
                return self._replace(caught=caught, expected=(*self.expected, errors))
        return self

    def survives(self, stop: ast.stmt) -> bool:
        """Whether the program goes on after this `raise` or exit."""
        error = error_raised(stop)
        own = names_in(stop) - vars(builtins).keys()  # A class of the program's own.
        return any(
            issubclass(error, errors_named(named)) or (named and own & names_in(named))
            for named in self.expected
        )

    def excuse_for(self, problem: Problem) -> str:
        if problem.kind is Kind.GONE and problem.error in self.caught:
            return self.excuse or BY_TRY
        return self.excuse


def with_defaults(node: Try, preceding: list[ast.stmt]) -> Try:
    """In `HAS_X = False; try: import x; HAS_X = True`, the first line is a fallback.

    So it moves into each handler. But a `try` that calls something has work to do.
    """
    tree = ast.Module(node.body, [])
    if any(isinstance(each, ast.Call) for each in ast.walk(tree)):
        return node
    rebound = {name for name, _ in bindings(tree)}
    defaults: list[ast.stmt] = [
        line
        for line in preceding
        if isinstance(line, ast.Assign)
        and isinstance(line.value, ast.Constant | ast.Attribute)
        and names_in(line.targets[0]) <= rebound
    ]
    handlers = [
        ast.ExceptHandler(h.type, h.name, defaults + h.body) for h in node.handlers
    ]
    return type(node)(node.body, handlers, node.orelse, node.finalbody)


def errors_named(node: ast.expr | None) -> Errors:
    """The built-in exceptions that `except node:` catches."""
    match node:
        case None:
            return (BaseException,)
        case ast.Tuple(elts=items):
            return tuple(error for item in items for error in errors_named(item))
        case ast.Name(id=name):
            value = getattr(builtins, name, None)
            if isinstance(value, type) and issubclass(value, BaseException):
                return (value,)
    return ()


def handler_of(
    error: type[Exception], handlers: list[ast.ExceptHandler]
) -> ast.ExceptHandler | None:
    """The handler that catches this error, unless it ends by raising one."""
    for handler in handlers:
        if catches(handler, error):
            return None if isinstance(handler.body[-1], ast.Raise) else handler
    return None


def catches(handler: ast.ExceptHandler, error: type[Exception]) -> bool:
    return issubclass(error, errors_named(handler.type))


def does_without_jax(body: list[ast.stmt], handler: ast.ExceptHandler) -> bool:
    """Round `import jax`, a handler is for a machine without JAX, unless it uses JAX.

    An old import there turns JAX off in silence.
    """
    plain = [a.name for s in body if isinstance(s, ast.Import) for a in s.names]
    if not {"jax", "jax.numpy"}.intersection(plain):
        return False
    for node in ast.walk(handler):
        match node:
            case (
                ast.alias(name) | ast.ImportFrom(str(name)) | ast.Name(name, ast.Load())
            ):
                if is_jax(name):
                    return False
    return True


def has_fallback(
    body: list[ast.stmt], handler: ast.ExceptHandler, following: list[ast.stmt]
) -> bool:
    """Whether the handler, or the code that only it goes on to, does any work."""
    block = handler.body + (following if falls_through(handler.body) else [])
    if called(handler.body[-1]) in EXITS:
        return False
    steps = [node for s in block for node in ast.walk(s) if isinstance(node, ast.stmt)]
    work = [step for step in steps if not is_report(step, handler.name)]
    gives_up = work != steps and catches(handler, Exception)
    if binds_for_later(body):  # A call such as `cleanup()` leaves the name unbound.
        work = [step for step in work if not called(step)]
    return any(is_work(step, gives_up) for step in work)


def binds_for_later(block: list[ast.stmt]) -> bool:
    """Whether the block binds a name that it doesn't read itself."""
    bound, read = set(), {"_"}
    for node in ast.walk(ast.Module(block, [])):
        match node:
            case ast.Name(name, ast.Load()):
                read.add(name)
            case ast.Name(name):
                bound.add(name)
            case ast.alias(name, alias):
                bound.add(alias or name.partition(".")[0])
    return bool(bound - read)


def is_work(statement: ast.stmt, gives_up: bool) -> bool:
    """`gives_up` says that the handler catches any error at all, and reports it."""
    match statement:
        case ast.Return(None | ast.Constant(None)) | ast.AugAssign(
            _, _, ast.Constant()
        ):
            return False
        case ast.Assign(value=value) | ast.Return(ast.expr() as value) if gives_up:
            # A literal only marks that failure. Elsewhere, `lu = None` is a fallback.
            return bool(names_in(value))
        case ast.Import([ast.alias(name)]):
            return not REPORTS.search(name)
        case ast.Expr(value):
            return not isinstance(value, ast.Constant)
    return not isinstance(
        statement, ast.If | ast.Pass | ast.Continue | ast.Break | ast.Raise
    )


def is_report(statement: ast.stmt, error_name: str | None) -> bool:
    """Whether a statement prints or logs, or passes the error on."""
    function = called(statement)  # `jax.debug.print` is a fallback for `id_print`.
    tells = REPORTS.search(function) and not function.startswith("jax.")
    return bool(tells) or error_name in names_in(statement)


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def called(statement: ast.stmt) -> str:
    match statement:
        case ast.Expr(ast.Call(function)):
            return ast.unparse(function)
    return ""


def leaves(block: list[ast.stmt]) -> bool:
    """Whether the block hands over to other code than that which follows it."""
    return bool(block) and isinstance(block[-1], ast.Return | ast.Continue | ast.Break)


def stops(block: list[ast.stmt]) -> bool:
    """Whether the block ends by raising an error or by exiting."""
    return any(isinstance(s, ast.Raise) or called(s) in EXITS for s in block[-1:])


def skips_the_test(block: list[ast.stmt]) -> bool:
    return any(called(s) in ("pytest.skip", "self.skipTest") for s in block[-1:])


def error_raised(stop: ast.stmt) -> type[BaseException]:
    """The built-in exception that a `raise` or an exit comes to."""
    match stop:
        case ast.Raise(ast.Call(error) | error):
            return next(iter(errors_named(error)), Exception)
    return SystemExit


def falls_through(block: list[ast.stmt]) -> bool:
    return not (block and isinstance(block[-1], ast.Return | ast.Raise))
