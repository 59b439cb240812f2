"""stop_on_nan round a plain Python step, which is recorded and never run twice."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy import inf, nan

from steadyjax import LossScale, find_nan, stop_on_nan
from steadyjax._stop import dispatch, recording
from tests.package.devices import two_devices
from tests.package.test_stop_on_nan import (
    BAD,
    GOOD,
    assert_blames_the_line,
    assert_same,
    donating,
    half_loss,
    live_bytes,
    numbered_batches,
    run,
    start,
    stopped,
    train,
)


def perplexity(x):
    return jnp.exp(x)  # guilty


@jax.jit(donate_argnums=0)
def note(history, number, x):
    return history.at[number].set(perplexity(x))


def in_numpy(history, number, x):
    history = np.array(history)
    history[number] = perplexity(x)
    return history


def in_a_mesh(history, number, x):
    with jax.set_mesh(jax.make_mesh((1,), ("i",))):
        return note(history, number, x)


def only_when_due(history, number, x):
    return note(history, number, x) if number % 3 == 0 else history * 1


WRITERS = {
    "jit": note,
    "eager": lambda h, number, x: h.at[number].set(perplexity(x)),
    "float": lambda h, number, x: h.at[number].set(float(perplexity(x))),
    "item": lambda h, number, x: h.at[number].set(perplexity(x * jnp.ones(1)).item()),
    "device_put": lambda h, n, x: h.at[n].set(jax.device_put(perplexity(x))),
    "numpy": in_numpy,
    "set_mesh": in_a_mesh,
    "only when due": only_when_due,
}


@pytest.mark.parametrize("bad_call", [0, 3, None])
@pytest.mark.parametrize("name", WRITERS)
def test_an_overflow_is_seen_in_a_history_that_was_infinite_already(name, bad_call):
    numbers = itertools.count()

    @stop_on_nan
    def step(history):
        number = next(numbers)
        return WRITERS[name](history, number, 100.0 if number == bad_call else 1.0)

    def loop():
        history = jnp.full(8, inf, "float32")
        for _ in range(5):
            history = step(history)
        return history

    if bad_call is None:
        assert np.isfinite(loop()[3]) and next(numbers) == 5
    else:
        error = stopped(loop)
        assert error.number == bad_call and next(numbers) == bad_call + 1
        assert error.report.spoiled == ("result",)
        assert_blames_the_line(error)


@pytest.mark.parametrize("into", [lambda h, x: h.at[0].set(x), lambda h, x: float(x)])
def test_numpy_s_overflow_is_no_constant_and_still_warns(into):
    step = stop_on_nan(lambda h, x: into(h * 1, np.exp(x)))
    step(jnp.full(2, inf), 1.0)
    with pytest.warns(RuntimeWarning, match="^overflow encountered in exp$") as caught:
        assert "NumPy computed" in str(stopped(step, jnp.full(2, inf), 1000.0))
    assert caught[0].filename == __file__
    with (
        np.errstate(over="raise"),
        pytest.raises(FloatingPointError, match=r"^overflow"),
    ):
        step(jnp.full(2, inf), 1000.0)


@pytest.mark.parametrize("convert", [float, np.asarray])
def test_an_overflow_that_numpy_keeps_quiet_is_not_taken_for_a_placeholder(convert):
    class Trainer:
        def __init__(self):
            self.best = float("inf")

        def step(self, x):
            return x + 1, self.best

    def quietly(x):
        with np.errstate(over="ignore"):
            return x + 1, convert(np.exp(np.asarray(x.sum())))

    stop_on_nan(Trainer().step)(jnp.arange(2.0))
    error = stopped(stop_on_nan(quietly), jnp.full(2, 100.0))
    assert error.report.spoiled == ("result[1]",) and "NumPy computed" in str(error)


def test_an_iterator_may_be_an_argument():
    step = stop_on_nan(lambda state, batches: donating(state, next(batches)))
    batches = (x for x in [GOOD, BAD])
    with warnings.catch_warnings(action="error"):
        error = stopped(run, step, start(), [batches] * 2)
    assert error.number == 1 and error.inputs[1] is batches
    assert_blames_the_line(error)


def test_a_placeholder_from_python_is_meant_but_a_loss_that_it_averages_is_not():
    @stop_on_nan
    def step(best, x, is_due):
        losses = perplexity(x)
        mean = float(np.mean(np.asarray(losses))) if is_due else inf
        return losses > 0, mean, best.copy()

    for is_due in True, False, True, False:
        step(jnp.float32(inf), jnp.ones(2), is_due)
    error = stopped(step, jnp.float32(inf), jnp.float32([1, 100]), True)
    assert error.report.spoiled == ("result[1]",)
    assert_blames_the_line(error)


@pytest.mark.parametrize("keep", [lambda x: jnp.arange(4) < 3, lambda x: x % 2 > 0])
def test_a_step_that_draws_its_batches_may_return_a_mask(keep):
    batches = numbered_batches()

    @stop_on_nan
    def step(w):
        x = next(batches)
        return w + x, jnp.where(keep(x), x, -inf)

    w = jnp.zeros(4)
    for _ in range(5):
        w, _ = step(w)
    assert w[0] == sum(range(5)) and next(batches)[0] == 5


def test_the_batch_that_it_drew_and_the_state_that_it_donated_are_replayed():
    class Trainer:
        def __init__(self):
            self.state, self.batches = start(), iter([GOOD, GOOD, BAD, GOOD])

        def step(self):
            self.state, value = donating(self.state, jnp.asarray(next(self.batches)))
            return {"loss": float(value)}

    trainer = Trainer()
    step = stop_on_nan(trainer.step)
    error = stopped(lambda: [step() for _ in range(4)])
    assert (error.number, error.report.spoiled) == (2, ("result['loss']",))
    assert_blames_the_line(error)
    assert len(list(trainer.batches)) == 1


@pytest.mark.parametrize("convert", [lambda x: x, jnp.asarray])
@pytest.mark.parametrize("batch", [BAD, 0 * GOOD, nan * GOOD], ids=str)
def test_an_eager_step_gets_the_report_that_find_nan_gives(batch, convert):
    def step(state, x):
        slope = jax.grad(lambda w: jnp.linalg.norm(w * convert(x)))(state[0])
        return {"slope": slope, "new": train(state, convert(x))}

    got = stopped(stop_on_nan(step), start(), batch).report
    want = find_nan(step)(start(), batch)

    def gist(report):
        return str(report.causes[0]), report.spoiled

    assert gist(got) == gist(want)


@pytest.mark.parametrize("convert", [lambda x: x, jnp.asarray])
def test_a_numpy_buffer_is_replayed_as_it_was_at_each_use(convert):
    buffer = np.zeros((), np.float32)

    @stop_on_nan
    def step(history, values):
        for number, value in enumerate(values):
            buffer[...] = value
            history = note(history, number, convert(buffer)).block_until_ready()
        return history

    step(jnp.full(4, inf), [1, 2, 3])
    assert_blames_the_line(stopped(step, jnp.full(4, inf), [1, 100, 3]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_numpy_batch_may_be_cast_on_its_way_in(dtype):
    step = stop_on_nan(lambda x: perplexity(jnp.asarray(x, dtype)))
    assert_blames_the_line(stopped(step, np.array([1.0, 100.0])))


@pytest.mark.parametrize("healthy", [0, 2])
@pytest.mark.parametrize("value", [inf, -inf])
@pytest.mark.parametrize("is_drawn", [True, False])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_a_loss_that_python_reads_is_spoiled_by_an_infinity_in_the_batch(
    wrap, is_drawn, value, healthy
):
    batches = iter([np.ones(2)] * healthy + [np.array([1, value])])
    loss = wrap(lambda w, x: (w + x).mean())
    step = stop_on_nan(lambda w, x: float(loss(w, next(batches) if is_drawn else x)))
    arguments = [None] * 3 if is_drawn else batches
    error = stopped(lambda: [step(jnp.ones(2), x) for x in arguments])
    assert (error.number, error.report.spoiled) == (healthy, ("result",))


def test_an_eager_top_k_mask_is_meant():
    step = stop_on_nan(lambda z: jnp.where(z >= jnp.sort(z)[-2], z, -inf))
    for number in range(3):
        assert np.isinf(step(jnp.roll(jnp.arange(4.0), number))).sum() == 2


@pytest.mark.parametrize("guard", ["LossScale", "apply_if_finite"])
def test_a_guard_that_is_kept_on_self_may_skip_but_not_for_ever(guard):
    optimiser = optax.apply_if_finite(optax.sgd(0.1), 100)

    class Trainer:
        def __init__(self):
            self.w = jnp.ones(4)
            self.scale, self.counts = LossScale.create(4), optimiser.init(self.w)

        def step(self, x, other):
            if guard == "LossScale":
                self.scale, _, _, grad = self.scale.value_and_grad(half_loss)(self.w, x)
            else:
                grad = jax.grad(half_loss)(self.w, x)
                _, self.counts = optimiser.update(grad, self.counts)
            return jnp.linalg.norm(grad), perplexity(other)

    step = stop_on_nan(Trainer().step)
    error = stopped(lambda: [step(x, 0.0) for x in [GOOD, BAD, GOOD] + [BAD] * 20])
    assert error.number == 12
    assert_blames_the_line(error)
    assert stopped(stop_on_nan(Trainer().step), GOOD, 100.0).number == 0


def test_a_step_that_returns_nothing_is_judged_by_the_arrays_that_it_keeps():
    class Trainer:
        state, history = start(), jnp.full(9, inf)

        def step(self, number, x):
            state, value = jax.jit(train)(self.state, x)
            self.history = self.history.at[number].set(1.0)
            if number != 1 or np.isfinite(value):  # It skips one bad batch.
                self.state = state

    step = stop_on_nan(Trainer().step)
    batches = enumerate([GOOD, BAD, GOOD, BAD, GOOD])
    error = stopped(lambda: [step(*batch) for batch in batches])
    assert error.number == 3 and "that the step kept" in error.report.spoiled[0]
    assert_blames_the_line(error)


def test_a_step_that_shows_nothing_is_not_watched_in_silence():
    with pytest.warns(UserWarning, match="nothing to check"):
        stop_on_nan(lambda: None)()


def test_a_loop_over_many_batches_is_not_held(monkeypatch):
    monkeypatch.setattr(recording, "MOST_LOOP_BYTES", 100_000)
    sizes = []

    @stop_on_nan
    def epoch(total):
        for number in range(50):
            total = total + jax.device_put(np.full(10_000, 40.0 - number)) ** 0.5
            sizes.append(live_bytes())
        return total

    error = stopped(epoch, jnp.zeros(10_000))
    assert sizes[-1] == sizes[10] and "inside that loop" in " ".join(str(error).split())


@two_devices
def test_pmap_and_a_mesh_inside_a_step_that_logs():
    mapped = jax.pmap(lambda history, x: note(history, 1, x), donate_argnums=0)
    mesh = jax.make_mesh((2,), ("i",))

    def on_a_mesh(history, x):
        with jax.set_mesh(mesh):
            history, x = jax.device_put((history, x), jax.P("i"))
            return jax.vmap(note, (0, None, 0))(history, 1, x)

    for inner in mapped, on_a_mesh:
        step = stop_on_nan(lambda h, x, inner=inner: (inner(h, x), float(x.sum())))
        for _ in range(2):
            step(jnp.full((2, 3), inf), jnp.ones(2))
        error = stopped(step, jnp.full((2, 3), inf), jnp.float32([1, 100]))
        assert_blames_the_line(error)


def test_a_recording_keeps_no_intermediate_array_alive():
    sizes = []

    @stop_on_nan
    def accumulate(total):
        for _ in range(5):
            total = total + 1
            sizes.append(live_bytes())
        return total

    accumulate(jnp.zeros(1000))
    assert len(set(sizes)) == 1


def test_it_traces_and_compiles_no_more_than_the_bare_step(caplog):
    state = run(donating, start(), [GOOD] * 2)
    state = run(stop_on_nan(lambda *args: donating(*args)), state, [GOOD] * 2)
    inner = jax.jit(lambda state, x: train(state, x))
    state = run(inner, state, [GOOD] * 2)
    with jax.log_compiles():
        run(stop_on_nan(lambda *args: inner(*args)), state, [GOOD] * 2)
    assert "lambda" not in caplog.text


def test_a_step_inside_another_is_heard_by_both():
    inner = stop_on_nan(lambda x: x + 1)
    outer = stop_on_nan(lambda x: float(perplexity(inner(x))))
    assert outer(jnp.float32(0)) == pytest.approx(np.e)
    assert_blames_the_line(stopped(outer, jnp.float32(99)))


def test_jax_s_own_checks_still_work_inside():
    step = stop_on_nan(lambda x: jnp.sqrt(x))
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="sqrt") as caught:
        step(-GOOD)
    assert type(caught.value) is FloatingPointError
    step(GOOD)
    with jax.no_tracing():
        roots = step(GOOD)
    assert_same(roots, jnp.asarray(GOOD))


def ahead_of_time(history, x):
    return note.lower(history, 0, x).compile()(history, 0, x)


def in_a_thread(history, x):
    with ThreadPoolExecutor() as pool:
        return float(pool.submit(perplexity, x).result())


@pytest.mark.parametrize(
    ("step", "history", "reason"),
    [(ahead_of_time, inf, "ahead of time"), (in_a_thread, 0.0, "another thread")],
)
def test_what_is_not_heard_is_not_taken_for_a_constant(step, history, reason):
    step = stop_on_nan(step)
    step(jnp.zeros(2), 1.0)
    error = stopped(step, jnp.full(2, history), 100.0)
    assert reason in " ".join(str(error).split())


@pytest.mark.parametrize(
    "tapped",
    [lambda: 1 / 0, lambda: type("", (), {"swap_local": id, "set_local": id})],
    ids=["a name has gone", "nothing is heard"],
)
def test_under_a_jax_that_cannot_be_heard_a_run_still_goes_and_stops(
    tapped, monkeypatch
):
    monkeypatch.setattr(dispatch, "_tapped", tapped)
    monkeypatch.setattr(dispatch, "_switch", dispatch._switch.__wrapped__)
    step = stop_on_nan(lambda *args: donating(*args))
    with warnings.catch_warnings(action="error"):
        error = stopped(run, step, start(), [GOOD, GOOD, BAD])
    assert "this JAX doesn't show" in " ".join(str(error).split())
    assert_same(error.inputs[0], run(donating, start(), [GOOD] * 2))
