"""stop_on_nan round a step that mixes NumPy with JAX."""

import contextlib
import math
import weakref
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from numpy import inf

from steadyjax import stop_on_nan
from tests.package.test_stop_on_nan import assert_blames_the_line, stopped

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

KEEP = np.float32([1, 0, 1])
CAUSAL = np.float32([0, 0, -inf])


@contextlib.contextmanager
def by_seterr():
    old = np.seterr(all="ignore")
    yield
    np.seterr(**old)


def within(context):
    def wrap(f):
        def wrapped(*args):
            with context():
                return f(*args)

        return wrapped

    return wrap


SILENCERS = {
    "loud": lambda f: stop_on_nan(f),
    "errstate": lambda f: stop_on_nan(within(lambda: np.errstate(all="ignore"))(f)),
    "decorator": lambda f: stop_on_nan(np.errstate(over="ignore", divide="ignore")(f)),
    "seterr": lambda f: stop_on_nan(within(by_seterr)(f)),
    "outside": lambda f: np.errstate(all="ignore")(stop_on_nan(f)),
}
each_silencer = pytest.mark.parametrize("watch", SILENCERS.values(), ids=SILENCERS)


def sigmoid(x):
    return 1 / (1 + np.exp(-np.float32(x)))


def placeholder():
    return float("inf")


HEALTHY = {
    "the log of a mask": lambda x, best: jax.nn.log_softmax(x + np.log(KEEP)),
    "kept in NumPy": lambda x, best: np.asarray(x) + np.log(KEEP),
    "read by NumPy": lambda x, best: np.asarray(x + np.log(KEEP)),
    "and a best loss": lambda x, best: (x + jnp.asarray(np.log(KEEP)), best * 1),
    "read by Python": lambda x, best: (x + np.log(KEEP), float(best)),
    "and a placeholder": lambda x, best: (x + np.log(KEEP), placeholder(), math.inf),
    "a harmless overflow": lambda x, best: (x * sigmoid(-200), best * 1, np.inf),
    "beside a mask": lambda x, best: jnp.where(KEEP > 0, x * sigmoid(-200), -inf),
    "beside a constant": lambda x, best: x * sigmoid(-200) + CAUSAL,
    "no overflow": lambda x, best: (x * sigmoid(2), placeholder()),
}


@each_silencer
@pytest.mark.parametrize("step", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_step_goes_on(step, watch):
    step = watch(step)
    for number in range(3):
        results = jax.tree.leaves(step(jnp.arange(3.0) + number, jnp.float32(inf)))
        assert any(np.isinf(x).any() for x in results)


FAULTS = {
    "overflow": lambda x: np.exp(np.float32(100 * x)),
    "negative": lambda x: -np.exp(np.float32(100 * x)),
    "float": lambda x: float(np.exp(1000 * x)),
    "array": lambda x: np.exp(np.float32([1, 100 * x])),
    "division": lambda x: 1 / np.float32(1 - x),
    "log": lambda x: -np.log(np.float32(1 - x)),
}
OTHERS = {
    "nothing": lambda x: x,
    "a mask": lambda x: jnp.where(KEEP > 0, x, -inf),
    "NumPy's mask": lambda x: x + np.where(KEEP > 0, 0, -inf),
    "a log's mask": lambda x: x + np.log(KEEP),
}


@each_silencer
@pytest.mark.parametrize("into", [lambda y: y, lambda y: jnp.zeros(2) + y])
@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_what_numpy_computed_stops_a_step_that_also_writes_inf(
    fault, other, into, watch
):
    @watch
    def step(x, level):
        return other(x), into(fault(level)), -inf if level < 0 else 0.0

    step(jnp.ones(3), 0.0)
    error = stopped(step, jnp.ones(3), 1.0)
    assert "NumPy computed" in str(error) and "result[1]" in error.report.spoiled


def test_what_numpy_computes_while_jax_traces_is_a_constant():
    masked = jax.jit(lambda x: jax.nn.softmax(x + np.log(KEEP)))
    assert stop_on_nan(lambda x: (masked(x), placeholder()))(jnp.ones(3))[1] == inf


def test_an_overflow_from_scipy_is_not_taken_for_something_that_the_step_held():
    metrics = {}

    @stop_on_nan
    def step(x):
        metrics["size"] = scipy.special.gamma(x)
        return metrics["size"]

    step(2.0)
    assert "SciPy" in str(stopped(step, 500.0))


@pytest.mark.parametrize("quiet", [scipy.special.gamma, lambda a: a * a])
@pytest.mark.parametrize(
    "use",
    [lambda w, y: w + y, lambda w, y: float(w.sum() + y), lambda w, y: w.at[0].set(y)],
    ids=["weights", "a loss", "one entry"],
)
def test_an_overflow_with_no_signal_may_not_spoil_a_result_through_jax(use, quiet):
    step = stop_on_nan(lambda w, a: use(w, quiet(a)))
    step(jnp.ones(3), 2.0)
    assert stopped(step, jnp.ones(3), 1e200).number == 1


def test_numpy_may_negate_an_infinite_argument_but_not_scale_it_into_the_weights():
    w, x = jnp.ones(3), np.float32([1, inf, 2])
    assert stop_on_nan(lambda w, x: w + -x)(w, x)[1] == -inf
    stopped(stop_on_nan(lambda w, x: w - 0.1 * x), w, x)
    stopped(stop_on_nan(lambda w, x: np.asarray(w * x[1])), w, x)


def test_the_log_of_a_probability_that_underflowed_is_no_mask():
    def step(x):
        return np.log(np.asarray(jax.nn.softmax(x)))

    error = stopped(stop_on_nan(step), jnp.float32([1, -200, 2]))
    line = step.__code__.co_firstlineno + 1
    assert f"test_stop_on_numpy.py:{line}" in str(error)


class Tracker:
    limit = float("inf")

    def __init__(self):
        self.best, self.recent = float("inf"), deque([np.inf] * 2, maxlen=2)

    def previous_best(self, loss):
        previous, self.best = self.best, min(self.best, float(loss))
        return previous

    def running_mean(self, loss):
        self.recent.append(float(loss))
        return np.mean(self.recent)

    def class_attribute(self, loss):
        return self.limit


@pytest.mark.parametrize("name", ["previous_best", "running_mean", "class_attribute"])
def test_an_infinity_that_the_step_held_is_meant(name):
    assert stop_on_nan(getattr(Tracker(), name))(jnp.float32(1)) == inf


@pytest.mark.parametrize("quiet", [scipy.special.gamma, lambda x: np.einsum(",", x, x)])
def test_a_placeholder_does_not_explain_an_overflow_that_gives_no_signal(quiet):
    step = stop_on_nan(lambda x: (quiet(np.float64(x)), float("inf")))
    step(2.0)
    assert stopped(step, 1e200).report.spoiled == ("result[0]",)


@pytest.mark.parametrize("make", [lambda: float("inf"), lambda: np.float32(inf)])
def test_a_placeholder_may_follow_a_finite_result(make):
    step = stop_on_nan(lambda x, is_due: float(x) if is_due else make())
    assert [step(jnp.float32(1), is_due) for is_due in (True, False)] == [1, inf]


def test_a_step_may_hold_an_object_that_cannot_be_looked_at():
    gone = weakref.proxy(Tracker())
    assert stop_on_nan(lambda x: (x + 1, [gone])[0])(jnp.zeros(())) == 1


def test_a_nan_gets_its_line_beside_the_log_of_a_mask():
    @stop_on_nan
    def step(x):
        return jnp.sqrt(x) + np.log(KEEP)  # guilty

    assert_blames_the_line(stopped(step, -jnp.ones(3)))


def test_scipy_s_overflow_is_not_explained_by_a_mask_inside_jit():
    masked = jax.jit(lambda x: jnp.where(x > 0, x, -inf).max())
    step = stop_on_nan(lambda x: scipy.special.gamma(float(masked(x))))
    step(jnp.float32([0, 5]))
    assert "outside JAX" in str(stopped(step, jnp.float32([0, 500])))


@pytest.mark.filterwarnings("error")
def test_numpy_s_settings_work_as_they_did():
    heard, before = [], np.geterr()

    @stop_on_nan
    def step():
        with np.errstate(over="ignore"):
            sigmoid(-200)
        with pytest.warns(RuntimeWarning, match="^overflow encountered in exp$"):
            sigmoid(-200)
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            sigmoid(-200)
        with np.errstate(over="call", call=lambda *a: heard.append(a[0])):
            sigmoid(-200)
            with pytest.warns(RuntimeWarning, match="divide by zero"):
                np.log(KEEP)
        assert np.seterr(divide="ignore") == before and np.geterrcall() is None
        return 0.0

    with np.errstate():
        step()
        assert np.geterr() == before | {"divide": "ignore"} and not np.geterrcall()
    assert heard == ["overflow"]
