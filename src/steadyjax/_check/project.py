"""The other files of the user's project, which are parsed and never imported."""

import ast
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from steadyjax._check import members, sources
from steadyjax._check.definitions import (
    ON_SELF,
    Definitions,
    Imported,
    is_same,
    is_standard,
    readers,
    walk,
)
from steadyjax._check.installed import is_jax
from steadyjax._check.isolation import real
from steadyjax._check.records import Code

MAX_PARSED = 64  # Syntax trees are large.
ANY = "*"


class Project:
    """A module is known by its path, without `.py` or `/__init__.py`."""

    def __init__(self, paths: list[Path], files: list[Path]) -> None:
        self.folders = [real(path) for path in (Path(), *paths)]
        self.files = files  # Those that are being checked.
        self.roots = functools.cache(self._roots)
        self.definitions = functools.lru_cache(MAX_PARSED)(definitions_in)
        self.assigned_in = functools.cache(assigned_in)
        self.assigns = functools.cache(self._assigns)
        self.overrides = functools.cache(self._overrides)

    def start_of(self, imported: Imported, importer: Path) -> Path | None:
        """The folder that the import's name starts from, unless that is in doubt."""
        if imported.level:
            return real(importer).parents[imported.level - 1]
        first = imported.name.partition(".")[0]
        if is_jax(first) or is_standard(imported):
            return None
        found = [root for root in self.roots(importer) if is_module(root / first)]
        if len(found) > 1:  # Python takes a plain folder last.
            found = [root for root in found if file_of(root / first)]
        return found[0] if len(found) == 1 else None

    def has_file_for(self, imported: Imported, importer: Path) -> bool:
        first = imported.name.partition(".")[0]
        if not imported.level:
            return any(is_module(root / first) for root in self.roots(importer))
        folder = real(importer).parents[imported.level - 1]
        return is_module(folder / first) or bool(file_of(folder))

    def importers(self, home: Path, name: str) -> Iterator[list[ast.stmt]]:
        """The code of each checked file that has `from home import name`."""
        for path in self.files:
            if path == home or not sources.mentions(path, name):
                continue
            if not (cells := cells_of(path)):
                continue
            file = Definitions.in_file(cells)
            imported = file.of(name)
            if isinstance(imported, Imported) and (
                start := self.start_of(imported, path)
            ):
                *module, last = imported.name.split(".")
                if last == name and file_of(start.joinpath(*module)) == real(home):
                    yield file.block

    @functools.cached_property
    def sets_any_attribute(self) -> bool:
        """Whether a checked file has `setattr(x, key, value)`, as to load settings."""
        near = (path for path in self.files if sources.mentions(path, "setattr"))
        return any((ANY, ANY) in self.assigned_in(path) for path in near)

    def _roots(self, importer: Path) -> set[Path]:
        """The folders that may be on `sys.path` when this file runs."""
        roots = {real(importer).parent}
        for folder in real(importer).parents:
            if os.path.isfile(folder / "__init__.py"):
                roots.add(folder.parent)
            if any(map(folder.is_relative_to, self.folders)):
                roots.update((folder, folder / "src"))
        return roots

    def _assigns(self, home: Path, owner: str, attribute: str) -> bool:
        """Whether its own file sets it, or a checked one that names its owner too."""
        near = (
            path
            for path in self.files
            if sources.mentions(path, attribute) and sources.mentions(path, owner)
        )
        targets = {("cls", attribute), (ANY, attribute)}
        return any(targets & self.assigned_in(path) for path in (home, *near))

    def _overrides(self, home: Path, attribute: str) -> bool:
        """Whether `self.attribute` may have another value. Any class may inherit it."""
        near = (path for path in self.files if sources.mentions(path, attribute))
        paths = set(map(real, [home, *near]))
        files = [Definitions.in_file(x) for x in map(cells_of, paths) if x]
        first, *others = (x for file in files for x in members.on_self(file, attribute))
        if not all(is_same(first, other) for other in others):
            return True
        name = ON_SELF + attribute
        lazy = [file for file in files if file.set_lazily(name)]
        if lazy and any(any(readers(x.block, name)) for x in files if x not in lazy):
            return True  # It may be read while it is still None.
        targets = {(ANY, attribute), ("self", ANY)}
        return any(targets & self.assigned_in(path) for path in paths)


def file_of(module: Path) -> Path | None:
    files = (module / "__init__.py", Path(f"{module}.py"))
    return next(filter(os.path.isfile, files), None)


def is_module(module: Path) -> bool:
    return os.path.isdir(module) or bool(file_of(module))


def cells_of(path: Path) -> list[Code]:
    return [part for part in sources.read(path) if isinstance(part, Code)]


def definitions_in(module: Path) -> Definitions | None:
    path = file_of(module)
    cells = cells_of(path) if path else []
    return Definitions.in_file(cells) if cells else None


def assigned_in(path: Path) -> set[tuple[str, str]]:
    """The attributes that a file sets, each after its owner: `self`, `cls` or `ANY`."""
    targets: set[tuple[str, str]] = set()
    for node in walk([each for cell in cells_of(path) for each in cell.statements]):
        match node:
            case ast.Attribute(ast.Name("self" | "cls" as owner), name, ast.Store()):
                targets.add((owner, name))
            case ast.Attribute(_, name, ast.Store()):
                targets.add((ANY, name))
            case ast.Call(
                ast.Attribute(attr="__setattr__"),
                [ast.Name("self"), ast.Constant(str(name)), _],
            ):
                targets.add(("self", name))
            case ast.Call(function, [_, ast.Constant(str(name)), *_]) if sets(function):
                targets.add((ANY, name))
            case ast.Call(function, [ast.Name("self"), *_]) if sets(function):
                targets.add(("self", ANY))
            case ast.Call(ast.Name("setattr")):
                targets.add((ANY, ANY))
            case (
                ast.Attribute(ast.Name("self"), "__dict__")
                | ast.Call(ast.Name("vars"), [ast.Name("self")])
                | ast.FunctionDef("__getattr__", ast.arguments(args=[_, _]))
            ):
                targets.add(("self", ANY))
    return targets


def sets(function: ast.expr) -> bool:
    """Whether it is `setattr`, `mock.patch.object` or the like."""
    match function:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name in ("setattr", "__setattr__", "object")
    return False
