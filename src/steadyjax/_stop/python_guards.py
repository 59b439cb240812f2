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
    operations = recording.operations
    callers = (x for each in operations for x in internals.codes(each.site.traceback))
    running = {code for code in callers if not is_framework(code.co_filename)}
    return _has_a_flag(operations) or any(
        any(map(TESTS.search, code.co_names)) or _compares_a_float(code)
        for code in itertools.chain(running, recording.surroundings.code_in_reach())
    )


def went_wrong_at_one_of(recording: Recording, sites: Iterable[SourceInfo]) -> bool:
    """Whether the first bad value that it still has, if any, came from one of these."""
    bad = arrays.not_finite(recording.computed())
    first = next((x for x in recording.operations if bad.intersection(x.outputs)), None)
    return first is None or _lines(first.site) in map(_lines, sites)


def went_wrong_in_a_gradient(recording: Recording) -> bool:
    """Whether a bad value came of something that was being differentiated."""
    bad = arrays.not_finite(recording.computed())
    after = _from(_is_differentiated, recording.operations)
    return any(bad.intersection(operation.outputs) for operation in after)


def dropped_gradients(recording: Recording) -> list[bool]:
    """For each run of a line that took a bad gradient, whether it did that time.

    It is empty if there is no such line, or an array that the call kept came of one.
    """
    alive, operations = recording.computed(), recording.operations
    bad = arrays.not_finite(alive)
    spoiled = (x for x in operations if bad.intersection(x.outputs))
    if not (gradients := list(filter(_gives_a_gradient, spoiled))):
        return []
    kept = {slot for slot, x in alive.items() if not arrays.is_scalar(x)}
    after = _from(gradients.__contains__, operations)
    if any(kept.intersection(operation.outputs) for operation in after):
        return []
    line = _lines(gradients[0].site)
    return [x in gradients for x in operations if _lines(x.site) == line]


def _has_a_flag(operations: list[Operation]) -> bool:
    """Whether JAX made one bool out of floats, as for `if loss < limit`."""
    after = _from(_gives_floats, operations)
    types = (each for operation in after for each in operation.program.output_types)
    return any(each.dtype == bool and each.size == 1 for each in types)


def _from(
    is_a_start: Callable[[Operation], bool], operations: list[Operation]
) -> Iterator[Operation]:
    """Each start, and all that is computed from one."""
    reached: set[int] = set()
    for operation in operations:
        if reached.intersection(operation.inputs) or is_a_start(operation):
            reached.update(operation.outputs)
            yield operation


def _gives_floats(operation: Operation) -> bool:
    return any(is_inexact(each.dtype) for each in operation.program.output_types)


def _gives_a_gradient(operation: Operation) -> bool:
    has_arrays = any(each.size > 1 for each in operation.program.output_types)
    return has_arrays and _is_differentiated(operation)


def _is_differentiated(operation: Operation) -> bool:
    sites = [operation.site]
    if isinstance(operation.program, Jitted):
        sites += (x.source_info for x in internals.equations(operation.program.code))
    return any(internals.is_differentiated(str(x.name_stack)) for x in sites)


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
