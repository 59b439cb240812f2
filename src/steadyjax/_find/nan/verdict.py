"""From a replay to a report: which bad values count, and what is left unexplained."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from steadyjax._chapters import REWRITES
from steadyjax._find.nan import blame, cures, faults, wording
from steadyjax._find.nan.bad_entries import BadEntries, Kinds
from steadyjax._find.nan.blame import Source
from steadyjax._find.nan.long_loops import LongLoops
from steadyjax._find.nan.marks import marks_of
from steadyjax._find.nan.maxima import with_nans_kept
from steadyjax._find.nan.replay import Replay, Stopped, decided_in
from steadyjax._find.nan.report import NanCause, NanReport, Skip
from steadyjax._find.nan.swallowing import can_swallow_infinity, can_swallow_nan
from steadyjax._find.report.progress import Progress
from steadyjax._find.report.text import listed
from steadyjax._find.trace.function import Trace
from steadyjax._find.trace.places import Frame, Place
from steadyjax._find.trace.program import Operation, Program, operations_in
from steadyjax._find.trace.reader import read

ERROR = "the error"


class Outcome(NamedTuple):
    """What the function did when it was called as its user would call it."""

    bad_results: Mapping[str, Kinds]
    error: Exception | None = None


class Findings(NamedTuple):
    bad_results: dict[str, BadEntries]  # Those that are bad in the replay too.
    reaching: list[Source]  # Of values that reach a result as they are.
    swallowed: list[Source]
    replaced: Mapping[Place, BadEntries]
    skip: Skip


def judged(
    trace: Trace, outcome: Outcome, caller: Frame, progress: Progress
) -> NanReport:
    if not (trace.output_names or outcome.error):
        notes = ("It returns no arrays to check.",)
        return NanReport((), (), notes, _was_checked=False)
    try:
        program = read(trace.jaxpr, with_nans_kept, keeps_checks=bool(outcome.error))
        may_hide = any(
            can_swallow_nan(op) or can_swallow_infinity(op)
            for op in operations_in(program)
        )
        if not (outcome.bad_results or outcome.error or may_hide):
            return NanReport((), (), ())
        findings = _closest_look(program, trace, outcome, progress)
    except NotImplementedError as why:
        spoiled, notes = tuple(outcome.bad_results), (f"It can't be replayed: {why}.",)
        return NanReport((), spoiled, notes, error=outcome.error, _was_checked=False)
    return _report(findings, trace.output_names, outcome, caller, progress)


def _closest_look(
    program: Program, trace: Trace, outcome: Outcome, progress: Progress
) -> Findings:
    """Replay until there is a cause, or no skipped iteration could hold one."""
    long_loops = LongLoops(program)
    while True:
        findings = _look(Replay(long_loops, progress), program, trace, outcome)
        sources = findings.reaching + findings.swallowed
        if not sources or _known(sources):
            return findings
        long_loops.look_closer(source.entries for source in sources)


def _look(replay: Replay, program: Program, trace: Trace, outcome: Outcome) -> Findings:
    bad_results, decided = {}, []
    try:
        outputs = replay.outputs(program, trace.inputs)
    except Stopped as stopped:
        if not outcome.error:
            raise NotImplementedError(repr(stopped.__cause__)) from stopped
        decided = [(ERROR, record) for record in stopped.behind]
    else:
        for name, output in zip(trace.output_names, outputs, strict=True):
            bad = marks_of(output).bad
            if bad and (name in outcome.bad_results or outcome.error):
                bad_results[name] = bad
            if record := decided_in(output):
                decided.append((name, record))
        decided += [(ERROR, record) for record in replay.checked]
        del outputs

    replay.progress.begin("following back step")
    reaching, swallowed = (
        [
            source
            for source in blame.sources(ends, replay.progress)
            if not source.is_meant
        ]
        for ends in (list(bad_results.items()), decided)
    )
    skip = replay.guards.skip(_known(reaching), _known(swallowed), program)
    return Findings(bad_results, reaching, swallowed, replay.recorder.replaced, skip)


def _report(
    findings: Findings,
    names: list[str],
    outcome: Outcome,
    caller: Frame,
    progress: Progress,
) -> NanReport:
    groups = faults.by_line(_known(findings.reaching), _known(findings.swallowed))
    causes = tuple(wording.cause(group, caller) for group in groups)

    explained = blame.results_of(findings.reaching)
    masks = [
        name
        for name, bad in findings.bad_results.items()
        if name not in explained
        and np.array_equal(bad.kinds, outcome.bad_results.get(name, ()))
    ]
    spoiled = tuple(name for name in outcome.bad_results if name not in masks)
    unexplained = [name for name in spoiled if name not in explained]
    affected = blame.results_of(_known(findings.swallowed))
    return NanReport(
        causes,
        spoiled,
        tuple(_notes(groups, unexplained)),
        affected=tuple(name for name in names if name in affected - set(spoiled)),
        replaced=_replaced(findings.replaced, causes, caller, progress),
        error=outcome.error,
        _has_masks=bool(masks),
        _skip=findings.skip,
    )


def _replaced(
    flags: Mapping[Place, BadEntries],
    causes: tuple[NanCause, ...],
    caller: Frame,
    progress: Progress,
) -> tuple[NanCause, ...]:
    """One for each line that made something, with the first line to replace it."""
    by_line = {(cause.file, cause.line, cause.argument): cause for cause in causes}
    count = len(by_line)
    for place, flag in flags.items():
        sources = blame.sources([("", flag)], progress)
        for group in faults.by_line(
            [x for x in sources if x.is_known and not x.is_meant]
        ):
            if _is_inside_library(group[0], place):
                continue
            each = wording.cause(group, caller, replaced=place)
            by_line.setdefault((each.file, each.line, each.argument), each)
    return tuple(by_line.values())[count:]


def _is_inside_library(fault: faults.Fault, replaced: Place) -> bool:
    """Whether one call to a library both made it and replaced it."""
    made = fault.place if not fault.given or fault.given.is_constant else None
    if not (made and made.library_frames and replaced.library_frames):
        return False
    return made.user_frames == replaced.user_frames


def _known(sources: list[Source]) -> list[Source]:
    return [source for source in sources if source.is_known]


def _notes(groups: list[list[faults.Fault]], unexplained: list[str]) -> Iterator[str]:
    if unexplained:
        yield (
            f"Run one operation at a time, it gives finite values for "
            f"{listed(unexplained)}. So the fault depends on how it is run: the "
            "compiler may have fused or reordered operations, and changed their "
            f"rounding. See {REWRITES}."
        )
    firsts = [group[0] for group in groups]
    if firsts and all(map(_is_skipped_overflow, firsts)):
        yield (
            "This is only a float16 gradient that overflowed, and the step was "
            "skipped. A few such steps are normal, while a loss scale finds its level."
        )
    opaque = {
        step.place.origin: step
        for fault in firsts
        for step in fault.way
        if isinstance(step.equation, Operation) and step.equation.is_opaque
    }
    for step in opaque.values():
        at = "".join(f" at {frame.address}" for frame in step.place.user_frames[:1])
        yield (
            f"It can't look inside the {step.name}{at}, and treats that as one "
            "operation, with every output depending on every input."
        )


def _is_skipped_overflow(fault: faults.Fault) -> bool:
    return bool(fault.swallower) and cures.choose(fault) is cures.SCALED_OVERFLOW
