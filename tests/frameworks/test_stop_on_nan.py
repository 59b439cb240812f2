"""`stop_on_nan` around the steps of Flax linen and Equinox."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from flax.training import dynamic_scale, train_state
from numpy.testing import assert_array_equal

from steadyjax import NanError, stop_on_nan
from tests.frameworks.faults import PADDED, TOKENS, mean_length

ADAM = optax.adam(0.1)


def run(step, state, batches):
    for batch in batches:
        state, _ = step(state, batch)
    return state


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def assert_stops_at_the_padding(step, start):
    with pytest.raises(NanError) as caught:
        run(stop_on_nan(step), start(), [TOKENS, TOKENS, PADDED, TOKENS])
    error = caught.value
    assert error.number == 2 and error.report.causes[0].source.endswith("# guilty")
    want = run(step, start(), [TOKENS, TOKENS])
    jax.tree.map(assert_array_equal, arrays(error.inputs[0]), arrays(want))
    return error


EMBED = linen.Embed(9, 4)


def linen_start():
    params = EMBED.init(jax.random.key(0), TOKENS)
    return train_state.TrainState.create(apply_fn=EMBED.apply, params=params, tx=ADAM)


def test_a_donated_train_state():
    @jax.jit(donate_argnums=0)
    def step(state, tokens):
        def loss(params):
            return mean_length(state.apply_fn(params, tokens), tokens)

        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    error = assert_stops_at_the_padding(step, linen_start)
    stored = pickle.loads(pickle.dumps(error)).inputs[0]
    table = error.inputs[0].params["params"]["embedding"]
    assert_array_equal(stored[".params['params']['embedding']"], table)


def test_flax_s_dynamic_scale_may_skip_a_step():
    @stop_on_nan
    @jax.jit
    def step(state, tokens):
        params, scale = state
        gradient = scale.value_and_grad(
            lambda params: mean_length(EMBED.apply(params, tokens), tokens)
        )
        scale, finite, _, grads = gradient(params)
        params = optax.tree.where(finite, optax.tree.sub(params, grads), params)
        return (params, scale), optax.tree.norm(grads)

    state = linen_start().params, dynamic_scale.DynamicScale()
    params, scale = run(step, state, [PADDED, PADDED, TOKENS])
    assert scale.scale == 2**14 and np.isfinite(arrays(params)).all()


@pytest.mark.parametrize("donate", ["none", "all"])
def test_an_equinox_model_with_functions_among_its_leaves(donate):
    def start():
        key = jax.random.key(0)
        layers = [eqx.nn.Embedding(9, 4, key=key), eqx.nn.MLP(4, 4, 4, 1, key=key)]
        model = eqx.nn.Sequential(layers)
        return model, ADAM.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit(donate=donate)
    def step(state, tokens):
        model, moments = state

        def loss(model):
            return mean_length(jax.vmap(jax.vmap(model))(tokens), tokens)

        value, grads = eqx.filter_value_and_grad(loss)(model)
        updates, moments = ADAM.update(grads, moments)
        return (eqx.apply_updates(model, updates), moments), value

    error = assert_stops_at_the_padding(step, start)
    assert jnp.isfinite(error.inputs[0][0](jnp.int32(1))).all()


@pytest.mark.parametrize("has_nan", [True, False])
def test_equinox_s_error_is_explained_only_if_a_nan_is_behind_it(has_nan):
    @stop_on_nan
    @eqx.filter_jit(donate="all")
    def step(w):
        root = jnp.sqrt(w if has_nan else abs(w) - 0.25)  # guilty
        is_bad = jnp.isnan(root) | (False if has_nan else w < 0)
        return w - 1, eqx.error_if(root, is_bad, "no root")

    w = jnp.float32(1.5)
    with pytest.raises(NanError if has_nan else eqx.EquinoxRuntimeError) as caught:
        for _ in range(5):
            w, _ = step(w)
    assert "no root" in str(caught.value)
    if has_nan:
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.number, *error.inputs) == (2, -0.5)
        assert error.report.causes[0].source.endswith("# guilty")
