"""Evaluate a test of JAX's version or features against the installed JAX.

The user's code is never run. This interprets a few kinds of expression, and gives up on
the rest. Both branches of a test that it gives up on have to work.
"""

import ast
import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from steadyjax._check import attempts, guards, members, probes
from steadyjax._check.definitions import (
    ON_SELF,
    Branches,
    Definition,
    Definitions,
    Imported,
    bindings,
    binds,
    lazy_binding,
)
from steadyjax._check.installed import is_jax, look_up
from steadyjax._check.project import Project, is_module
from steadyjax._check.records import Code, Kind
from steadyjax._check.scopes import Scope, split_attributes

MAX_STEPS = 200  # For one test, since definitions and imports may go round in a circle.
UNKNOWN = (ValueError, TypeError, LookupError, AttributeError, ImportError, OSError)
KEEPS_RESULT = re.compile("cache|^(property|staticmethod|classmethod)$")  # Decorators.
COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


class Frame(NamedTuple):
    """Where an expression's names are looked up."""

    file: Definitions
    names: dict[str, Any]  # The variables of a helper function or a comprehension.

    def with_names(self, names: dict[str, Any]) -> "Frame":
        return Frame(self.file, self.names | names)


@dataclass
class Class:
    node: ast.ClassDef
    file: Definitions


@dataclass
class Instance:
    """Only its attributes are known."""

    of: Class | None  # None for a `SimpleNamespace`.
    call: ast.Call
    frame: Frame  # That of the call.

    def __eq__(self, other: object) -> bool:
        raise ValueError


class Member(NamedTuple):
    """A name in a module or a class, which code elsewhere could assign to."""

    file: Path
    owner: str
    name: str


class Conditions:
    """The tests in one file."""

    def __init__(self, cells: list[Code], project: Project) -> None:
        self.file = Definitions.in_file(cells)
        self.project = project
        self.scope = Scope()
        self.steps = 0
        self.questions = 0  # How often the installed JAX has been asked.
        self.members: list[Member] = []
        self.instance_members: list[tuple[Path, str]] = []
        self.defined = functools.cache(members.on_self)
        self.lineage = functools.cache(self._lineage)

    def holds(self, test: ast.expr, scope: Scope) -> bool | None:
        """None, unless the installed JAX decides the test."""
        self.scope = scope
        self.steps = 0
        self.members, self.instance_members = [], []
        try:
            holds = bool(self.answer(test, Frame(self.file, {})))
        except UNKNOWN:
            return None
        is_changed = any(self.project.assigns(*member) for member in self.members)
        is_changed |= any(self.project.overrides(*x) for x in self.instance_members)
        return None if is_changed else holds

    def answer(self, test: ast.expr, frame: Frame) -> Any:
        """A setting such as `DEBUG = False` decides nothing: people change those."""
        questions = self.questions
        value = self.value(test, frame)
        if self.questions == questions:
            raise ValueError
        return value

    def value(self, node: Definition, frame: Frame) -> Any:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise ValueError
        value = functools.partial(self.value, frame=frame)
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name) if name in frame.names:
                return frame.names[name]
            case ast.Name() | ast.Attribute() if found := self.installed(
                self.dotted_name(node, frame)
            ):
                return found
            case ast.Name(name) if starred := frame.file.starred(name):
                return value(starred)
            case ast.Name(name) if not self.is_unbound(name, frame):
                return self.value(frame.file.of(name), Frame(frame.file, {}))
            case ast.Attribute(ast.Name("self" | "cls"), name):
                return self.on_self(name, frame.file)
            case ast.Attribute(owner, name):
                return self.attribute(value(owner), name)
            case ast.Tuple(items):
                return tuple(map(value, items))
            case ast.List(items):
                return list(map(value, items))
            # Only a table of comparisons, since one of settings may be changed.
            case ast.Dict(keys, entries) if all(
                self.dotted_name(each, frame).startswith("operator.")
                for each in entries
            ):
                return dict(zip(map(value, keys), map(value, entries), strict=True))
            case ast.Subscript(items, index):
                return value(items)[value(index)]
            case ast.Slice(start, stop, step):
                return slice(*(part and value(part) for part in (start, stop, step)))
            case ast.Call(function) if (
                self.dotted_name(function, frame) == "types.SimpleNamespace"
            ):
                return Instance(None, node, frame)
            case ast.Call(function, arguments, keywords):
                if isinstance(callee := value(function), Class):
                    return Instance(callee, node, frame)
                named = {str(k.arg): value(k.value) for k in keywords}
                return callee(*map(value, arguments), **named)
            case ast.Compare(first, [sign], [bound]) if self.is_trusted(first, frame):
                # The project may keep two parts or three, so both have to agree.
                versions = (jax.__version_info__[:2], jax.__version_info__[:3])
                if not isinstance(limit := value(bound), tuple):
                    raise ValueError
                (holds,) = {COMPARISONS[type(sign)](v, limit) for v in versions}
                self.questions += 1
                return holds
            case ast.Compare(first, signs, rest):
                pairs = itertools.pairwise(map(value, [first, *rest]))
                return all(COMPARISONS[type(sign)](*next(pairs)) for sign in signs)
            case ast.UnaryOp(ast.Not(), operand):
                return not value(operand)
            case ast.BoolOp():
                return self.combined(node, frame)
            case ast.IfExp(test, body, orelse):
                return self.choice(body if self.answer(test, frame) else orelse, frame)
            case ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop]):
                target = ast.unparse(loop.target)
                rounds = (frame.with_names({target: v}) for v in value(loop.iter))
                kept = (f for f in rounds if all(self.value(t, f) for t in loop.ifs))
                return [self.value(item, inner) for inner in kept]
            case ast.FunctionDef():
                return functools.partial(self.call, node, frame.file)
            case ast.ClassDef():
                return Class(node, frame.file)
            case Imported(name, level):
                if not level and (found := self.installed(name)):
                    return found
                if folder := self.project.start_of(node, frame.file.path):
                    return functools.reduce(self.attribute, name.split("."), folder)
            case Branches(name, block):
                *_, last = self.live_definitions(name, block, frame)
                return self.choice(last, frame)
        raise ValueError

    def dotted_name(self, node: ast.expr, frame: Frame) -> str:
        start, path = split_attributes(node)
        if not isinstance(start, ast.Name) or start.id in frame.names:
            return ""
        scope = self.scope if frame.file is self.file else frame.file.imports
        meanings = scope.look_up(start.id)
        return min(meanings) + path if len(meanings) == 1 else ""

    def is_unbound(self, name: str, frame: Frame) -> bool:
        """Whether a name is a builtin or a parameter, which saves a search for it."""
        return frame.file is self.file and (
            name in self.scope.parameters
            or self.scope.look_up(name) == {f"builtins.{name}"}
        )

    def is_trusted(self, node: ast.expr, frame: Frame) -> bool:
        """Two names for JAX's version, whose definitions may be in another library."""
        match node:
            case ast.Call(function, [ast.Name("jax") | ast.Constant("jax")], []):
                return self.dotted_name(function, frame).endswith(".module_version")
            case ast.Name(name) | ast.Attribute(attr=name) if (
                name.lower() == "jax_version"
            ):
                start, _ = split_attributes(node)
                source = isinstance(start, ast.Name) and frame.file.of(start.id)
                if isinstance(source, Imported):
                    return not self.project.has_file_for(source, frame.file.path)
        return False

    def installed(self, name: str) -> object:
        """What a dotted name stands for, if it is JAX's or one of the probes."""
        if name in probes.QUESTIONS:
            self.questions += 1
            return probes.QUESTIONS[name]
        if not is_jax(name) or look_up(name).value is None:
            return probes.CONVERSIONS.get(name)
        found = probes.value_of(name)
        self.questions += not isinstance(found, probes.Feature)
        return found

    def attribute(self, owner: object, name: str) -> Any:
        """A path stands for one of the project's modules."""
        match owner:
            case Path() if is_module(owner / name):
                return owner / name
            case Path() if module := self.project.definitions(owner):
                owner_name, file, body = owner.name, module, module
            case Class():
                for each in self.with_bases(owner):
                    owner_name, file = each.node.name, each.file
                    body = Definitions(file.path, each.node.body)
                    if name in body.candidates:
                        break
                    self.members.append(Member(file.path, owner_name, name))
            case Instance():
                return self.of_instance(owner, name)
            case _ if name in probes.ATTRIBUTES:
                return getattr(owner, name)
            case _:
                raise ValueError
        self.members.append(Member(file.path, owner_name, name))
        definition = body.of(name)
        if isinstance(definition, ast.FunctionDef):
            return self.method(definition, file, is_on_an_instance=False)
        if len(body.candidates.get(name, ())) > 1 and body.set_lazily(name):
            raise ValueError  # From outside, it may be read while it is still None.
        return self.value(definition, Frame(file, {}))

    def of_instance(self, instance: Instance, name: str) -> Any:
        if self.project.sets_any_attribute:
            raise ValueError
        owner, call, frame = instance.of, instance.call, instance.frame
        given = members.keywords_of(call)
        field = members.field_of(owner.node, call, name) if owner else given[name]
        if owner and (field is None or ON_SELF + name in owner.file.candidates):
            return self.on_self(name, owner.file)
        if owner and name not in given:
            frame = Frame(owner.file, {})
        self.members.append(Member(frame.file.path, "", name))
        return self.value(field, frame)

    def with_bases(self, owner: Class) -> list[Class]:
        """Only the project's, since `Enum` or a decorator may change attributes."""
        node = owner.node
        decorators = map(ast.unparse, node.decorator_list)
        if node.keywords or not all("dataclass" in each for each in decorators):
            raise ValueError
        match [self.value(base, Frame(owner.file, {})) for base in node.bases]:
            case []:
                return [owner]
            case [Class() as base]:
                return [owner, *self.with_bases(base)]
        raise ValueError

    def on_self(self, name: str, file: Definitions) -> Any:
        if not (found := self.defined(file, name)):
            file, *_ = (each for each in self.lineage(file) if self.defined(each, name))
            found = self.defined(file, name)
        definition = found[0]
        self.instance_members.append((file.path, name))
        if not isinstance(definition, ast.FunctionDef):
            return self.value(definition, Frame(file, {}))
        return self.method(definition, file, is_on_an_instance=True)

    def method(
        self, function: ast.FunctionDef, file: Definitions, is_on_an_instance: bool
    ) -> Any:
        decorators = " ".join(map(ast.unparse, function.decorator_list))
        is_bound = is_on_an_instance or "classmethod" in decorators
        first = (None,) if is_bound and "staticmethod" not in decorators else ()
        method = functools.partial(self.call, function, file, *first)
        return method() if "property" in decorators else method

    def _lineage(self, file: Definitions) -> list[Definitions]:
        """It, and then each of the project's files that its classes inherit from."""
        files, counts = [file], (self.steps, self.questions)
        for each in files:
            for base in (base for owner in each.classes for base in owner.bases):
                name = base.value if isinstance(base, ast.Subscript) else base
                self.steps = 0
                with contextlib.suppress(*UNKNOWN):
                    home = self.value(name, Frame(each, {})).file
                    if all(home.path != known.path for known in files):
                        files.append(home)
        self.steps, self.questions = counts
        return files

    def choice(self, chosen: Definition, frame: Frame) -> Any:
        """JAX's version may choose a setting, which then still decides nothing."""
        if isinstance(chosen, ast.expr) and guards.names_in(chosen):
            return self.answer(chosen, frame)
        if isinstance(chosen, Imported) and not is_jax(chosen.name):
            raise ValueError
        return self.value(chosen, frame)

    def live_definitions(
        self, name: str, block: list[ast.stmt], frame: Frame
    ) -> Iterator[Definition]:
        """What the name is bound to, in order, as the block runs on this JAX."""
        for statement in (each for each in block if binds(each, name)):
            match statement:
                case ast.If(test, body, orelse) if not binds(test, name):
                    branch = body if self.answer(test, frame) else orelse
                    yield from self.live_definitions(name, branch, frame)
                case ast.Try(finalbody=last):
                    steps = self.steps_of_try(statement, frame) + last
                    yield from self.live_definitions(name, steps, frame)
                case ast.Assign() | ast.AnnAssign() | ast.Import() | ast.ImportFrom():
                    yield from (d for bound, d in bindings(statement) if bound == name)
                case _:  # Such as a loop, or a function that may be called at any time.
                    raise ValueError

    def steps_of_try(self, node: ast.Try, frame: Frame) -> list[ast.stmt]:
        """The statements that run to their end on this JAX."""
        for index, statement in enumerate(node.body):
            if error := self.error_of(statement, frame):
                handler = guards.handler_of(error, node.handlers)
                # Code that a broken import turns off is wanted, so it has to work.
                if not handler or guards.does_without_jax(node.body, handler):
                    raise ValueError
                return node.body[:index] + handler.body
        return node.body + node.orelse

    def error_of(self, statement: ast.stmt, frame: Frame) -> type[Exception] | None:
        match statement:
            case ast.Import() | ast.ImportFrom():
                self.questions += 1
                return attempts.error_of_import(statement)
            case (
                ast.Assign([ast.Name() | ast.Attribute(ast.Name("self"))], value)
                | ast.Expr(value)
                | ast.Return(ast.expr() as value)
            ):
                name = self.dotted_name(value, frame)
                if is_jax(name) and look_up(name).kind is Kind.GONE:
                    self.questions += 1
                    return AttributeError
                self.questions += isinstance(self.value(value, frame), probes.Feature)
                return None
        raise ValueError

    def combined(self, node: ast.BoolOp, frame: Frame) -> Any:
        """`x and False` is false, and `x or True` is true, whatever `x` is."""
        is_sure = True
        for operand in node.values:
            try:
                value = self.answer(operand, frame)
            except UNKNOWN:
                is_sure = False
                continue
            if bool(value) == isinstance(node.op, ast.Or):
                is_sure |= isinstance(value, bool)
                break
        if not is_sure:
            raise ValueError
        return value

    def call(self, helper: ast.FunctionDef, file: Definitions, *values: object) -> Any:
        """The result of a function that only assigns, asks about JAX and returns."""
        if not all(KEEPS_RESULT.search(ast.unparse(d)) for d in helper.decorator_list):
            raise ValueError
        parameters = [parameter.arg for parameter in helper.args.args]
        if helper.args.vararg:
            values = (*values[: len(parameters)], values[len(parameters) :])
            parameters.append(helper.args.vararg.arg)
        frame = Frame(file, dict(zip(parameters, values, strict=True)))
        steps = list(helper.body)
        while steps:
            match steps.pop(0):
                case ast.Expr(ast.Constant()) | ast.Pass():  # Such as a docstring.
                    pass
                # A cache stands for its value wherever it is read.
                case ast.Global():
                    pass
                case ast.If() as line if (cached := lazy_binding(line)) and (
                    file.set_lazily(cached[0])
                ):
                    pass
                case ast.Import() | ast.ImportFrom() as line if not self.error_of(
                    line, frame
                ):
                    pass
                case ast.Assign([ast.Name(name)], value):
                    frame.names[name] = self.value(value, frame)
                case ast.If(test, body, orelse):
                    steps[:0] = body if self.answer(test, frame) else orelse
                case ast.Try(finalbody=[]) as attempt:
                    steps[:0] = self.steps_of_try(attempt, frame)
                case ast.Return(ast.expr() as value):
                    return self.value(value, frame)
                case _:
                    break
        raise ValueError
