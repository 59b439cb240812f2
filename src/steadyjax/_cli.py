"""The `steadyjax` command."""

import argparse
import sys
from pathlib import Path


def chapters() -> list[Path]:
    """The notebooks in an installed wheel, or else in the checkout."""
    package = Path(__file__).resolve().parent
    folders = package / "notebooks", package.parents[1] / "notebooks"
    return next((found for f in folders if (found := sorted(f.glob("*.ipynb")))), [])


def write_notebooks(folder: Path) -> None:
    """Copy the chapters into `folder`, leaving every file that is already there."""
    if not (sources := chapters()):
        sys.exit("steadyjax: this installation has no notebooks.")
    folder.mkdir(parents=True, exist_ok=True)
    written = 0
    for source in sources:
        target, content = folder / source.name, source.read_bytes()
        try:
            with target.open("xb") as file:
                file.write(content)
            written += 1
        except FileExistsError:
            if not target.is_file() or target.read_bytes() != content:
                print(f"Kept your {target.name}, which differs from this version's.")
    print(f"Wrote {written} of {len(sources)} notebooks to {folder}.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="steadyjax", description="The book Steady JAX."
    )
    commands = parser.add_subparsers(required=True, dest="command")
    summary = "write the chapters to a folder, without overwriting any file"
    notebooks = commands.add_parser("notebooks", help=summary, description=summary)
    notebooks.add_argument("folder", metavar="DIR", type=Path)
    folder = parser.parse_args(arguments).folder
    try:
        write_notebooks(folder)
    except OSError as error:
        is_file = isinstance(error, FileExistsError)
        reason = "it is a file" if is_file else error.strerror
        sys.exit(f"steadyjax: can't write to {folder}: {reason}.")
