"""The logsumexp of a masked row is a mask, and one of a row that underflowed is not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import steadyjax
from steadyjax import find_nan
from tests.package.devices import two_devices
from tests.package.find_nan.marks import the_cause

KEEP = np.array([[True, False, True], [False, False, False]])
ONES = jnp.ones((2, 3))
BIAS = np.float32(np.where(KEEP, 0, -np.inf))
FIRST_ROW_ZERO = ONES.at[0].set(0)


@pytest.fixture(params=[jax.nn, steadyjax], ids=["jax", "ours"])
def logsumexp(request):
    return request.param.logsumexp


def log(p):
    return jnp.log(p)  # guilty


MASKED = {
    "where": lambda f, x: f(x, -1, where=KEEP),
    "a constant": lambda f, x: f(jnp.where(KEEP, x, -jnp.inf), -1, keepdims=True),
    "a bias": lambda f, x: f(x + BIAS, -1) / 2 + 1,
    "vmap": lambda f, x: jax.vmap(f, 1)((x + BIAS).T),
    "twice": lambda f, x: f(f(x + BIAS, -1)[:, None] + x, -1),
    "bfloat16": lambda f, x: f((x + BIAS).astype(jnp.bfloat16), -1),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_masked_row_is_ok_and_hides_no_other(logsumexp, name):
    def f(p):
        return MASKED[name](logsumexp, log(p))

    assert np.isneginf(f(ONES)[1]) and find_nan(f)(ONES).ok
    the_cause(f, FIRST_ROW_ZERO)


@pytest.mark.parametrize(
    "use", [jnp.sum, jnp.negative, lambda y: y - y], ids=["sum", "loss", "nan"]
)
def test_a_masked_row_that_is_used_is_a_cause(logsumexp, use):
    def f(x):
        return use(logsumexp(x, -1, where=KEEP))  # guilty

    the_cause(f, ONES)


def test_weights_that_cancel_are_no_mask(logsumexp):
    assert not find_nan(logsumexp)(ONES, -1, jnp.array([1.0, 0, -1]), where=KEEP).ok


def test_weights_of_zero_are_a_mask_only_where_they_are_defined_to_be(logsumexp):
    report = find_nan(logsumexp)(ONES, -1, jnp.zeros(3), where=KEEP)
    assert report.ok == (logsumexp is steadyjax.logsumexp)


def test_a_mask_elsewhere_does_not_excuse_a_log_of_zero():
    the_cause(lambda p: ((p + BIAS).max(-1), log(p[:, 0])), FIRST_ROW_ZERO)


def forward(logsumexp, emissions):
    """A hidden Markov model that moves left to right, and never gets to state 0."""
    moves = np.float32(np.where(np.tri(5).T - np.tri(5, k=-2).T, -0.7, -np.inf))

    def step(alpha, emission):
        return (logsumexp(alpha[:, None] + moves, 0) + log(emission),) * 2

    return lax.scan(step, jnp.full(5, -jnp.inf).at[1].set(0), emissions)


@pytest.mark.parametrize("length", [4, 100])
def test_states_that_cannot_be_reached(logsumexp, length):
    emissions = jnp.full((length, 5), 0.5)
    assert find_nan(forward)(logsumexp, emissions).ok
    the_cause(forward, logsumexp, emissions.at[length // 2, 1].set(0))


@two_devices
def test_on_two_devices(logsumexp):
    f = jax.pmap(lambda p, keep: logsumexp(log(p), where=keep))
    assert find_nan(f)(ONES, KEEP).ok
    assert the_cause(f, FIRST_ROW_ZERO, KEEP).devices == ((0,),)


def test_a_running_logsumexp_passes_on_a_leading_mask():
    def f(p):
        return lax.cumlogsumexp(log(p) + BIAS, 1)

    assert find_nan(f)(ONES).ok
    the_cause(f, FIRST_ROW_ZERO)
