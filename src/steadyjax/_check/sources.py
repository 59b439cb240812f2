"""Read and parse a Python file or a notebook."""

import ast
import contextlib
import io
import itertools
import json
import re
import stat
import sys
import tokenize
import warnings
from pathlib import Path

from steadyjax._check import magics
from steadyjax._check.records import Code, Place, Unread

MAX_CODE_MB = 10
MAX_TOKENS = 1_000_000  # Python's parser takes up to about 1 kB for each.
# Most of a large notebook is its outputs, which are not parsed.
MAX_NOTEBOOK_MB = 200
MAX_DEPTH = 500
TOO_DEEP = f"its code is nested more than {MAX_DEPTH} levels deep"
PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
TOKEN = re.compile(r"\w+|\S|(?<=\S)\n")
# A long run of numbers, or of rows of them, in a literal.
NUMBERS = re.compile(
    r"(?<=,)(?:\s*(?:-?\d[\d.]*(?:e[-+]?\d+)?|[\[(][-+\d.,e\s]*[\])]),){100,1000}",
    re.ASCII,
)
BLANKS = str.maketrans(dict.fromkeys("0123456789.,e+-[]()", " "))
IGNORE = re.compile(r"#\s*steadyjax:\s*ignore(?![\w\[-])")


def read(path: Path) -> list[Code | Unread]:
    """The file's code, with one item for each code cell of a notebook."""
    try:
        if path.suffix.lower() == ".ipynb":
            require_file(path, MAX_NOTEBOOK_MB)
            return read_notebook(path)
        require_file(path, MAX_CODE_MB)
        with tokenize.open(path) as file:
            return parse_all({Place(path): file.read()})
    except OSError as error:
        reason = str(error.strerror)
    except json.JSONDecodeError as error:
        reason = f"it is not JSON, as a notebook must be: {error}"
    except (UnicodeError, SyntaxError, LookupError) as error:
        reason = f"it can't be decoded, so save it as UTF-8: {error}"
    except RecursionError:
        reason = TOO_DEEP
    except ValueError as error:
        reason = str(error)
    return [Unread(Place(path), reason)]


def mentions(path: Path, word: str) -> bool:
    """This is much faster than parsing."""
    try:
        require_file(path, MAX_NOTEBOOK_MB)
        return word.encode() in path.read_bytes()
    except (OSError, ValueError):
        return False


def require_file(path: Path, max_mb: int) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe could wait for ever.
        raise ValueError("it is not a regular file")
    if status.st_size > max_mb * 10**6:
        raise ValueError(f"it is larger than {max_mb} MB")


def read_notebook(path: Path) -> list[Code | Unread]:
    """Text cells are counted too, as ruff counts them."""
    match json.loads(path.read_bytes()):
        case {"metadata": {"kernelspec": {"language": str(language)}}} if (
            "python" not in language.lower()
        ):
            return []
        case {"cells": list(cells)}:
            pass
        case _:
            raise ValueError("it has no list of cells, as a notebook of format 4 has")
    texts = {}
    unread = []
    for number, cell in enumerate(cells, start=1):
        place = Place(path, number)
        match cell:
            case {"cell_type": "markdown" | "raw"}:
                pass
            case {"cell_type": "code", "source": str() | list() as lines} if all(
                isinstance(line, str) for line in lines
            ):
                text = "".join(lines).replace("\r\n", "\n").replace("\r", "\n")
                if text and magics.is_python(text):
                    texts[place] = text
            case {"cell_type": str(kind)} if kind != "code":
                reason = f"its cell_type is {kind!r}, and not code, markdown or raw"
                unread.append(Unread(place, reason))
            case _:
                raise ValueError(f"its cell {number} lacks a type or a source")
    if sum(map(len, texts.values())) > MAX_CODE_MB * 10**6:
        raise ValueError(f"its code is larger than {MAX_CODE_MB} MB")
    return [*unread, *parse_all(texts)]


def parse_all(texts: dict[Place, str]) -> list[Code | Unread]:
    """A table of numbers can't use JAX, so in a large file spaces take its place."""
    if sum(map(len, texts.values())) > MAX_TOKENS:
        texts = {place: NUMBERS.sub(blank, text) for place, text in texts.items()}
        tokens = itertools.chain(*map(TOKEN.finditer, texts.values()))
        if next(itertools.islice(tokens, MAX_TOKENS, None), None):
            raise ValueError(f"its code has more than {MAX_TOKENS:,} words and signs")
    return [parse(text, place) for place, text in texts.items()]


def blank(numbers: re.Match[str]) -> str:
    return numbers[0].translate(BLANKS)


def parse(text: str, origin: Place) -> Code | Unread:
    try:
        # The parser warns of things such as "\d", which are not this check's business.
        with warnings.catch_warnings(action="ignore"):
            statements = parse_cell(text) if origin.cell else ast.parse(text).body
    except SyntaxError as error:
        place = origin._replace(line=error.lineno or 0)
        return Unread(place, f"{PYTHON} can't parse it: {error.msg}")
    except ValueError as error:
        return Unread(origin, f"{PYTHON} can't parse it: {error}")
    except (RecursionError, MemoryError):  # The parser's stack is full.
        return Unread(origin, TOO_DEEP)
    return Code(origin, text.split("\n"), statements, ignored_lines(text))


def ignored_lines(text: str) -> set[int]:
    """A comment covers its line. On a statement's first or last, it covers them all.

    That is where a formatter leaves it. The same words in a string don't count.
    """
    lines = set()
    first = 0  # Of the statement so far.
    if IGNORE.search(text):
        python = io.StringIO(magics.without_magics(text))
        with contextlib.suppress(SyntaxError, tokenize.TokenError):  # An indented cell.
            for token in tokenize.generate_tokens(python.readline):
                line = token.start[0]
                if token.type == tokenize.COMMENT:
                    if IGNORE.search(token.string):
                        lines.add(line)
                elif token.type == tokenize.NEWLINE:
                    if first and (first in lines or line in lines):
                        lines.update(range(first, line + 1))
                    first = 0
                elif token.type != tokenize.NL:
                    first = first or line
    return lines


def parse_cell(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except SyntaxError:
        text = magics.without_magics(text)
    if not text.lstrip("\n").startswith((" ", "\t")):
        return ast.parse(text).body
    # IPython accepts a cell that is indented as a whole, and so does an `if`.
    try:
        tree = ast.parse(f"if True:\n{text}")
    except SyntaxError:
        return ast.parse(text.lstrip(" \t")).body
    return ast.increment_lineno(tree, -1).body
