"""Seeded programs: one bad rounding among harmless ones, nested in transformations.

Every function here maps 4 float32 numbers between 0.1 and 10 to 4 such numbers.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from steadyjax import find_rounding
from tests.package.nesting import INNER, TRANSFORMS, differentiated, guilty_line

SEEDS = int(os.environ.get("FIND_SEEDS", "1"))
X = np.float32([0.53, 1.07, 1.49, 2.11])


def square_overflows(x):
    large = (3000 * x).astype(jnp.float16)
    squares = large * large  # guilty
    return 0.5 + x * (1e7 * x * x / squares.astype(jnp.float32))


def product_underflows(x):
    small = (1e-3 * x).astype(jnp.float16)
    cubes = small * small * small  # guilty
    return 0.5 + 1e9 * cubes.astype(jnp.float32) / x**2


def offset_absorbs(x):
    half = x.astype(jnp.float16)
    shifted = half + 30_000  # guilty
    return 0.5 + (shifted.astype(jnp.float32) - 30_000)


def running_sum_stalls(x):
    terms = jnp.tile(x.astype(jnp.bfloat16), 4096)
    totals = jax.ops.segment_sum(terms, np.arange(terms.size) % 4, 4)  # guilty
    return 0.5 + totals.astype(jnp.float32) / 4096


def lookup_gradient_stalls(x):
    half = x.astype(jnp.bfloat16)
    rows = half[np.arange(4 * 4096) % 4]  # guilty
    return rows.astype(jnp.float32).reshape(-1, 4).mean(0)


def float32_cancels(x):
    far = x + 3000
    spread = (far * far + x) - far**2  # guilty
    return 0.5 + spread.astype(jnp.bfloat16).astype(jnp.float32)


IN_VALUES = {
    square_overflows: "overflow",
    product_underflows: "underflow",
    offset_absorbs: "lost digits",
    running_sum_stalls: "lost digits",
}
IN_GRADIENTS = {lookup_gradient_stalls: "lost digits"}


def by_a_product(x):
    mixing = (0.9 * np.eye(4) + 0.025).astype(np.float16)
    return (x.astype(jnp.float16) @ mixing).astype(jnp.float32)


def by_a_mask(x):
    """Its scores are rounded coarsely, but all are masked except one in each row."""
    scores = (x + 1000).astype(jnp.bfloat16)
    weights = jax.nn.softmax(jnp.where(np.eye(4, dtype=bool), scores, -jnp.inf))
    return weights.astype(jnp.float32) @ x


def by_an_unused_overflow(x):
    huge = jnp.exp(jax.lax.stop_gradient(x).astype(jnp.float16) + 20)
    return jnp.concatenate([huge.astype(jnp.float32), x])[4:]


def by_a_negligible_underflow(x):
    return x + (1e-9 * x).astype(jnp.float16)


def by_a_root(x):
    return jnp.sqrt(x.astype(jnp.float16) ** 2).astype(jnp.float32)


HARMLESS = [
    by_a_product,
    by_a_mask,
    by_an_unused_overflow,
    by_a_negligible_underflow,
    by_a_root,
]


def generate(rng, core, outermost):
    def padded(f):
        before, after = rng.choices(HARMLESS, k=2)
        return lambda x: after(f(before(x)))

    return padded(outermost(rng.choice(INNER)(padded(core))))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("gradient", [False, True], ids=["value", "gradient"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_planted_line_comes_first(transform, gradient, seed):
    rng = random.Random(f"{transform.__name__} {gradient} {seed}")
    faults = (
        IN_GRADIENTS if gradient and transform.__name__ != "in_while" else IN_VALUES
    )
    fault = rng.choice(list(faults))
    f = generate(rng, fault, transform)
    if gradient:
        f = differentiated(f, transform)
    report = find_rounding(jax.jit(f))(X)
    assert report.causes, report
    cause = report.causes[0]
    assert (cause.file, cause.line) == guilty_line(fault), report
    assert cause.kind == faults[fault], report
    assert report.error_left < cause.error / 10, report


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_harmless_roundings_are_ok(transform, seed):
    rng = random.Random(f"{transform.__name__} {seed}")
    f = generate(rng, rng.choice(HARMLESS), transform)
    report = find_rounding(jax.jit(f))(X)
    assert report.ok and report.causes == (), report


MASKS = {
    "-1e4": lambda y: jnp.where(KEPT, y, -1e4),
    "-1e9, added": lambda y: y + jnp.where(KEPT, 0, -1e9),
    "the least": lambda y: jnp.where(KEPT, y, jnp.finfo(y.dtype).min),
    "two kinds": lambda y: jnp.concatenate([y, jnp.array([-1e4, -1e30, 1e9])]),
}
KEPT = np.tri(4, dtype=bool)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("mask", MASKS)
def test_a_finite_mask_hides_no_planted_line(mask, seed):
    rng = random.Random(f"{mask} {seed}")
    fault = rng.choice(list(IN_VALUES))
    f = generate(rng, fault, rng.choice(INNER))
    report = find_rounding(jax.jit(lambda x: MASKS[mask](f(x))))(X)
    assert (report.causes[0].file, report.causes[0].line) == guilty_line(fault), report


@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_half_precision_hides_no_planted_line_in_float32(seed):
    rng = random.Random(seed)
    f = generate(rng, float32_cancels, rng.choice(INNER))
    cause = find_rounding(jax.jit(f))(X).causes[0]
    assert (cause.file, cause.line) == guilty_line(float32_cancels), cause


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("depth", [1, 6, 40])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", None])
def test_a_healthy_networks_gradient_is_ok_at_any_depth(dtype, depth, seed):
    rng = random.Random(f"{dtype} {depth} {seed}")
    activation = rng.choice([jnp.tanh, jax.nn.relu, jax.nn.silu, jnp.abs])

    def layer(x, w):
        normal = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))
        hidden = activation(normal @ w[0])
        return x + hidden @ w[1], None

    def loss(weights, x):
        y, _ = jax.lax.scan(layer, x, weights)
        return jax.nn.log_softmax(y.astype(jnp.float32))[:, 0].sum()

    numbers = np.random.default_rng(seed).normal
    arguments = numbers(size=(depth, 2, 32, 32)) / 6, numbers(size=(64, 32))
    report = find_rounding(jax.jit(jax.grad(loss)), dtype)(*map(np.float32, arguments))
    assert report.ok and report.causes == (), report
