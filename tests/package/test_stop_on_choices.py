"""stop_on_nan, where a step picks among masked scores, or doesn't always train."""

import contextlib
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from steadyjax import NanError, find_nan, stop_on_nan

PICKS = {
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "max": lambda x: x.max(-1),
    "min": lambda x: -(-x).min(-1),
    "cummax": lambda x: lax.cummax(x, 1)[:, -1],
    "sort": lambda x: -jnp.sort(-x)[:, :2],
    "argsort": lambda x: jnp.take_along_axis(x, jnp.argsort(-x)[:, :2], 1),
    "argmax": lambda x: jnp.stack([row[row.argmax()] for row in x]),
    "segment_max": lambda x: jax.ops.segment_max(x.ravel(), np.arange(6) // 3, 3),
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x[:, ::-1], 1),
    "logsumexp": lambda x: jax.nn.logsumexp(x, -1),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "plain"])
@pytest.mark.parametrize("name", PICKS)
def test_a_beam_that_dies_is_seen_among_masked_ones(name, wrap, dtype, replays):
    def extend(scores, p):
        return PICKS[name](scores + jnp.log(p))  # guilty

    scores = jnp.full((2, 3), -jnp.inf, dtype).at[0, 0].set(0)
    p = jnp.full((2, 3), 0.5, dtype)
    step = stop_on_nan(wrap(extend))
    for healthy in scores, jnp.full_like(scores, -jnp.inf), scores[::-1]:
        assert np.isneginf(step(healthy, p)).any()
    assert len(replays) <= 1
    assert not find_nan(extend)(scores, p.at[0, 0].set(0)).ok
    with pytest.raises(NanError) as caught:
        step(scores, p.at[0, 0].set(0))
    assert caught.value.report.causes[0].source.endswith("# guilty")


def test_a_mask_that_stand_ins_cannot_follow_is_not_known_by_its_entries():
    @stop_on_nan
    @jax.jit
    def step(p, count):
        scores = jnp.where(np.arange(4) < count, jnp.log(p), -jnp.inf)
        return lax.top_k(scores / 1e20, 4)[0]

    p = jnp.full(4, 0.5)
    for count in 2, 3, 2:
        step(p, count)
    with pytest.raises(NanError):
        step(p.at[0].set(0), 3)


def test_a_static_field_may_change_what_an_infinity_comes_of():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Scores:
        p: jax.Array
        is_masked: bool = dataclasses.field(metadata={"static": True})

    @stop_on_nan
    @jax.jit
    def step(x):
        return jnp.where(x.p > 0, x.p, -jnp.inf) if x.is_masked else jnp.log(x.p)

    step(Scores(jnp.arange(3.0), is_masked=True))
    with pytest.raises(NanError):
        step(Scores(jnp.arange(3.0), is_masked=False))


def descend(w, x, mode):
    value, grad = jax.value_and_grad(lambda w: jnp.log(x) @ w)(w)
    return w - grad if mode in (True, "train") else w, value


@pytest.mark.parametrize("healthy_evaluations", [0, 2])
@pytest.mark.parametrize("modes", [(True, False), ("train", "eval"), (True, None)])
@pytest.mark.parametrize("step", [descend, jax.jit(descend, static_argnames="mode")])
def test_an_evaluation_is_not_a_skipped_step(step, modes, healthy_evaluations):
    step, (train, evaluate), w = stop_on_nan(step), modes, jnp.ones(3)
    for mode in [train, *[evaluate] * healthy_evaluations, train]:
        w, _ = step(w, jnp.full(3, 2.0), mode=mode)
    with pytest.raises(NanError):
        step(w, -jnp.ones(3), mode=evaluate)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_model_may_hold_its_mode(is_static):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        w: jax.Array
        trains: bool = dataclasses.field(metadata={"static": is_static})

    step, w = stop_on_nan(lambda m, x: descend(m.w, x, m.trains)), jnp.ones(3)
    for trains in True, True, False, True:
        w, _ = step(Model(w, trains), jnp.full(3, 2.0))
    with pytest.raises(NanError):
        step(Model(w, False), -jnp.ones(3))


def test_a_guard_may_skip_between_evaluations():
    @stop_on_nan
    def step(w, x, mode, path, log):
        new, value = descend(w, x, mode)
        log.append(float(value) if np.isfinite(value) else 0.0)
        return new if np.isfinite(value) else w, value

    w, log = jnp.ones(3), []
    for number, mode in enumerate([True, True, False]):
        w, _ = step(w, jnp.full(3, 2.0), mode, f"{number}.npy", log)
    new, value = step(w, -jnp.ones(3), True, "3.npy", log)
    assert new is w and np.isnan(value)


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["nan", "inf"])
def test_an_evaluation_that_an_array_asks_for_is_not_a_skipped_step(bad):
    @stop_on_nan
    @jax.jit
    def step(w, x, count):
        new, value = descend(w, x, True)
        return jnp.where(count % 3 < 2, new, w), value

    w = jnp.ones(3)
    with pytest.raises(NanError) as caught:
        for count in range(9):
            w, _ = step(w, jnp.full(3, bad if count == 5 else 2.0), jnp.int32(count))
    assert caught.value.number == 5


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["nan", "inf"])
@pytest.mark.parametrize("first_bad", [0, 1, 3])
@pytest.mark.parametrize("wrap", [partial(jax.jit, donate_argnums=0), lambda f: f])
def test_a_guard_may_skip_early_and_beside_an_average(wrap, first_bad, bad, replays):
    def guarded(state, x):
        w, average = state
        new, value = descend(w, x, True)
        w = jnp.where(jnp.isfinite(value), new, w)
        return (w, 0.9 * average + 0.1 * w), value

    def run(step):
        state = jnp.full(3, 9.0), jnp.zeros(3)
        for number in range(8):
            is_bad = number in (first_bad, 5, 6)
            state, _ = step(state, jnp.full(3, bad if is_bad else 2.0))
        return state

    np.testing.assert_array_equal(run(stop_on_nan(wrap(guarded))), run(wrap(guarded)))
    assert len(replays) == 3  # One for each skip.


def test_a_guard_that_keeps_only_part_of_the_state_stops_the_run():
    @stop_on_nan
    @jax.jit
    def step(w, average, x):
        new, value = descend(w, x, True)
        return jnp.where(jnp.isfinite(value), new, w), average + new, value

    for healthy in 0, 2:
        state = jnp.ones(3), jnp.zeros(3)
        with pytest.raises(NanError) as caught:
            for x in [2.0] * healthy + [-1.0, 2.0]:
                *state, _ = step(*state, jnp.full(3, x))
        assert caught.value.inputs[-1][0] == -1


def keeping_a_scalar(update):
    def step(state, x):
        w, scalar, best = state
        new, value = descend(w, x, True)
        w = jnp.where(abs(value) < 1e3, new, w)
        return (w, update(scalar, value), best + 0), value

    return step


WRAPS = {
    "jit": jax.jit,
    "donating": partial(jax.jit, donate_argnums=0),
    "plain": lambda f: lambda *args: jax.jit(f, donate_argnums=0)(*args),
}


def run_with_a_scalar(step, batches):
    state = jnp.full(3, 9.0), jnp.float32(1), jnp.float32(jnp.inf)
    for x in batches:
        state, _ = step(state, jnp.full(3, x))
    return state


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["nan", "inf"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_running_mean_that_a_skipped_step_spoils_stops_the_run(wrap, bad):
    step = WRAPS[wrap](keeping_a_scalar(lambda mean, x: 0.9 * mean + 0.1 * x))
    with pytest.raises(NanError) as caught:
        run_with_a_scalar(stop_on_nan(step), [2.0, 2.0, bad, bad, 2.0])
    state, _ = caught.value.inputs
    assert caught.value.number == 2
    assert "jnp.log(x)" in caught.value.report.causes[0].source
    want = run_with_a_scalar(step, [2.0, 2.0])
    jax.tree.map(np.testing.assert_array_equal, state, want)


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["nan", "inf"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_state_may_hold_the_last_loss_of_a_skipped_step(wrap, bad):
    step = stop_on_nan(WRAPS[wrap](keeping_a_scalar(lambda _, x: x + 0)))
    _, last, _ = run_with_a_scalar(step, [bad, 2.0, 2.0, bad, bad, 2.0])
    assert np.isfinite(last)


@pytest.mark.parametrize("bad", [-1.0, 0.0], ids=["nan", "inf"])
@pytest.mark.parametrize("is_a_sum", [False, True])
def test_an_evaluation_passes_on_a_skipped_step_s_scalar(is_a_sum, bad):
    train = keeping_a_scalar(lambda old, x: old + x if is_a_sum else x + 0)

    @stop_on_nan
    @jax.jit(static_argnums=2)
    def step(state, x, trains):
        new, value = train(state, x)
        return new if trains else state, value

    modes = iter([True, True, True, False, True])
    with pytest.raises(NanError) if is_a_sum else contextlib.nullcontext() as caught:
        run_with_a_scalar(lambda *a: step(*a, next(modes)), [2.0, 2.0, bad, 2.0, 2.0])
    assert caught.value.number == 2 if is_a_sum else not list(modes)


def test_a_guard_in_python_may_skip_the_second_call():
    @stop_on_nan
    def step(w, x):
        new, value = descend(w, x, True)
        return new if np.isfinite(value) else w, value

    w, _ = step(jnp.ones(3), jnp.full(3, 2.0))
    assert step(w, -jnp.ones(3))[0] is w
