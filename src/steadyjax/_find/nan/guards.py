"""What the guards of a step acted on, so that `stop_on_nan` can let a skip pass.

Here a guard is one choice for a whole array, which a bad value decided. Under `vmap`,
there is one for each example.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steadyjax._find.nan import blame
from steadyjax._find.nan.bad_entries import BadEntries
from steadyjax._find.nan.blame import Source
from steadyjax._find.nan.faults import Fault
from steadyjax._find.nan.marks import Marked, marks_of
from steadyjax._find.nan.report import Skip
from steadyjax._find.nan.swallowing import looked_for
from steadyjax._find.report.progress import Progress
from steadyjax._find.trace import program as ir
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.places import Place


class Guard(NamedTuple):
    choice: BadEntries
    loops: tuple[Place, ...]  # Those around it, outermost first.


def guard_of_cond(choice: Marked, context: Context) -> Guard | None:
    marks = marks_of(choice)
    record = marks.decided or (marks.flag.entries if marks.flag else None)
    loops = tuple(iteration.loop for iteration in context.iterations)
    return Guard(record, loops) if record else None


def guard_of_where(
    op: ir.Operation, inputs: list[Marked], result: Marked, context: Context
) -> Guard | None:
    """Not a mere comparison, such as a clip's, unless it dropped something bad."""
    if op.name != "select_n" or marks_of(result).bad or not np.ndim(result.array):
        return None
    choice, *cases = inputs
    if (guard := guard_of_cond(choice, context)) is None:
        return None
    maker = getattr(guard.choice.step, "equation", None)
    is_spread = maker and maker.name == "broadcast_in_dim" and op.place.vmap_depth
    if np.ndim(choice.array) and not is_spread:
        return None
    is_a_test = marks_of(choice).flag or (maker and looked_for(maker))
    return guard if is_a_test or any(marks_of(x).bad for x in cases) else None


def skip_by(
    guards: Sequence[Guard],
    returned: list[Source],
    program: ir.Program,
    progress: Progress,
) -> Skip:
    """`returned` has the sources of the bad results."""
    if not (guards and returned):
        return Skip()
    found = blame.sources([("", guard.choice) for guard in guards], progress)
    steps = {source.lead.step for source in found}
    lines = {Fault(source).frames() for source in found if source.is_known}
    scans = (x for x in ir.equations_in(program) if isinstance(x, ir.Scan))
    lengths = {scan.place: scan.length for scan in scans}
    loops = (tuple(lengths.get(x, math.inf) for x in guard.loops) for guard in guards)
    return Skip(
        loops=min(loops, key=math.prod),
        explains_all=all(
            source.lead.step in steps or Fault(source).frames() in lines
            for source in returned
        ),
    )
