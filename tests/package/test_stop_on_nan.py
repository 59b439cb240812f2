"""stop_on_nan: when it stops, what it hands back, and what a healthy call costs."""

import dataclasses
import functools
import gc
import itertools
import pickle
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import io_callback
from jax.sharding import AxisType
from numpy import inf, nan
from numpy.testing import assert_array_equal

from steadyjax import LossScale, NanError, _stop, find_nan, stop_on_nan
from tests.package.devices import two_devices

GOOD = np.ones((2, 4), np.float32)
BAD = np.float32([[1, 1, 1, 1], [1, 1, -1, 1]])
ADAM = optax.adam(0.1)


def loss(w, x):
    return ((jnp.sqrt(x) * w) ** 2).mean()  # guilty


def train(state, x):
    w, moments = state
    value, grad = jax.value_and_grad(loss)(w, x)
    updates, moments = ADAM.update(grad, moments)
    return (w + updates, moments), value


donating = jax.jit(train, donate_argnums=0)


def start():
    w = jnp.arange(1.0, 5.0)
    return w, ADAM.init(w)


def run(step, state, batches):
    for batch in batches:
        state, *_ = step(state, batch)
    return state


def stopped(call, *args, **kwargs):
    with pytest.raises(NanError) as caught:
        call(*args, **kwargs)
    return caught.value


def assert_same(got, want):
    jax.tree.map(partial(assert_array_equal, strict=True), got, want)


def assert_blames_the_line(error):
    assert error.report.causes[0].source.endswith("# guilty")
    assert str(error.report) in str(error) and f"Call {error.number} " in str(error)


@pytest.mark.parametrize("healthy", [0, 3])
@pytest.mark.parametrize(
    "step",
    [train, jax.jit(train), donating, lambda state, x: donating(state, x)],
    ids=["eager", "jit", "donating", "calls one that donates"],
)
def test_the_first_bad_call_stops_the_run(step, healthy):
    error = stopped(run, stop_on_nan(step), start(), [GOOD] * healthy + [BAD, GOOD])
    assert isinstance(error, FloatingPointError) and error.number == healthy
    assert_blames_the_line(error)
    assert_same(error.inputs, (run(step, start(), [GOOD] * healthy), BAD))


def test_a_healthy_run_is_unchanged_and_never_replayed(replays):
    traces = []

    @jax.jit(donate_argnums=0)
    def step(state, x):
        traces.append(x)
        return train(state, x)

    state = start()
    got = run(stop_on_nan(step), state, [GOOD] * 4)
    assert state[0].is_deleted() and len(traces) == 1 and not replays
    assert_same(got, run(donating, start(), [GOOD] * 4))


def test_the_inputs_outlast_later_calls_and_can_be_replayed():
    step = stop_on_nan(donating)
    error = stopped(run, step, start(), [GOOD, GOOD, BAD])
    run(step, start(), [GOOD] * 3)
    assert_same(error.inputs[0], run(donating, start(), [GOOD] * 2))
    assert find_nan(step)(*error.inputs).causes == error.report.causes
    assert stopped(step, *error.inputs).number == 6


def test_keywords_static_arguments_and_keys():
    @stop_on_nan
    @jax.jit(static_argnames=("name", "times"), donate_argnames=("w", "key"))
    def step(name, key, times, *, w, x):
        for _ in range(times):
            w = w + loss(w, x)
        return jax.random.fold_in(key, len(name)), w

    key, w = jax.random.key(0), jnp.zeros(4)
    for _ in range(2):
        key, w = step("run", key, 2, w=w, x=GOOD)
    data = jax.random.key_data(key).tolist()
    error = stopped(step, "run", key, 2, w=w, x=BAD)
    assert_blames_the_line(error)
    assert error.inputs[::2] == ("run", 2) and key.is_deleted()
    assert jax.random.key_data(error.inputs[1]).tolist() == data
    assert_same(error.kwargs, {"w": jnp.zeros(4), "x": BAD})


def test_what_a_partial_binds_is_kept_for_the_replay():
    assert_blames_the_line(stopped(stop_on_nan(partial(donating, start())), BAD))


def test_a_method_and_a_step_that_is_wrapped_twice():
    class Trainer:
        @stop_on_nan
        @stop_on_nan
        def step(self, state, x):
            """One step."""
            return donating(state, x)

    assert_blames_the_line(stopped(run, Trainer().step, start(), [GOOD, BAD]))
    assert (Trainer.step.__name__, Trainer.step.__doc__) == ("step", "One step.")
    assert not isinstance(Trainer.step.__wrapped__, type(Trainer.step))
    assert stop_on_nan(donating).lower(start(), GOOD).as_text()
    for bound in Trainer().step, partial(Trainer.step, None):
        assert find_nan(bound)(start(), BAD).causes[0].source.endswith("# guilty")


def test_a_step_that_changes_its_argument():
    @stop_on_nan
    def step(holder, x):
        holder["state"], _ = donating(holder["state"], x)

    holder = {"state": start()}
    step(holder, GOOD)
    error = stopped(step, holder, BAD)
    assert_blames_the_line(error)
    assert_same(error.inputs[0]["state"], run(donating, start(), [GOOD]))


def test_a_ref_is_watched_and_given_back():
    @stop_on_nan
    @jax.jit
    def step(total, x):
        total[...] += jnp.sqrt(x).sum()

    total = jax.new_ref(jnp.zeros(()))
    step(total, GOOD)
    assert stopped(step, total, BAD).inputs[0][...] == 8


@pytest.mark.parametrize("is_pmap", [False, pytest.param(True, marks=two_devices)])
def test_a_step_that_logs_runs_and_stops(is_pmap):
    inner = jax.pmap(train, donate_argnums=0) if is_pmap else donating
    log = []

    def state():
        return (
            jax.tree.map(lambda x: jnp.stack([x, x]), start()) if is_pmap else start()
        )

    @stop_on_nan
    @functools.wraps(inner)
    def step(state, x):
        log.append("started")
        state, value = inner(state, x)
        return state, float(value.mean())

    two_in = run(step, state(), [GOOD] * 2)
    assert len(log) == 2
    error = stopped(step, two_in, BAD)
    assert len(log) == 3 and "result[1]" in error.report.spoiled
    assert_blames_the_line(error)
    assert_same(error.inputs[0], run(inner, state(), [GOOD] * 2))


def printing(state, x):
    jax.debug.callback(id, x)
    return train(state, x)


@pytest.mark.parametrize("is_heard", [True, False], ids=["jit", "ahead of time"])
def test_a_donation_that_comes_without_warning(is_heard):
    unheard = jax.jit(printing, donate_argnums=0).lower(start(), BAD).compile()
    inner = donating if is_heard else unheard

    @stop_on_nan
    def step(state, x, number):
        return inner(state, x) if number else (state, 0.0)

    state, _ = step(start(), GOOD, 0)
    error = stopped(step, state, BAD, 1)
    if is_heard:
        assert_blames_the_line(error)
    else:  # It is admitted, and expected the next time.
        assert "never donated" in error.report.notes[0]
        error = stopped(step, start(), BAD, 1)
    assert_same(error.inputs[0], start())


@pytest.mark.parametrize("fault", [nan, inf])
def test_a_fault_that_does_not_recur(fault):
    flukes = [fault]

    def flaky(w):
        return w * (flukes.pop() if flukes else 1)

    step = stop_on_nan(jax.jit(lambda w: jax.pure_callback(flaky, w, w)))
    error = stopped(step, jnp.ones(3))
    assert not error.report.ok and "didn't recur" in str(error)


@dataclasses.dataclass
class Metrics:
    loss: jax.Array


@pytest.mark.parametrize(
    "result",
    [
        lambda: jnp.zeros(300_001).at[123_456].set(nan),
        lambda: jnp.float16([1, nan]),
        lambda: jnp.bfloat16([1, nan]),
        lambda: jnp.array([1, nan], jnp.float8_e4m3fn),
        lambda: jnp.complex64([1, complex(0, nan)]),
        lambda: np.array([1, nan]),
        lambda: nan,
        lambda: Metrics(jnp.float32(nan)),
    ],
)
def test_one_nan_is_seen_in_any_kind_of_result(result, monkeypatch):
    monkeypatch.setattr(_stop.replay, "examined", None)
    error = stopped(stop_on_nan(lambda: ("text", 1, jnp.ones(2), result())))
    assert [name[:9] for name in error.report.spoiled] == ["result[3]"]


def test_results_that_are_huge_or_not_floats_are_healthy(replays):
    huge = jnp.full(9, 3e38), jnp.full(9, 6e4, "float16"), np.full(2, 1e308)
    others = jax.random.key(0), jnp.arange(2), jnp.zeros(0), "text", None, jnp.sin
    returned = huge, others
    with jax.debug_infs(), jax.transfer_guard("disallow"):
        assert stop_on_nan(lambda: returned)() is returned
    assert not replays


def test_bad_use():
    with pytest.raises(TypeError, match="takes a function"):
        stop_on_nan(jnp.ones(3))
    with pytest.raises(TypeError, match="Put it outermost"):
        jax.jit(stop_on_nan(jnp.sin))(1.0)
    with pytest.raises(TypeError, match="Put it outermost"):
        jax.grad(lambda x: stop_on_nan(lambda: x * 2)())(1.0)
    with pytest.raises(TypeError, match="missing 1 required"):
        stop_on_nan(donating)(start())


def test_the_error_pickles_even_if_an_argument_does_not():
    step = stop_on_nan(lambda state, x, extra: donating(state, x))
    error = stopped(step, start(), BAD, {"f": lambda: 0, "w": GOOD})
    error.add_note("on worker 3")
    loaded = pickle.loads(pickle.dumps(error))
    assert (str(loaded), loaded.number) == (str(error), 0)
    assert loaded.report == error.report and loaded.__notes__ == ["on worker 3"]
    assert_same(loaded.inputs, (start(), BAD, {"['w']": GOOD}))


def live_bytes():
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays())


@pytest.mark.parametrize("donate", [(), (0,)], ids=["nothing", "the state"])
@pytest.mark.parametrize("is_plain", [False, True], ids=["jit", "plain"])
def test_only_what_is_donated_is_copied(donate, is_plain):
    jitted = jax.jit(lambda w, frozen: w + frozen, donate_argnums=donate)
    step = stop_on_nan((lambda *args: jitted(*args)) if is_plain else jitted)
    w, frozen = jnp.zeros(1000) + 1, jnp.zeros(1000) + 2
    baseline = live_bytes()
    if is_plain:  # Its first call shows what it donates.
        w = step(w, frozen)
    for _ in range(3):
        w = step(w, frozen)
        assert live_bytes() - baseline == len(donate) * w.nbytes


def test_a_state_that_starts_in_numpy_is_kept_once_it_is_donated():
    step = stop_on_nan(lambda state, x: donating(state, x))
    error = stopped(run, step, jax.device_get(start()), [GOOD, BAD])
    assert_same(error.inputs[0], run(donating, start(), [GOOD]))


# Errors at run time.

CALLBACK_ERRORS = jax.errors.JaxRuntimeError, ValueError  # On a first call, or later.


def checked(test, error=ValueError):
    """A donating step that raises as `equinox.error_if` does."""

    def check(value):
        if test(np.asarray(value)):
            raise error("the solver gave up")
        return value

    @jax.jit(donate_argnums=0)
    def step(state, x):
        state, value = train(state, x)
        return state, jax.pure_callback(check, value, value)

    return stop_on_nan(step)


def test_an_error_with_a_nan_behind_it_gives_the_cause_and_the_inputs():
    error = stopped(run, checked(np.isnan), start(), [GOOD, GOOD, BAD])
    assert_blames_the_line(error)
    assert error.number == 2 and "the solver gave up" in str(error)
    assert "the solver gave up" in str(error.__cause__)
    assert_same(error.inputs, (run(donating, start(), [GOOD] * 2), BAD))
    assert pickle.loads(pickle.dumps(error)).report.causes == error.report.causes


def test_an_error_with_no_nan_behind_it_is_unchanged():
    step = checked(lambda value: value > 50)
    with pytest.raises(CALLBACK_ERRORS, match="gave up") as caught:
        run(step, start(), [GOOD, 100 * GOOD])
    assert caught.value.__cause__ is None


@pytest.mark.parametrize(
    "error",
    [
        KeyError("x"),
        RuntimeError("the disk is full"),
        jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory"),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_any_other_error_costs_no_replay(error, replays):
    def step(state, x):
        train(state, x)
        raise error

    with pytest.raises(type(error)) as caught:
        stop_on_nan(step)(start(), BAD)
    assert caught.value is error and not replays


def test_an_interrupt_in_a_callback_costs_no_replay(replays):
    with pytest.raises(CALLBACK_ERRORS, match="KeyboardInterrupt"):
        checked(np.isnan, KeyboardInterrupt)(start(), BAD)
    assert not replays


# Several devices.


@two_devices
def test_pmap():
    def replicas():
        return jax.tree.map(lambda x: jnp.stack([x, x]), start())

    step = jax.pmap(train, donate_argnums=0)
    error = stopped(run, stop_on_nan(step), replicas(), [GOOD] * 3 + [BAD])
    assert_blames_the_line(error)
    assert error.report.causes[0].devices == ((1,),)
    want = run(step, replicas(), [GOOD] * 3)
    assert_same(error.inputs[0], want)
    assert error.inputs[0][0].sharding == want[0].sharding


@two_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("is_set", [False, True], ids=["no context", "set_mesh"])
def test_copies_on_a_mesh_keep_their_sharding(kind, is_set):
    mesh = jax.make_mesh((2,), ("i",), (kind,))
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("i"), jax.P()))

    @stop_on_nan
    @jax.jit(donate_argnums=0)
    def step(state, x):
        root = jnp.sqrt(x)  # guilty
        return ((state[0] + root, state[1] + 1),)

    state = jax.device_put((GOOD, GOOD), (split, whole))
    with jax.set_mesh(mesh if is_set else None):
        error = stopped(run, step, state, [GOOD] * 3 + [BAD])
    assert_blames_the_line(error)
    assert_same(error.inputs[0], (4 * GOOD, 4 * GOOD))
    for copy, sharding in zip(error.inputs[0], (split, whole), strict=True):
        assert copy.sharding.is_equivalent_to(sharding, 2)


@two_devices
def test_arrays_on_different_devices_and_in_host_memory():
    add = jax.jit(lambda w, x: w + jnp.sqrt(x), donate_argnums=0)
    first, second = jax.devices()[:2]
    host = jax.device_put(0, first).sharding.with_memory_kind("pinned_host")

    def both(state, x):
        return ([add(w, GOOD) for w in state[:2]] + [jax.device_put(x**0.5, host)],)

    state = [jax.device_put(GOOD, place) for place in (first, second, host)]
    batches = map(jnp.asarray, [GOOD] * 3 + [BAD])
    error = stopped(run, stop_on_nan(both), state, batches)
    assert error.number == 3
    assert_same(error.inputs[0], [4 * GOOD, 4 * GOOD, GOOD])
    assert [w.devices() for w in error.inputs[0][:2]] == [{first}, {second}]


# Infinities that are meant.


@jax.jit(donate_argnums=0)
def track_best(best, x, is_due):
    value = -jnp.exp(x)  # guilty
    return jnp.where(is_due, value, best)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda *a: float(f(*a))])
def test_a_best_loss_so_far_is_learnt_and_can_still_go_bad(wrap, replays):
    step = stop_on_nan(wrap(track_best))
    best = -inf
    for number in range(8):
        best = step(best, float(number), number > 5)
    assert len(replays) <= 1 and np.isfinite(best)
    assert stopped(step, best, 100.0, True).number == 8
    assert stopped(step, -inf, nan, True).number == 9


def test_reduce_on_plateau(replays):
    optimiser = optax.chain(ADAM, optax.contrib.reduce_on_plateau(accumulation_size=5))

    @stop_on_nan
    @jax.jit(donate_argnums=0)
    def step(state, x):
        w, moments = state
        value, grad = jax.value_and_grad(loss)(w, x)
        updates, moments = optimiser.update(grad, moments, w, value=value)
        return (w + updates, moments), value

    run(step, (jnp.ones(4), optimiser.init(jnp.ones(4))), [GOOD] * 8)
    assert not replays


def lengths(rng):
    return rng.permutation(np.int32([1, 2, 3, 5, 6]))[:3]


MASKS = {  # How to draw the argument, and how the step makes a mask of it.
    "fixed": (lambda rng: None, lambda _: np.arange(6) < 4),
    "boolean": (lambda rng: np.arange(6) < lengths(rng)[:, None], lambda keep: keep),
    "padding": (
        lambda rng: np.where(np.arange(6) < lengths(rng)[:, None], 3, 50_256),
        lambda tokens: tokens != 50_256,
    ),
    "lengths": (lengths, lambda n: jnp.arange(6) < n[:, None]),
    "top-k": (
        lambda rng: rng.random((3, 6), np.float32),
        lambda x: x >= jax.lax.top_k(x, 2)[0][:, -1:],
    ),
    "a Python counter": (
        lambda rng: int(rng.integers(6000)),
        lambda n: jnp.arange(6) != n % 6,
    ),
}


def masked_log_probs(make_mask):
    @jax.jit
    def step(scores, source):
        logits = jnp.log(scores)  # guilty
        return jax.nn.log_softmax(jnp.where(make_mask(source), logits, -inf))

    return stop_on_nan(step)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_learnt_and_hides_no_fault(name, replays):
    draw, make_mask = MASKS[name]
    step, rng = masked_log_probs(make_mask), np.random.default_rng(0)
    scores = np.full((3, 6), 0.5, np.float32)
    for _ in range(30):
        assert np.isinf(step(scores, draw(rng))).any()
    assert len(replays) == (name != "boolean")  # That one is in the arguments.

    # An entry that earlier calls have masked, unless the mask is fixed.
    source = draw(rng)
    row, column = np.argwhere(np.broadcast_to(make_mask(source), (3, 6)).T)[-1][::-1]
    for fault in 0, -1:
        scores[row, column] = fault
        assert_blames_the_line(stopped(step, scores, source))


def moving_mask(number):
    return np.roll([True, True, False, True], number)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_moving_masks_in_a_donating_step_of_several_layers(dtype, replays):
    causal = np.where(np.tri(4), 0, -inf).astype(dtype)

    @jax.checkpoint
    def layer(x, w):
        return jax.nn.softmax(x @ w + causal), None

    @stop_on_nan
    @jax.jit(donate_argnums=(0, 1), static_argnums=2)
    def step(w, bias, k, rate):
        def policy(w):
            x, _ = jax.lax.scan(layer, jnp.eye(4, dtype=dtype), w)
            logits = jnp.where(jnp.arange(4) < k, x + bias, -inf) / 0.5
            log_probs = jax.nn.log_softmax(logits.astype("float32"))
            return jnp.exp(log_probs)[:, 0].sum(), log_probs

        grad, log_probs = jax.grad(policy, has_aux=True)(w)
        return w - rate * grad, log_probs, bias

    w = jnp.ones((3, 4, 4), dtype)
    for number in range(6):
        bias = jnp.where(moving_mask(number), 0, -inf).astype(dtype)
        w, *_ = step(w, bias, 3, 0.1 / (1 + number))
    assert len(replays) == 1


@two_devices
@pytest.mark.parametrize("kind", ["pmap", AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_moving_mask_on_several_devices(kind, replays):
    def masked(x, bias):
        logits = jnp.log(x)  # guilty
        return jax.nn.log_softmax(jnp.where(x < 2, logits + bias, -inf))

    step, place = stop_on_nan(jax.pmap(masked)), jnp.asarray
    if kind != "pmap":
        split = jax.NamedSharding(jax.make_mesh((2,), ("i",), (kind,)), jax.P("i"))
        step, place = (
            stop_on_nan(jax.jit(masked)),
            partial(jax.device_put, device=split),
        )
    bias = place(GOOD * np.float32([0, 0, 0, -inf]))
    for number in range(4):
        step(place(GOOD * (2 - moving_mask(number).astype(np.float32))), bias)
    assert len(replays) == 1
    assert_blames_the_line(stopped(step, place(GOOD * moving_mask(0)), bias))


@pytest.mark.parametrize("healthy", [0, 2])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda *a: f(*a)])
@pytest.mark.parametrize("placeholder", ["constant", "argument"])
def test_a_computed_infinity_is_seen_where_a_given_one_was(placeholder, wrap, healthy):
    @stop_on_nan
    @wrap
    @jax.jit
    def step(last, x, is_due):
        perplexity = jnp.exp(x)  # guilty
        return jnp.where(is_due, perplexity, last if placeholder == "argument" else inf)

    for _ in range(healthy):
        step(inf, 100.0, False)
    assert_blames_the_line(stopped(step, inf, 100.0, True))


def test_following_a_mask_repeats_no_print_and_no_python(replays):
    printed, traces = [], []

    @jax.jit
    def masked(x):
        jax.debug.callback(printed.append, x[0])
        return jnp.where(x > 0, x, -inf)

    step = stop_on_nan(lambda x: traces.append(1) or masked(x))
    for number in range(5):
        printed.clear(), traces.clear()
        step(moving_mask(number).astype(np.float32))
    assert len(printed) == len(traces) == len(replays) == 1


def test_a_mask_that_cannot_be_followed_is_replayed_only_if_it_moves(
    monkeypatch, replays
):
    monkeypatch.setattr(_stop, "MANY_REPLAYS", 3)
    # A stand-in for -inf doesn't survive this temperature.
    step = stop_on_nan(jax.jit(lambda x: jnp.where(x > 0, x, -inf) / 1e20))
    for _ in range(3):
        step(moving_mask(0).astype(np.float32))
    assert len(replays) == 1
    with pytest.warns(UserWarning, match="keep moving"):
        for number in 1, 2:
            step(moving_mask(number).astype(np.float32))


def test_a_step_that_logs_may_have_its_best_loss_reset():
    step = stop_on_nan(lambda best, x: float(min(best, x) if x < 1 else best))
    for _ in range(2):
        assert step(step(inf, jnp.float32(2)), jnp.float32(0)) == 0


def test_a_step_that_logs_may_return_a_mask_but_not_an_infinite_loss():
    @stop_on_nan
    def step(best, x, keep):
        value = float(jnp.exp(x))
        return best, value, jnp.where(keep, x, -inf)

    for keep in np.eye(3, dtype=bool):
        step(inf, jnp.float32(1), keep)
    assert stopped(step, inf, jnp.float32(100), keep).report.spoiled == ("result[1]",)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "plain"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_the_log_of_an_argument_s_zero_is_not_a_mask(wrap, dtype):
    stopped(stop_on_nan(wrap(lambda x: jnp.log(x))), np.array([2, 0], dtype))
    stopped(stop_on_nan(lambda x: np.asarray(jnp.log(x))), np.array([2, 0], dtype))


def test_an_infinite_setting_does_not_explain_an_infinite_loss():
    step = stop_on_nan(lambda x, limit: float(jnp.minimum(jnp.exp(x), limit)))
    step(1.0, limit=inf)
    assert stopped(step, 100.0, limit=inf).number == 1


def test_a_plain_step_is_not_run_again_for_an_infinity_that_it_passes_on():
    batches = iter(range(9))
    step = stop_on_nan(lambda best, w: (best * 1, w + next(batches)))
    state = jnp.float32(inf), jnp.zeros(2)
    for _ in range(3):
        state = step(*state)
    assert next(batches) == 3


def draws_its_batch(f):
    batches = itertools.repeat(0.0)
    return lambda x, limit: f(x + next(batches), limit)


def logs(f):
    return lambda x, limit: float(f(x, limit))


def calls_back(f):
    kind = jax.ShapeDtypeStruct((), "float32")
    return jax.jit(lambda x, limit: f(io_callback(np.float32, kind, x), limit))


@pytest.mark.parametrize("wrap", [jax.jit, draws_its_batch, logs, calls_back])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflow_that_mimics_a_setting_stops_that_call(wrap, sign):
    def clipped(x, limit):
        size = jnp.exp(x)  # guilty
        return jnp.minimum(size, limit) if sign > 0 else jnp.maximum(-size, limit)

    error = stopped(stop_on_nan(wrap(clipped)), 100.0, sign * inf)
    assert error.inputs == (100.0, sign * inf) and error.report.spoiled == ("result",)
    assert_blames_the_line(error)


@pytest.mark.parametrize("wrap", [jax.jit, draws_its_batch, logs, calls_back])
@pytest.mark.parametrize("convert", [lambda x: x, float, np.asarray])
def test_a_best_loss_that_the_loop_carries_or_resets_is_no_overflow(
    wrap, convert, replays
):
    step, best = stop_on_nan(wrap(lambda x, best: best + x)), inf
    for number in range(6):
        best = convert(step(1.0, best)) if number != 3 else 2.0
    assert best == 4 and not replays


def numbered_batches():
    return (np.float32([n, n + 1, n + 2, n + 3]) for n in itertools.count())


def test_a_scaled_best_loss_may_be_returned_beside_a_mask():
    @stop_on_nan
    @jax.jit
    def step(best, x):
        return 0.9 * best, jnp.where(x > 0, jnp.exp(x), -inf)

    assert step(jnp.float32(inf), jnp.float32([1, 0]))[0] == inf
    assert stopped(step, jnp.float32(inf), jnp.float32([100, 0])).number == 1


@two_devices
def test_a_best_loss_inside_shard_map(replays):
    mesh = jax.make_mesh((2,), ("i",))

    @stop_on_nan
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    def step(best, x):
        value = jnp.exp(x)  # guilty
        return jnp.where(x > 0, jnp.minimum(best, value), best)

    place = partial(jax.device_put, device=jax.NamedSharding(mesh, jax.P("i")))
    best = step(place(np.full(2, inf)), place(np.float32([1, 0])))
    assert not replays
    assert_blames_the_line(stopped(step, best, place(np.float32([1, 100]))))


def test_a_step_with_an_iterator_that_it_leaves_alone_may_return_a_mask():
    class Trainer:
        def __init__(self):
            self.batches = iter(GOOD)

        def step(self, x):
            return jnp.where(jnp.arange(4) < 3, x, -inf)

    trainer = Trainer()
    step = stop_on_nan(trainer.step)
    assert len([step(x) for x in trainer.batches]) == len(GOOD)


def test_the_replay_of_a_mask_leaves_counters_and_seeds_as_they_were():
    def run(wrap):
        np.random.seed(0)
        log = []

        @wrap
        def step(w):
            log.append(np.random.normal())
            return w + log[-1], jnp.where(jnp.arange(4) < 3, w, -inf)

        return step(step(jnp.zeros(4))[0]), log

    assert_same(run(stop_on_nan), run(lambda step: step))


def test_a_plain_step_s_counters_logs_and_seed_outlast_the_check_of_an_infinity():
    def trainer(wrap):
        class Log:
            count, losses = 0, None

        log, calls = Log(), 0
        log.losses = []
        random.seed(0)

        @wrap
        def step(best, w):
            nonlocal calls
            calls += 1
            log.count += 1
            log.losses.append(w + random.random())
            return best * 1, log.losses[-1]

        state = jnp.float32(inf), jnp.zeros(2)
        for _ in range(3):
            state = step(*state)
        return state, calls, log.count, log.losses

    assert_same(trainer(stop_on_nan), trainer(lambda step: step))


# Steps that are skipped.


def half_loss(w, x):
    narrow = jax.lax.optimization_barrier(w.astype(jnp.float16))
    return loss(narrow.astype(jnp.float32), x)


@jax.jit(donate_argnums=0, static_argnames="guard")
def scaled(state, x, guard=optax.tree.where):
    scale, finite, value, grad = state["scale"].value_and_grad(half_loss)(state["w"], x)
    w = guard(finite, state["w"] - 0.01 * grad, state["w"])
    norm = jnp.linalg.norm(grad)
    return state | {"w": w, "scale": scale, "norm": norm}, value, grad


def scaled_state(initial, **settings):
    scale = LossScale.create(initial, **settings)
    return {"w": jnp.full(4, 3.0) + 1, "scale": scale, "norm": jnp.zeros(()) + 0}


@pytest.mark.parametrize("minimum", [1, 2**8], ids=["backs off", "at its floor"])
def test_skipped_steps_may_return_bad_metrics(minimum, replays):
    state = scaled_state(2**17, minimum=minimum)
    state["mask"] = jnp.float32([0, -inf])
    batches = [GOOD] * 5 + [BAD, GOOD] * 12
    state = run(stop_on_nan(scaled), state, batches)
    assert state["scale"].scale == max(minimum, 2**2) and np.isfinite(state["w"]).all()
    assert not replays


@pytest.mark.parametrize("results", [1, 3], ids=["finite results", "bad metrics"])
def test_a_stuck_scale_stops_the_run(results):
    def step(state, x):
        new, *metrics = scaled(state, x)
        return (new | {"norm": jnp.zeros(())}, *metrics)[:results]

    state = scaled_state(4, patience=3)
    error = stopped(run, stop_on_nan(step), state, [GOOD] + [BAD] * 10)
    assert error.number == 5 and "stuck" in str(error)
    assert_blames_the_line(error)
    assert error.inputs[0]["scale"].floor_failures == 2


@pytest.mark.parametrize("healthy", [0, 2])
def test_a_skipped_step_that_spoils_the_state_stops_the_run(healthy):
    step = partial(scaled, guard=lambda finite, new, old: new)
    batches = [GOOD] * healthy + [BAD] + [GOOD] * (healthy == 0)
    error = stopped(run, stop_on_nan(step), scaled_state(4), batches)
    assert error.number == healthy
    assert_blames_the_line(error)
    assert_same(error.inputs[0], run(step, scaled_state(4), [GOOD] * healthy))


def test_a_nan_beside_a_scale_that_did_not_back_off_stops_the_run():
    def step(state, x):
        return scaled(state, GOOD)[0], loss(1, x)

    state = scaled_state(4, growth_interval=1)
    assert stopped(run, stop_on_nan(step), state, [GOOD, GOOD, BAD]).number == 2


@pytest.mark.parametrize("shape", [(), (4,)], ids=str)
def test_apply_if_finite_skips_until_it_gives_up(shape):
    optimiser = optax.apply_if_finite(optax.sgd(0.1), max_consecutive_errors=2)

    @stop_on_nan
    @jax.jit
    def step(state, x):
        w, counts = state
        value, grad = jax.value_and_grad(loss)(w, x)
        updates, counts = optimiser.update(grad, counts)
        return (w + updates, counts), value

    w = jnp.ones(shape)
    error = stopped(run, step, (w, optimiser.init(w)), [BAD, BAD, GOOD] + [BAD] * 9)
    assert error.number == 5 and np.isfinite(error.inputs[0][0]).all()
    assert_blames_the_line(error)


def test_a_guard_of_ones_own_may_skip_but_not_for_ever():
    @stop_on_nan
    @jax.jit(donate_argnums=0)
    def step(state, x):
        new, value = train(state, x)
        return optax.tree.where(jnp.isfinite(value), new, state), value

    error = stopped(run, step, start(), [GOOD, GOOD, BAD, GOOD] + [BAD] * 20)
    assert error.number == 13
    assert_blames_the_line(error)


def test_a_step_that_never_moves_its_state_has_not_skipped():
    evaluate = stop_on_nan(jax.jit(lambda w, x: (w, loss(w, x))))
    assert stopped(run, evaluate, jnp.ones(4), [GOOD] * 3 + [BAD]).number == 3
