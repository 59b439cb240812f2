"""linear_cross_entropy, against the plain formula in float64."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from jax.sharding import AxisType
from numpy import inf, nan

from steadyjax import cross_entropy, linear_cross_entropy
from tests.package import oracle
from tests.package.devices import two_devices
from tools.helpers.checks import assert_close

pytestmark = pytest.mark.usefixtures("full_float32")

RNG = np.random.default_rng(0)
H, W = np.float32(RNG.normal(size=(2, 5, 3))), np.float32(RNG.normal(size=(3, 11)))
LABELS = RNG.integers(11, size=(2, 5))


def reference(h, w, labels):
    """The mean loss over labels that are not negative, and its two gradients."""
    h, w, counted = np.float64(h), np.float64(w), labels >= 0
    log_p = scipy.special.log_softmax(h @ w, -1)
    one_hot = labels[..., None] == np.arange(w.shape[1])
    d_logits = counted[..., None] * (np.exp(log_p) - one_hot) / counted.sum()
    d_w = h.reshape(-1, len(w)).T @ d_logits.reshape(-1, w.shape[1])
    return -log_p[one_hot].mean(), d_logits @ w.T, d_w


@jax.jit(static_argnames=("ignore_index", "chunk_size", "reduction", "softcap"))
def ours(h, w, labels, **options):
    f = partial(linear_cross_entropy, labels=labels, **options)
    loss, backward = jax.vjp(f, h, w)
    return loss, *(-g / 2 for g in backward(jnp.full_like(loss, -2)))


def assert_all_close(got, want, roundoffs=16):
    for ours, exact in zip(got, want, strict=True):
        assert_close(ours, exact, roundoffs)


@pytest.mark.parametrize("chunk_size", [1, 3, 5, 128])
def test_chunk_sizes(chunk_size):
    want = reference(H, W, LABELS)
    assert_all_close(ours(H, W, LABELS, chunk_size=chunk_size), want)
    assert_close(linear_cross_entropy(H, W, LABELS, chunk_size=chunk_size), want[0])


def test_one_example_and_vmap():
    got = jax.vmap(ours, (0, None, 0))(H[0], W, LABELS[0])
    want = [reference(h, W, label) for h, label in zip(H[0], LABELS[0], strict=True)]
    assert_all_close(got, [np.stack(parts) for parts in zip(*want, strict=True)])


@pytest.mark.parametrize("junk", [nan, inf])
def test_ignored_examples(junk):
    labels = np.where(np.arange(5) < 3, -100, LABELS)
    with jax.debug_nans():
        dirty = np.where(labels[..., None] < 0, junk, H)
        got = ours(dirty, W, labels, ignore_index=-100, chunk_size=3)
    assert_all_close(got, reference(H, W, labels))


@pytest.mark.parametrize("rows", [0, 2], ids=["no examples", "all ignored"])
def test_nothing_counts(rows):
    got = ours(H[:rows], W, np.full((rows, 5), -100), ignore_index=-100, chunk_size=3)
    assert [x.shape for x in got] == [(), (rows, 5, 3), W.shape]
    assert not any(x.any() for x in got)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_as_accurate_as_full_logits(dtype):
    rng = np.random.default_rng(0)
    h = rng.normal(size=(512, 64)).astype(dtype)
    w = rng.normal(0, 0.3, (64, 3001)).astype(dtype)
    labels = rng.integers(3001, size=512)
    loss, *grads = ours(h, w, labels)
    exact_loss, *exact_grads = reference(h, w, labels)
    assert [x.dtype for x in (loss, *grads)] == [np.float32, dtype, dtype]
    assert_close(loss, exact_loss, 32)

    def full(h, w):
        logits = (h @ w).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    peers = jax.grad(full, (0, 1))(h, w)
    for own, peer, want in zip(grads, peers, exact_grads, strict=True):
        own_error, peer_error = (
            np.linalg.norm(np.float64(x) - want) for x in (own, peer)
        )
        assert own_error <= peer_error


def plain(h, w, bias, z_loss, label_smoothing, softcap, labels):
    logits = h @ w + bias
    if softcap:
        logits = softcap * jnp.tanh(logits / softcap)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 11), label_smoothing)
    losses = optax.softmax_cross_entropy(logits, targets)
    return jnp.where(labels < 0, 0, losses + z_loss * jax.nn.logsumexp(logits, -1) ** 2)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("chunk_size", [128, 3])
def test_every_option_and_its_gradient(chunk_size, softcap):
    labels = np.where(np.arange(5) == 1, -100, LABELS)
    primals = (
        H,
        W,
        np.linspace(-1, 1, 11, dtype="f4"),
        np.float32(0.25),
        np.float32(0.125),
    )
    cotangent = np.linspace(-1, 2, 10, dtype="f4").reshape(2, 5)

    def tiled(h, w, bias, z_loss, label_smoothing):
        return linear_cross_entropy(
            h,
            w,
            labels,
            bias=bias,
            softcap=softcap,
            z_loss=z_loss,
            label_smoothing=label_smoothing,
            ignore_index=-100,
            reduction="none",
            chunk_size=chunk_size,
        )

    losses, backward = jax.vjp(tiled, *primals)
    got = losses, *backward(cotangent)
    with jax.enable_x64(True):
        exact = partial(plain, softcap=softcap, labels=labels)
        losses, backward = jax.vjp(exact, *map(np.float64, primals))
        want = jax.device_get((losses, *backward(np.float64(cotangent))))
    assert_all_close(got, want)


def test_sums_over_uneven_microbatches_give_the_whole_mean():
    labels = LABELS.copy()
    labels[0, 1:] = -100
    parts = [
        ours(h, W, y, ignore_index=-100, reduction="sum")
        for h, y in zip(H, labels, strict=True)
    ]
    loss, _, d_w = reference(H, W, labels)
    assert_close(sum(part[0] for part in parts) / 6, loss, 16)
    assert_close(sum(part[2] for part in parts) / 6, d_w, 16)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("through", ["weights", "bias"])
def test_a_class_that_is_ruled_out(through, softcap):
    h = abs(H)
    labels = np.where(np.arange(5) == 1, -100, LABELS)
    w = np.pad(W, [(0, 0), (0, 1)], constant_values=-inf if through == "weights" else 1)
    bias = np.float32([0] * 11 + [-inf if through == "bias" else 0])
    options = {"ignore_index": -100, "chunk_size": 4, "label_smoothing": 0.1}
    options["softcap"] = softcap
    with jax.debug_nans():
        loss, d_h, d_w = ours(h, w, labels, bias=bias, **options)
    assert_all_close((loss, d_h, d_w[:, :11]), ours(h, W, labels, **options))
    assert not d_w[:, 11].any()


@pytest.mark.parametrize(
    "x", [[-inf, 1, 2], [-inf] * 3, [1, inf, 2], [inf, 1, 2], [1, nan, 2]], ids=str
)
def test_special_logits_are_treated_as_cross_entropy_treats_them(x):
    def tiled(bias):
        return linear_cross_entropy(np.zeros(1), np.zeros((1, 3)), 0, bias=bias)

    got = jax.value_and_grad(tiled)(np.float32(x))
    want = jax.value_and_grad(cross_entropy)(np.float32(x), 0)
    for own, expected in zip(got, want, strict=True):
        np.testing.assert_allclose(own, expected, rtol=8 * 2**-24)


@pytest.mark.parametrize("smoothing", [0.0, 0.125])
def test_traced_smoothing_on_classes_padded_with_the_lowest_float(smoothing):
    x = np.float32([1, 2, *[np.finfo(np.float32).min] * 2])

    @jax.jit
    def both(share):
        h, w = np.zeros(1), np.zeros((1, 4))
        tiled = linear_cross_entropy(h, w, 0, bias=x, label_smoothing=share)
        return tiled, cross_entropy(x, 0, label_smoothing=share)

    losses = -scipy.special.log_softmax(np.float64(x))
    exact = (1 - smoothing) * losses[0] + smoothing * losses.mean()
    assert_all_close(both(smoothing), [exact, exact])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    "weights",
    [jax.P(), jax.P("i"), jax.P(None, "i")],
    ids=["whole", "features", "classes"],
)
@two_devices
def test_on_a_mesh(kind, weights):
    h = np.pad(H, [(0, 0), (0, 0), (0, 1)])
    w = np.pad(W, [(0, 1), (0, 1)])
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,))):
        inputs = jax.device_put((h, w, LABELS), (jax.P("i"), weights, jax.P("i")))
        got = ours(*inputs, chunk_size=4)
    assert_all_close(got, reference(h, w, LABELS))


def test_confident_prediction():
    x = np.float32([20, 0])
    loss, d_h, _ = ours(x, np.eye(2, dtype=np.float32), 0)
    oracle.assert_accurate(loss, oracle.cross_entropy(x, [1, 0]))
    oracle.assert_accurate(d_h, oracle.cross_entropy_gradient(x, [1, 0]))


def test_faults_stay_visible():
    labels = np.where(LABELS[0, 0] == LABELS, -100, LABELS)
    with pytest.raises(ValueError, match="label -100 is out of range for 11"):
        linear_cross_entropy(H, W, labels)
    for arguments in [(H, W, labels), (np.where(H.max() == H, inf, H), W, LABELS)]:
        assert all(np.isnan(x).any() for x in ours(*arguments, chunk_size=3))


@two_devices
def test_under_shard_map_and_strict_promotion():
    def mean_over_devices(h, w, labels):
        return jax.lax.pmean(linear_cross_entropy(h, w, labels, chunk_size=3), "i")

    step = jax.shard_map(
        jax.value_and_grad(mean_over_devices, (0, 1)),
        mesh=jax.sharding.Mesh(jax.devices()[:2], "i"),
        in_specs=(jax.P("i"), jax.P(), jax.P("i")),
        out_specs=(jax.P(), (jax.P("i"), jax.P())),
    )
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        loss, grads = jax.jit(step)(H, W, LABELS)
    assert_all_close((loss, *grads), reference(H, W, LABELS))


def test_the_full_logits_are_never_formed():
    h, w = np.zeros((1000, 3), np.float32), np.zeros((3, 777), np.float32)
    text = ours.lower(h, w, np.zeros(1000, int), chunk_size=100).as_text()
    widths = {int(width) for width in re.findall(r"<1000x(\d+)x", text)}
    assert 50 * 777 < 1000 * max(widths) <= 100 * 777


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": W.T}, ValueError, r"\(features, classes\)"),
        ({"weights": W[0]}, ValueError, r"\(features, classes\)"),
        ({"hidden": H + 1j}, TypeError, "hidden must be real"),
        ({"labels": LABELS[0]}, ValueError, r"must have shape \(2, 5\)"),
        ({"labels": np.float32(LABELS)}, TypeError, "must be integers"),
        ({"bias": W}, ValueError, r"`bias` must have shape \(11,\)"),
        ({"reduction": "average"}, ValueError, "`reduction`"),
        ({"softcap": 0}, ValueError, "`softcap`"),
        ({"z_loss": None}, ValueError, "`z_loss` must be a scalar"),
        ({"z_loss": -1}, ValueError, "`z_loss`"),
        ({"label_smoothing": 1.5}, ValueError, "`label_smoothing`"),
        ({"label_smoothing": np.ones(2)}, ValueError, "must be a scalar"),
        ({"chunk_size": 0}, ValueError, "`chunk_size`"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(
            **{"hidden": H, "weights": W, "labels": LABELS} | arguments
        )
