"""Seeded programs: one fault among harmless NaNs, nested in JAX's transformations.

Every function here maps 4 positive numbers to 4 positive numbers, unless it is a fault.
"""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from steadyjax import find_nan
from tests.package.nesting import (
    INNER,
    TRANSFORMS,
    differentiated,
    guilty_line,
    in_pmap,
    in_shard_map,
    in_while,
)

SEEDS = int(os.environ.get("FIND_SEEDS", "2"))
X = np.float32([0.5, 1.0, 1.5, 2.0])
FIRST = np.arange(4) == 0
ONLY_FIRST = FIRST.astype(np.float32)


def overflow(x):
    big = jnp.exp(x + 200 * ONLY_FIRST)  # guilty
    return 1 + big / big.sum()


def log_of_zero(x):
    logs = jnp.log(x * (1 - ONLY_FIRST))  # guilty
    return 1 + abs(logs * (1 - ONLY_FIRST))


def negative_root(x):
    shifted = x - 1000 * ONLY_FIRST
    return jnp.sqrt(shifted)  # guilty


def empty_row(x):
    scores = jnp.where(np.tri(4, k=-1, dtype=bool), x, -jnp.inf)
    weights = jax.nn.softmax(scores)  # guilty
    return weights @ x


def index_out_of_range(x):
    return jnp.take(x, np.array([9, 1, 2, 3]))  # guilty


def product_overflows(x):
    half = (300 + x).astype(jnp.float16)
    gram = half[:, None] @ half[None]  # guilty
    return 1 + (gram - gram.T).sum(0).astype(jnp.float32)


def steep_root(x):
    lengths = jnp.sqrt((x * (1 - ONLY_FIRST)) ** 2)  # guilty
    return x + lengths


def one_where(x):
    shares = x / (1 - ONLY_FIRST)  # guilty
    return jnp.where(FIRST, x, shares)


IN_VALUES = [
    overflow,
    log_of_zero,
    negative_root,
    empty_row,
    index_out_of_range,
    product_overflows,
]
IN_GRADIENTS = [steep_root, one_where]


def junk(x):
    """NaN in the first entry and infinity in the second, with no gradient."""
    return jnp.log(lax.stop_gradient(x) * np.float32([-1, 0, 1, 1]))


def by_where(x):
    return x + jnp.where(np.arange(4) < 2, 0, abs(junk(x)))


def by_slice(x):
    return jnp.concatenate([junk(x), x])[4:]


def by_gather(x):
    return jnp.stack([junk(x), x], axis=1).ravel()[np.array([1, 3, 5, 7])]


def by_overwriting(x):
    return junk(x).at[np.arange(4)].set(x)


def by_unused_row(x):
    return (jnp.stack([x, junk(x)]) @ jnp.eye(4))[0]


def by_masking_a_choice(x):
    choices = jnp.stack([junk(x), x]).argmax(1)
    return x + (choices * np.array([0, 1])).sum() / 10


def by_imputing(x):
    return x + abs(jnp.nan_to_num(junk(x), neginf=0))


def by_skipping(x):
    return x + abs(jnp.nanmedian(junk(x)[::2]))


def by_testing_first(x):
    logs = junk(x)
    return x + jnp.where(jnp.isfinite(logs) & (logs > 0), logs, 0)


def by_adding_logs(x):
    masked = jnp.where(FIRST, -jnp.inf, lax.stop_gradient(x))
    return x + jnp.exp(-abs(jnp.logaddexp(masked, masked)))


def by_a_best_so_far(x):
    return jnp.minimum(jnp.where(x < jnp.full(4, jnp.inf), x, jnp.inf), x)


def by_running_sum(x):
    return jnp.cumsum(jnp.concatenate([x, junk(x)]))[:4] / 4


def by_cropping(x):
    signal = jnp.concatenate([x, x, junk(x)])
    return jnp.convolve(signal, jnp.ones(2) / 2, "valid")[:4]


def by_causal_mask(x):
    scores = jnp.where(np.tri(4, dtype=bool), x, -jnp.inf)
    return jax.nn.softmax(scores) @ x


HARMLESS = [
    by_where,
    by_slice,
    by_gather,
    by_overwriting,
    by_unused_row,
    by_masking_a_choice,
    by_imputing,
    by_skipping,
    by_testing_first,
    by_adding_logs,
    by_a_best_so_far,
    by_running_sum,
    by_cropping,
    by_causal_mask,
]


def in_a_comparison(x, nan):
    return x + (nan > 1)


def in_a_relu_by_hand(x, nan):
    return x + jnp.where(nan > 0, nan, 0)


def in_an_argmax(x, nan):
    return x + x[nan.argmax()]


def in_top_k(x, nan):
    return x + x[lax.top_k(nan, 2)[1]].mean()


def in_a_sort(x, nan):
    return x + jnp.sort(nan)[0]


def in_a_sample(x, nan):
    return x + jax.nn.one_hot(jax.random.categorical(jax.random.key(0), nan), 4)


def in_a_cast(x, nan):
    return x.at[nan.astype(int) % 4].add(1)


def in_a_branch(x, nan):
    return lax.cond(nan.sum() > 0, jnp.sqrt, jnp.tanh, x)


def in_a_loops_test(x, nan):
    return lax.while_loop(lambda y: y.sum() < nan.sum(), lambda y: 2 * y, x)


def in_a_guard(x, nan):
    return jnp.where(jnp.isfinite(nan).all(), nan, x)


def in_a_guards_branch(x, nan):
    return lax.cond(jnp.isnan(nan.sum()), lambda: x, lambda: 2 * x)


def in_a_cleaned_gradient(x, nan):
    return x + jnp.nan_to_num(jax.grad(lambda y: (y * nan).sum())(x))


SWALLOWERS = [
    in_a_comparison,
    in_a_relu_by_hand,
    in_an_argmax,
    in_top_k,
    in_a_sort,
    in_a_sample,
    in_a_cast,
    in_a_branch,
    in_a_loops_test,
    in_a_guard,
    in_a_guards_branch,
    in_a_cleaned_gradient,
]


def generate(rng, fault, outermost):
    def padded(f):
        before, after = rng.choices(HARMLESS, k=2)
        return lambda x: after(f(before(x)))

    def beside_junk(f):
        """Carry its result in one array with NaNs that are then dropped."""
        return lambda x: (jnp.stack([junk(x), f(x)]) * 1.0).T[:, 1]

    inner = rng.choice(INNER)(padded(fault))
    return padded(outermost(beside_junk(inner)))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("gradient", [False, True], ids=["value", "gradient"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_planted_line_is_the_only_cause(transform, gradient, seed):
    rng = random.Random(f"{transform.__name__} {gradient} {seed}")
    fault = rng.choice(IN_GRADIENTS if gradient else IN_VALUES)
    if gradient and transform is in_while:
        fault = steep_root  # It has only forward mode, in which one `where` is enough.
    f = generate(rng, fault, transform)
    if gradient:
        f = differentiated(f, transform)
    report = find_nan(jax.jit(f))(X)
    named = {(cause.file, cause.line) for cause in report.causes}
    assert named == {guilty_line(fault)}, report
    assert report.notes == ()


AVAILABLE = [each for each in TRANSFORMS if callable(each)]
if jax.device_count() > 1:
    AVAILABLE += [in_pmap, in_shard_map]


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("swallow", SWALLOWERS)
def test_a_swallowed_nan_is_the_only_cause(swallow, seed):
    rng = random.Random(f"{swallow.__name__} {seed}")
    transform = rng.choice(AVAILABLE)
    f = jax.jit(generate(rng, lambda x: swallow(x, negative_root(x)), transform))
    assert np.isfinite(f(X)).all()
    report = find_nan(f)(X)
    named = {(cause.file, cause.line) for cause in report.causes}
    assert named == {guilty_line(negative_root)}, report
    assert report.causes[0].swallowed_at[1] == swallow.__code__.co_firstlineno + 1
    assert (report.spoiled, report.affected) == ((), ("result",))


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_healthy_program_is_ok(transform, seed):
    rng = random.Random(f"{transform.__name__} {seed}")
    f = generate(rng, rng.choice(HARMLESS), transform)
    if seed % 2:
        f = differentiated(f, transform)
    report = find_nan(jax.jit(f))(X)
    assert report.ok and report.notes == (), report
