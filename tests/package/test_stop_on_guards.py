"""stop_on_nan, where a guard of the user's own is in Python, or in a loop."""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from steadyjax import NanError, stop_on_nan

each_fault = pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["nan", "inf"])
ADAM = optax.adam(0.1)


def loss(w, x):
    return -jnp.log(x) @ w


both, only_loss = jax.jit(jax.value_and_grad(loss)), jax.jit(loss)


def first_stop(step, batches, state=None):
    """The number of the call that stops, if one does. The step also gets the count."""
    step, state = stop_on_nan(step), jnp.ones(3) if state is None else state
    try:
        for count, x in enumerate(batches):
            state, _ = step(state, jnp.float32(x)[..., None] * jnp.ones(3), count)
    except NanError as error:
        return error.number
    return None


def is_small(value):
    number = float(value)
    return number < 1e3


class Judge:
    def __call__(self, value):
        return self.accepts(value)

    def accepts(self, value):
        return math.isfinite(value)


helpers = types.ModuleType("helpers")
helpers.__file__, helpers.is_small = __file__, is_small
TESTS = {
    "numpy": lambda value: np.isfinite(value),
    "math": lambda value: not (math.isnan(value) or math.isinf(value)),
    "jax": jnp.isfinite,
    "array comparison": lambda value: value < 1e3,
    "float comparison": is_small,
    "item": lambda value: value.item() < 1e3,
    "object": Judge(),
    "module": lambda value: helpers.is_small(value),
}


@each_fault
@pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
@pytest.mark.parametrize(
    "compute", [both, jax.value_and_grad(loss)], ids=["jit", "eager"]
)
def test_a_guard_in_python_may_skip_any_call_but_not_for_ever(compute, test, bad):
    def step(w, x, _):
        value, grad = compute(w, x)
        return w - grad if test(value) else w, float(value)

    assert first_stop(step, [bad, bad, 2, bad, 2, 2, bad, 2]) is None
    assert first_stop(step, [2] + [bad] * 12) == 10


@each_fault
def test_a_guard_in_python_may_come_before_the_gradient(bad):
    def step(w, x, _):
        value = only_loss(w, x)
        return w - both(w, x)[1] if np.isfinite(value) else w, value

    assert first_stop(step, [2, bad, 2, bad]) is None


@each_fault
@pytest.mark.parametrize("only_warns", [False, True])
def test_a_guard_in_python_may_keep_weights_that_are_on_self(only_warns, bad):
    class Trainer:
        w = jnp.ones(3)

        def step(self, _, x, count):
            value, grad = both(self.w, x)
            if np.isfinite(value) or only_warns:
                self.w -= grad
            return 0, value

    assert first_stop(Trainer().step, [2, bad, 2], 0) == (1 if only_warns else None)


@each_fault
@pytest.mark.parametrize("first", [0, 2, 5])
@pytest.mark.parametrize("read", [float, lambda x: x], ids=["read", "unread"])
def test_a_count_may_choose_to_evaluate(read, first, bad):
    def step(w, x, count):
        value, grad = both(w, x)
        return w - grad if count % 3 != first % 3 else w, read(value)

    assert first_stop(step, [2] * first + [bad, 2]) == first


@each_fault
@pytest.mark.parametrize("first", [0, 3])
def test_an_evaluation_is_not_excused_by_a_guard_in_python(first, bad):
    def step(w, x, count):
        if count % 3 == 0:
            return w, only_loss(w, x)
        value, grad = both(w, x)
        return w - grad if np.isfinite(value) else w, value

    assert first_stop(step, [*[2, bad, 2][:first], bad, 2]) == first


@each_fault
def test_an_evaluation_is_not_excused_by_an_earlier_skip(bad):
    @jax.jit
    def step(w, x, count):
        def train():
            value, grad = both(w, x)
            return jnp.where(jnp.isfinite(value), w - grad, w), value

        return lax.cond(count % 3 == 2, lambda: (w, loss(w, x)), train)

    assert first_stop(step, [2, bad, bad]) == 2


@each_fault
def test_a_step_that_cannot_be_replayed_and_has_rested_is_not_taken_to_skip(bad):
    @jax.jit
    def step(w, x, count):
        value, grad = both(w, x)
        return jnp.where(
            (count != 2) & (count != 4) & (value < 1e3), w - grad, w
        ), value

    step = step.lower(jnp.ones(3), jnp.ones(3), 0).compile()
    assert first_stop(step, [2, bad, 2, 2, bad]) == 4


def update(state, grad):
    w, moments = state
    change, moments = ADAM.update(grad, moments)
    return w + change, moments


def fresh():
    return jnp.ones(3), ADAM.init(jnp.ones(3))


GUARDS = {
    "where": lambda s, x, g: optax.tree.where(jnp.isfinite(x), update(s, g), s),
    "cond": lambda s, x, g: lax.cond(jnp.isfinite(x), lambda: update(s, g), lambda: s),
    "limit": lambda s, x, g: optax.tree.where(x < 1e3, update(s, g), s),
    "zeros": lambda s, x, g: update(s, jnp.where(jnp.isfinite(g).all(), g, 0)),
}
each_guard = pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)


def epoch(guard, summary=lambda values, xs: values):
    def body(state, x):
        value, grad = both(state[0], x)
        return guard(state, value, grad), value

    @jax.jit
    def step(state, xs, _):
        state, values = lax.scan(body, state, xs)
        return state, summary(values, xs)

    return step


def batches(length, bad_steps, bad):
    return [bad if number in bad_steps else 2 for number in range(length)]


@each_fault
@each_guard
@pytest.mark.parametrize("length", [4, 200])
def test_a_guard_in_a_scan_may_skip_in_every_call(length, guard, bad):
    calls = [batches(length, {1, 2, 150}, bad)] * (11 if length == 4 else 2)
    assert first_stop(epoch(guard), calls, fresh()) is None


@each_fault
@each_guard
@pytest.mark.parametrize("stuck", [range(200), range(100, 200), range(50, 60)], ids=str)
def test_a_guard_in_a_scan_may_not_skip_ten_steps_in_a_row(stuck, guard, bad):
    assert first_stop(epoch(guard), [batches(200, stuck, bad)], fresh()) == 0


@each_guard
def test_skips_in_a_row_are_counted_across_calls(guard):
    assert first_stop(epoch(guard), [[2, 2]] + [[-1, -1]] * 12, fresh()) == 5
    calls = [batches(12, range(7, 12), -1), batches(12, range(5), -1)]
    assert first_stop(epoch(guard), calls, fresh()) == 1


@pytest.mark.parametrize(("stuck", "stop"), [(range(2, 11), None), (range(2, 12), 0)])
def test_skips_in_a_row_are_counted_through_nested_scans(stuck, stop):
    inner = epoch(GUARDS["where"])
    step = jax.jit(lambda s, xs, _: lax.scan(lambda s, x: inner(s, x, 0), s, xs))
    assert (
        first_stop(step, [np.reshape(batches(16, stuck, -1), (4, 4))], fresh()) == stop
    )


@each_fault
@each_guard
@pytest.mark.parametrize(("stuck", "stop"), [({1, 5}, None), (range(2, 12), 0)])
def test_a_guard_may_be_under_vmap(stuck, stop, guard, bad):
    step = jax.jit(jax.vmap(epoch(guard), (0, 0, None)))
    states = jax.vmap(lambda _: fresh())(jnp.arange(12))
    seeds = [batches(12, stuck, bad)] + [batches(12, (), bad)] * 11
    assert first_stop(step, [seeds], states) == stop


@each_fault
def test_a_guard_in_python_may_give_adam_zeros(bad):
    def step(state, x, _):
        value, grad = both(state[0], x)
        return update(
            state, grad if np.isfinite(value) else jnp.zeros_like(grad)
        ), value

    assert first_stop(step, [bad, 2, bad, 2], fresh()) is None
    assert first_stop(step, [2] + [bad] * 12, fresh()) == 10


@pytest.mark.parametrize("returns_weights", [False, True])
def test_a_run_that_gives_up_has_not_skipped(returns_weights):
    def fit(w, xs, _):
        for x in xs:
            value, grad = both(w, x)
            if not np.isfinite(value):
                break
            w -= grad
        return w if returns_weights else None, value

    assert first_stop(fit, [[2, 2, -1, 2]]) == 0


def test_validation_may_go_through_the_training_step():
    def step(w, xs, _):
        value, grad = both(w, xs[0])
        return w - grad if np.isfinite(value) else w, both(w, xs[1])[0]

    assert first_stop(step, [[2, 2], [2, -1]]) == 1


@each_fault
@pytest.mark.parametrize("call", [0, 2])
@pytest.mark.parametrize(
    "test", [lambda x: x < 9, jnp.isfinite], ids=["less", "finite"]
)
def test_to_keep_the_best_weights_is_not_to_skip(test, call, bad):
    @jax.jit
    def step(state, xs, _):
        w, best = state
        w -= 0.1 * both(w, xs[0])[1]
        value = loss(w, xs[1])
        return (w, jnp.where(test(value), w, best)), value

    calls = [[2, 2]] * call + [[2, bad]]
    assert first_stop(step, calls, (jnp.ones(3), jnp.zeros(3))) == call


@pytest.mark.parametrize("length", [6, 100])
def test_a_scan_that_diverges_may_return_its_best_weights(length):
    def body(state, x):
        w, best = state
        value, grad = both(w, x)
        return (w - grad, jnp.where(jnp.isfinite(value), w - grad, best)), value

    @jax.jit
    def fit(w, xs, _):
        (_, best), values = lax.scan(body, (w, w), xs)
        return best, values

    assert first_stop(fit, [batches(length, {length - 3}, -1)]) == 0


@pytest.mark.parametrize("length", [1, 100])
def test_a_loss_and_its_gradient_may_overflow_on_different_lines(length):
    def squared(w, x):
        prediction = x @ w
        return prediction**2, jnp.sqrt(x[0])

    def body(w, x):
        (value, root), grad = jax.value_and_grad(squared, has_aux=True)(w, x)
        return jnp.where(jnp.isfinite(grad).all(), w - grad / 1e3, w), (value, root)

    step = jax.jit(lambda w, xs, _: lax.scan(body, w, xs))
    overflows = batches(length, {0, 50}, 1e25)
    assert first_stop(step, [overflows, batches(length, (), 0), overflows]) is None
    assert first_stop(step, [[*overflows, -1]]) == 0


def test_a_skip_excuses_no_other_batch():
    @stop_on_nan
    @jax.jit
    def step(state, x, other):
        value, grad = both(state[0], x)
        return GUARDS["where"](state, value, grad), value, loss(state[0], other)

    good, missing = jnp.full(3, 2.0), jnp.full(3, jnp.nan)
    state, *_ = step(fresh(), missing, good)
    with pytest.raises(NanError):
        step(state, missing, missing + 1)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "plain"])
def test_an_evaluation_does_not_end_a_row_of_skips(wrap):
    @wrap
    def step(w, x, count):
        value, grad = both(w, x)
        return jnp.where(jnp.isfinite(value) & (count % 3 != 2), w - grad, w), value

    assert first_stop(step, [2, 2, 2] + [-1, -1, 2] * 6) == 16


def test_a_guard_in_python_excuses_no_metric_of_an_update_that_was_made():
    measured = jax.jit(lambda w, x: (*both(w, x), jnp.sqrt(3 - x[0])))

    def step(w, x, _):
        value, grad, metric = measured(w, x)
        return w - grad if np.isfinite(value) else w, metric

    assert first_stop(step, [2, 2, 4]) == 2


def test_a_trainer_may_hold_its_mode():
    class Trainer:
        def step(self, w, x, count):
            self.training = count != 2
            value, grad = both(w, x)
            self.has_skipped = not np.isfinite(value)
            return w - grad if self.training and not self.has_skipped else w, value

    assert first_stop(Trainer().step, [2, -1, -1]) == 2


def test_the_error_says_when_there_were_too_many_skips():
    step = stop_on_nan(epoch(GUARDS["where"]))
    with pytest.raises(NanError, match=r"10\s+updates\s+in\s+a\s+row"):
        step(fresh(), -jnp.ones((10, 3)), 0)


def test_the_mean_of_a_long_scan_may_hide_a_run_that_is_stuck():
    step = epoch(GUARDS["where"], lambda values, _: values.mean())
    assert first_stop(step, [batches(200, range(100, 200), -1)], fresh()) == 0


def test_a_skip_in_a_scan_excuses_no_other_fault():
    step = epoch(GUARDS["where"], lambda values, xs: (values, jnp.sqrt(3 - xs[:, 0])))
    assert first_stop(step, [[2, -1, 2], [2, -1, 4]], fresh()) == 1


@each_fault
def test_adam_may_be_given_zeros_for_a_skipped_step(bad):
    @jax.jit
    def step(state, x, _):
        value, grad = both(state[0], x)
        return GUARDS["zeros"](state, value, grad), value

    assert first_stop(step, [bad, 2, bad, 2], fresh()) is None
    assert first_stop(step, [2] + [bad] * 12, fresh()) == 10


def clipped(state, x):
    grad = 1e20 * x * state[0]
    clip = optax.clip_by_global_norm(1.0)
    return update(state, clip.update(grad, ())[0]), jnp.linalg.norm(grad)


def cleaned(state, x):
    value, grad = both(state[0], x)
    return update(state, jnp.nan_to_num(grad)), value


def adapted(state, x):
    value = loss(state[0], x)
    return update(state, jnp.where(value > 1, 0.5, 1.0) * state[0]), value


def solved(state, x):
    start = state[0], loss(state[0], x)
    w, error = lax.while_loop(lambda s: s[1] > 1, lambda s: (s[0] / 2, s[1] / 2), start)
    return update(state, w), error


@pytest.mark.parametrize("step", [clipped, cleaned, adapted, solved])
def test_not_every_choice_that_a_bad_value_makes_is_a_guard(step):
    compiled = jax.jit(lambda state, x, _: step(state, x))
    assert first_stop(compiled, [1e-3, 1e-3, -1], fresh()) == 2
