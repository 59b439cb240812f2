"""What earlier calls show: which results are the state, and whether a step moved it."""

import weakref
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.source_info_util import SourceInfo

from steadyjax._find.nan.report import NanReport
from steadyjax._find.trace.leak_guard import in_reach
from steadyjax._stop import arrays, guards, python_guards
from steadyjax._stop.call import Call, Results
from steadyjax._stop.modes import ByMode
from steadyjax._stop.skips import PATIENCE, Skips, bad_steps


class Update(NamedTuple):
    """A call that seemed to train. After the first, the state is not yet known."""

    moved: set[int]  # The positions of the results that changed.
    sites: list[SourceInfo]  # Where its Python code had JAX compute.

    def is_of(self, state: set[int]) -> bool:
        return not state or bool(state & self.moved)


class History:
    """It keeps no array alive."""

    def __init__(self) -> None:
        self.results: dict[int, weakref.ref[jax.Array]] = {}
        self.totals: dict[int, float] = {}
        self.updates = ByMode[Update]()
        self.rests = ByMode[int]()  # Later calls that were healthy and didn't train.
        self.ever_infinite: set[int] = set()
        self.skips = 0  # Since the last update.

    def record(self, results: Results, is_skipped: bool) -> None:
        call, changed = results.call, self._changed(results)
        has_trained = self._has_trained(results, changed)
        if has_trained:
            operations = call.recording.operations if call.recording else []
            sites = [operation.site for operation in operations]
            self.updates.add(call, Update(changed, sites))
        if not is_skipped and self.updates.calls and not has_trained:
            self.rests.add(call, call.number)
        elif not is_skipped:
            self.skips = 0
        self.ever_infinite |= {each.position for each in results.infinities}
        self.totals = results.totals
        self.results = {
            position: weakref.ref(x)
            for position, x in results.floats.items()
            if isinstance(x, jax.Array)
        }

    def runs_out_of_patience(self, skips: Skips) -> bool:
        for counts in skips:
            self.skips = self.skips + 1 if counts else 0
            if self.skips == PATIENCE:
                return True
        return False

    def passed_back(self, call: Call) -> set[int]:
        """The results of the last call that the loop has given to this one."""
        given = {id(leaf) for leaf in call.given if isinstance(leaf, jax.Array)}
        return {i for i, result in self.results.items() if id(result()) in given}

    def state(self, results: Results) -> set[int]:
        """The results that the next call is likely to get."""
        return (self.passed_back(results.call) | results.stored) & weights(results)

    def always_finite(self) -> set[int]:
        return self.totals.keys() - self.ever_infinite

    def losses(self, results: Results) -> set[int]:
        """The scalars that have always been finite, and so are no best loss so far."""
        finite = self.always_finite() & results.floats.keys()
        return {i for i in finite if arrays.is_scalar(results.floats[i])}

    def skips_in(self, results: Results) -> Skips:
        """Those that show without a replay."""
        call = results.call
        _, old_guards = guards.leaves_and_guards(call.before())
        if guards.skipped(old_guards, results.guards):
            return [False]  # It has a limit of its own.
        is_skipped = _hidden_guard_skipped(call) or self._python_skipped(results)
        return [True] if is_skipped else []

    def skips_shown(self, report: NanReport | str, results: Results) -> Skips:
        """Those by a compiled guard of the user's own."""
        if isinstance(report, str):  # There was no replay.
            return [True] if self._stood_still(results) else []
        names, skip = results.all_names(), report._skip
        spoiled = {x for x in results.floats if names[x] in report.spoiled}
        decided = {x for x in weights(results) if names[x] in report.affected}
        if not (skip.is_possible and decided):
            return []
        is_kept = partial(_was_kept, results)
        others = (self.state(results) or weights(results)) - decided - spoiled
        if skip.is_seen or (any(map(is_kept, decided)) and all(map(is_kept, others))):
            return bad_steps((results.floats[x] for x in spoiled), skip.loops)
        return []

    def is_idle(self, results: Results) -> bool:
        """Whether no weights have moved, and that hasn't gone on for too long."""
        is_patient = self.skips + 1 < PATIENCE
        return is_patient and not self._changed(results) & weights(results)

    def _python_skipped(self, results: Results) -> bool:
        recording = results.call.recording
        if results.call.is_compiled or recording is None:
            return False
        if self._has_trained(results, self._changed(results)):
            shapes = {np.shape(results.floats[x]) for x in _large(results)}
            return python_guards.dropped_a_gradient(recording, shapes)
        state = self.state(results)
        if any(update.is_of(state) for _, update in self.updates.calls):
            is_training = self._began_to_train(results)
        else:
            is_training = python_guards.went_wrong_in_one_gradient(recording)
        return is_training and python_guards.may_have_a_guard(recording)

    def _stood_still(self, results: Results) -> bool:
        """Whether the state has not moved, though in such a call it always did."""
        changed = self._changed(results)
        if not self.state(results) or self._has_trained(results, changed):
            return False
        return self._began_to_train(results) and not self.rests[results.call]

    def _began_to_train(self, results: Results) -> bool:
        """Whether it went as updates in its mode have gone, as far as its bad value."""
        state, recording = self.state(results), results.call.recording
        updates = [x for x in self.updates[results.call] if x.is_of(state)]
        if not updates or recording is None:
            return bool(updates)
        sites = (site for update in updates for site in update.sites)
        return python_guards.went_wrong_at_one_of(recording, sites)

    def _has_trained(self, results: Results, changed: set[int]) -> bool:
        recording = results.call.recording
        if state := self.state(results):
            return bool(state & changed)
        # It is the first call, or the state is out of sight.
        has_kept_arrays = bool(recording and recording.survivors())
        return has_kept_arrays or bool(changed & _large(results))

    def _changed(self, results: Results) -> set[int]:
        if not self.totals and not results.call.is_compiled:  # It is the first call.
            before = arrays.totals(arrays.floats(dict(enumerate(results.call.kept))))
            return {i for i, x in results.totals.items() if x not in before.values()}
        return {
            position
            for position, total in results.totals.items()
            if total != self.totals.get(position, total)
        }


def _was_kept(results: Results, position: int) -> bool:
    """Whether this result equals an argument, as that was before the call."""
    if (result := results.floats.get(position)) is None:
        return False
    before = arrays.floats(dict(enumerate(results.call.kept))).values()
    alike = (x for x in before if np.shape(x) == np.shape(result))
    values = arrays.on_host(result)
    return any(np.array_equal(values, arrays.on_host(x)) for x in alike)


def _hidden_guard_skipped(call: Call) -> bool:
    """One that a plain step updated on `self` or in a closure, and not an argument."""
    if (recording := call.recording) is None:
        return False
    near = filter(guards.is_guard, in_reach([call.function, *call.given]))
    updated = (x for x in near if any(map(recording.made, jax.tree.leaves(x))))
    return any(map(guards.has_just_skipped, updated))


def weights(results: Results) -> set[int]:
    """The results less the scalars, which are metrics unless there is nothing else."""
    return _large(results) or set(results.floats)


def _large(results: Results) -> set[int]:
    return {i for i, x in results.floats.items() if not arrays.is_scalar(x)}
