"""Signs that a plain step's own `if` skipped an update. A replay shows no trace of one.

Weights that were left alone are not enough, since an evaluation leaves them alone too.
"""

import dis
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

import jax
from jax.extend.source_info_util import SourceInfo

from steadyjax._find.trace import internals
from steadyjax._find.trace.function import is_inexact
from steadyjax._find.trace.places import Frame, is_framework
from steadyjax._stop import arrays
from steadyjax._stop.programs import Jitted
from steadyjax._stop.recording import Operation, Recording

TESTS = re.compile("is_?(nan|inf$)|finite")
READS = {"float", "item"}


def may_have_a_guard(recording: Recording) -> bool:
    """Whether Python has a way to tell a bad number from a good one."""
    return _has_a_flag(recording.operations) or any(
        _has_a_test(code) or _compares_a_float(code) for code in _codes(recording)
    )


def went_wrong_at_one_of(recording: Recording, sites: Iterable[SourceInfo]) -> bool:
    """Whether the first bad value that it still has, if any, came from one of these."""
    first = _first_bad(recording)
    return first is None or _lines(first.site) in map(_lines, sites)


def went_wrong_in_one_gradient(recording: Recording) -> bool:
    """Whether a bad value came of taking a gradient, and no step came before that."""
    bad, operations = arrays.not_finite(recording.computed()), recording.operations
    updated = _made_from(_is_backward, operations)
    if any(updated.intersection(x.inputs) and _is_forward(x) for x in operations):
        return False
    return bool(bad & _made_from(_is_forward, operations))


def dropped_a_gradient(recording: Recording, shapes: set[tuple[int, ...]]) -> bool:
    """Whether a test kept a bad one out of a call that made other updates.

    Here a comparison is no sign, and nor is a function that runs twice. Either may be
    validation or early stopping. `shapes` are those of the arrays that it returned.
    """
    alive, operations = recording.computed(), recording.operations
    first = _first_bad(recording)
    if first is None or not _is_backward(first):
        return False
    kept = {i: x.shape for i, x in alive.items() if not arrays.is_scalar(x)}
    made = {each.shape for each in first.program.output_types}
    return (
        not made.isdisjoint([*shapes, *kept.values()])
        and sum(x.program.code is first.program.code for x in operations) == 1
        and _made_from(lambda x: x is first, operations).isdisjoint(kept)
        and any(map(_has_a_test, _codes(recording)))
    )


def _first_bad(recording: Recording) -> Operation | None:
    """Of the operations whose outputs have not been freed."""
    bad = arrays.not_finite(recording.computed())
    return next((x for x in recording.operations if bad.intersection(x.outputs)), None)


def _codes(recording: Recording) -> Iterator[CodeType]:
    tracebacks = (operation.site.traceback for operation in recording.operations)
    callers = {code for each in tracebacks for code in internals.codes(each)}
    yield from (code for code in callers if not is_framework(code.co_filename))
    yield from recording.surroundings.code_in_reach()


def _has_a_test(code: CodeType) -> bool:
    return any(map(TESTS.search, code.co_names))


def _has_a_flag(operations: list[Operation]) -> bool:
    """Whether JAX made one bool out of floats, as for `if loss < limit`."""
    from_floats = _made_from(_gives_floats, operations)
    return any(
        slot in from_floats and kind.dtype == bool and kind.size == 1
        for x in operations
        for slot, kind in zip(x.outputs, x.program.output_types, strict=True)
    )


def _made_from(
    is_a_start: Callable[[Operation], bool], operations: list[Operation]
) -> set[int]:
    """The slots of what each start gave, and of all that was computed from that."""
    reached: set[int] = set()
    for operation in operations:
        if reached.intersection(operation.inputs) or is_a_start(operation):
            reached.update(operation.outputs)
    return reached


def _gives_floats(operation: Operation) -> bool:
    return any(is_inexact(each.dtype) for each in operation.program.output_types)


def _is_forward(operation: Operation) -> bool:
    """Whether it holds some of a gradient's forward pass."""
    names = filter(internals.is_differentiated, _name_stacks(operation))
    return not all(map(internals.is_transposed, names))


def _is_backward(operation: Operation) -> bool:
    return any(map(internals.is_transposed, _name_stacks(operation)))


def _name_stacks(operation: Operation) -> Iterator[str]:
    outer = str(operation.site.name_stack)
    yield outer
    if isinstance(operation.program, Jitted):
        equations = internals.equations(operation.program.code)
        yield from (f"{outer}/{each.source_info.name_stack}" for each in equations)


def _compares_a_float(code: CodeType) -> bool:
    """Whether a line compares `float(x)` or `x.item()`, or a variable set from one."""
    floats = set(READS)
    instructions = dis.get_instructions(code)
    for _, group in itertools.groupby(instructions, _line_number):
        line = list(group)
        if floats & _names(line, "LOAD"):
            if any(each.opname == "COMPARE_OP" for each in line):
                return True
            floats |= _names(line, "STORE")
    return False


def _line_number(instruction: dis.Instruction) -> int | None:
    return instruction.positions.lineno if instruction.positions else None


def _names(line: list[dis.Instruction], action: str) -> set[str]:
    """From Python 3.13, one instruction may have two."""
    values = [each.argval for each in line if action in each.opname]
    return {name for name in jax.tree.leaves(values) if isinstance(name, str)}


def _lines(site: SourceInfo) -> list[Frame]:
    frames = map(Frame._make, internals.frames(site.traceback))
    return [frame for frame in frames if not is_framework(frame.file)]
