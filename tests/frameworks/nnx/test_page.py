"""Every block of "With Flax and Equinox" runs, and does what the page says."""

import re
from functools import partial
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_array_equal

from steadyjax import LossScale, attention
from tools import ROOT
from tools.helpers.checks import assert_close

TEXT = (ROOT / "book" / "frameworks.md").read_text("utf-8")
BLOCKS = re.findall(r"^```python\n(.*?)^```$", TEXT, re.MULTILINE | re.DOTALL)
TOO_LARGE = 2.0**24  # A scale that overflows in the backward pass.


@pytest.fixture(scope="module")
def page():
    """The page's names, after its last block."""
    names = {"__name__": __name__}
    for number, block in enumerate(BLOCKS, 1):
        exec(compile(block, f"frameworks.md, block {number}", "exec"), names)
    return SimpleNamespace(**names)


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def assert_same(got, want):
    assert arrays(want)
    for a, b in zip(arrays(got), arrays(want), strict=True):
        assert_array_equal(a, b, strict=True)


def assert_close_in_float16(got, want):
    for a, b in zip(arrays(got), arrays(want), strict=True):
        assert_close(a.astype(jnp.float16), b)


def test_no_block_is_left_out():
    assert TEXT.count("```") == 2 * len(BLOCKS) > 0


def test_each_model_learns(page):
    network = nnx.clone(page.network)
    network.eval()
    for model in [
        network,
        jax.vmap(page.mlp),
        lambda x: page.dense.apply(page.state.params, x),
    ]:
        assert page.squared_error(model(page.x), page.y) < 0.05 * page.y.var()


def new_network(page):
    network = page.Network(nnx.Rngs(0))
    return network, nnx.Optimizer(network, page.optimiser.tx, wrt=nnx.Param)


def test_nnx_takes_the_step_that_it_would_without_a_scale(page):
    network, optimiser = new_network(page)
    scale, loss = page.nnx_step(network, optimiser, LossScale.create(8), page.x, page.y)

    plain, _ = new_network(page)
    gradient = nnx.value_and_grad(lambda m: page.squared_error(m(page.x), page.y))
    want, grads = nnx.jit(gradient)(plain)
    assert (scale.good_steps, optimiser.step[...]) == (1, 1)
    assert network.norm.mean[...].all() and network.dropout.rngs.count[...] == 1
    assert_close_in_float16(
        [loss, nnx.state(network, nnx.BatchStat)],
        [want, nnx.state(plain, nnx.BatchStat)],
    )
    # Adam's first moment is a tenth of the first gradient.
    moment = optimiser.opt_state[0].mu["out"]["kernel"][...]
    assert_close_in_float16(10 * moment, grads["out"]["kernel"][...])


each_overflow = pytest.mark.parametrize(
    ("initial", "size"), [(TOO_LARGE, 1), (8, 1e6)], ids=["backward", "forward"]
)


@each_overflow
def test_nnx_skips_all_but_the_random_state(page, initial, size):
    network, optimiser = new_network(page)
    scale = LossScale.create(initial)
    scale, _ = page.nnx_step(network, optimiser, scale, size * page.x, page.y)
    assert scale.scale == initial / 2
    assert network.dropout.rngs.count[...] == 1
    kept = nnx.Not(nnx.RngState)
    assert_same(
        nnx.state((network, optimiser), kept), nnx.state(new_network(page), kept)
    )


def test_spoilt_statistics_show_only_in_evaluation(page):
    network, _ = new_network(page)
    network(1e6 * page.x)
    assert np.isfinite(network(page.x)).all()
    network.eval()
    assert np.isnan(network(page.x)).all()


def test_value_and_grad_refuses_the_network(page):
    with pytest.raises(TypeError, match="scale_loss"):
        LossScale.create().value_and_grad(lambda m: m(page.x).sum())(page.network)


def test_equinox_gets_the_true_loss_and_gradient(page):
    mlp = eqx.nn.MLP(4, 1, 32, 1, key=jax.random.key(1))
    adam_state = page.adam.init(eqx.filter(mlp, eqx.is_inexact_array))
    _, adam_state, _, loss = page.equinox_step(
        mlp, adam_state, LossScale.create(8), page.x, page.y
    )
    want = eqx.filter_value_and_grad(
        lambda model: page.squared_error(jax.vmap(model)(page.x), page.y)
    )(mlp)
    assert_close_in_float16((loss, optax.tree.scale(10, adam_state[0].mu)), want)


@each_overflow
def test_equinox_skips(page, initial, size):
    before = page.mlp, page.adam_state
    scale = LossScale.create(initial)
    *after, scale, _ = page.equinox_step(*before, scale, size * page.x, page.y + 9)
    assert scale.scale == initial / 2
    assert_same(after, before)


def microbatches(array):
    return array.reshape(16, 4, -1)


def test_accumulation_gives_the_whole_batch_its_step(page):
    def loss(params):
        layer = params["params"]
        return page.squared_error(page.x @ layer["kernel"] + layer["bias"], page.y)

    before = page.fresh.replace(scale=LossScale.create(8))
    after, value = page.accumulating_step(before, *map(microbatches, (page.x, page.y)))
    want, grads = jax.value_and_grad(loss)(before.params)
    assert (after.step, after.scale.good_steps) == (1, 1)
    moved = optax.tree.sub(before.params, after.params)
    assert_close_in_float16((value, moved), (want, optax.tree.scale(0.1, grads)))


@pytest.mark.parametrize("failing", [1, 16])
def test_accumulation_skips_and_halves_once(page, failing):
    before = page.state.replace(scale=LossScale.create())
    xs = microbatches(page.x).at[:failing].multiply(1e6)
    after, _ = page.accumulating_step(before, xs, microbatches(page.y))
    assert (after.scale.scale, after.step) == (16_384, before.step)
    assert_same(after.params, before.params)


def test_a_stuck_scale_stops_the_run_and_blames_the_targets(page):
    assert page.culprit == "y" and page.failing.floor_failures == 9
    assert page.old_network is not page.network
    assert_same(*(nnx.state(m, nnx.Param) for m in (page.old_network, page.network)))


def test_an_update_for_each_microbatch_would_reach_the_floor():
    scale = LossScale.create()
    assert scale.scale == 32_768
    for _ in range(16):
        scale = scale.update(False)
    assert scale.scale == 1


@pytest.mark.parametrize("name", ["from_flax", "from_equinox", "from_pickle"])
def test_the_scale_is_restored(page, name):
    saved, restored = page.state.scale, getattr(page, name)
    assert saved.scale < page.fresh.scale.scale and saved.good_steps > 0
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    assert_same(restored, saved)


def test_the_settings_come_from_the_target(page):
    target = LossScale.create(growth_interval=7)
    from_flax = page.serialization.from_bytes(
        page.fresh.replace(scale=target), page.stored
    ).scale
    page.file.seek(0)
    from_equinox = eqx.tree_deserialise_leaves(page.file, target)
    assert from_flax.growth_interval == from_equinox.growth_interval == 7


def test_the_export_runs_with_the_same_settings_only(page):
    assert page.halved.scale == page.state.scale.scale / 2
    with pytest.raises(ValueError, match="pytree structure"):
        page.loaded.call(LossScale.create(growth_interval=7), False)


TOKENS = np.float32(np.random.default_rng(0).normal(size=(2, 6, 16)))
CAUSAL = np.tri(6, dtype=np.float32)[None, None]  # Flax's masks hold ones and zeros.


def nnx_attention(**settings):
    settings = {"decode": False} | settings
    layer = nnx.MultiHeadAttention(2, 16, rngs=nnx.Rngs(0), **settings)
    if layer.decode:
        layer.init_cache(TOKENS.shape)
    return layer


def linen_attention(**settings):
    """A linen layer that holds its variables, and is called as an NNX one is."""
    key = jax.random.key(0)
    decode = settings.get("decode", False)
    variables = linen.MultiHeadDotProductAttention(2, decode=decode).init(key, TOKENS)
    layer = linen.MultiHeadDotProductAttention(2, **settings)

    def call(x, **options):
        out, changed = layer.apply(
            variables, x, rngs={"dropout": key}, mutable=["cache"], **options
        )
        variables.update(changed)
        return out

    return call


each_flax = pytest.mark.parametrize("layer", [nnx_attention, linen_attention])


def test_the_page_s_layers_match_the_default_with_its_parameters(page):
    default = nnx_attention()(page.tokens, mask=CAUSAL)
    assert_close(page.from_nnx, default)
    default = linen_attention()(page.tokens, mask=CAUSAL)
    assert_close(page.from_linen, default)
    assert_close(page.without_a_mask, default)
    assert_close(page.nnx_without_a_mask, page.from_nnx)


def test_nnx_overrides_a_bound_is_causal():
    bound = nnx_attention(attention_fn=partial(attention, is_causal=True))
    assert_close(bound(TOKENS), nnx_attention()(TOKENS))


@each_flax
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_attention_has_the_default_s_values_and_gradients(layer, dtype):
    def value_and_gradient(**settings):
        @jax.jit
        def run(x):
            out, back = jax.vjp(lambda x: layer(**settings)(x, mask=CAUSAL), x)
            return out, *back(x)

        return run(jnp.asarray(TOKENS, dtype))

    ours = value_and_gradient(attention_fn=attention, dtype=dtype)
    for got, want in zip(ours, value_and_gradient(dtype=dtype), strict=True):
        assert got.dtype == want.dtype == dtype
        assert_close(got, want)


@each_flax
def test_decoding_matches_the_whole_sequence(layer):
    decoder = layer(attention_fn=attention, decode=True)
    steps = [decoder(TOKENS[:, i : i + 1]) for i in range(6)]
    assert_close(jnp.concatenate(steps, axis=1), layer()(TOKENS, mask=CAUSAL))


def test_decoding_with_a_bound_is_causal_raises(page):
    decoder = linen_attention(attention_fn=page.causal_attention, decode=True)
    with pytest.raises(ValueError, match="leave `is_causal` out"):
        decoder(TOKENS[:, :1])


@each_flax
def test_attention_dropout_raises_only_in_training(layer):
    dropping = layer(attention_fn=attention, dropout_rate=0.5)
    with pytest.raises(ValueError, match="no dropout"):
        dropping(TOKENS, deterministic=False)
    assert_close(dropping(TOKENS, deterministic=True), layer()(TOKENS))


@each_flax
def test_sowing_the_weights_raises(layer):
    with pytest.raises(ValueError, match="sow_weights"):
        layer(attention_fn=attention)(TOKENS, sow_weights=True)


@each_flax
def test_a_query_with_no_key(layer):
    nothing = np.zeros_like(CAUSAL)
    assert layer()(TOKENS, mask=nothing).all()
    assert not layer(attention_fn=attention)(TOKENS, mask=nothing).any()


@each_flax
def test_two_batch_axes_raise(layer):
    assert layer()(TOKENS[None]).shape == (1, *TOKENS.shape)
    with pytest.raises(ValueError, match="axes"):
        layer(attention_fn=attention)(TOKENS[None])
