"""stop_on_nan round a step with an io_callback or a Ref, or compiled ahead of time."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from numpy import inf

from steadyjax import stop_on_nan
from steadyjax._stop import recording
from tests.package.devices import two_devices
from tests.package.test_stop_on_nan import (
    BAD,
    CALLBACK_ERRORS,
    GOOD,
    assert_blames_the_line,
    assert_same,
    donating,
    run,
    start,
    stopped,
    train,
)

BATCH = jax.ShapeDtypeStruct((4,), "float32")
CALLERS = {"jit": jax.jit, "eager": lambda f: f, "plain": lambda f: plain(jax.jit(f))}
each_caller = pytest.mark.parametrize("wrap", CALLERS.values(), ids=CALLERS)


def plain(f):
    return lambda *args: f(*args)


def size(x):
    return jnp.exp(x)  # guilty


def message(error):
    return " ".join(str(error).split())


class Loader:
    """It fills one buffer again and again. One batch overflows `size`."""

    def __init__(self, bad=None):
        self.count, self.bad, self.buffer = 0, bad, np.zeros(4, np.float32)

    def __call__(self):
        self.buffer[:] = (np.arange(4) + self.count) % 7
        self.buffer[:2] += 100 * (self.count == self.bad)
        self.count += 1
        return self.buffer.copy()


USES = {
    "a mask": lambda x, h, n: (jnp.where(x % 2 > 0, size(x), -inf), h),
    "a history": lambda x, h, n: (x, h.at[n].set(size(x[0]))),
    "a best loss": lambda x, h, n: (x, jnp.where(x[0] > 50, size(x), h[:4]), h)[1:],
}


@each_caller
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_batch_from_a_callback_is_drawn_once_and_checked(use, ordered, wrap):
    def outputs(guard, loader):
        @guard
        @wrap
        def step(history, number):
            return use(io_callback(loader, BATCH, ordered=ordered), history, number)

        results = [(None, jnp.full(8, inf, "float32"))]
        for number in range(5):
            results.append(step(results[-1][1], number))
        return results, loader.count

    assert_same(outputs(stop_on_nan, Loader()), outputs(lambda f: f, Loader()))
    for bad in 0, 3:
        error = stopped(outputs, stop_on_nan, loader := Loader(bad))
        assert (error.number, loader.count) == (bad, bad + 1)
        assert_blames_the_line(error)


@pytest.mark.parametrize("length", [3, 200])
def test_a_loop_that_draws_in_some_iterations(length):
    def outputs(loader):
        def body(total, i):
            draw = lambda: io_callback(loader, BATCH, ordered=True)  # noqa: E731
            x = lax.cond(i % 2 == 0, draw, lambda: jnp.ones(4))
            return total + size(x), jnp.where(x > 0, x, -inf)

        loop = jax.jit(lambda total: lax.scan(body, total, jnp.arange(length)))
        return stop_on_nan(loop)(jnp.zeros(4))

    draws = (length + 1) // 2
    assert np.isinf(outputs(loader := Loader())[1]).any() and loader.count == draws
    error = stopped(outputs, loader := Loader(draws - 1))
    assert_blames_the_line(error)
    assert error.report.causes[0].iterations == (2 * draws - 2,)
    assert loader.count == draws


@each_caller
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_mask_and_a_best_loss_from_a_callback_are_meant(dtype, wrap):
    numbers = itertools.count()

    def environment():
        return np.roll(np.float32([0, 0, 0, -inf]), next(numbers)), np.float32(inf)

    @stop_on_nan
    @wrap
    def step(x):
        mask, best = io_callback(environment, (BATCH, jnp.float32(0)))
        return size(x) + mask.astype(dtype), best

    for number in range(3):
        assert step(jnp.zeros(4, dtype))[0].argmin() == (3 + number) % 4
    stopped(step, jnp.array([100, 0, 0, 0], dtype))
    assert next(numbers) == 4


def test_a_mask_from_a_callback_may_be_returned_beside_a_constant():
    @stop_on_nan
    @jax.jit
    def step(x):
        mask = io_callback(lambda: np.float32([0, 0, 0, -inf]), BATCH)
        return x + mask, jnp.where(x[0] > 5, x[0], inf)

    assert step(jnp.ones(4))[1] == inf


@pytest.mark.parametrize(
    ("answer", "use"),
    [
        (lambda x: -np.exp(np.asarray(x) * 100), lambda y: y),
        (lambda x: np.where(x > 0, inf, x), lambda y: y),
        (lambda x: np.where(x > 0, -inf, x), jnp.sum),
        (lambda x: np.float32(inf if x[0] else 0), lambda y: y + 1),
    ],
    ids=["an overflow", "a batch", "a loss from a mask", "a loss from a reward"],
)
def test_other_infinities_from_a_callback_are_not(answer, use):
    def quietly(x):
        with np.errstate(over="ignore"):
            return answer(x)

    kind = quietly(np.zeros(4, "float32"))
    step = stop_on_nan(jax.jit(lambda x: use(io_callback(quietly, kind, x))))
    step(jnp.zeros(4))
    assert stopped(step, jnp.float32([1, 0, 0, 0])).report.causes


def test_a_log_that_a_callback_writes_is_not_written_twice():
    log = []

    @stop_on_nan
    @jax.jit
    def step(x):
        io_callback(lambda x: log.append(float(x)), None, x[0])
        return jnp.where(x > 0, size(x), -inf)

    step(jnp.float32([1, 0]))
    assert_blames_the_line(stopped(step, jnp.float32([100, 0])))
    assert log == [1, 100]


@two_devices
@pytest.mark.parametrize("kind", ["pmap", "shard_map"])
def test_each_device_is_replayed_with_its_own_batch(kind):
    numbers = [itertools.count(), itertools.count()]

    def draw(device):
        number = next(numbers[int(device)])
        x = (np.arange(4, dtype="float32") + number + int(device)) % 3
        return x * (100 if (number, int(device)) == (3, 1) else 1)

    def step(w):
        x = io_callback(draw, BATCH, lax.axis_index("i"))
        return jnp.where(x > 0, w * size(x), -inf)

    w = jnp.ones((2, 4))
    if kind == "pmap":
        step = stop_on_nan(jax.pmap(step, "i"))
    else:
        mesh, split = jax.make_mesh((2,), ("i",)), jax.P("i")
        w = jax.device_put(w, jax.NamedSharding(mesh, split))
        step = stop_on_nan(jax.jit(jax.shard_map(step, mesh=mesh, out_specs=split)))
    error = stopped(lambda: [step(w) for _ in range(5)])
    assert_blames_the_line(error)
    assert error.number == 3 and error.report.causes[0].devices == ((1,),)
    assert list(map(next, numbers)) == [4, 4]


def test_a_check_in_a_callback_is_explained_and_not_repeated():
    seen = []

    def check(value):
        seen.append(value)
        if not value < 50:
            raise ValueError("the solver gave up")
        return value

    @stop_on_nan
    @jax.jit
    def step(state, x):
        state, value = train(state, x)
        return state, io_callback(check, value, value)

    assert_blames_the_line(stopped(run, step, start(), [GOOD, BAD]))
    with pytest.raises(CALLBACK_ERRORS, match="gave up"):
        step(start(), 100 * GOOD)
    step(start(), GOOD)
    assert len(seen) == 4


def test_two_threads_may_run_one_step():
    drawn = []

    @jax.jit
    def step(number):
        def draw(number):
            drawn.append(int(number))
            return np.roll(np.float32([0, 1, 2, 3]), number)

        x = io_callback(draw, BATCH, number)
        return jnp.where(x > 0, x, -inf)

    def work(first):
        watched = stop_on_nan(step)
        return [int(watched(n).argmin()) for n in range(first, first + 20)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [0, 20])) == [[0, 1, 2, 3] * 5] * 2
    assert sorted(drawn) == list(range(40))


def test_a_callback_s_batches_are_not_held_without_limit(monkeypatch):
    monkeypatch.setattr(recording, "MOST_LOOP_BYTES", 10_000)
    loader = Loader(bad=90)

    @stop_on_nan
    @jax.jit
    def epoch(total):
        draw = lambda _, total: total + size(io_callback(loader, BATCH))  # noqa: E731
        return lax.fori_loop(0, 100, draw, total)

    assert "inside that loop" in message(stopped(epoch, jnp.zeros(4)))
    assert loader.count == 100


def test_a_callback_that_a_static_argument_turns_on_is_not_repeated():
    loader = Loader()

    @stop_on_nan
    @jax.jit(static_argnums=0)
    def step(draws, x):
        x = io_callback(loader, BATCH) if draws else x
        return jnp.where(x % 2 > 0, x, -inf)

    for draws in False, True, True, 0:
        step(draws, jnp.arange(4.0))
    assert "an io_callback" in message(stopped(step, 1, jnp.arange(4.0)))
    assert loader.count == 3


# Refs.


@each_caller
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_history_in_a_ref_is_followed_and_written_once(is_argument, wrap):
    history, total = jax.new_ref(jnp.full(4, inf)), jax.new_ref(jnp.zeros(()))

    @stop_on_nan
    @wrap
    def step(number, x, *refs):
        own_history, own_total = refs or (history, total)
        own_history[number] = size(x)
        own_total[...] += 1

    refs = (history, total) * is_argument
    for number in range(2):
        step(number, 0.0, *refs)
    error = stopped(step, 2, 100.0, *refs)
    assert (error.number, total[...]) == (2, 3)
    assert history[...].tolist() == [1, 1, inf, inf]


@each_caller
def test_a_step_that_holds_its_weights_in_a_ref_may_return_a_mask(wrap):
    w = jax.new_ref(jnp.float32([86, 0, 1]))

    @stop_on_nan
    @wrap
    def step(best):
        w[...] += 1
        return jnp.where(w[0] > 500, w[0], best), jnp.where(
            w[...] != 2, size(w[...]), -inf
        )

    error = stopped(lambda: [step(jnp.float32(inf)) for _ in range(5)])
    assert (error.number, w[1]) == (2, 3) and "result[1]" in error.report.spoiled


# Ahead of time.


@jax.jit(donate_argnums=(0, 1))
def validate(history, best, x, number, bias):
    is_due, value = number % 3 == 2, size(x).sum()
    history = jnp.where(is_due, history.at[number].set(value), history)
    return history, jnp.where(number > 4, value, best), jax.nn.log_softmax(x + bias)


@pytest.mark.parametrize("wrap", [lambda f: f, plain], ids=["itself", "in a function"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("bad", [None, 2, 5])
def test_a_step_that_is_compiled_ahead_of_time_may_pass_infinities_on(bad, dtype, wrap):
    def loop(guard):
        state, step = (jnp.full(8, inf, dtype), jnp.full((), inf, dtype)), None
        for number in range(7):
            x = jnp.full((2, 3), 100 if number == bad else 1, dtype)
            bias = jnp.roll(jnp.array([0, 0, -inf], dtype), number)
            args = *state, x, number, bias
            step = step or guard(wrap(validate.lower(*args).compile()))
            *state, log_probs = step(*args)
        return state, log_probs

    if bad is None:
        assert_same(loop(stop_on_nan), loop(lambda step: step))
    else:
        error = stopped(loop, stop_on_nan)
        assert error.number == bad and "ahead of time" in message(error)
        assert np.isinf(error.inputs[0][bad])


def test_an_infinity_in_the_batch_of_such_a_step_is_not_meant():
    x = jnp.float32([1, inf])
    stopped(stop_on_nan(jax.jit(jnp.sum).lower(x).compile()), x)


def feeds(f, batches):
    """Steps that apply `f` to weights and a batch that they draw."""
    w = jnp.ones(4)
    ref, compiled = jax.new_ref(w), jax.jit(f).lower(w, w).compile()
    from_a_ref = jax.jit(lambda x: f(ref[...], x))
    return {
        "a callback": jax.jit(lambda: f(w, io_callback(batches.__next__, BATCH))),
        "a ref": lambda: from_a_ref(next(batches)),
        "ahead of time": lambda: compiled(w, next(batches)),
    }


@pytest.mark.parametrize("convert", [lambda x: x, np.asarray], ids=["JAX", "NumPy"])
@pytest.mark.parametrize("name", ["a callback", "a ref", "ahead of time"])
@pytest.mark.parametrize(
    ("f", "value", "is_meant"),
    [
        (lambda w, x: jax.nn.log_softmax(w + x), -inf, True),
        (lambda w, x: (w + x).mean(), -inf, False),
        (lambda w, x: w - 0.1 * x, -inf, False),
        (lambda w, x: w - 0.1 * x, inf, False),
        (lambda w, x: w * x[1], inf, False),
    ],
    ids=["a mask", "a loss", "weights up", "weights down", "all weights"],
)
def test_an_infinite_batch_may_mask_but_not_spoil(f, value, is_meant, name, convert):
    batches = iter(np.float32([[0, 1, 0, 0], [0, value, 0, 0]]))
    inner = feeds(f, batches)[name]
    step = stop_on_nan(lambda: convert(inner()))
    step()
    if is_meant:
        assert step()[1] == -inf
    else:
        assert stopped(step).number == 1


def test_such_a_step_gives_its_inputs_back():
    step = stop_on_nan(donating.lower(start(), GOOD).compile())
    error = stopped(run, step, start(), [GOOD, GOOD, BAD])
    assert_same(error.inputs[0], run(donating, start(), [GOOD] * 2))


def test_its_mask_may_follow_flags_that_a_plain_step_draws():
    x, flags = jnp.ones(3), iter(np.eye(3, dtype=bool))
    masked = jax.jit(lambda x, keep: jnp.where(keep, size(x), -inf))
    masked = masked.lower(x, x > 0).compile()
    step = stop_on_nan(lambda x: masked(x, next(flags)))
    assert [step(x).argmax() for _ in range(2)] == [0, 1]
    assert stopped(step, 100 * x).number == 2


def test_one_may_keep_a_history_in_a_ref_that_it_is_given():
    def note(history, number, x):
        history[number] = size(x)

    history = jax.new_ref(jnp.full(3, inf, "float32"))
    step = stop_on_nan(jax.jit(note).lower(history, 0, 0.0).compile())
    step(history, 0, 0.0)
    assert history[...].tolist() == [1, inf, inf]
    assert stopped(step, history, 1, 100.0).number == 1


@each_caller
@pytest.mark.parametrize("ordered", [True, False])
def test_one_may_be_called_beside_a_callback_a_ref_and_a_mask(ordered, wrap):
    loader, log, total = Loader(bad=3), [], jax.new_ref(jnp.zeros(()))
    double = jax.jit(lambda x: 2 * x).lower(jnp.ones(4)).compile()

    @wrap
    def masked(w):
        x = io_callback(loader, BATCH, ordered=ordered)
        io_callback(log.append, None, x[0], ordered=ordered)
        total[...] += 1
        return jnp.where(x % 2 > 0, w * size(x), -inf)

    step = stop_on_nan(lambda w: masked(double(w)))
    error = stopped(lambda: [step(jnp.ones(4)) for _ in range(5)])
    assert error.number == 3 and loader.count == len(log) == total[...] == 4


def test_one_that_logs_may_feed_a_history():
    log = []
    logs = jax.jit(lambda x: (io_callback(log.append, None, x), size(x))[1])
    logs = logs.lower(jnp.float32(0)).compile()
    step = stop_on_nan(lambda history, n, x: history.at[n].set(logs(x)))
    history = step(jnp.full(3, inf), 0, jnp.float32(0))
    assert stopped(step, history, 1, jnp.float32(100)).number == 1 and len(log) == 2


def test_one_with_a_callback_is_never_run_again():
    loader, best = Loader(), jnp.float32(inf)
    draws = jax.jit(lambda best: jnp.where(io_callback(loader, BATCH) > 9, 0, best))
    error = stopped(stop_on_nan(draws.lower(best).compile()), best)
    assert "calls back" in message(error) and loader.count == 1
