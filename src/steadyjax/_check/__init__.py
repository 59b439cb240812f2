"""`steadyjax check`: list the uses of JAX that the installed JAX no longer accepts.

`files` and `sources` find and parse the user's code, which is never run. `statements`,
`imports` and `expressions` follow it, to learn which names are JAX's, and
`conditions` says which branch of a version test runs, from the `definitions` and
`members` in the file and in the rest of the `project`. `attempts`, `guards` and `holes`
say whether a `try` works and has a fallback. `problems` judges each name by the
`installed` JAX and the table of `changes`, and `report` prints the result.
"""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path

from steadyjax._check import sources
from steadyjax._check.files import find_files, is_in_excluded
from steadyjax._check.isolation import hidden_from_imports
from steadyjax._check.project import Project
from steadyjax._check.records import Code, Place, Unread
from steadyjax._check.report import FORMATS, Report
from steadyjax._check.statements import find_uses


def check(
    paths: list[Path], exclude: list[str], force_exclude: bool, output_format: str
) -> int:
    """Print the report, and return the exit status."""
    kept = [p for p in paths if not (force_exclude and is_in_excluded(p, exclude))]
    # A commit that touches only excluded files has to pass its hook.
    report = FORMATS[output_format](needs_files=kept == paths)
    with hidden_from_imports(paths):
        files = list(find_files(kept, exclude))
        project = Project(kept, [file for file in files if isinstance(file, Path)])
        for found in files:
            if isinstance(found, Unread):
                report.add_unread(found)
            else:
                with collector_paused():
                    check_file(found, project, report)
    report.summarise()
    return report.status


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A syntax tree has no cycles, and looking for some takes a quarter of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_file(path: Path, project: Project, report: Report) -> None:
    parts = sources.read(path)
    cells = [part for part in parts if isinstance(part, Code)]
    for part in parts:
        if isinstance(part, Unread):
            report.add_unread(part)
    if parts and not cells:
        return
    try:
        uses = find_uses(cells, project) if cells else []
    except RecursionError:
        report.add_unread(Unread(Place(path), sources.TOO_DEEP))
    else:
        report.add_file(uses)
