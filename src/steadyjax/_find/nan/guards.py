"""What the guards of a step acted on, so that `stop_on_nan` can let a skip pass.

Here a guard is one choice for a whole array, which a bad value decided. Under `vmap`,
there is one for each example.
"""

import math
from collections.abc import Hashable

import numpy as np

from steadyjax._find.nan.bad_entries import BadEntries
from steadyjax._find.nan.blame import Source
from steadyjax._find.nan.faults import Fault
from steadyjax._find.nan.marks import Marked, marks_of
from steadyjax._find.nan.report import Skip
from steadyjax._find.nan.swallowing import looked_for
from steadyjax._find.trace import program as ir
from steadyjax._find.trace.context import Context, Iteration
from steadyjax._find.trace.places import Place


class Guards:
    """Those that acted in one replay."""

    def __init__(self) -> None:
        self.iterations: set[tuple[Iteration, ...]] = set()  # Those in which one did.
        self.spoiled: set[Place] = set()  # The loops that ended with a bad state.

    def note_cond(self, choice: Marked, context: Context) -> None:
        if _decision(choice):
            self.iterations.add(context.iterations)

    def note_where(
        self, op: ir.Operation, inputs: list[Marked], result: Marked, context: Context
    ) -> None:
        """Not a mere comparison, such as a clip's, unless it dropped something bad."""
        choice, *cases = inputs
        record = _decision(choice)
        if not record or marks_of(result).bad or not np.ndim(result.array):
            return
        maker = getattr(record.step, "equation", None)
        is_spread = maker and maker.name == "broadcast_in_dim" and op.place.vmap_depth
        if np.ndim(choice.array) and not is_spread:
            return
        is_a_test = marks_of(choice).flag or (maker and looked_for(maker))
        if is_a_test or any(marks_of(case).bad for case in cases):
            self.note_cond(choice, context)

    def note_scan(self, scan: ir.Scan, results: list[Marked]) -> None:
        """To keep the best weights of a run that diverges is not to skip a step."""
        carry, _ = scan.split_results(results)
        arrays = (x for x in carry if np.ndim(x.array) > scan.place.vmap_depth)
        records = filter(None, (marks_of(x).bad for x in arrays))
        if not all(bad.lineage.is_given for bad in records):
            self.spoiled.add(scan.place)

    def skip(
        self, returned: list[Source], swallowed: list[Source], program: ir.Program
    ) -> Skip:
        """Given the sources of the bad results, and of what bad values decided."""
        scans = (x for x in ir.equations_in(program) if isinstance(x, ir.Scan))
        lengths = {scan.place: scan.length for scan in scans}
        loops = [each.loop for each in min(self.iterations, key=len, default=())]
        deciding = set(map(_origin, swallowed))
        is_explained = all(
            _origin(source) in deciding or self._is_of_a_skipped_step(source)
            for source in returned
        )
        sources = returned + swallowed
        return Skip(
            is_possible=is_explained and self.spoiled.isdisjoint(loops),
            is_seen=bool(self.iterations) and _is_of_an_update(sources, program),
            loops=tuple(lengths.get(loop, math.inf) for loop in loops),
        )

    def _is_of_a_skipped_step(self, source: Source) -> bool:
        """A loss and its gradient may each overflow, and a guard tests only one."""
        inside = Fault(source).context.iterations
        steps = self.iterations or {()}
        is_skipped = any(inside[: len(step)] == step for step in steps)
        return is_skipped and _is_differentiated(source)


def _decision(choice: Marked) -> BadEntries | None:
    marks = marks_of(choice)
    return marks.decided or (marks.flag.entries if marks.flag else None)


def _origin(source: Source) -> Hashable:
    """The argument, or else the line, which a metric may run for a second time."""
    fault = Fault(source)
    return fault.given or fault.frames()[:1]


def _is_differentiated(source: Source) -> bool:
    place = Fault(source).place
    return source.lead.fate.is_differentiated or bool(place and place.is_differentiated)


def _is_of_an_update(sources: list[Source], program: ir.Program) -> bool:
    """Unlike a validation loss, which may decide which weights are kept as the best."""
    return any(map(_is_differentiated, sources)) or not any(
        op.place.is_differentiated for op in ir.operations_in(program)
    )
