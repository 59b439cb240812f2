"""`stop_on_nan`.

Before a `call`, it copies what its `plans` expect the step to delete. A step that isn't
a pure compiled function leaves a `recording`, through `dispatch`, `callbacks` and
`numpy_signals`. After the call, one sum of each result shows if any is bad.
`infinities` knows those that are meant, with the help of `stand_ins`. `history` knows a
step that was skipped, from `guards`, `python_guards` and `modes`. Anything else gets a
`replay` in `find_nan`, which may show a compiled guard of the user's own. `skips`
counts the steps in its loops. `objections` decides about a new infinity.
"""

import functools
import itertools
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

from steadyjax._find.nan.report import NanReport
from steadyjax._find.report.text import paragraph
from steadyjax._find.trace.function import Wrapper, unbound
from steadyjax._stop import guards
from steadyjax._stop.arrays import Copier
from steadyjax._stop.call import Arguments, Call, Infinity, Results
from steadyjax._stop.error import NanError, is_failed_check
from steadyjax._stop.history import History, weights
from steadyjax._stop.infinities import MeantInfinities, not_in_arguments
from steadyjax._stop.objections import Case
from steadyjax._stop.plans import Plans
from steadyjax._stop.replay import replayed
from steadyjax._stop.skips import PATIENCE

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

MANY_REPLAYS = 10
BAD_RESULT = "gave a NaN or an infinity"
RAISED = "raised an error, with a NaN or an infinity behind it"
STUCK = "left its LossScale stuck: steps keep failing at the smallest scale"
TOO_MANY_SKIPS = f"{BAD_RESULT}, and may have skipped {PATIENCE} updates in a row"
NOT_AGAIN = (
    "The fault didn't recur when the call was replayed. So it came from NumPy, a "
    "callback or another thread, or depends on the order of a GPU's sums, or the "
    "hardware is at fault."
)
UNSEEN = (
    "This step returned no floats and stored none in a pytree argument, so stop_on_nan "
    "has nothing to check. Return the loss, or wrap a function that returns the state."
)
SLOW = (
    "stop_on_nan has replayed {count} healthy calls, because the infinities in {name} "
    "keep moving or might hide an overflow, and it can't follow them compiled. That is "
    "slow. Return a finite number in their place."
)


def stop_on_nan(step: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Wrap a training step, so that the first bad call stops the run and explains it.

    It raises a :class:`NanError` when a call returns a NaN or an infinity that
    :func:`find_nan` counts, or stores one in an argument as Flax NNX does. It also
    raises when a :class:`LossScale` is stuck, or when a NaN is behind an error at run
    time, such as diffrax's. A mask's ``-inf``, a best loss so far and an occasional
    skipped step don't stop the run.

    Each call waits for its results and reads them once. What the step donates is copied
    first, so that the error can give it back.

    Args:
        step: Any function: jitted or not, donating or not, on one device or many. Put
            ``jit`` or ``pmap`` inside the wrapper. A plain Python step may log,
            draw its own batches and call ``float(loss)``: what it has JAX compute is
            recorded, and neither its Python code nor an ``io_callback`` is run twice.

    Returns:
        A function that takes and returns what ``step`` does. Its ``__wrapped__`` is
        ``step``.

    Raises:
        TypeError: If ``step`` is not a function, or is called inside ``jit``.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from steadyjax import NanError, stop_on_nan
        >>> @stop_on_nan
        ... @jax.jit(donate_argnums=0)
        ... def step(w):
        ...     loss = jnp.sqrt(w)
        ...     return w - 1, loss
        >>> w = jnp.float32(2)
        >>> try:
        ...     for _ in range(100):
        ...         w, loss = step(w)
        ... except NanError as error:
        ...     print(error.number, *error.inputs, error.report.causes[0].source)
        3 -1.0 loss = jnp.sqrt(w)
    """
    if not callable(step):
        raise TypeError(
            f"stop_on_nan takes a function, not {type(step).__name__}. Write "
            "step = stop_on_nan(step), before the loop."
        )
    # A notebook's cell may be run twice.
    return WatchedStep(step.__wrapped__ if isinstance(step, WatchedStep) else step)


class WatchedStep(Wrapper):
    """A step, and what its calls have shown so far."""

    def __init__(self, step: Callable[..., Any]) -> None:
        functools.update_wrapper(self, step, updated=())
        self._function, self._bound, self._bound_kwargs = unbound(step)
        self._numbers = itertools.count()
        self._replays = itertools.count(1)
        self._copier = Copier()
        self._plans = Plans()
        self._history = History()
        self._meant = MeantInfinities()
        self._skipped: Results | None = None  # The last call, if it was.
        # A skipped call that left bad scalars in the state, and their positions.
        self._in_doubt: tuple[Results, set[int]] | None = None

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)  # Such as `lower`.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(self._bound, args, kwargs, self._bound_kwargs)
        call = Call(self._function, arguments, next(self._numbers))
        skipped, self._skipped = self._skipped, None
        if skipped:  # Only now do we see which of its results were the state.
            state = self._history.passed_back(call) | skipped.stored
            scalars = self._require_clean(skipped, state)
            if scalars and not self._in_doubt:
                self._in_doubt = skipped, scalars
                self._copier = Copier()  # So that its inputs last.
            del skipped

        plan = self._plans[call]
        call.keep(plan.donated, self._copier)
        try:
            returned = call.make(self.__wrapped__, plan.is_recorded)
            results = Results(call, returned)  # The device's error may come only now.
        except Exception as error:
            report = replayed(call, None) if is_failed_check(error) else None
            if isinstance(report, NanReport) and report.error and report.causes:
                raise self._error(call, report, RAISED) from error
            raise
        self._plans.observe(call)
        self._check(results)
        return returned

    def _check(self, results: Results) -> None:
        call = results.call
        if call.number == 0 and not results.floats:
            warnings.warn(UNSEEN, stacklevel=3)
        if any(map(guards.is_stuck, results.guards)):
            self._stop(results, replayed(call, results), STUCK)

        new = self._meant.unexplained(results)
        skips = self._history.skips_in(results) if results.nans or new else []
        if not skips and self._only_passes_on_a_doubt(results, new):
            skips = [True]
        objection = None if skips else self._objection(new, results)
        if objection is not None:
            skips = self._history.skips_shown(objection, results)
        if self._history.runs_out_of_patience(skips):
            self._require_recovery(results, is_skipped=False)
            report = replayed(call, results) if objection is None else objection
            self._stop(results, report, TOO_MANY_SKIPS)

        is_skipped = bool(skips)
        self._require_recovery(results, is_skipped)
        if objection is not None and not is_skipped:
            first_seen = new.difference(self._meant.cleared) or new
            named = None if results.nans else first_seen
            self._stop(results, objection, infinities=named)
        if is_skipped:
            self._require_clean(results, self._history.state(results))
            self._skipped = results
        self._history.record(results, is_skipped)

    def _require_clean(self, skipped: Results, state: set[int]) -> set[int]:
        """A skipped step must leave no bad weights. Return the state's bad scalars."""
        new = {x for x in self._meant.unexplained(skipped) if x.position in state}
        new = new and new & self._not_in_arguments(skipped)
        computed = new - self._meant.stand_ins.given(new, skipped)
        spoiled = (state & skipped.nans) | {each.position for each in computed}
        if spoiled & weights(skipped):
            self._stop(skipped, replayed(skipped.call, skipped))
        return spoiled

    def _only_passes_on_a_doubt(self, results: Results, new: set[Infinity]) -> bool:
        """As an evaluation does. It is the next update that may overwrite a scalar."""
        if self._in_doubt is None:
            return False
        _, scalars = self._in_doubt
        bad = results.nans | {each.position for each in new}
        return bool(bad) and bad <= scalars and self._history.is_idle(results)

    def _require_recovery(self, results: Results, is_skipped: bool) -> None:
        """A state's last loss is overwritten by the next, but a running mean is not."""
        if self._in_doubt is None:
            return
        (skipped, scalars), self._in_doubt = self._in_doubt, None
        bad = results.nans | {each.position for each in results.infinities}
        if scalars & bad and is_skipped:
            self._in_doubt = skipped, scalars & bad
        elif scalars & bad:
            self._stop(skipped, replayed(skipped.call, skipped))

    def _objection(
        self, new: set[Infinity], results: Results
    ) -> NanReport | str | None:
        """None if there is no NaN, and each new infinity is meant."""
        if results.nans:
            return replayed(results.call, results)
        if not new:
            return None
        given = self._meant.stand_ins.given(new, results)
        unheld = self._not_in_arguments(results)
        case = Case(results, new, given, unheld, self._history.always_finite())
        if case.needs_a_replay:
            if (objection := case.objection()) is not None:
                return objection
            if next(self._replays) == MANY_REPLAYS:
                advice = SLOW.format(count=MANY_REPLAYS, name=results.names(new)[0])
                warnings.warn(advice, stacklevel=4)
        self._meant.learn(new, given, results)
        return None

    def _not_in_arguments(self, results: Results) -> set[Infinity]:
        return not_in_arguments(results, self._history.losses(results))

    def _stop(
        self,
        results: Results,
        report: NanReport | str,
        event: str = BAD_RESULT,
        infinities: set[Infinity] | None = None,
    ) -> NoReturn:
        if isinstance(report, str) or not (report.causes or report.spoiled):
            note = report if isinstance(report, str) else NOT_AGAIN
            names = results.names(infinities or self._not_in_arguments(results))
            report = NanReport((), names or ("a skipped step",), (note,))
        raise self._error(results.call, report, event)

    def _error(self, call: Call, report: NanReport, event: str) -> NanError:
        self._copier = Copier()  # The last copies are the user's now.
        message = (
            f"Call {call.number:,} of the step (counting from 0) {event}. The error's "
            "`inputs` are its arguments, as they were before it."
        )
        message = f"{paragraph(message)}\n\n{report}"
        before = call.before()
        return NanError(message, report, call.number, before.args, before.kwargs)
