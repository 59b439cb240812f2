"""Imports between the package's parts run one way."""

import ast
from pathlib import Path

import pytest

import steadyjax

PACKAGE = Path(steadyjax.__file__).parent
# A part may import itself, and those on later lines.
LAYERS = [
    {"__main__"},
    {"__init__", "_cli"},
    {"_tiled", "_stop"},
    {"_softmax", "_audit", "_find", "_check", "_loss_scale"},
    {"_inputs", "_sharding", "_chapters", "_flax"},
]
FINDER_LAYERS = [
    {"__init__"},
    {"gradient"},
    {"nan", "rounding", "difference"},
    {"report", "distance"},
    {"trace"},
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "prefix", "layers"),
    [
        (PACKAGE, "steadyjax.", LAYERS),
        (PACKAGE / "_find", "steadyjax._find.", FINDER_LAYERS),
    ],
    ids=["package", "finders"],
)
def test_imports_run_downwards(folder, prefix, layers):
    depth = {part: number for number, layer in enumerate(layers) for part in layer}
    for path in folder.rglob("*.py"):
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        for module in imported_modules(path):
            if module.startswith(prefix):
                other = module.removeprefix(prefix).split(".")[0]
                assert other == own or depth[other] > depth[own], (path, module)


def test_private_jax_is_imported_only_where_its_absence_is_survived():
    imports = {(p.name, m) for p in PACKAGE.rglob("*.py") for m in imported_modules(p)}
    private = {(file, m) for file, m in imports if m.startswith("jax") and "._" in m}
    assert private == {("dispatch.py", f"jax._src.{x}") for x in ("config", "pjit")}
