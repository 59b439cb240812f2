"""What the imports in the body of a `try` come to."""

import ast
import sys

from steadyjax._check import problems
from steadyjax._check.definitions import walk
from steadyjax._check.installed import PACKAGES, is_jax
from steadyjax._check.records import Kind, Problem

# Wherever JAX is installed, so are these.
BESIDE_JAX = {*PACKAGES, *sys.stdlib_module_names, "ml_dtypes", "numpy", "scipy"}


def imports_only_jax(block: list[ast.stmt]) -> bool:
    for statement in block:
        match statement:
            case ast.Import(names=aliases) if all(is_jax(a.name) for a in aliases):
                continue
            case ast.ImportFrom(module=str(module), level=0) if is_jax(module):
                continue
        return False
    return True


def imports_another_library(block: list[ast.stmt]) -> bool:
    """Whether the block imports something that may not be installed."""
    modules = []
    for node in walk(block):
        match node:
            case ast.Import(aliases):
                modules += [alias.name for alias in aliases]
            case ast.ImportFrom(module, _, level):
                modules.append("." * level + (module or ""))
            case ast.Call(
                ast.Name("import_module" | "__import__")
                | ast.Attribute(attr="import_module"),
                [ast.Constant(str(module)), *_],
            ):
                modules.append(module)
    packages = {module.partition(".")[0] for module in modules}
    # Without JAX in the `try`, it is there for the other import, whatever that is.
    return bool(packages - BESIDE_JAX if any(map(is_jax, packages)) else packages)


def problem_of_import(module: str, name: str) -> Problem | None:
    """What is wrong with `from module import name`."""
    problem = problems.of_module(module, name)
    if problem is None or problem.kind is Kind.DEPRECATED:
        return problems.of_name(f"{module}.{name}", ImportError)
    return problem


def error_of_import(node: ast.Import | ast.ImportFrom) -> type[Exception] | None:
    """What an import of JAX raises. For any other import, this raises a ValueError."""
    if not imports_only_jax([node]):
        raise ValueError
    for alias in node.names:
        if isinstance(node, ast.Import):
            problem = problems.of_module(alias.name)
        elif alias.name == "*":
            problem = problems.of_module(str(node.module))
        else:
            problem = problem_of_import(str(node.module), alias.name)
        if problem and problem.kind is Kind.NOT_CHECKED:
            raise ValueError(problem.name)
        if problem and problem.kind is Kind.GONE:
            return problem.error
    return None
