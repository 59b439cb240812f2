"""What `find_nan` accepts, refuses and leaves alone."""

import dataclasses
import gc
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

from steadyjax import find_nan, find_rounding
from steadyjax._find.report import progress
from tests.package.devices import cpu_only
from tests.package.find_nan.marks import text, the_cause


def bad_log(x):
    return jnp.log(x - 5)  # guilty


def test_any_leaves_go_in_and_come_out():
    @partial(jax.jit, static_argnames=("mode", "count"))
    def inner(x, key, step, mode, count):
        noise = jax.random.normal(key, (count,)) if mode == "train" else 0
        return bad_log(x + noise / 100), jax.random.split(key), step + 1

    def f(x, key, *, rate, rows, activation, nothing):
        x = activation(x[rows]) if rate > 0 else x
        return {"name": "text", "out": inner(x, key, 3, "train", 2), "none": nothing}

    rows = np.array([True, False, True])
    options = dict(rate=0.1, rows=rows, activation=jnp.tanh, nothing=None)
    the_cause(f, np.ones(3), jax.random.key(0), **options)
    report = find_nan(f)(np.ones(3), jax.random.PRNGKey(0), **options)
    assert report.spoiled == ("result['out'][0]",)


def test_donated_arguments_survive():
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(x, key):
        return bad_log(x), jax.random.fold_in(key, 1)

    x, key = jnp.ones(3), jax.random.key(0)
    the_cause(lambda x, key: step(x, key), x, key)
    assert find_nan(step)(x + 9, key).ok
    assert x.tolist() == [1, 1, 1] and jax.random.key_data(key).tolist() == [0, 0]

    step(x, key)
    with pytest.raises(ValueError, match="`x` has been deleted"):
        find_nan(step)(x, key)


@pytest.mark.parametrize("finder", [find_nan, find_rounding])
@pytest.mark.parametrize("wrap", [jax.jit, jax.pmap])
def test_a_donated_array_that_the_function_holds_survives(finder, wrap):
    step = wrap(lambda state, x: state + bad_log(x), donate_argnums=0)
    state = wrap(jnp.abs)(jnp.ones((1, 3)))
    assert not finder(lambda x: step(state, x))(jnp.ones((1, 3))).ok
    assert finder(lambda x: step(state, x))(jnp.full((1, 3), 9.0)).ok
    assert state.tolist() == [[1, 1, 1]]


def test_what_is_stored_in_an_argument_is_a_result():
    def step(state):
        state["w"] = bad_log(state["w"])

    state = {"w": jnp.ones(2)}
    assert find_nan(step)(state).spoiled == ("the new state['w']",)
    assert state["w"].tolist() == [1, 1]


def test_numpy_arguments_are_not_changed_in_place():
    def f(x, labels):
        x += 1
        labels -= 1
        return bad_log(x[labels])

    x, labels = np.ones(2), np.array([1, 2])
    assert the_cause(f, x, labels).operands == (-3,)
    assert x.tolist() == [1, 1] and labels.tolist() == [1, 2]


def test_a_function_may_name_a_variable_that_has_no_value_yet():
    def f(x, training=False):
        return later(x) if training else bad_log(x)

    the_cause(f, jnp.ones(2))
    later = jnp.sin


class Trainer:
    def __init__(self):
        self.weights = {"w": jnp.ones(2)}
        self.losses = [1.0]

    def step(self, x):
        self.weights = {"w": bad_log(self.weights["w"] * x)}
        self.losses.append(x.sum())


@pytest.mark.parametrize(
    "bind",
    [
        lambda trainer: trainer.step,
        lambda trainer: partial(Trainer.step, trainer),
        lambda trainer: lambda x: trainer.step(x),
    ],
    ids=["method", "partial", "closure"],
)
def test_an_object_that_is_not_a_pytree_keeps_its_state(bind):
    trainer = Trainer()
    with pytest.raises(TypeError, match="stores arrays outside"):
        find_nan(bind(trainer))(jnp.ones(2))
    assert trainer.weights["w"].tolist() == [1, 1] and trainer.losses == [1.0]


def test_a_global_keeps_its_value():
    names = {"total": 0}
    exec(compile("def add(x):\n global total\n total += x", __file__, "exec"), names)
    with pytest.raises(TypeError, match="stores arrays outside"):
        find_nan(names["add"])(jnp.ones(2))
    assert names["total"] == 0


def test_a_nonlocal_keeps_its_value():
    total = 0

    def add(x):
        nonlocal total
        total += x

    with pytest.raises(TypeError, match="stores arrays outside"):
        find_nan(add)(jnp.ones(2))
    assert total == 0


@pytest.mark.parametrize("setting", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
def test_jaxs_own_settings_are_put_back(setting):
    def f(x):
        return bad_log(x * jnp.array([1.0, 5.0]))

    with setting():
        before = dict(jax.config.values)
        the_cause(f, jnp.ones(2))
        assert jax.config.values == before


def test_float64():
    def f(x):
        return jnp.exp(x)  # guilty

    with jax.enable_x64():
        assert find_nan(f)(np.float64([200])).ok
        assert the_cause(f, np.float64([800])).dtype == "float64"


def test_a_print_runs_once_and_a_callback_with_a_result_twice():
    prints, reads = [], []

    def read(x):
        reads.append(1)
        return x

    @jax.jit
    def f(x):
        jax.debug.callback(prints.append, x, ordered=True)
        return bad_log(io_callback(read, jax.typeof(x), x, ordered=True))

    the_cause(f, jnp.ones(()))
    assert (len(prints), len(reads)) == (1, 2)


def test_a_callback_is_one_operation_and_the_report_says_so():
    def f(x):
        return jax.pure_callback(lambda x: x * np.nan, jax.typeof(x), x)  # guilty

    assert the_cause(f, jnp.ones(2)).operation == "pure_callback"
    assert "can't look inside the pure_callback" in text(find_nan(f)(jnp.ones(2)))


@cpu_only("a GPU's compiler doesn't make this fault")
def test_a_fault_that_needs_the_compiler_is_not_ok():
    def gap(x, square):
        # The compiler fuses these into one multiply-add, and doesn't round the product.
        return jnp.sqrt(x * x - square)

    x = jnp.linspace(1.001, 2.003, 16)
    assert np.isfinite(gap(x, x * x)).all()
    report = find_nan(jax.jit(gap))(x, x * x)
    assert not report.ok and report.causes == ()
    assert "Chapter 5" in text(report)


@pytest.mark.parametrize(
    "f", [lambda x: x if x.sum() > 0 else -x, lambda x: x[x > 0], np.asarray, float]
)
def test_a_function_that_cannot_be_traced(f):
    with pytest.raises(TypeError, match=r"can't be traced.*Pass only the part"):
        find_nan(f)(jnp.ones(()))


def test_the_functions_own_errors_are_its_own():
    with pytest.raises(ZeroDivisionError):
        find_nan(lambda x: x + 1 / 0)(jnp.ones(()))


def test_misuse():
    with pytest.raises(TypeError, match="takes a function"):
        find_nan(jnp.ones(2))
    with pytest.raises(TypeError, match="`x` is a tracer"):
        jax.jit(find_nan(bad_log))(1.0)


def test_refs_are_refused_and_unchanged():
    ref = jax.new_ref(jnp.ones(2))

    def update(ref):
        ref[...] = bad_log(ref[...])

    with pytest.raises(TypeError, match="Ref"):
        find_nan(update)(ref)
    with pytest.raises(TypeError, match="Ref"):
        find_nan(jax.jit(lambda: update(ref)))()
    assert ref[...].tolist() == [1, 1]


def test_a_result_that_hides_its_arrays_is_not_called_ok():
    @dataclasses.dataclass
    class Metrics:
        loss: jax.Array

    with pytest.raises(TypeError, match=r"Metrics.*not a pytree"):
        find_nan(lambda x: Metrics(bad_log(x)))(jnp.ones(()))
    for use in jnp.sum, jnp.argmax:
        report = find_nan(lambda x, use=use: print(use(bad_log(x))))(jnp.ones(2))
        assert not report.ok and "no arrays" in text(report)
    assert not find_nan(lambda x: print(bad_log(x)))(jnp.ones(2)).ok


class Batch(NamedTuple):
    x: jax.Array
    y: jax.Array


def test_a_bad_argument_is_named_with_the_first_line_to_use_it():
    def f(params, batch):
        unused = jnp.where(jnp.isnan(batch.y), 0, batch.y)
        hidden = batch.x @ params["w"]  # guilty
        return (hidden - unused).sum()

    x = np.float32([[1, 2], [3, np.nan]])
    cause = the_cause(jax.jit(f), {"w": jnp.ones(2)}, batch=Batch(x, x[1]))
    assert (cause.argument, cause.index) == ("batch.x", (1, 1))


def test_a_python_nan_is_a_bad_argument():
    def f(x, rate):
        return x * rate  # guilty

    assert the_cause(f, jnp.ones(2), float("nan")).argument == "rate"


def test_an_infinity_that_is_only_carried_along_is_no_cause():
    def step(best, x):
        return best, bad_log(x)

    best = jnp.array(jnp.inf)
    the_cause(step, best, jnp.ones(2))
    assert find_nan(step)(best, jnp.ones(2)).spoiled == ("result[1]",)
    assert "apart from infinities that were given" in text(find_nan(step)(best, 9.0))


def test_a_nan_that_is_only_carried_along_comes_last():
    def step(old, x):
        return old, bad_log(x)

    first, last = find_nan(step)(jnp.array(jnp.nan), jnp.ones(2)).causes
    assert first.operation == "log"
    assert (last.argument, last.operation, last.file) == ("old", None, __file__)


def test_a_long_run_shows_progress_and_a_short_one_does_not(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    the_cause(bad_log, jnp.ones(2))
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    the_cause(bad_log, jnp.ones(2))
    out, err = capsys.readouterr()
    assert out == "" and "replaying operation 1," in err


def test_a_replay_frees_arrays_as_it_goes():
    counts = []

    def count(x):
        gc.collect()
        counts.append(sum(a.shape == (777,) for a in jax.live_arrays()))
        return x

    def f(x):
        x = bad_log(x)
        for _ in range(50):
            x = jnp.sin(x) + lax.cumsum(x)
        return x + jax.pure_callback(count, jax.typeof(x[0]), x[0])

    the_cause(f, jnp.ones(777))
    assert counts[-1] <= 5
