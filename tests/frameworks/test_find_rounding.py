"""`find_rounding` on real Flax and Equinox models. `make matrix-package` runs these."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

from steadyjax import find_rounding
from tests.package.devices import cpu_only
from tests.package.find_nan.marks import text
from tests.package.find_rounding.marks import first_cause

TOKENS = np.arange(16).reshape(2, 8) % 10


def rms_norm(x):
    mean_square = jnp.mean(x * x, axis=-1, keepdims=True)  # guilty
    return x * jax.lax.rsqrt(mean_square + 1e-5)


class Encoder(nnx.Module):
    def __init__(self, gain, rngs):
        self.gain = gain
        self.embed = nnx.Embed(10, 32, dtype=jnp.float16, rngs=rngs)
        # Without dropout Flax calls JAX's attention, which on 0.11.1 can't be compiled
        # in float16 for a CPU.
        self.attention = nnx.MultiHeadAttention(
            2, 32, dropout_rate=0.1, decode=False, dtype=jnp.float16, rngs=rngs
        )
        self.head = nnx.Linear(32, 10, dtype=jnp.float16, rngs=rngs)

    def __call__(self, tokens):
        x = self.gain * self.embed(tokens)
        x += self.attention(rms_norm(x), deterministic=False)
        return self.head(rms_norm(x))


@nnx.jit
def nnx_step(model, optimiser, tokens):
    def loss(model):
        logits = model(tokens).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimiser.update(model, grads)
    return value


def test_an_nnx_training_step():
    def arguments(gain):
        model = Encoder(gain, nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), TOKENS

    report = find_rounding(nnx_step)(*arguments(gain=5))
    assert report.ok, report

    model, optimiser, tokens = arguments(gain=1000)
    before = np.array(model.head.kernel[...])
    assert first_cause(nnx_step, model, optimiser, tokens).kind == "overflow"
    np.testing.assert_array_equal(model.head.kernel[...], before)
    assert optimiser.step[...] == 0


def test_flax_casts_its_embedding_table_before_the_lookup():
    def loss(embed, tokens):
        rows = embed(tokens)  # guilty
        return rows.astype(jnp.float32).sum()

    embed = nnx.Embed(5, 8, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    cause = first_cause(nnx.grad(loss), embed, jnp.full(2000, 3))
    assert "Embedding gradients" in text(cause)


class Stack(linen.Module):
    @linen.compact
    def __call__(self, x):
        for name, gain in [("calm", 1), ("wild", 400), ("last", 1)]:
            x = Layer(gain, name=name)(x)
        return x


class Layer(linen.Module):
    gain: float

    @linen.compact
    def __call__(self, x):
        return rms_norm(self.gain * linen.Dense(32)(x))


def test_linen_names_the_layer_that_a_cast_would_break():
    x = jax.random.normal(jax.random.key(0), (4, 32))
    variables = Stack().init(jax.random.key(1), x)
    shown = text(first_cause(Stack().apply, variables, x, dtype="float16"))
    assert "Stack/wild" in shown and "calm" not in shown


@cpu_only("needs a sum that rounds at each step, as on a CPU")
def test_the_gradient_of_a_convolutions_bias_is_placed_in_its_layer():
    conv = linen.Conv(8, (3, 3))

    def loss(variables, images):
        return conv.apply(variables, images).astype(jnp.float32).mean()  # guilty

    images = jax.random.normal(jax.random.key(0), (4, 16, 16, 3))
    variables = conv.init(jax.random.key(1), images)
    gradient = jax.jit(jax.grad(loss))
    shown = text(first_cause(gradient, variables, images, dtype="bfloat16"))
    assert "in the backward pass inside Conv.__call__" in shown


def test_an_equinox_model_and_its_gradient():
    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(model, xs):
        return jnp.sin(rms_norm(jax.vmap(model)(xs))).sum()

    model = eqx.nn.MLP(8, 8, 32, 3, key=jax.random.key(0))
    xs = jax.random.normal(jax.random.key(1), (4, 8))
    assert find_rounding(loss, "float16")(model, xs).ok
    first_cause(loss, model, 1e4 * xs, dtype="float16")
