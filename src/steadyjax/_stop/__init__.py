"""`stop_on_nan`.

Before a `call`, it copies what `donation` expects the step to delete. After it, one sum
of each result shows if any is bad. `infinities` knows those that are meant, and
`history` and `guards` know a step that was skipped. Anything else goes to `find_nan`.
"""

import functools
import itertools
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from steadyjax._find.nan import find_nan
from steadyjax._find.nan.report import NanReport
from steadyjax._find.report.text import paragraph
from steadyjax._stop import guards
from steadyjax._stop.arrays import Copier
from steadyjax._stop.call import Call, Results, unbound
from steadyjax._stop.donation import Donations
from steadyjax._stop.error import NanError
from steadyjax._stop.history import History, weights
from steadyjax._stop.infinities import MeantInfinities, are_plainly_meant

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

MANY_REPLAYS = 10
BAD_RESULT = "gave a NaN or an infinity"
STUCK = "left its LossScale stuck: steps keep failing at the smallest scale"
NOT_AGAIN = (
    "The fault didn't recur when the call was replayed. So the step depends on more "
    "than its arguments, such as a global, a callback or the order of a GPU's sums, or "
    "the hardware is at fault."
)
SLOW = (
    "stop_on_nan has replayed {count} healthy calls, because the infinities in {name} "
    "keep moving. That is slow. Pass their mask as an argument, or return a finite "
    "number in their place."
)
NOT_KEPT = (
    "The step deleted an argument that it had never donated before, so there is no "
    "copy to replay. Put stop_on_nan around the jitted function that donates."
)


def stop_on_nan(step: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Wrap a training step, so that the first bad call stops the run and explains it.

    It raises a :class:`NanError` when a call returns a NaN or an infinity that
    :func:`find_nan` counts, or stores one in an argument as Flax NNX does. It also
    raises when a :class:`LossScale` is stuck. A mask's ``-inf``, a best loss so far and
    an occasional skipped step don't stop the run.

    Each call waits for its results and reads them once. What the step donates is copied
    first, so that the error can give it back.

    Args:
        step: Any function: jitted or not, donating or not, on one device or many. Put
            ``jit`` or ``pmap`` inside the wrapper. If the step can't be traced, as with
            ``float(loss)`` in it, the error has its inputs but can't name a line.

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


class Outcome(NamedTuple):
    number: int
    call: Call
    results: Results
    bad: set[int]  # The results with a NaN, or an infinity that wasn't expected.


class WatchedStep:
    """A step, and what its calls have shown so far."""

    __wrapped__: Callable[..., Any]
    stops_on_nan = True

    def __init__(self, step: Callable[..., Any]) -> None:
        functools.update_wrapper(self, step, updated=())
        self._function, self._bound = unbound(step)
        self._numbers = itertools.count()
        self._replays = itertools.count(1)
        self._copier = Copier()
        self._donations = Donations()
        self._history = History()
        self._meant = MeantInfinities()
        self._skipped: Outcome | None = None  # The last call, if it was.

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)  # Such as `lower`.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(self._function, self._bound._replace(args=args, kwargs=kwargs))
        skipped, self._skipped = self._skipped, None
        if skipped:  # Only now do we see which of its results were the state.
            self._require_clean(skipped, self._history.passed_back(call))
            del skipped

        number = next(self._numbers)
        call.keep(self._donations.expected(call), self._copier)
        returned = self.__wrapped__(*args, **kwargs)
        self._donations.observe(call)
        results = Results(call, returned)
        bad = results.nans | self._meant.unexplained(call, results)
        self._check(Outcome(number, call, results, bad))
        return returned

    def _check(self, outcome: Outcome) -> None:
        _, call, results, bad = outcome
        if any(map(guards.is_stuck, results.guards)):
            raise self._error(outcome, _replay(call), STUCK)

        is_skipped = bool(bad) and self._history.was_skipped(call, results)
        if is_skipped:
            self._require_clean(outcome, self._history.state(call, results))
            self._skipped = outcome
        elif results.nans:
            raise self._error(outcome, _replay(call))
        elif bad:
            self._require_meant(outcome)
        self._history.record(results, is_skipped)

    def _require_clean(self, skipped: Outcome, state: set[int]) -> None:
        """A skipped step's metrics may be bad, but its state must not be."""
        _, call, results, bad = skipped
        spoiled = bad & state & weights(results)
        if not are_plainly_meant(spoiled, call, results):
            raise self._error(skipped, _replay(call))

    def _require_meant(self, outcome: Outcome) -> None:
        """Raise, unless the infinities are meant. Then learn where to expect them."""
        _, call, results, bad = outcome
        # A scalar that was finite is no best loss so far, though an argument is inf.
        look_meant = not bad & self._history.finite_scalars(results) and (
            are_plainly_meant(bad, call, results)
        )
        # To run a plain function again may repeat its effects, such as drawing a batch.
        if call.is_compiled or not look_meant:
            report = _replay(call)
            if not (
                look_meant if isinstance(report, str) else _clears(report, outcome)
            ):
                raise self._error(outcome, report)
            if next(self._replays) == MANY_REPLAYS:
                advice = SLOW.format(count=MANY_REPLAYS, name=results.names(bad)[0])
                warnings.warn(advice, stacklevel=4)
        self._meant.learn(call, results)

    def _error(
        self, outcome: Outcome, report: NanReport | str, event: str = BAD_RESULT
    ) -> NanError:
        number, call, results, bad = outcome
        self._copier = Copier()  # The last copies are the user's now.
        if isinstance(report, str) or report.ok:
            note = report if isinstance(report, str) else NOT_AGAIN
            report = NanReport((), results.names(bad) or ("a skipped step",), (note,))
        message = (
            f"Call {number:,} of the step (counting from 0) {event}. The error's "
            "`inputs` are its arguments, as they were before it."
        )
        message = f"{paragraph(message)}\n\n{report}"
        before = call.before()
        return NanError(message, report, number, before.args, before.kwargs)


def _replay(call: Call) -> NanReport | str:
    """The report of `find_nan`, or why there is none."""
    if not call.is_whole:
        return NOT_KEPT
    before = call.before()
    try:
        with warnings.catch_warnings(action="ignore"):  # The call has given its own.
            report = find_nan(before.bind(call.function))(*before.args, **before.kwargs)
        if report.error:  # The call itself raised nothing. Memory may have run out.
            raise report.error
    except Exception as error:  # Whatever it is, the user must still get the inputs.
        reason = str(error).partition("\n\n")[0]
        return f"The step couldn't be replayed. {type(error).__name__}: {reason}"
    return report


def _clears(report: NanReport, outcome: Outcome) -> bool:
    """A report is also clean if the infinities weren't there the second time."""
    return not report.spoiled and (
        outcome.call.again().infinities.keys() >= outcome.results.infinities.keys()
    )
