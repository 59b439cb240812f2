"""`stop_on_nan` around steps that update Flax NNX objects in place."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from numpy.testing import assert_array_equal

from steadyjax import LossScale, NanError, _stop, stop_on_nan
from steadyjax._stop.replay import replayed
from tests.frameworks.faults import PADDED, TOKENS, X, mean_length


class Model(nnx.Module):
    def __init__(self, is_tied=False):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(9, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.first = nnx.Linear(4, 4, rngs=rngs)
        self.second = self.first if is_tied else nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, tokens, rngs):
        x = self.second(self.first(self.norm(self.embed(tokens))))
        return x + jax.random.normal(rngs.noise(), x.shape)


def start(is_tied=False):
    model = Model(is_tied)
    return (
        model,
        nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param),
        nnx.Rngs(noise=1),
    )


def train(model, optimiser, rngs, tokens):
    def loss(model, rngs):
        return mean_length(model(tokens, rngs), tokens)

    value, grads = nnx.value_and_grad(loss)(model, rngs)
    optimiser.update(model, grads)
    return value  # It is finite even when the gradient is not.


jitted = nnx.jit(train)
donating = nnx.jit(train, donate_argnums=(0, 1, 2))


def numbers(objects):
    return [
        jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(nnx.state(objects))
    ]


def stopped_at_the_third_call(step, *objects):
    step(*objects, TOKENS)
    step(*objects, TOKENS)
    with pytest.raises(NanError) as caught:
        step(*objects, PADDED)
    assert caught.value.number == 2
    return caught.value


@pytest.mark.parametrize(
    ("step", "is_tied"),
    [(jitted, False), (donating, True), (lambda *args: donating(*args), False)],
    ids=["jit", "donating, with tied weights", "plain"],
)
def test_the_inputs_are_the_objects_as_they_were(step, is_tied):
    error = stopped_at_the_third_call(stop_on_nan(step), *start(is_tied))
    want = start(is_tied)
    for _ in range(2):
        step(*want, TOKENS)
    *kept, _ = error.inputs
    jax.tree.map(assert_array_equal, numbers(kept), numbers(want))
    assert (kept[0].first.kernel is kept[0].second.kernel) == is_tied
    assert error.report.causes[0].source.endswith("# guilty")
    assert step(*kept, TOKENS) == step(*want, TOKENS)


def test_objects_that_a_partial_holds_are_watched():
    error = stopped_at_the_third_call(stop_on_nan(partial(donating, *start())))
    assert error.report.causes[0].source.endswith("# guilty")


@pytest.mark.parametrize("puts_back", [True, False])
def test_a_skipped_step_must_put_back_its_batch_statistics(puts_back):
    @stop_on_nan
    @nnx.jit
    def step(norm, scale, x):
        old = jax.tree.map(jnp.copy, nnx.state(norm))
        loss = norm(jnp.sqrt(x)).mean()
        finite = LossScale.all_finite(loss)
        if puts_back:
            nnx.update(norm, optax.tree.where(finite, nnx.state(norm), old))
        scale.set_value(scale.get_value().update(finite))
        return loss

    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    scale = nnx.Variable(LossScale.create(4, patience=2))
    with pytest.raises(NanError) as caught:
        for _ in range(9):
            step(norm, scale, -X)
    assert caught.value.number == (3 if puts_back else 0)
    assert ("stuck" in str(caught.value)) == puts_back


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_guard_of_ones_own_may_skip(by_keyword):
    @stop_on_nan
    @nnx.jit
    def step(layer, x):
        value, grads = nnx.value_and_grad(lambda f: f(jnp.sqrt(x)).mean())(layer)
        old = nnx.state(layer)
        new = optax.tree.sub(old, grads)
        nnx.update(layer, optax.tree.where(jnp.isfinite(value), new, old))
        return value

    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for number, sign in enumerate([-1, 1, 1, -1, 1]):
        x = jnp.full((3, 2), sign, float)
        value = step(x=x, layer=layer) if by_keyword else step(layer, x)
        assert jnp.isnan(value) == (number in (0, 3))
    assert LossScale.all_finite(nnx.state(layer))


def test_an_optimiser_with_apply_if_finite():
    model, _, rngs = start()
    guarded = optax.apply_if_finite(optax.adam(0.1), max_consecutive_errors=2)
    optimiser = nnx.Optimizer(model, guarded, wrt=nnx.Param)

    @stop_on_nan
    @nnx.jit
    def step(model, optimiser, rngs, tokens):
        grads = nnx.grad(lambda m, r: mean_length(m(tokens, r), tokens))(model, rngs)
        optimiser.update(model, grads)
        return optax.tree.norm(grads)

    with pytest.raises(NanError) as caught:
        for tokens in [PADDED, TOKENS] + [PADDED] * 5:
            step(model, optimiser, rngs, tokens)
    assert caught.value.number == 4


def test_a_top_k_mask_costs_one_replay_and_leaves_the_objects_alone(monkeypatch):
    replays = []
    for module in _stop, _stop.objections:
        monkeypatch.setattr(
            module, "replayed", lambda *a, **k: replays.append(1) or replayed(*a, **k)
        )

    @nnx.jit
    def sample(model, rngs):
        logits = model(TOKENS, rngs)
        return jnp.where(logits < logits.max(-1, keepdims=True), -jnp.inf, logits)

    got, want = start()[::2], start()[::2]
    step = stop_on_nan(sample)
    for _ in range(4):
        assert_array_equal(step(*got), sample(*want))
    jax.tree.map(assert_array_equal, numbers(got), numbers(want))
    assert len(replays) == 1
