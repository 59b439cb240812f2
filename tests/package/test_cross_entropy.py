"""cross_entropy's labels, masks and errors. Its accuracy is in test_accuracy.py."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from numpy import inf, nan
from numpy.testing import assert_array_equal

from steadyjax import cross_entropy, log_softmax, softmax
from tests.package import oracle
from tests.package.devices import two_devices
from tests.package.oracle import assert_accurate
from tools.helpers.checks import assert_close

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
LABELS = np.array([[0, 3, 1], [2, 2, 0]])
each_form = pytest.mark.parametrize(
    "form",
    [np.int32, lambda i: np.eye(3, dtype=np.float32)[i]],
    ids=["index", "one-hot"],
)


@jax.jit(static_argnames="ignore_index")
def everything(x, labels, where=None, ignore_index=None):
    """The losses, and the gradient of their sum in reverse and in forward mode."""

    def losses(x):
        return cross_entropy(x, labels, where=where, ignore_index=ignore_index)

    gradients = (d(lambda x: losses(x).sum())(x) for d in (jax.jacrev, jax.jacfwd))
    return losses(x), jnp.stack(list(gradients))


def test_matches_optax_on_ordinary_batches():
    want = optax.softmax_cross_entropy_with_integer_labels(X, LABELS)
    assert_close(cross_entropy(X, LABELS), want)
    assert_close(cross_entropy(X, jax.nn.one_hot(LABELS, 4)), want)
    assert_close(jax.vmap(cross_entropy)(X, LABELS), want)


@each_form
@pytest.mark.parametrize(
    ("x", "label"),
    [
        (np.float32([1, -inf, 2]), 2),
        (np.float32([20, 0, 0]), 0),
        (jnp.bfloat16([40, 37, -inf]), 0),
        (jnp.bfloat16([7, 0, -inf]), 0),
        (jnp.float16([60_000, -60_000, 0]), 1),
    ],
    ids=str,
)
def test_hard_inputs(form, x, label):
    loss, gradients = everything(x, form(label))
    assert_accurate(loss, oracle.cross_entropy(x, np.eye(3)[label]))
    exact = oracle.cross_entropy_gradient(x, np.eye(3)[label])
    assert_accurate(gradients.astype(x.dtype), [exact, exact])


@each_form
def test_integer_logits(form):
    x = np.uint8([3, 1, 0])
    assert_accurate(cross_entropy(x, form(1)), oracle.cross_entropy(x, [0, 1, 0]))


@each_form
@pytest.mark.parametrize("junk", [nan, inf, 1e30])
def test_masked_class_affects_nothing(form, junk):
    keep = np.array([True, False, True])
    with jax.debug_nans():
        dirty = everything(np.float32([1, junk, 2]), form(2), keep)
    clean = everything(np.float32([1, -inf, 2]), form(2), np.ones(3, bool))
    for got, want in zip(dirty, clean, strict=True):
        assert np.array_equal(got, want)


@each_form
@pytest.mark.parametrize(
    ("x", "keep"),
    [([1, 2, 3], [1, 0, 1]), ([1, nan, 3], [0, 0, 0]), ([-inf] * 3, [1, 1, 1])],
    ids=["masked label", "all masked", "all -inf"],
)
def test_impossible_label(form, x, keep):
    loss, gradients = everything(np.float32(x), form(1), np.bool_(keep))
    assert loss == inf
    assert_array_equal(gradients, 0)


@each_form
@pytest.mark.parametrize("fault", [nan, inf])
@pytest.mark.parametrize("label", [0, 1, 2])
def test_a_fault_stays_visible_in_its_own_row(form, fault, label):
    x, keep = np.float32([[fault, 0, 0], [1, 2, 3]]), np.bool_([1, 1, 0])
    losses, (reverse, _) = everything(x, form([label, 0]), keep)
    assert np.isnan(losses).tolist() == [True, False]
    assert np.isnan(reverse).any(-1).tolist() == [True, False]


@pytest.mark.parametrize("ignore_index", [-100, 0])
@pytest.mark.parametrize("junk", [nan, inf, -inf])
def test_ignored_example(ignore_index, junk):
    x, labels = np.float32([[junk] * 3, [1, 2, 3]]), np.array([ignore_index, 1])
    with jax.debug_nans():
        losses, gradients = everything(x, labels, np.bool_([0, 1, 1]), ignore_index)
    assert_accurate(losses, [0, oracle.cross_entropy([2, 3], [1, 0])])
    assert_array_equal(gradients[:, 0], 0)


@pytest.mark.parametrize("label", [-100, -1, 128])
@pytest.mark.parametrize("where", [None, np.ones(128, bool)], ids=["all", "masked"])
def test_index_out_of_range(label, where):
    x, labels = np.zeros((2, 128), np.float32), np.array([label, 5])
    with pytest.raises(ValueError, match=f"label {label} is out of range for 128"):
        cross_entropy(x, labels, where=where)
    losses, (reverse, _) = everything(x, labels, where)
    assert np.isnan(losses).tolist() == [True, False]
    assert np.isnan(reverse).any(-1).tolist() == [True, False]


def test_narrow_and_wide_indices_do_not_wrap_round():
    x = np.linspace(0, 3, 300, dtype=np.float32)
    assert cross_entropy(x, np.uint8(156), ignore_index=-100) == cross_entropy(x, 156)
    assert cross_entropy(x, np.int8(1)) == cross_entropy(x, 1)
    with pytest.raises(ValueError, match="out of range"):
        cross_entropy(x[None], np.array([2**32 + 1]))


def test_probability_of_zero_keeps_its_derivative():
    x = np.float32([1, 2, -inf])
    gradient = jax.grad(cross_entropy, 1)(x, np.float32([0, 1, 0]))
    assert_accurate(gradient, [*-oracle.log_softmax(x[:2]), 0])


def test_a_list_of_traced_labels():
    loss = jax.jit(lambda label: cross_entropy(X[0, :1], [label]))(2)
    assert_close(loss, cross_entropy(X[0, :1], [2]))


def test_no_examples():
    assert cross_entropy(X[:0], LABELS[:0]).shape == (0, 3)


@pytest.mark.parametrize(
    "labels", [LABELS, np.float32(np.eye(4)[LABELS])], ids=["index", "one-hot"]
)
@two_devices
def test_sharding_export_and_strict_promotion(labels):
    f = jax.jit(jax.grad(lambda x, y: cross_entropy(x, y, where=X[0, 0] < 9).sum()))
    want = f(X, labels)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(f(X, labels), want)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))):
        assert_close(f(*jax.device_put((X, labels), jax.P("i"))), want)
    specs = jax.export.symbolic_args_specs((X, jnp.asarray(labels)), "batch, ...")
    assert_close(jax.export.export(f)(*specs).call(X, labels), want)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": 1.0, "labels": 0}, ValueError, "last axis"),
        ({"logits": X + 1j}, TypeError, "must be real"),
        ({"labels": LABELS[..., None]}, ValueError, r"must have shape \(2, 3\)"),
        ({"labels": np.float32(LABELS)}, ValueError, "indices must be integers"),
        ({"labels": np.eye(4, dtype=int)[LABELS]}, ValueError, "must be floats"),
        ({"labels": LABELS > 0}, TypeError, "must be integers; got bool"),
        ({"labels": X, "ignore_index": -100}, TypeError, "needs integer labels"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index"),
        ({"where": np.ones(4)}, TypeError, "must be boolean"),
        ({"where": LABELS > 0}, ValueError, "must broadcast to"),
        ({"where": np.ones((5, 1, 1, 4), bool)}, ValueError, "must broadcast to"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        cross_entropy(**{"logits": X, "labels": LABELS} | arguments)


@pytest.mark.parametrize("as_index", [True, False], ids=["index", "probabilities"])
@pytest.mark.parametrize("smoothing", [0.125, 1.0])
def test_label_smoothing_spreads_over_the_possible_classes(as_index, smoothing):
    x = np.float32([1, 5, -2, 3, -inf])
    keep = np.array([True, False, True, True, True])
    label = 2 if as_index else np.float32(np.arange(5) == 2)

    def loss(x):
        return cross_entropy(x, label, where=keep, label_smoothing=smoothing)

    targets = np.array([0, 1 - smoothing, 0]) + smoothing / 3
    log_p = scipy.special.log_softmax(np.float64([1, -2, 3]))
    gradient = np.zeros(5)
    gradient[[0, 2, 3]] = np.exp(log_p) - targets
    assert_close(loss(x), -targets @ log_p)
    assert_close(jax.grad(loss)(x), gradient)


@each_form
@pytest.mark.parametrize("examples", [(1,), (2,), (3,), (1, 3), (3, 3)], ids=str)
def test_a_mask_with_an_entry_for_each_example_is_refused(form, examples):
    x, labels = np.zeros((*examples, 3)), form(np.zeros(examples, int))
    with pytest.raises(ValueError, match="To leave out examples"):
        cross_entropy(x, labels, where=np.ones(examples, bool))


@each_form
def test_as_many_examples_as_classes_can_still_mask_classes(form):
    allowed = np.array([True, True, False])
    losses = cross_entropy(np.zeros((3, 3)), form([0, 1, 0]), where=allowed[None])
    assert_close(losses, np.log([2, 2, 2]))


@pytest.mark.parametrize("smoothing", [-0.1, 10])
def test_traced_smoothing_that_is_out_of_range_gives_nan(smoothing):
    def loss(x, share):
        return cross_entropy(x, 0, label_smoothing=share)

    value, gradient = jax.jit(jax.value_and_grad(loss))(X[0, 0], smoothing)
    assert np.isnan(value) and np.isnan(gradient).all()


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_large_integer_logits_keep_their_differences(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.max - 1000, limits.max - 1001, limits.min, limits.max], dtype)
    keep = np.array([True, True, True, False])
    want = scipy.special.log_softmax(np.float64(x[:3]) - float(x[0]))
    assert_accurate(log_softmax(x, where=keep)[:3], want)
    assert_accurate(softmax(x, where=keep), [*np.exp(want), 0])
    for label in 1, np.float32([0, 1, 0, 0]):
        assert_accurate(cross_entropy(x, label, where=keep), -want[1])


def test_an_ignore_index_beyond_int32_does_not_wrap_round():
    losses = cross_entropy(np.zeros((2, 4)), np.array([2**32, 0]), ignore_index=2**32)
    assert_close(losses, [0, np.log(4)])


@pytest.mark.parametrize("smoothing", [0, 0.1])
@two_devices
def test_classes_sharded_on_an_explicit_mesh(smoothing):
    x = np.float32([[1, 2, 3, 4], [0, -1, 5, 2]])

    @jax.jit
    @jax.value_and_grad
    def step(x):
        return cross_entropy(x, np.array([3, 0]), label_smoothing=smoothing).sum()

    want = step(x)
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Explicit,))):
        got = step(jax.device_put(x, jax.P(None, "i")))
    for own, expected in zip(got, want, strict=True):
        assert_close(own, expected)


@each_form
def test_healthy_input_raises_no_alarm_op_by_op(form):
    with jax.debug_nans(), jax.disable_jit():
        gradient = jax.grad(cross_entropy)(jnp.array([1.0, 2.0, 3.0]), form(1))
    assert np.isfinite(gradient).all()
