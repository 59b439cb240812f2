"""Find what a file's classes give their instances, without evaluating anything."""

import ast
from pathlib import Path

from steadyjax._check.definitions import (
    FUNCTIONS,
    ON_SELF,
    Definition,
    Definitions,
    binds,
    is_none,
    name_of,
)

CONSTRUCTORS = ("__init__", "__post_init__")


def on_self(file: Definitions, name: str) -> list[Definition]:
    """Each thing that `self.name` may stand for."""
    found = [file.of(ON_SELF + name)] if ON_SELF + name in file.candidates else []
    for owner in file.classes if name in file.candidates else ():
        found += _in_body(owner, name, file.path)
    if any(map(is_none, found)) and file.set_lazily(ON_SELF + name):
        return [each for each in found if not is_none(each)]
    return found


def field_of(owner: ast.ClassDef, call: ast.Call, name: str) -> ast.expr | None:
    """What a call of a dataclass or a named tuple gives a field, or its default."""
    kinds = " ".join(map(ast.unparse, [*owner.decorator_list, *owner.bases]))
    is_a_record = "NamedTuple" in kinds or ("dataclass" in kinds and not owner.bases)
    given = keywords_of(call)
    if not is_a_record or call.args or None in given or _constructor(owner, "__init__"):
        return None
    field = _field(owner, name)
    return given.get(name, _default(field)) if field else None


def keywords_of(call: ast.Call) -> dict[str | None, ast.expr]:
    """The key of a `**mapping` is None."""
    return {keyword.arg: keyword.value for keyword in call.keywords}


def _in_body(owner: ast.ClassDef, name: str, path: Path) -> list[Definition]:
    """Its definition, in a list that is empty if no instance is left with one."""
    lines = [
        line
        for line in owner.body
        if (line.name == name if isinstance(line, FUNCTIONS) else binds(line, name))
    ]
    field = _field(owner, name)
    if field and (owner.bases or owner.decorator_list):  # As in a Flax module.
        if _is_always_set(owner, name):
            return []
        match _options(field).get("init"):
            case ast.Constant(False):
                return list(filter(None, [_default(field)]))
        return [None]  # The caller can set it.
    is_only_declared = field and not field.value and len(lines) == 1
    return [Definitions(path, lines).of(name)] if lines and not is_only_declared else []


def _field(owner: ast.ClassDef, name: str) -> ast.AnnAssign | None:
    annotated = (line for line in owner.body if isinstance(line, ast.AnnAssign))
    named = (line for line in annotated if name_of(line.target) == name)
    return next((x for x in named if "ClassVar" not in ast.dump(x.annotation)), None)


def _options(field: ast.AnnAssign) -> dict[str | None, ast.expr]:
    """The arguments of `dataclasses.field`, or those that would mean the same."""
    match field.value:
        case ast.Call(ast.Name("field") | ast.Attribute(attr="field")) as call:
            return keywords_of(call)
    return {"default": field.value} if field.value else {}


def _default(field: ast.AnnAssign) -> ast.expr | None:
    options = _options(field)
    match options.get("default_factory"):
        case ast.Lambda(body=body):
            return body
        case ast.expr() as factory:
            return ast.Call(factory, [], [])
    return options.get("default")


def _constructor(owner: ast.ClassDef, *names: str) -> list[ast.stmt]:
    methods = (line for line in owner.body if isinstance(line, ast.FunctionDef))
    return [line for each in methods if each.name in names for line in each.body]


def _is_always_set(owner: ast.ClassDef, name: str) -> bool:
    for line in _constructor(owner, *CONSTRUCTORS):
        if any(isinstance(node, ast.Return) for node in ast.walk(line)):
            break
        is_simple = isinstance(line, ast.Assign | ast.AnnAssign | ast.Expr)
        if is_simple and binds(line, ON_SELF + name):
            return True
    return False
