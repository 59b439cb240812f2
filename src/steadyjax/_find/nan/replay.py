"""Running a program again, and recording what is NaN or infinite."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from steadyjax._find.nan import flags, parts
from steadyjax._find.nan.bad_entries import BadEntries, compact
from steadyjax._find.nan.guards import Guards
from steadyjax._find.nan.links import (
    Axes,
    Links,
    Selection,
    exchange_links,
    links_of,
)
from steadyjax._find.nan.long_loops import LongLoops
from steadyjax._find.nan.marks import Applied, Marked, Marks, Reach, given, marks_of
from steadyjax._find.nan.record import Recorder
from steadyjax._find.nan.shortcut import all_nan_results
from steadyjax._find.report.progress import Progress
from steadyjax._find.trace import program as ir
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.devices import exchanged, on_one_device
from steadyjax._find.trace.evaluator import Evaluator, Run
from steadyjax._find.trace.hooks import arrays_of, by_example
from steadyjax._find.trace.program import Value


class Stopped(Exception):
    """An operation raised an error. `behind` has what may have made it do so."""

    def __init__(self, behind: list[BadEntries]) -> None:
        self.behind = behind


class Replay(Evaluator[Marks]):
    """One run, on the default device."""

    def __init__(self, long_loops: LongLoops, progress: Progress) -> None:
        self.long_loops = long_loops
        self.progress = progress
        self.recorder = Recorder()
        self.checked: list[BadEntries] = []  # What went to a check that we don't run.
        self.guards = Guards()

    def outputs(
        self, program: ir.Program, inputs: Sequence[tuple[str, Any]]
    ) -> list[Marked]:
        self.progress.begin("replaying operation")
        return self.run(program, [given(on_one_device(x), name) for name, x in inputs])

    def literal(self, literal: ir.Literal) -> Marked:
        return given(literal.value)

    def constant(self, array: Any) -> Marked:
        return given(on_one_device(array))

    def compiles(self, equation: ir.Equation) -> bool:
        return self.long_loops.includes(equation)

    def traced(
        self, flow: ir.Equation, inputs: list[list[Marked]], contexts: list[Context]
    ) -> list[list[Marked]]:
        assert isinstance(flow, ir.Scan | ir.While)
        return self.long_loops.run(self, flow, inputs, contexts)

    def equation(
        self, equation: ir.Equation, inputs: list[Marked], context: Context
    ) -> Run[Marks]:
        results = yield from super().equation(equation, inputs, context)
        if isinstance(equation, ir.Scan):
            self.guards.note_scan(equation, results)
        return results

    def operation(
        self, op: ir.Operation, inputs: list[Marked], context: Context
    ) -> list[Marked]:
        self.progress.tick()
        if not op.outputs:
            self.checked += _records(inputs)
            self.long_loops.note(op, inputs, [])
            return []
        operands = arrays_of(inputs)
        try:
            results = all_nan_results(op, inputs) or op.apply(*operands)
            if op.is_opaque:
                jax.block_until_ready(results)
        except Exception as error:
            raise Stopped(_records(inputs)) from error
        links = partial(links_of, op, operands, results)
        outputs = self._marked(op, context, inputs, results, links)
        self.long_loops.note(op, inputs, outputs)
        if op.name == "select_n":
            self.guards.note_where(op, inputs, outputs[0], context)
        return outputs

    def exchange(
        self, collective: ir.Collective, inputs: list[Marked], context: Context
    ) -> list[Marked]:
        operands = arrays_of(inputs)
        links = partial(exchange_links, collective, operands)
        results = exchanged(collective, *operands)
        return self._marked(collective, context, inputs, results, links)

    def splitter(
        self, whole: Marked, regions: Sequence[Any]
    ) -> Callable[[Any, int], Marked]:
        return parts.splitter(marks_of(whole), regions)

    def joined(
        self, whole: Any, tags: Sequence[Marks | None], regions: Sequence[Any]
    ) -> Marked:
        return parts.joined(whole, tags, regions)

    def cond(self, cond: ir.Cond, inputs: list[Marked], context: Context) -> Run[Marks]:
        choice = inputs[0]
        self.guards.note_cond(choice, context)
        try:
            return (yield from super().cond(cond, inputs, context))
        except Stopped as stopped:
            stopped.behind[:0] = _records([choice])
            raise

    def chosen(
        self,
        flow: ir.Cond | ir.While,
        choice: Marked,
        values: list[Marked],
        context: Context,
    ) -> list[Marked]:
        """Record it as a `where` for each value, if that can tell us anything."""
        marks = marks_of(choice)
        if marks.flag and not np.ndim(choice.array):
            flag = marks.flag._replace(reach=Reach.WHOLE)
            choice = Value(choice.array, marks._replace(flag=flag))
        is_final = isinstance(flow, ir.Cond) or not np.any(choice.array)

        def through(value: Marked) -> Marked:
            bad = marks_of(value).bad
            is_marker = is_final and bad and bad.lineage.is_constant
            if not (marks.decided or marks.flag or is_marker):
                return value
            spread = self._by_example(flow, choice, value.array, context)
            only_case = np.zeros((1,) * np.ndim(spread.array), int)
            return self._select(flow, [spread, value], only_case, value.array, context)

        return list(map(through, values))

    def carried(
        self,
        loop: ir.While,
        goes_on: Any,
        old: list[Marked],
        new: list[Marked],
        context: Context,
    ) -> list[Marked]:
        chosen = super().carried(loop, goes_on, old, new, context)
        carry = []
        for before, after, result in zip(old, new, arrays_of(chosen), strict=True):
            choice = by_example(goes_on, result)
            inputs = [Value(choice), before, after]
            carry.append(self._select(loop, inputs, choice, result, context))
        return carry

    def _by_example(
        self, flow: ir.Equation, choice: Marked, like: Any, context: Context
    ) -> Marked:
        if not (rank := np.ndim(choice.array)):
            return choice
        spread = by_example(choice.array, like)
        links = partial(Axes, [range(rank)], [range(np.ndim(like))])
        step = _standing_for(flow, "broadcast_in_dim")
        return self._marked(step, context, [choice], [spread], links)[0]

    def _select(
        self,
        flow: ir.Equation,
        inputs: list[Marked],
        cases: Any,
        result: Any,
        context: Context,
    ) -> Marked:
        def links() -> Links:
            return Selection(compact(cases), len(inputs) - 1)

        step = _standing_for(flow, "select_n")
        return self._marked(step, context, inputs, [result], links)[0]

    def _marked(
        self,
        equation: ir.Equation,
        context: Context,
        inputs: list[Marked],
        results: Sequence[Any],
        links: Callable[[], Links],
    ) -> list[Marked]:
        marks = list(map(marks_of, inputs))
        applied = Applied(equation, context, arrays_of(inputs), marks, results, links)
        return self.recorder.results(applied)


def decided_in(result: Marked) -> BadEntries | None:
    marks = marks_of(result)
    is_answer = marks.flag and flags.is_an_answer(marks.flag)
    return marks.decided or (marks.flag.entries if marks.flag and is_answer else None)


def _standing_for(flow: ir.Equation, name: str) -> ir.Equation:
    return ir.Equation(name, (), (), flow.place, (), ())


def _records(values: Sequence[Marked]) -> list[BadEntries]:
    each = (
        record
        for marks in map(marks_of, values)
        for record in (marks.bad, marks.decided, marks.flag and marks.flag.entries)
    )
    return list(filter(None, each))
