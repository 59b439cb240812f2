"""Compiling a long program in pieces, since XLA's time outgrows a program's length."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from steadyjax._find import jaxprs
from steadyjax._find.program import Literal, Step, Variable
from steadyjax._find.progress import Progress

MOST_STEPS = 800  # In a piece. Up to here, XLA takes about as long for each.
MOST_THREADS = 4  # Each holds a compilation in memory.


class _Piece(NamedTuple):
    steps: Sequence[Step]
    inputs: list[Variable]
    outputs: list[Variable]  # Those that are read after it.
    last_uses: list[Variable]  # Those of its inputs that are not.


class Piecewise:
    """Like `jax.jit(function)`, for arguments with the types of these."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], progress: Progress
    ) -> None:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self.program = jaxprs.read_steps(jaxpr)
        self.structure = jax.tree.structure(shapes)
        outputs = _variables(self.program.outputs)
        self.pieces = _split(_without_dead_ends(self.program.steps, outputs), outputs)
        self.executables = _compiled(self.pieces, function.__name__, progress)

    def __call__(self, *arguments: Any) -> Any:
        values = dict(zip(self.program.inputs, jax.tree.leaves(arguments), strict=True))
        values.update(self.program.constants)
        for piece, executable in zip(self.pieces, self.executables, strict=True):
            results = executable(*(values[variable] for variable in piece.inputs))
            values.update(zip(piece.outputs, results, strict=True))
            for variable in piece.last_uses:
                del values[variable]
        return jax.tree.unflatten(self.structure, _read(values, self.program.outputs))


def _without_dead_ends(steps: Sequence[Step], outputs: list[Variable]) -> list[Step]:
    """XLA would drop these, but only after an earlier piece had made their operands."""
    needed = set(outputs)
    kept = []
    for step in reversed(steps):
        if step.has_effects or needed.intersection(step.outputs):
            kept.append(step)
            needed.update(_variables(step.inputs))
    return kept[::-1]


def _split(steps: list[Step], outputs: list[Variable]) -> list[_Piece]:
    """Into pieces of about the same length."""
    count = math.ceil(len(steps) / MOST_STEPS)
    needed_later = set(outputs)
    pieces = []
    for number in reversed(range(count)):
        start, end = len(steps) * number // count, len(steps) * (number + 1) // count
        pieces.append(_piece(steps[start:end], needed_later))
        needed_later.update(pieces[-1].inputs)
    return pieces[::-1]


def _piece(steps: list[Step], needed_later: set[Variable]) -> _Piece:
    made = dict.fromkeys(variable for step in steps for variable in step.outputs)
    read = _variables(atom for step in steps for atom in step.inputs)
    inputs = [variable for variable in read if variable not in made]
    outputs = [variable for variable in made if variable in needed_later]
    last_uses = [variable for variable in inputs if variable not in needed_later]
    return _Piece(steps, inputs, outputs, last_uses)


def _compiled(
    pieces: list[_Piece], name: str, progress: Progress
) -> list[jax.stages.Compiled]:
    """Tracing stays on this thread, since JAX's settings belong to it."""
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS))
    try:
        jobs = [pool.submit(_lowered(piece, name).compile) for piece in pieces]
        progress.begin("compiling piece", len(pieces))
        executables = []
        for job in jobs:
            progress.tick()
            executables.append(job.result())
        return executables
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # So that Ctrl-C stops it.


def _lowered(piece: _Piece, name: str) -> jax.stages.Lowered:
    def run(*arrays: Any) -> list[Any]:
        values = dict(zip(piece.inputs, arrays, strict=True))
        for step in piece.steps:
            results = step.apply(*_read(values, step.inputs))
            values.update(zip(step.outputs, results, strict=True))
        return _read(values, piece.outputs)

    run.__name__ = name  # For JAX's logs and errors.
    return jax.jit(run).lower(*map(jaxprs.type_of, piece.inputs))


def _variables(atoms: Iterable[Variable | Literal]) -> list[Variable]:
    return [atom for atom in dict.fromkeys(atoms) if not isinstance(atom, Literal)]


def _read(
    values: Mapping[Variable, Any], atoms: Iterable[Variable | Literal]
) -> list[Any]:
    return [x.value if isinstance(x, Literal) else values[x] for x in atoms]
