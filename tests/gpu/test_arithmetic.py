"""What the chapters say about a GPU's arithmetic. The claims are for an H100."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

TF32_ROUNDOFF = 2**-11
TRUE_FLOAT32 = 32 * 2**-24  # For a sum of 1,024 terms.


def normal(*shape, seed=0):
    return np.float32(np.random.default_rng(seed).normal(size=shape))


def error(got, exact):
    return np.abs(np.float64(got) - exact).max() / np.abs(exact).max()


def product_error(rows, precision=None):
    a, b = normal(rows, 1024), normal(1024, 512, seed=1)
    got = jax.jit(partial(jnp.matmul, precision=precision))(a, b)
    return error(got, np.float64(a) @ np.float64(b))


def test_subnormals_are_kept_unless_a_flag_flushes_them():
    x = jnp.float32([-88, -103, -105])
    assert (np.asarray(jnp.exp(x)) > 0).tolist() == [True, True, False]
    flushing = jax.jit(lambda x: jnp.exp(x), compiler_options={"xla_gpu_ftz": True})
    assert not np.asarray(flushing(x)).any()


def test_a_number_divided_by_itself_need_not_be_one():
    x = jnp.float32(np.random.default_rng(0).uniform(0.5, 100, 100_000))
    ratios = np.asarray(jax.jit(lambda a, b: a / b)(x, x))
    assert 0.1 < np.mean(ratios != 1) < 0.2


@pytest.mark.parametrize("precision", [None, "high"])
def test_a_float32_product_is_in_tf32(precision):
    assert TF32_ROUNDOFF / 4 < product_error(256, precision) < 2 * TF32_ROUNDOFF


def test_the_highest_precision_is_float32():
    assert product_error(256, "highest") < TRUE_FLOAT32


def test_an_algorithms_name_is_obeyed():
    assert 2**-8 / 4 < product_error(256, "BF16_BF16_F32") < 2 * 2**-8


def test_one_row_is_in_float32_and_two_are_in_tf32():
    assert product_error(1) < TRUE_FLOAT32
    assert product_error(2) > TF32_ROUNDOFF / 4


def test_an_outer_product_of_positions_is_in_float32():
    positions = np.arange(8192, dtype=np.float32)
    frequencies = np.float32(10_000.0 ** -np.linspace(0, 1, 64))
    angles = jax.jit(partial(jnp.einsum, "i,j->ij"))(positions, frequencies)
    assert error(angles, np.outer(np.float64(positions), frequencies)) <= 2**-24


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_jit_removes_a_pair_of_casts(dtype):
    def round_trip(x):
        return x.astype(dtype).astype(jnp.float32)

    x = jnp.asarray(normal(4096))
    assert (jax.jit(round_trip)(x) == x).all()
    strict = jax.jit(round_trip, compiler_options={"xla_allow_excess_precision": False})
    assert (strict(x) == round_trip(x)).all() and (strict(x) != x).mean() > 0.99


def test_jit_keeps_reduce_precision():
    x = jnp.asarray(normal(4096))
    got = jax.jit(lambda x: lax.reduce_precision(x, 8, 7))(x)
    assert (got == x.astype(jnp.bfloat16).astype(jnp.float32)).all()


@pytest.mark.parametrize(
    ("flags", "repeats"),
    [
        ({}, False),
        ({"xla_gpu_autotune_level": 0}, False),
        ({"xla_gpu_deterministic_ops": True}, True),
        ({"xla_gpu_exclude_nondeterministic_ops": True}, True),
    ],
    ids=str,
)
def test_whether_an_embeddings_gradient_repeats(flags, repeats):
    def loss(table, tokens, cotangents):
        return (table[tokens] * cotangents).sum()

    tokens = np.random.default_rng(0).integers(10, size=4096)
    inputs = jnp.zeros((10, 16)), tokens, normal(4096, 16)
    gradient = jax.jit(jax.grad(loss), compiler_options=flags)
    results = {np.asarray(gradient(*inputs)).tobytes() for _ in range(20)}
    assert (len(results) == 1) == repeats


def test_the_flag_that_repeats_a_run_gives_no_batch_invariance():
    a, b = normal(256, 1024), normal(1024, 512, seed=1)
    product = jax.jit(jnp.matmul, compiler_options={"xla_gpu_deterministic_ops": True})
    assert (product(a[:1], b)[0] != product(a, b)[0]).any()


def test_jit_cancels_two_constants_in_bfloat16():
    def coarse(x):
        return (x + 200) - 200

    x = jnp.bfloat16(normal(4096))
    assert (jax.jit(coarse)(x) == x).all() and (coarse(x) != x).mean() > 0.9


def test_a_file_runs_only_where_it_was_exported_for():
    def exported(*platforms):
        return jax.export.export(jax.jit(jnp.sin), platforms=platforms)(jnp.float32(1))

    with pytest.raises(ValueError, match="exported for platforms"):
        exported("cpu").call(jnp.float32(1))
    assert exported("cpu", "cuda").call(jnp.float32(1)) == pytest.approx(np.sin(1))
