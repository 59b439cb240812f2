"""With no tolerance given, ordinary rounding is `ok` and a line's fault is not."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from steadyjax import find_rounding
from tests.package.devices import cpu_only
from tests.package.find_nan.marks import text
from tests.package.find_rounding.marks import first_cause

HALVES = ["bfloat16", "float16"]


def normal(*shape, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(size=shape))


def layers(weights, x, activation=jnp.tanh, offset=0):
    def layer(x, w):
        hidden = x @ w
        if offset:  # Without the barrier, the compiler would cancel it.
            hidden = lax.optimization_barrier(hidden + offset) - offset  # guilty
        return activation(hidden), None

    return lax.scan(layer, x, weights)[0]


def squared_error(weights, x, **options):
    return (layers(weights, x, **options).astype(jnp.float32) * x[::-1]).sum()


def network(depth, gain=1, rows=32, seed=0):
    return gain * normal(depth, 32, 32, seed=seed) / 32**0.5, normal(rows, 32)


@pytest.mark.parametrize("dtype", HALVES)
def test_depth_excuses_many_lines_but_not_one(dtype):
    report = find_rounding(layers, dtype)(*network(48))
    assert report.ok and report.error > 1.5 * jnp.finfo(dtype).eps, report
    assert "ordinary rounding" in text(report) and report.causes == ()
    first_cause(partial(layers, offset=4), *network(48), dtype=dtype)


def test_a_given_tolerance_takes_no_account_of_depth():
    report = find_rounding(layers, "bfloat16", 0.01)(*network(48))
    assert not report.ok and report.tolerance == 0.01 and report.causes


@pytest.mark.parametrize("dtype", HALVES)
def test_a_small_fault_of_one_line_is_in_the_headline(dtype):
    def shifted(x):
        coarse = x + 5  # guilty
        return jnp.sin(coarse - 5) * 1.5

    report = find_rounding(shifted, dtype)(normal(256))
    assert not report.ok and report.error < 2 * jnp.finfo(dtype).eps, report
    cause = report.causes[0]
    assert cause.source.endswith("# guilty")
    assert f"One line causes most of it: {cause._heading.split(',')[0]}." in text(
        report
    )
    assert "ordinary" not in text(report)


def test_a_loop_that_only_adds_is_not_deep():
    def add(total, x):
        return total + jnp.tanh(x), None  # guilty

    def total(terms):
        return lax.scan(add, terms[0], terms)[0]

    terms = 1 + normal(400, 32) / 3
    assert first_cause(total, terms, dtype="float16").error < 0.004


def test_a_fault_is_seen_beside_a_larger_ordinary_error_in_another_result():
    def both(weights, x):
        coarse = x + 9  # guilty
        return layers(weights, x), coarse - 9

    first_cause(both, *network(64), dtype="bfloat16")


def test_a_step_that_magnifies_many_lines_is_named():
    def nearly_equal(x):
        a = x * 1.1
        a = a / 1.3
        a = a * 1.7
        b = x / 1.3
        b = b * 1.7
        b = b * 1.11
        return a - b

    report = find_rounding(nearly_equal)(jnp.bfloat16(normal(512)))
    line = nearly_equal.__code__.co_firstlineno + 7
    assert not report.ok
    assert "a later step magnifies it: the difference at" in text(report)
    assert f"test_verdict.py:{line}." in text(report)


RELU_GRADIENT = jax.grad(partial(squared_error, activation=jax.nn.relu))


@pytest.mark.parametrize("depth", [3, 16], ids=["stepwise", "compiled"])
def test_values_that_cross_a_relu_are_no_lines_fault(depth):
    arguments = network(depth, gain=1.4, rows=256)
    report = find_rounding(RELU_GRADIENT, "bfloat16")(*arguments)
    assert report.ok and report.error > 0.02, report
    assert "fall on the other side of the ReLU" in text(report)


def test_a_loop_that_calls_back_is_not_compiled_for_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.delattr("steadyjax._find.rounding.tape.io_callback")
    test_values_that_cross_a_relu_are_no_lines_fault(depth=16)


def test_a_tolerance_below_what_a_relu_makes_blames_no_line():
    report = find_rounding(RELU_GRADIENT, "bfloat16", 0.015)(*network(3, 1.4, 256))
    assert not report.ok and report.causes == () and "the ReLU" in text(report)


def test_a_relu_that_only_the_real_run_crosses():
    def gradient(x):
        # It stands for a compiler, which rounds a little differently.
        shift = 0.0 if isinstance(x, jax.core.Tracer) else 2**-6
        return jax.grad(lambda x: jax.nn.relu(x[1:] - x[0] - shift).sum())(x)[1:]

    x = jnp.bfloat16([1, *[1 + 2**-7] * 8, *(4 + abs(normal(400)))])
    report = find_rounding(gradient)(x)
    assert report.ok and report.error > 0.1, report
    far = x.at[1:9].set(2)
    wrong = find_rounding(lambda x: gradient(x) * (1 + isinstance(x, jax.core.Tracer)))
    assert not wrong(far).ok


def test_a_relu_excuses_no_fault_before_it():
    faulty = jax.grad(partial(squared_error, activation=jax.nn.relu, offset=16))
    first_cause(faulty, *network(3, 1.4, 256), dtype="bfloat16")

    def only_signs(x):
        coarse = x + 100  # guilty
        return jax.nn.relu(coarse - 100).sum()

    first_cause(jax.grad(only_signs), normal(256), dtype="bfloat16")


def test_ties_in_max_pooling_are_ordinary():
    def pooled(x):
        return (lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 2), "VALID")).sum()

    report = find_rounding(jax.grad(pooled), "bfloat16")(normal(128, 128))
    assert report.ok and report.error > 0.02, report


def test_adams_first_step_is_ordinary():
    def step(bias, x):
        def loss(bias):
            return ((x + bias).astype(jnp.bfloat16).astype(jnp.float32) ** 2).sum()

        adam = optax.adam(0.1)
        return adam.update(jax.grad(loss)(bias), adam.init(bias))

    report = find_rounding(step)(np.zeros(4096, "f4"), normal(16, 4096))
    assert report.ok and report.error > 0.02 and "Adam" in text(report), report


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_adam_may_scale_up_the_part_of_a_gradient_that_is_only_noise(dtype):
    def step(bias, x):
        def loss(bias):  # As with a key's bias, softmax ignores half of it.
            used, ignored = jnp.split(bias.astype(dtype), 2)
            scores = x.astype(dtype) + used + ignored[:, None]
            return (jax.nn.softmax(scores.astype(jnp.float32)) * x).sum()

        adam = optax.adam(0.1)
        return adam.update(jax.grad(loss)(bias), adam.init(bias))

    report = find_rounding(step)(jnp.zeros(32), normal(16, 16))
    assert report.ok and report.error > 0.1 and "Adam" in text(report), report


def test_near_ties_in_an_argmax_are_ordinary_and_coarse_scores_are_not():
    def best(x, offset):
        scores = x + offset  # guilty
        return scores.argmax(-1)

    report = find_rounding(best, "bfloat16")(normal(512, 1000), 0.0)
    assert report.ok and "near ties in argmax" in text(report), report
    first_cause(best, normal(512, 1000), 60.0, dtype="bfloat16")


RANKINGS = {
    "argsort": jnp.argsort,
    "top_k": lambda scores: lax.top_k(scores, 20)[1],
    "approx_min_k": lambda scores: lax.approx_min_k(scores.T, 20, 0)[1],
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("length", [60, 4000])
@pytest.mark.parametrize("name", RANKINGS)
def test_neighbours_may_swap_in_a_ranking_of_any_length(name, length, dtype):
    def ranking(x, offset):
        scores = x + offset  # guilty
        return RANKINGS[name](scores)

    x = normal(32, length)
    report = find_rounding(ranking, dtype)(x, 0.0)
    assert report.ok and report.error > 0, report
    first_cause(ranking, x, 40.0, dtype=dtype)


def test_scores_that_saturate_are_not_near_ties():
    def best(x):
        scores = jax.nn.sigmoid(2 * x)  # guilty
        return lax.top_k(scores, 20)[1]

    first_cause(best, normal(32, 4000), dtype="bfloat16")


def test_sorted_labels_that_repeat_are_not_taken_to_have_stayed_near():
    def labels_by_score(x, labels):
        scores = x + 40  # guilty
        return lax.sort_key_val(scores, labels)[1]

    first_cause(labels_by_score, jnp.bfloat16(normal(4000)), np.arange(4000) % 2)


def test_the_difference_where_two_faulty_lines_meet_is_named():
    def variance(x):
        mean = x.mean(0)
        return (x * x).mean(0) - mean * mean

    line = variance.__code__.co_firstlineno + 2
    report = find_rounding(variance)(300 + normal(64, 8))
    assert re.search(rf"magnifies it: the difference at \S+:{line}\.", text(report))


def test_a_float32_fault_makes_no_ordinary_result_too_large():
    def both(x):
        coarse = x + 1e6  # guilty
        return coarse - 1e6, x.astype(jnp.bfloat16)

    report = find_rounding(both)(normal(256))
    assert "result[0] has" in text(report) and "result[1]" not in text(report)


def test_a_mask_from_rounded_positions_is_a_fault_however_few_it_changes():
    def causal(x):
        positions = jnp.arange(len(x)).astype(x.dtype)  # guilty
        return jnp.where(positions[:, None] >= positions, x, 0)

    first_cause(causal, jnp.bfloat16(normal(512)))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("mask", [-1e4, -1e9, "min", "added"])
def test_a_finite_mask_is_no_fault(dtype, mask):
    def logits(x):
        allowed = jnp.tri(8, 32, 20, dtype=bool)
        if mask == "added":
            return jax.nn.log_softmax(x + jnp.where(allowed, 0, -1e4).astype(x.dtype))
        return jnp.where(allowed, x, jnp.finfo(x.dtype).min if mask == "min" else mask)

    with np.errstate(over="ignore"):
        assert find_rounding(logits, dtype)(normal(8, 32)).ok


def test_an_outlier_that_overflows_is_not_taken_for_a_mask():
    def energy(x):
        return -x * x  # guilty

    assert first_cause(energy, jnp.float16([400, 2, 1])).kind == "overflow"


def test_a_sum_in_float32_is_checked_before_a_cast():
    def total(x):
        return x.sum().astype(jnp.bfloat16)  # guilty

    first_cause(total, jnp.float32([1e8, 1, 1, 1, -1e8, 1]))


@pytest.mark.parametrize("then", ["float32", "bfloat16"])
@pytest.mark.parametrize("closed_over", [False, True])
def test_digits_that_jax_drops_from_numpys_float64(then, closed_over):
    def gaps(times):
        return jnp.diff(times).astype(then)  # guilty

    times = 1.7e9 + np.arange(100.0)
    if closed_over:
        assert "closes over" in text(first_cause(lambda: gaps(times)))
    else:
        assert "the argument times" in text(first_cause(gaps, times))
    assert find_rounding(gaps)(times - times[0]).ok


@pytest.mark.parametrize("factorise", [jnp.linalg.svd, jnp.linalg.eigh])
def test_either_sign_of_a_vector_is_right(factorise):
    def vectors(m):
        results = factorise(m)
        # It stands for a library that happens on other signs in another dtype.
        flip = 1 if isinstance(m, jax.core.Tracer) else np.sign(normal(16))
        return [x * flip if x is max(results, key=np.ndim) else x for x in results]

    assert find_rounding(vectors)(normal(16, 16)).ok
    assert not find_rounding(lambda m: vectors((m + 1e5) - 1e5))(normal(16, 16)).ok


@cpu_only("eig is the CPU's")
def test_any_order_of_eigenvalues_is_right():
    assert find_rounding(jnp.linalg.eig)(normal(4, 64, 64)).ok


@pytest.mark.parametrize("draw", ["dirichlet", "gamma"])
def test_a_draw_by_rejection_is_the_same_in_the_reference(draw):
    sample = partial(getattr(jax.random, draw), jax.random.key(0))
    assert find_rounding(sample)(jnp.ones(8)).ok


def test_a_result_that_comes_through_a_callback_is_not_ok():
    x = jnp.ones(4, jnp.float16)
    report = find_rounding(lambda x: jax.pure_callback(np.sqrt, x, x))(x)
    assert not report.ok and "can't see all of the rounding" in text(report)

    def checked(x):
        return lax.cond(x[0] < 0, lambda: jax.pure_callback(np.sqrt, x, x), lambda: x)

    assert find_rounding(checked)(x).ok


@pytest.mark.parametrize("size", [1, 2**18], ids=["compiled", "stepwise"])
def test_a_loop_that_the_cast_stops_from_ending(size, monkeypatch):
    def count(x):
        def step(x):
            return x + 1  # guilty

        return lax.while_loop(lambda x: x[0] < 260, step, x)

    monkeypatch.setattr("steadyjax._find.rounding.trials.SPARE_ITERATIONS", 20)
    report = find_rounding(count, "bfloat16")(np.full(size, 252, np.float32))
    assert report.error == np.inf and "has not ended after" in text(report)
    assert report.causes[0].source.endswith("# guilty")


def test_a_loop_that_only_rounding_ends():
    def until_no_change(x):
        return lax.while_loop(lambda x: 1 + x != 1, lambda x: x / 2 + 1e-9, x)

    with pytest.raises(ValueError, match=r"has not ended .* integer limit"):
        find_rounding(until_no_change)(jnp.float32(1))


def test_a_long_loop_that_does_end_is_waited_for():
    def count(x):
        return lax.while_loop(lambda x: x < 200_000, lambda x: x + 1, x)

    assert find_rounding(count)(jnp.float32(0)).ok


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_decay_that_is_rounded_away_is_not_ok(dtype):
    def decayed(w, rate):
        return w * (1 - rate)

    w = jnp.asarray(normal(512), "float32" if dtype else "bfloat16")
    report = find_rounding(decayed, dtype)(w, 1e-3)
    assert report.causes[0].source == "return w * (1 - rate)", report
    assert find_rounding(decayed, dtype)(w, 0.01).ok
    assert find_rounding(decayed, dtype)(w, 0.0).ok
