"""Which line is named, how errors are measured, and what the notes own up to."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from steadyjax import find_rounding
from steadyjax._find.report import progress
from tests.package.find_nan.marks import text
from tests.package.find_rounding.marks import first_cause
from tests.package.nesting import backward_rules_have_lines

SPIKE = np.float16([400, -30, 8, 1])


def normal(mean=0.0, spread=1.0, size=None):
    return np.random.default_rng(0).normal(mean, spread, size)


def rms_norm(x):
    mean_square = jnp.mean(jnp.square(x))  # guilty
    return x * lax.rsqrt(mean_square)


def test_the_guilty_use_of_a_helper_is_told_from_the_other():
    def model(x):
        with jax.named_scope("calm"):
            calm = rms_norm(x / 100)
        with jax.named_scope("wild"):
            wild = rms_norm(x)
        return calm + wild

    shown = text(first_cause(model, SPIKE))
    assert "in model scope wild" in shown
    assert "calm" not in shown


def test_a_shared_product_is_named_by_its_caller():
    def dense(x, w):
        return x @ w

    def model(x, w, head):
        hidden = jnp.tanh(dense(x, w))
        logits = dense(hidden, head)  # guilty
        return jax.nn.softmax(logits.astype(jnp.float32))

    x, w = normal(size=(2, 16, 16)) / 4
    head = normal(60, 1, (16, 10))
    cause = first_cause(model, *(jnp.bfloat16(a) for a in (x, w, head)))
    assert "in the helper at" in text(cause)


def test_two_faults_are_ranked_and_the_second_is_what_is_left():
    def model(x):
        mild = x + 64
        severe = x + 1024
        return (mild.astype(jnp.float32) - 64) + (severe.astype(jnp.float32) - 1024)

    report = find_rounding(model)(jnp.bfloat16(normal(size=256)))
    first, second = report.causes
    assert (first.source, second.source) == ("severe = x + 1024", "mild = x + 64")
    assert first.error > 3 * second.error
    assert report.error_left == second.error


def test_a_constant_that_tracing_rounds_away():
    def decay(x):
        kept = x * 0.999  # guilty
        return x.astype(jnp.float32) - kept

    shown = text(first_cause(decay, jnp.ones(3, jnp.bfloat16)))
    assert "the constant 0.999 becomes 1 in bfloat16" in shown


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_constant_in_code_that_names_its_dtype(wrap, dtype):
    def returns(rewards, discount=0.999):
        def step(total, reward):
            discounted = discount * total  # guilty
            return discounted + reward, None

        start = jnp.zeros((), jnp.bfloat16)
        return lax.scan(step, start, rewards.astype(jnp.bfloat16))[0]

    f, rewards = wrap(returns), jnp.zeros(1000, dtype).at[0].set(1)
    assert f(rewards) == 1
    cause = first_cause(f, rewards)
    assert "the constant 0.999 becomes 1" in text(cause)
    assert cause.error == pytest.approx(0.999**-999 - 1, rel=1e-3)
    assert sys.getprofile() is None


@pytest.mark.parametrize("then", ["bfloat16", "float32"])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_constant_that_an_earlier_line_rounds(is_named, then):
    def decayed(x, number):
        decay = jnp.asarray(number, jnp.bfloat16 if is_named else x.dtype)
        decay = decay.astype(then)
        return decay ** (100 * x)  # guilty

    x = jnp.ones(3, jnp.bfloat16)
    cause = first_cause(partial(decayed, number=0.997), x)
    assert "the constant 0.997 becomes 0.996094 in bfloat16" in text(cause)
    assert find_rounding(partial(decayed, number=1 - 2**-8))(x).ok


@pytest.mark.parametrize("how", ["array", "list", "full"])
def test_other_ways_to_make_a_constant(how):
    def decayed(x, number):
        given = [0.5, number] if how == "list" else number
        make = partial(jnp.full, 2) if how == "full" else jnp.array
        return make(given, jnp.bfloat16).astype(x.dtype) ** x  # guilty

    x = jnp.full(2, 100.0)
    first_cause(partial(decayed, number=0.999), x)
    assert find_rounding(partial(decayed, number=0.75))(x).ok


@pytest.mark.parametrize("kind", [np.int64, np.float32, np.float64])
def test_a_table_from_numpy_that_the_function_casts(kind):
    def rotated(x, start):
        positions = jnp.asarray(np.arange(start, start + 8, dtype=kind), x.dtype)
        return x * jnp.cos(positions)  # guilty

    x = jnp.ones(8, jnp.bfloat16)
    assert "closes over" in text(first_cause(partial(rotated, start=3000), x))
    assert find_rounding(partial(rotated, start=0))(x).ok


def test_an_epsilon_that_a_cast_turns_to_zero():
    def share(x):
        half = x.astype(jnp.float16)
        return half / (half.max() + 1e-8)  # guilty

    assert "1e-08 becomes 0" in text(first_cause(share, jnp.zeros(3)))


def test_float8():
    def quantised(x):
        small = x.astype(jnp.float8_e4m3fn)  # guilty
        return jnp.nan_to_num(small.astype(jnp.float32))

    assert first_cause(quantised, jnp.float32([1, 500])).kind == "overflow"


@pytest.mark.parametrize(("rate", "is_lost"), [(1e-4, True), (0.03, False)])
def test_an_update_that_is_rounded_away_is_a_fault(rate, is_lost):
    def step(weights, grads):
        return weights - rate * jnp.sign(grads)

    arguments = jnp.bfloat16(normal(size=(2, 64)))
    report = find_rounding(step)(*arguments)
    assert report.ok != is_lost and ("the change in result" in text(report)) == is_lost
    report = find_rounding(step, tolerance=0.01)(*arguments)
    assert report.ok and ("it builds up" in text(report)) == is_lost


def test_a_result_that_is_nearly_its_argument_need_not_be_an_update():
    probabilities = jax.nn.softmax(jnp.bfloat16(normal(size=(16, 8))))
    assert find_rounding(lambda p: p / p.sum(-1, keepdims=True))(probabilities).ok


def test_a_result_above_the_tolerance_is_not_said_to_have_a_small_error():
    def small_step(weights):
        return (weights + 300) - 300 + 0.01

    report = find_rounding(small_step)(np.float16(normal(size=64)))
    assert not report.ok and "it builds up" not in text(report)


@pytest.mark.parametrize(
    ("reduce", "entries"),
    [
        (jnp.sum, [200] * 400),
        (lambda x: x.sum(), [200] * 400),
        (jnp.prod, [200] * 3),
        (jnp.var, [700, 0]),
        (jnp.linalg.norm, [200] * 2),
    ],
)
def test_a_cast_inside_jax_gets_a_cure_that_works(reduce, entries):
    def share(x):
        return x / reduce(x)

    x = jnp.float16(entries)
    report = text(find_rounding(share)(x))
    assert "Give it float32" in report and "drop the cast" not in report
    assert find_rounding(lambda x: x / reduce(jnp.float32(x)))(x).ok


@pytest.mark.parametrize(("dtype", "offset"), [("bfloat16", 100), ("float16", 1500)])
def test_a_mask_does_not_hide_ruined_logits(dtype, offset):
    def logits(x):
        x = x - offset  # guilty
        return jnp.where(jnp.tri(8, 2000, 1200, dtype=bool), x, -jnp.inf)

    x = np.float32(normal(size=(8, 2000)))
    assert first_cause(logits, x, dtype=dtype).kind == "lost digits"


def test_adams_first_step_comes_with_a_warning():
    def step(grads):
        adam = optax.adam(0.1)
        rounded = (grads + 1).astype(jnp.bfloat16).astype(jnp.float32) - 1
        return adam.update(rounded, adam.init(grads))[0]

    report = find_rounding(step)(jnp.float32(normal(0, 0.01, 64)))
    assert not report.ok and "try the gradient alone" in text(report)


def test_ordinary_rounding_is_called_so():
    def chain(x):
        x = x * 1.25
        x = x / 1.75
        x = x * 1.375
        x = x / 1.125
        x = x * 1.625
        return x / 1.875

    report = find_rounding(chain, tolerance=1e-3)(jnp.bfloat16(normal(size=512)))
    assert not report.ok and "ordinary rounding" in text(report)


def test_an_offset_hides_no_error_in_a_long_row():
    def logits(x):
        return x - 100  # guilty

    report = find_rounding(logits)(jnp.bfloat16(normal(size=(2, 1000))))
    assert report.error > 0.1 and "means taken out" in text(report)


def test_a_gradient_that_is_zero_but_for_rounding_is_left_out():
    def loss(params):
        return jax.nn.log_softmax(params["logits"] + params["shift"])[0]

    params = {"logits": jnp.float32(normal(size=50)), "shift": jnp.float32(0.3)}
    assert jax.grad(loss)(params)["shift"] != 0
    assert find_rounding(jax.grad(loss))(params).ok


def test_a_result_that_is_only_tiny_is_not_left_out():
    def both(x):
        tiny = x * 1e-4 * 1e-4  # guilty
        return x, tiny

    assert first_cause(both, jnp.float16([0.5, 1.5])).kind == "underflow"


def test_a_rounding_that_the_compiler_skips_is_owned_up_to():
    def round_trip(x):
        return x.astype(jnp.bfloat16).astype(jnp.float32) - 100

    def skipping(x):
        # It stands for a compiler, which may run other steps than it was given.
        return round_trip(x) if isinstance(x, jax.core.Tracer) else x - 100

    report = find_rounding(skipping)(jnp.float32(normal(100, 1, 8)))
    assert report.ok and "don't count on the better result" in text(report)


def test_an_error_that_the_model_lacks_blames_no_line():
    def differs_when_run(x):
        return jnp.sin(x) if isinstance(x, jax.core.Tracer) else jnp.cos(x)

    report = find_rounding(differs_when_run)(SPIKE)
    assert not report.ok and report.causes == ()
    assert "doesn't reproduce the real result" in text(report)
    assert "try it under jax.jit" in text(report)


def test_digits_lost_before_the_call_are_beyond_it():
    assert "before the call" in text(find_rounding(jnp.sin)(SPIKE))


def test_a_cast_that_leaves_products_wide_says_so():
    def promoted(x, w):
        return (x + jnp.zeros(4)) @ w

    report = find_rounding(promoted, "bfloat16")(jnp.ones((8, 4)), jnp.ones((4, 4)))
    assert "1 of its matrix products still multiply in float32" in text(report)


def test_source_text_stays_text():
    def marked_up(x):
        return x + 2048 - 2048  # <b>&amp;</b> # guilty

    report = find_rounding(marked_up)(np.float16([0.5]))
    assert "<b>&amp;</b>" in repr(report) and not hasattr(report, "_repr_html_")


def test_a_long_search_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    first_cause(rms_norm, SPIKE)
    assert "find_rounding" in capsys.readouterr().err


def test_a_fault_in_a_custom_backward_rule_is_said_to_be_there():
    @jax.custom_vjp
    def gate(x):
        return jnp.tanh(x)

    gate.defvjp(lambda x: (jnp.tanh(x),) * 2, lambda y, g: (g * (300 - y * y - 299),))
    x = jnp.linspace(-2, 2, 64, dtype="float16")
    report = find_rounding(jax.grad(lambda x: gate(x).sum()))(x)
    if backward_rules_have_lines():
        assert "300 - y * y - 299" in report.causes[0].source
        assert "in the backward pass" in text(report)
    else:
        assert "gate(x)" in report.causes[0].source
        assert "in the backward rule of the custom_vjp" in text(report)
