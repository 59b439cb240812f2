"""What it accepts, what it leaves alone, and what it refuses."""

import gc
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from steadyjax import find_rounding
from tests.package.devices import two_devices
from tests.package.find_nan.marks import text
from tests.package.find_rounding.marks import first_cause

SPIKE = np.float16([400, -30, 8, 1])


def rms_norm(x):
    mean_square = jnp.mean(jnp.square(x), axis=-1, keepdims=True)  # guilty
    return x * lax.rsqrt(mean_square)


def test_leaves_of_any_kind_go_in_and_out():
    def step(state, key, *, name, repeats):
        for _ in range(repeats):
            y = rms_norm(state["x"])
        return {name: y, "count": state["count"] + 1}, jax.random.split(key), name, None

    state = {"x": SPIKE, "count": jnp.int32(0)}
    report = find_rounding(step)(state, jax.random.key(0), name="y", repeats=2)
    assert report.causes[0].source.endswith("# guilty")
    assert "result[0]['y']" in text(report)


def test_a_python_number_among_the_results():
    first_cause(lambda x: {"y": rms_norm(x), "learning_rate": 0.001}, SPIKE)


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_donated_argument_survives(dtype):
    x = jnp.asarray(SPIKE)
    first_cause(jax.jit(rms_norm, donate_argnums=0), x, dtype=dtype)
    np.testing.assert_array_equal(x, SPIKE)


def test_the_users_settings_neither_stop_it_nor_change():
    def cancels(x):
        return (x + 1e7) - 1e7  # guilty

    with jax.debug_nans(), jax.debug_infs(), jax.disable_jit():
        before = dict(jax.config.values)
        first_cause(rms_norm, SPIKE)
        first_cause(cancels, jnp.float32([0.3]))
        assert jax.config.values == before
    assert jnp.zeros(1).dtype == jnp.float32


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        first_cause(rms_norm, SPIKE)


def test_a_print_runs_once():
    seen = []

    def logged(x):
        jax.debug.callback(seen.append, x)
        return rms_norm(x)

    first_cause(logged, SPIKE)
    assert len(seen) == 1


def test_a_callback_keeps_its_dtype_and_is_noted():
    dtypes = set()

    def double(x):
        dtypes.add(x.dtype.name)
        return 2 * x

    report = find_rounding(lambda x: rms_norm(jax.pure_callback(double, x, x)))(
        jnp.asarray(SPIKE)
    )
    assert report.causes[0].source.endswith("# guilty")
    assert dtypes == {"float16"}
    assert "can't look inside the pure_callback" in text(report)


def test_a_callback_in_every_layer_gets_one_note():
    def layers(x):
        for _ in range(3):
            x = jax.pure_callback(np.sqrt, x, x)
        return x

    report = find_rounding(layers)(jnp.ones(4, jnp.float16))
    assert text(report).count("can't look inside") == 1


@pytest.mark.parametrize("closed_over", [False, True])
def test_it_keeps_no_wide_copy(closed_over):
    x = np.tile(SPIKE, (123, 1))
    gc.disable()
    try:
        if closed_over:
            first_cause(lambda: lax.map(rms_norm, x))
        else:
            first_cause(rms_norm, x)
        kept = [a for a in jax.live_arrays() if (a.shape, a.dtype) == (x.shape, "f4")]
    finally:
        gc.enable()
    assert kept == []


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize("mapped", [False, True], ids=["jit", "shard_map"])
@two_devices
def test_one_bad_shard(kind, dtype, mapped):
    def loss(w, x):
        total = jnp.sin(rms_norm(x * w)).sum()
        return lax.psum(total, "i") if mapped else total

    if mapped:
        loss = jax.shard_map(loss, in_specs=(P(), P("i")), out_specs=P())
    rows = np.stack([SPIKE / 400, SPIKE]).astype("float32" if dtype else "float16")
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,))):
        w, x = jnp.ones(4, rows.dtype), jax.device_put(rows, P("i"))
        first_cause(jax.jit(jax.value_and_grad(loss)), w, x, dtype=dtype)


@two_devices
def test_a_sum_across_devices_that_overflows():
    @partial(jax.pmap, axis_name="i")
    def mean(x):
        return lax.pmean(x, "i")  # guilty

    assert first_cause(mean, np.float16([60000, 60000])).kind == "overflow"


def solved(a, b):
    return jax.scipy.sparse.linalg.cg(a, b, tol=0)[0]  # guilty


def test_an_iterative_solver_has_the_error_that_float64_gives():
    hilbert = np.float32(1 / (1 + np.add.outer(np.arange(5), np.arange(5))))
    b = np.ones(5, np.float32)
    exact = np.linalg.solve(np.float64(hilbert), b)
    error = np.linalg.norm(solved(hilbert, b) - exact) / np.linalg.norm(exact)
    report = find_rounding(solved, tolerance=1e-5)(hilbert, b)
    assert report.error == pytest.approx(error, rel=0.01)
    assert report.causes[0].source.endswith("# guilty")


@two_devices
def test_the_gradient_of_an_iterative_solver_that_spans_devices():
    @jax.shard_map(
        mesh=jax.make_mesh((2,), ("i",), (AxisType.Auto,)),
        in_specs=(P("i"), P()),
        out_specs=P(),
        check_vma=False,
    )
    def ridge(rows, b):
        return solved(lambda w: w + lax.psum(rows.T @ (rows @ w), "i"), b).sum()

    rows = np.float32(np.random.default_rng(0).normal(size=(6, 2)))
    report = find_rounding(jax.jit(jax.grad(ridge, 1)))(rows, np.float32([1, 2]))
    assert 0 < report.error < 1e-5


@pytest.mark.parametrize(
    "use",
    [lambda x: jnp.ldexp(x, -4), lambda x: jax.pure_callback(np.sqrt, x, x)],
    ids=["bits", "callback"],
)
def test_an_overflow_is_seen_before_an_operation_that_keeps_its_dtype(use):
    def f(x):
        squares = x * x  # guilty
        return use(squares)

    assert first_cause(f, jnp.asarray(SPIKE)).kind == "overflow"


def test_the_tolerance_decides():
    x = jnp.bfloat16([0.3, 1.7, 2.9])
    error = find_rounding(jnp.exp)(x).error
    assert 0 < error < 2**-8
    assert find_rounding(jnp.exp, tolerance=error)(x).ok
    report = find_rounding(jnp.exp, tolerance=error / 2)(x)
    assert not report and report.causes[0].file == __file__


def test_a_nan_that_wider_arithmetic_shares_is_left_to_find_nan():
    report = find_rounding(jnp.sqrt)(SPIKE)
    assert math.isnan(report.error) and not report.ok and report.causes == ()
    assert "find_nan" in text(report)


@pytest.mark.parametrize(
    "f", [lambda x: None, lambda x: x[:0] * 2, lambda x: jnp.arange(3), lambda x: x]
)
def test_nothing_to_round(f):
    report = find_rounding(f)(SPIKE)
    assert report.ok and report.error == 0


@pytest.mark.parametrize("dtype", [jnp.float16, np.float16, np.dtype("float16")])
def test_other_ways_to_name_the_dtype(dtype):
    first_cause(rms_norm, np.float32(SPIKE), dtype=dtype)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32"}, "dtype must be"),
        ({"dtype": "fp16"}, "dtype must be"),
        ({"dtype": SPIKE}, "dtype must be"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"tolerance": math.nan}, "tolerance must be"),
        ({"tolerance": "1%"}, "tolerance must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        find_rounding(rms_norm, **options)


def test_a_result_in_place_of_a_function():
    with pytest.raises(TypeError, match="takes a function"):
        find_rounding(rms_norm(SPIKE))


def test_a_function_that_needs_values():
    with pytest.raises(TypeError, match="can't be traced"):
        find_rounding(lambda x: x if x[0] > 0 else -x)(SPIKE)


def test_float64_has_nothing_wider():
    with jax.enable_x64(True), pytest.raises(TypeError, match="nothing wider"):
        find_rounding(rms_norm)(np.float64(SPIKE))
