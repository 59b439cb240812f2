"""`find_nan` on a solver, which rejects bad steps, pads its results, and raises."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from steadyjax import find_nan
from steadyjax._find.nan import cures
from tests.package.find_nan.marks import text, the_cause

TIMES = np.linspace(0, 2, 5, dtype=np.float32)


def draining(t, level, rate):
    return -rate * jnp.sqrt(level) - 0.3  # guilty


def decay(t, level, rate):
    return -rate * level


def solve(field, rate, **options):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Heun(),
        t0=0.0,
        t1=2.0,
        dt0=0.1,
        y0=1.0,
        args=rate,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
        max_steps=512,
        **options,
    ).ys


@pytest.mark.parametrize("throw", [True, False])
def test_a_nan_in_the_vector_field(throw):
    find = find_nan(jax.jit(lambda rate: solve(draining, rate, throw=throw)))
    report = find(jnp.float32(1))
    assert report.causes[0].source.endswith("# guilty")
    assert ("maximum number of solver steps" in text(report)) == throw
    assert find(jnp.float32(0.01)).ok


def test_the_padding_after_an_event_and_its_cure():
    event = diffrax.Event(lambda t, y, args, **kwargs: y < 0.4)

    def faulty(rate):
        levels = solve(decay, rate, event=event)
        return (levels**2).sum()  # guilty

    def cured(rate):
        levels = solve(decay, rate, event=event)
        is_reached = jnp.isfinite(levels)
        return jnp.where(is_reached, jnp.where(is_reached, levels, 0) ** 2, 0).sum()

    words = text(the_cause(faulty, jnp.float32(1)))
    assert "diffeqsolve stopped early" in words and cures.PADDING.advice in words

    reached = TIMES[:2].astype(np.float64)
    value, slope = jax.jit(jax.value_and_grad(cured))(jnp.float32(1))
    assert value == pytest.approx(np.exp(-2 * reached).sum(), rel=1e-3)
    assert slope == pytest.approx((-2 * reached * np.exp(-2 * reached)).sum(), rel=1e-3)
