"""What earlier calls show: which results are the state, and whether a step moved it."""

import weakref

import jax
import numpy as np

from steadyjax._find.nan.report import NanReport
from steadyjax._find.trace.leak_guard import in_reach
from steadyjax._stop import arrays, guards
from steadyjax._stop.call import Call, Results
from steadyjax._stop.modes import ByMode

# A guard of the user's own has no limit that we can read. This is `LossScale`'s.
PATIENCE = 10


class History:
    """It keeps no array alive."""

    def __init__(self) -> None:
        self.results: dict[int, weakref.ref[jax.Array]] = {}
        self.totals: dict[int, float] = {}
        self.moving = ByMode()  # The weights that have been seen to change.
        self.guarded = ByMode()  # Those that a guard of the user's own has kept.
        self.ever_infinite: set[int] = set()
        self.skips = 0  # In a row.

    def record(self, results: Results, is_skipped: bool) -> None:
        self.moving.add(results.call, self._changed(results) & weights(results))
        self.ever_infinite |= {each.position for each in results.infinities}
        self.totals = results.totals
        self.results = {
            position: weakref.ref(x)
            for position, x in results.floats.items()
            if isinstance(x, jax.Array)
        }
        self.skips = self.skips + 1 if is_skipped else 0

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

    def was_skipped(self, results: Results) -> bool:
        """As far as that shows without a replay."""
        call = results.call
        _, old_guards = guards.leaves_and_guards(call.before())
        if guards.skipped(old_guards, results.guards):
            return True
        return self._is_patient() and (
            any(_was_kept(results, x) for x in self.guarded[call])
            or _hidden_guard_skipped(call)
            # A guard in Python leaves no trace in a replay.
            or (not call.is_compiled and self._stood_still(results))
        )

    def shows_a_skip(self, report: NanReport | str, results: Results) -> bool:
        """Whether a bad value made the step keep some weights as they were."""
        if not self._is_patient():
            return False
        if isinstance(report, str):  # There was no replay.
            return self._stood_still(results)
        names, affected = results.all_names(), set(report.affected)
        decided = (x for x in weights(results) if names[x] in affected)
        kept = {x for x in decided if _was_kept(results, x)}
        self.guarded.add(results.call, kept)
        return bool(kept)

    def is_idle(self, results: Results) -> bool:
        """Whether no weights have moved, and that hasn't gone on for too long."""
        return self._is_patient() and not self._changed(results) & weights(results)

    def _is_patient(self) -> bool:
        return self.skips + 1 < PATIENCE

    def _stood_still(self, results: Results) -> bool:
        """Whether weights that usually move have not."""
        state, moving = self.state(results), self.moving[results.call]
        return bool(state & moving) and not state & self._changed(results)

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
    large = {i for i, x in results.floats.items() if not arrays.is_scalar(x)}
    return large or set(results.floats)
