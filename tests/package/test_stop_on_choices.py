"""stop_on_nan, where a step picks among masked scores, or doesn't always train."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from steadyjax import NanError, find_nan, stop_on_nan

PICKS = {
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "max": lambda x: x.max(-1),
    "min": lambda x: -(-x).min(-1),
    "cummax": lambda x: lax.cummax(x, 1)[:, -1],
    "sort": lambda x: -jnp.sort(-x)[:, :2],
    "argsort": lambda x: jnp.take_along_axis(x, jnp.argsort(-x)[:, :2], 1),
    "argmax": lambda x: jnp.stack([row[row.argmax()] for row in x]),
    "logsumexp": lambda x: jax.nn.logsumexp(x, -1),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "plain"])
@pytest.mark.parametrize("name", PICKS)
def test_a_beam_that_dies_is_seen_among_masked_ones(name, wrap, dtype):
    def extend(scores, p):
        return PICKS[name](scores + jnp.log(p))  # guilty

    scores = jnp.full((2, 3), -jnp.inf, dtype).at[0, 0].set(0)
    p = jnp.full((2, 3), 0.5, dtype)
    step = stop_on_nan(wrap(extend))
    for healthy in scores, scores[::-1]:
        assert np.isneginf(step(healthy, p)).any()
    assert not find_nan(extend)(scores, p.at[0, 0].set(0)).ok
    with pytest.raises(NanError) as caught:
        step(scores, p.at[0, 0].set(0))
    assert caught.value.report.causes[0].source.endswith("# guilty")


def descend(w, x, mode):
    value, grad = jax.value_and_grad(lambda w: jnp.log(x) @ w)(w)
    return w - grad if mode in (True, "train") else w, value


@pytest.mark.parametrize("healthy_evaluations", [0, 2])
@pytest.mark.parametrize("modes", [(True, False), ("train", "eval")])
@pytest.mark.parametrize("step", [descend, jax.jit(descend, static_argnames="mode")])
def test_an_evaluation_is_not_a_skipped_step(step, modes, healthy_evaluations):
    step, (train, evaluate), w = stop_on_nan(step), modes, jnp.ones(3)
    for mode in [train, *[evaluate] * healthy_evaluations, train]:
        w, _ = step(w, jnp.full(3, 2.0), mode=mode)
    with pytest.raises(NanError):
        step(w, -jnp.ones(3), mode=evaluate)


def test_a_guard_may_skip_between_evaluations():
    @stop_on_nan
    def step(w, x, mode, path):
        new, value = descend(w, x, mode)
        return new if np.isfinite(value) else w, value

    w = jnp.ones(3)
    for number, mode in enumerate([True, True, False]):
        w, _ = step(w, jnp.full(3, 2.0), mode, f"{number}.npy")
    new, value = step(w, -jnp.ones(3), True, "3.npy")
    assert new is w and np.isnan(value)
