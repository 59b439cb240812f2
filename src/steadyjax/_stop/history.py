"""What earlier calls show: which results are the state, and whether a step moved it."""

import weakref
from collections import defaultdict
from collections.abc import Hashable

import jax

from steadyjax._find.trace.leak_guard import in_reach
from steadyjax._stop import arrays, guards
from steadyjax._stop.call import Call, Results

# A guard of the user's own has no limit that we can read. This is `LossScale`'s.
PATIENCE = 10


class History:
    """It keeps no array alive."""

    def __init__(self) -> None:
        self.results: dict[int, weakref.ref[jax.Array]] = {}
        self.totals: dict[int, float] = {}
        # The results that have been seen to change, in calls of each mode.
        self.moving: dict[Hashable, set[int]] = defaultdict(set)
        self.ever_infinite: set[int] = set()
        self.skips = 0  # In a row.

    def record(self, results: Results, is_skipped: bool) -> None:
        self.moving[_mode(results.call)] |= self._changed(results)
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
        stored = {i for i in results.floats if i >= results.first_stored}
        return (self.passed_back(results.call) | stored) & weights(results)

    def always_finite(self) -> set[int]:
        return self.totals.keys() - self.ever_infinite

    def losses(self, results: Results) -> set[int]:
        """The scalars that have always been finite, and so are no best loss so far."""
        finite = self.always_finite() & results.floats.keys()
        return {i for i in finite if arrays.is_scalar(results.floats[i])}

    def was_skipped(self, results: Results) -> bool:
        """Whether a guard says so, or weights that usually move have stood still."""
        _, old_guards = guards.leaves_and_guards(results.call.before())
        if guards.skipped(old_guards, results.guards):
            return True
        state = self.state(results)
        moving = self.moving[_mode(results.call)]
        stood_still = state & moving and not state & self._changed(results)
        return self.skips + 1 < PATIENCE and (
            bool(stood_still) or _hidden_guard_skipped(results.call)
        )

    def _changed(self, results: Results) -> set[int]:
        return {
            position
            for position, total in results.totals.items()
            if total != self.totals.get(position, total)
        }


def _mode(call: Call) -> Hashable:
    """Its flags, such as `train=False` or "eval", with which it may move no weights."""
    named = *enumerate(call.arguments.args), *call.arguments.kwargs.items()
    return frozenset(
        (name, x)
        for name, x in named
        if isinstance(x, bool) or (isinstance(x, str) and x.isidentifier())
    )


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
