"""Each quick test in the symptom index fires on its fault, and not on healthy input."""

import re
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy import inf, nan

from tools import ROOT

TEXT = (ROOT / "book" / "symptoms.md").read_text("utf-8")
TESTS = dict(re.findall(r"^(.+)\n: Test: `(.+)`$", TEXT, re.MULTILINE))
(PREAMBLE,) = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)


def loss_of(softmax):
    """The cross-entropy of class 1, through a softmax of one row."""
    return lambda x: -jnp.log(softmax(x)[1])


def unshifted(x):
    return jnp.exp(x) / jnp.exp(x).sum()


def with_running_sum(x):
    terms = jnp.exp(x - x.max())
    total, _ = jax.lax.scan(lambda s, t: (s + t, None), jnp.zeros((), x.dtype), terms)
    return terms / total


def first_row_only(x):
    return jax.nn.logsumexp(x, -1).sum(where=jnp.array([True, False]))


def stale():
    """A function whose array has changed since it was jitted.

    The fault lasts only as long as JAX's caches do, so the test itself calls this.
    """
    held = {"weights": jnp.ones(3)}

    def f(x):
        return x @ held["weights"]

    jax.jit(f)(jnp.ones(3))
    held["weights"] = jnp.zeros(3)
    return {"f": f}


def leaky_attention():
    mask = jnp.array([[[False, False], [False, True]]])  # (batch, query, key)
    shares = jax.nn.softmax(jnp.where(mask, 0, -1e9))
    return {"mask": mask, "attended": shares @ jnp.ones((2, 1))}


cross_entropy = optax.softmax_cross_entropy_with_integer_labels
HEALTHY = {
    "x": [1.0, 3.0, 2.0],
    "a": [0.0, 1.0],
    "b": [-1.0, 2.0],
    "f": lambda x: cross_entropy(x, jnp.array(0)),
    "temperature": 0.7,
    "device_keys": jax.random.split(jax.random.key(0)),
    "replicated_weights": [[1.0, 2.0], [1.0, 2.0]],
    "gradient": [1.0, -2.0],
    "one_device_gradient": [1.0, -2.0],
    "examples_per_device": [2, 2],
    "batch": jax.device_put(
        jnp.ones(2), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P())
    ),
    "heads": 8,
    "length": 512,
    "fill": -1e9,
    "targets": [0.0, 1.0, 0.0],
    "labels": jnp.array(0),
    "loss": 1.0,
    "one_device_loss": 1.0,
    "weights": [1.0],
    "loss_scale": 2.0**15,
    "attended": [[1.0], [2.0]],
    "mask": [[True, False], [True, True]],
}
KEY, ONES = jax.random.key(0), jnp.ones((100_000, 3))
FAULTS = {
    "The weights were already NaN": {"weights": [1.0, nan]},
    "The logits were already broken": {"x": [nan, 0.0]},
    "A whole row is masked": {
        "x": [[0.0, -inf], [-inf, -inf]],
        "f": lambda x: jax.nn.softmax(x)[:, 0].sum(),
    },
    "The logits are integers": {"x": jnp.uint8([3, 1])},
    "A hand-written `exp` overflows": {
        "x": jnp.float16([11, 12]),
        "f": loss_of(unshifted),
    },
    "A hand-written `exp` underflows": {"x": [-114.0, -115.0], "f": loss_of(unshifted)},
    "A low temperature overflows the logits": {
        "x": jnp.float16([-114, -115]),
        "temperature": 0.001,
    },
    "The sum is too large, though no term is": {
        "x": [88.0] * 3,
        "f": loss_of(unshifted),
    },
    "A float16 row is too long": {"x": jnp.zeros(70_000, jnp.float16)},
    "Softmax is written as `exp(x - logsumexp(x))`": {
        "x": jnp.bfloat16([300, 300]),
        "f": loss_of(lambda x: jnp.exp(x - jax.nn.logsumexp(x))),
    },
    "Some terms of an unshifted softmax underflow": {
        "x": [-86.0, -110.0],
        "f": loss_of(unshifted),
    },
    "The loss takes `log(softmax(x))`": {
        "x": [0.0, -200.0],
        "f": loss_of(jax.nn.softmax),
    },
    "The logits were rounded to bfloat16": {"x": [-114.5, -115.0]},
    "A `stop_gradient` hides something that matters": {
        "f": lambda x: x.max() + jax.nn.logsumexp(x - jax.lax.stop_gradient(x.max()))
    },
    "The loss is a constant": {"f": lambda x: jax.nn.softmax(x).mean()},
    "The winning probability rounds to 1": {"x": [20.0, 0.0]},
    "The sum is negative": {"b": [1.0, -1.0]},
    "The terms cancel": {"a": [0.0, -1e-6], "b": [1.0, -1.0]},
    "A term with weight 0 chose the shift": {"a": [1000.0, 0.0], "b": [0.0, 1.0]},
    "The weights differ hugely in size": {"b": [1e-30, 1e30]},
    "Every entry of a row is `-inf`": {
        "x": [[0.0, 1.0], [-inf, -inf]],
        "f": first_row_only,
    },
    "A weight in `b` is exactly 0": {"b": [2.0, 0.0]},
    "The scaled logits are rounded in two ways": {"temperature": 1e-9},
    "The function closes over an array that has since changed": stale,
    "A large array is baked into the program": {"f": ONES.dot},
    "The key is closed over": {"f": lambda x: jax.random.categorical(KEY, x)},
    "The numbers come from `lax.rng_uniform`": {
        "f": lambda x: x @ jax.lax.rng_uniform(0.0, 1.0, x.shape)
    },
    "Every device has the same key": {"device_keys": jnp.stack([KEY, KEY])},
    "The callbacks have no token": {"f": lambda x: jax.debug.print("{}", x)},
    "The effect is in a `pure_callback`": {"f": lambda x: jax.pure_callback(abs, x, x)},
    "The forward pass is repeated by `jax.checkpoint`": {
        "f": jax.checkpoint(lambda x: jax.debug.print("{}", x))
    },
    "The callback is inside a differentiated `scan`": {
        "f": lambda x: jax.lax.map(lambda v: jax.debug.print("step"), x)
    },
    "A mask's fill value overflows or is multiplied by 0": {"x": jnp.float16([1, 2])},
    "A target of 0 meets a logit of `-inf`": {
        "x": [-inf, 1.0, 2.0],
        "f": lambda x: -(jnp.eye(3)[1] * jax.nn.log_softmax(x)).sum(),
    },
    "The padding labels are being trained on": {
        "x": jnp.zeros((2, 128)),
        "labels": [0, -100],
        "f": lambda x: cross_entropy(x, jnp.array([0, -100])).mean(),
    },
    "The weights are stored in half precision": {"weights": jnp.bfloat16([1])},
    "Every step is being skipped": {"loss_scale": 1e-38},
    "They underflow in float16": {"gradient": [1e-9, -1e-8], "loss_scale": 1},
    "Clipping erases them": {"gradient": [300.0, 400.0]},
    "An embedding table is cast before the lookup": {
        "f": jax.grad(lambda x: jnp.bfloat16(x)[jnp.ones(2000, int)].sum(dtype=float))
    },
    "Something is rounded on the way forward": {"f": lambda x: jax.lax.round(x).sum()},
    "The loss is computed in half precision": {"x": jnp.bfloat16([40, 37])},
    "Only forward mode fails": {
        "f": lambda x: optax.losses.safe_softmax_cross_entropy(x, jnp.eye(3)[2]),
        "x": [1.0, -inf, 2.0],
    },
    "A query has no key that it may see": leaky_attention(),
    "The sum is added up in a narrow format": {
        "x": jnp.zeros(2048, jnp.bfloat16),
        "f": loss_of(with_running_sum),
    },
    "The batch is a local array": {"batch": [1.0, 2.0]},
    "An unused argument was dropped": {"f": lambda x: 1.0},
    "Attention's scores are too large": {"length": 65_536},
    "The logits are too large": {"x": np.broadcast_to(np.float32(0), (2**14, 2**15))},
    "The result is tiny, and comes out as 0": {"a": [0.0, -20.0]},
    "The gradient is computed as `exp(x - logsumexp(x))`": {"x": [1e8, 1e8]},
    "The replicas have drifted apart": {"replicated_weights": [[1.0, 2.0], [1.0, 2.1]]},
    "The gradient is scaled by the number of devices": {"gradient": [2.0, -4.0]},
    "The devices hold different numbers of real examples": {
        "examples_per_device": [2, 1],
        "loss": np.mean([np.mean([1, 2]), 6]),
        "one_device_loss": np.mean([1, 2, 6]),
    },
}


def prepared(values):
    """The names that a quick test can use, after the page's first block has run."""
    names = {k: jnp.array(v) if isinstance(v, list) else v for k, v in values.items()}
    exec(PREAMBLE, names)
    return names


def fires(test, values):
    names = prepared(values)
    if "trace" in test:
        names["trace"] = jax.make_jaxpr(names["f"])(names["x"])
    return bool(eval(test, names))


def test_every_quick_test_has_an_example():
    assert TESTS.keys() == FAULTS.keys()
    assert len(TESTS) == TEXT.count(": Test:")


@pytest.mark.parametrize("cause", FAULTS)
def test_quick_test_tells_its_fault_from_health(cause):
    fault = FAULTS[cause]() if callable(FAULTS[cause]) else FAULTS[cause]
    assert fires(TESTS[cause], HEALTHY | fault)
    assert not fires(TESTS[cause], HEALTHY)


BATCH, LENGTH, WIDTH, HEADS, LAYERS, VOCABULARY = 4, 16, 32, 2, 3, 384
PAD, IGNORED = 0, -100
POSITIONS = np.float32(np.sin(np.outer(range(LENGTH), 0.7 ** np.arange(WIDTH))))


def attention_mask(tokens):
    """(batch, query, key). A query in the left padding has an empty row."""
    return np.tri(LENGTH, dtype=bool) & (tokens != PAD)[:, None, :]


def rms_norm(h):
    wide = jnp.float32(h)
    return wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)


def attend(scores, mask, v):
    shares = jax.nn.softmax(jnp.float32(scores), where=mask[:, None])
    return jnp.einsum("bhqk,bkhd->bqhd", shares.astype(v.dtype), v)


def transformer(weights, tokens, dtype, wide):
    """The logits, and each layer's scores and values. `wide` keeps both in float32."""
    mask = attention_mask(tokens)
    result = {"preferred_element_type": jnp.float32 if wide else dtype}

    def dense(h, w, **options):
        return jnp.dot(h.astype(dtype), w.astype(dtype), **options)

    @jax.checkpoint
    def layer(h, w):
        qkv = dense(rms_norm(h), w["qkv"]).reshape(*tokens.shape, 3 * HEADS, -1)
        q, k, v = jnp.split(qkv, 3, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, **result) * (1 if wide else 0.25)
        scores = jnp.where(mask[:, None], scores, -inf)
        h += attend(scores, mask, v).reshape(h.shape)
        h += jax.nn.gelu(dense(rms_norm(h), w["dense"]))
        return h, (scores, v)

    h = weights["embedding"][tokens] + POSITIONS
    h, (scores, v) = jax.lax.scan(layer, h.astype(dtype), weights["layers"])
    logits = dense(rms_norm(h), weights["out"], **result)
    if wide:
        logits = (
            8 * logits - 130
        )  # As confident as a trained model, and as low as GPT-2.
    return logits.at[..., PAD].set(-inf), scores, v


def total_loss(logits, labels):
    real = labels != IGNORED
    losses = cross_entropy(jnp.float32(logits), jnp.where(real, labels, 1))
    return losses.sum(where=real)


@cache
def healthy_transformer(dtype, wide):
    """The quick tests' names, for a left-padded batch and careful mixed precision."""
    rng = np.random.default_rng(0)

    def random(*shape):
        return jnp.float32(rng.normal(0, WIDTH**-0.5, shape))

    weights = {
        "embedding": random(VOCABULARY, WIDTH),
        "layers": {
            "qkv": random(LAYERS, WIDTH, 3 * WIDTH),
            "dense": random(LAYERS, WIDTH, WIDTH),
        },
        "out": random(WIDTH, VOCABULARY),
    }
    is_padding = np.arange(LENGTH) < np.array([[0], [0], [3], [9]])
    tokens = np.where(is_padding, PAD, rng.integers(1, VOCABULARY, (BATCH, LENGTH)))
    labels = np.where(is_padding, IGNORED, rng.integers(1, VOCABULARY, tokens.shape))
    count = (~is_padding).sum()
    model = partial(transformer, dtype=dtype, wide=wide)

    @jax.value_and_grad
    def step(weights, tokens, labels):
        return total_loss(model(weights, tokens)[0], labels) / count

    def loss(logits):
        return total_loss(logits, labels) / count

    @partial(jax.pmap, axis_name="i")
    def on_two_devices(logits, labels):
        total = jax.lax.psum(total_loss(logits, labels), "i")
        gradient = jax.grad(total_loss)(jnp.float32(logits), labels)
        return total / count, gradient / count

    traced = jax.jit(step).trace(weights, tokens, labels)
    value, gradients = traced.lower().compile()(weights, tokens, labels)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((value, gradients)))

    logits, scores, v = jax.jit(model)(weights, tokens)
    halves = (x.reshape(2, -1, *x.shape[1:]) for x in (logits, labels))
    losses, gradient = map(np.asarray, on_two_devices(*halves))
    mask = attention_mask(tokens)
    shared = HEALTHY | {
        "trace": traced.jaxpr,
        "a": jnp.float32(logits),
        "b": jnp.ones(VOCABULARY),
        "weights": weights["out"],
        "fill": -inf,
        "mask": mask,
        "attended": attend(scores[-1], mask, v[-1]),
        "heads": HEADS,
        "length": LENGTH,
        "loss_scale": 2.0**15 if dtype == "float16" else 1,
        "loss": losses[0],
        "one_device_loss": loss(logits),
        "gradient": gradient,
        "one_device_gradient": jax.grad(loss)(jnp.float32(logits)),
        "examples_per_device": (~is_padding).reshape(2, -1).sum(-1),
    }
    return {
        "logits": shared
        | {
            "x": logits,
            "f": jax.jit(loss),
            "labels": labels,
            "targets": jax.nn.one_hot(labels, VOCABULARY),
        },
        "scores": shared
        | {
            "x": scores[-1],
            "f": jax.jit(lambda x: jnp.mean(jnp.float32(attend(x, mask, v[-1])) ** 2)),
            "labels": labels[:, None].repeat(HEADS, axis=1),
            "targets": jnp.zeros(scores[-1].shape),
        },
    }


@pytest.mark.parametrize("x", ["logits", "scores"])
@pytest.mark.parametrize(
    ("dtype", "wide"),
    [("float32", True), ("bfloat16", True), ("bfloat16", False), ("float16", False)],
)
def test_no_quick_test_fires_on_a_healthy_transformer(dtype, wide, x):
    names = prepared(healthy_transformer(dtype, wide)[x])
    assert jnp.isneginf(names["x"]).any() and not names["mask"].any(-1).all()
    assert [cause for cause, test in TESTS.items() if eval(test, names)] == []


def test_the_list_at_the_top_leads_to_every_symptom():
    top, *sections = TEXT.split("\n## ")
    headings = [section.partition("\n")[0].lower() for section in sections]
    anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
    assert sorted(re.findall(r"\]\(#(.+?)\)", top)) == sorted(anchors)
