"""The finding tools, on faults and kernels that only a GPU has."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax import find_nan, find_rounding
from tests.package.find_nan.marks import text
from tests.package.find_rounding.test_known_faults import FAULTS

RNG = np.random.default_rng(0)
WEIGHTS = [jnp.float16(RNG.normal(0, 1 / 16, (256, 768))) for _ in range(2)]
TOKENS = jnp.float16(RNG.normal(size=(2, 128, 256)))


def distances(x):
    squares = (x * x).sum(-1)
    dots = x @ x.T
    return squares[:, None] + squares - 2 * dots


def test_a_product_in_tf32_is_named_and_its_cure_works():
    x = jnp.float32(10 + np.random.default_rng(0).normal(size=(256, 128)))
    report = find_rounding(distances, tolerance=1e-3)(x)
    assert report.causes[0].source == "dots = x @ x.T"
    assert 'precision="highest"' in str(report)
    with jax.default_matmul_precision("highest"):
        assert find_rounding(distances, tolerance=1e-3)(x).ok


def test_a_nan_that_only_tf32_makes_is_found():
    def lengths(x):
        return jnp.sqrt(distances(x) + 0.1)

    x = jnp.float32(10 + np.random.default_rng(0).normal(size=(256, 128)))
    assert [c.operation for c in find_nan(jax.jit(lengths))(x).causes] == ["sqrt"]
    with jax.default_matmul_precision("highest"):
        assert find_nan(jax.jit(lengths))(x).ok


def test_a_rounding_that_the_compiler_skips_gets_a_note():
    rotary, arguments, _, _ = FAULTS["rotary angles"]
    report = find_rounding(jax.jit(rotary))(*arguments)
    assert report.ok
    assert "don't count on the better result" in text(report)


def attention_loss(weights, x, gain):
    for w in weights:
        variance = (x * x).mean(-1, keepdims=True)
        qkv = x * lax.rsqrt(variance + 1e-5) @ w
        q, k, v = qkv.reshape(2, 128, 3, 4, 64).transpose(2, 0, 1, 3, 4)
        mixed = jax.nn.dot_product_attention(
            q, k, v, is_causal=True, implementation="cudnn"
        )
        x = x + mixed.reshape(x.shape) * jnp.exp(gain)
    return (x.astype(jnp.float32) ** 2).sum() / 100


def test_find_rounding_sees_past_cudnn():
    spiked = TOKENS.at[0, :, 0].set(300)
    report = find_rounding(jax.grad(attention_loss))(WEIGHTS, spiked, jnp.float16(0))
    assert report.causes[0].source.startswith("variance = ")
    assert str(report).count("can't look inside") == 2  # Forward and backward.


def test_find_nan_sees_past_cudnn():
    gradient = jax.jit(jax.grad(attention_loss))
    assert find_nan(gradient)(WEIGHTS, TOKENS, jnp.float16(0)).ok
    report = find_nan(gradient)(WEIGHTS, TOKENS, jnp.float16(12))
    assert [cause.operation for cause in report.causes] == ["exp"]
