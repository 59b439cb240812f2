"""Which bad values count: guards, replacements, masks, markers and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import checkify
from jax.scipy import special, stats
from jax.scipy.linalg import expm
from jax.scipy.sparse.linalg import cg

import steadyjax
from steadyjax import LossScale, find_nan
from tests.package.devices import two_devices
from tests.package.find_nan.marks import text, the_cause

ZEROS, X = jnp.zeros(3), jnp.array([-1.0, 1.0, 2.0])
ALLOWED = np.array([True, True, False])
MISSING = np.float32([[1, np.nan], [2, 3], [4, 5]])


def length(w):
    return jnp.linalg.norm(w)  # guilty


def root(x):
    return jnp.sqrt(x)  # guilty


def scaled_step(loss, w, scale, axis_name=None):
    scale, finite, _, grads = scale.value_and_grad(loss, axis_name=axis_name)(w)
    return jnp.where(finite, w - grads, w), scale


def optimised(optimiser):
    def step(w):
        updates, _ = optimiser.update(jax.grad(length)(w), optimiser.init(w), w)
        return optax.apply_updates(w, updates)

    return step


def cleaning(x):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (jnp.nan_to_num(g),))
    return identity(x)


def on_the_loss_alone(w):
    value, grads = jax.value_and_grad(lambda w: root(w - 1).sum())(w)
    return jnp.where(jnp.isfinite(value), w - grads, w)


def below_a_limit(w):
    value = -jnp.log(w).sum()  # guilty
    return jnp.where(value < 1e3, w + 1, w)


def kept_if_finite(state):
    new = root(state - 1)
    return jnp.where(jnp.isfinite(new).all(), new, state + X)


GUARDS = {
    "LossScale": lambda w: scaled_step(length, w, LossScale.create())[0],
    "apply_if_finite": optimised(optax.apply_if_finite(optax.adam(0.1), 5)),
    "zero_nans": optimised(optax.chain(optax.zero_nans(), optax.sgd(0.1))),
    "MultiSteps": optimised(
        optax.MultiSteps(optax.sgd(0.1), 1, should_skip_update_fn=optax.skip_not_finite)
    ),
    "nan_to_num": lambda w: w - jnp.nan_to_num(jax.grad(length)(w)),
    "a backward rule": jax.grad(lambda w: length(cleaning(w))),
    "the loss alone": on_the_loss_alone,
    "each of many seeds": lambda w: jax.vmap(on_the_loss_alone)(jnp.stack([w, w + 5])),
    "each seed's limit": lambda w: jax.vmap(below_a_limit)(jnp.stack([w, w + 5])),
    "each example's state": lambda w: jax.vmap(kept_if_finite)(jnp.stack([w, w + 5])),
    "each example's branch": lambda w: jax.vmap(
        lambda w: lax.cond(jnp.isnan(root(w - 1).sum()), jnp.abs, jnp.sin, w)
    )(jnp.stack([w, w + 5])),
    "a count": lambda w: jnp.where(jnp.isnan(root(w - 1)).sum() > 0, w, w + 1),
    "a returned flag": lambda w: jnp.isfinite(root(w - 1)).all(),
    "checkify": lambda w: checkify.checkify(
        lambda w: checkify.check(root(w - 1).sum() > 0, "positive")
    )(w),
    "a clipped cast": lambda w: root(w - 1).astype(int).clip(1, 9),
    "cg": lambda w: cg(2 * jnp.eye(3), root(w - 1))[0],
    "searchsorted": lambda w: jnp.searchsorted(X, root(w - 1)),
    "a random key": lambda w: jax.random.fold_in(
        jax.random.key(0), root(w - 1).argmax()
    ),
}


@pytest.mark.parametrize("name", GUARDS)
def test_what_a_guard_hides_is_a_cause(name):
    cause = the_cause(jax.jit(GUARDS[name]), ZEROS)
    assert cause.swallowed_at[0] == __file__
    assert "A few such steps" not in text(find_nan(GUARDS[name])(ZEROS))


@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_that_finds_nothing_is_ok(name):
    assert find_nan(GUARDS[name])(ZEROS + 5).ok


@two_devices
def test_a_skipped_step_on_one_of_two_devices():
    def step(w, x):
        return scaled_step(lambda w: length(w * x), w, LossScale.create(), "i")

    cause = the_cause(jax.pmap(step, "i"), jnp.ones((2, 3)), jnp.stack([X, ZEROS]))
    assert cause.devices == ((1,),)


def steep(w):
    return jax.grad(lambda w: root(w).sum())(w)


def squares(x):
    return (300 * (x + 1)).astype(jnp.float16) ** 2  # guilty


INFINITIES = {
    "a limit on the norm": lambda w: jnp.where(
        jnp.linalg.norm(steep(w)) < 1e4, w + 1, w
    ),
    "a clipped gradient": lambda w: optax.clip(1.0).update(steep(w), None)[0],
    "a gradient's sign": lambda w: w - jnp.sign(steep(w)),
    "a limit on the loss": lambda w: lax.cond(
        squares(w).sum() < 9, jnp.sin, jnp.cos, w
    ),
    "an RMS norm": lambda w: (w + 1) * lax.rsqrt(squares(w).mean()),
    "tied scores": lambda w: squares(w + X + 1).argmax(),
    "a cast to an integer": lambda w: squares(w).astype(int),
    "an index": lambda w: X[jnp.floor(-squares(w)).astype(int) % 3],
    "a cast, clipped on the other side": lambda w: squares(w).astype(int).clip(min=0),
    "a cast that wraps before its clip": lambda w: (squares(w).astype(int) + 1).clip(
        0, 9
    ),
}


@pytest.mark.parametrize("name", INFINITIES)
def test_an_infinity_that_leaves_a_finite_wrong_answer_is_a_cause(name):
    assert np.isfinite(INFINITIES[name](ZEROS)).all()
    assert the_cause(INFINITIES[name], ZEROS).swallowed_at


def test_a_few_scaled_overflows_are_said_to_be_normal():
    def loss(w):
        return (100 * w.astype(jnp.float16)).astype(jnp.float32).sum()  # guilty

    report = find_nan(lambda w: scaled_step(loss, w, LossScale.create()))(X)
    assert not report.ok and "A few such steps are normal" in text(report)
    assert find_nan(lambda w: scaled_step(loss, w, LossScale.create(4.0)))(X).ok


def test_a_nan_in_the_batch_that_skips_the_step_is_a_cause():
    def step(w, batch):
        return scaled_step(lambda w: (batch @ w).sum(), w, LossScale.create())  # guilty

    assert the_cause(step, jnp.ones(2), MISSING).argument == "batch"


def with_safe_slope(x):
    f = jax.custom_vjp(lambda x: abs(x).sum())

    def backward(x, cotangent):
        return (jnp.nan_to_num(cotangent * x / abs(x)),)

    f.defvjp(lambda x: (abs(x).sum(), x), backward)
    return f(x)


def with_safe_tangent(x):
    f = jax.custom_jvp(lambda x: abs(x).sum())
    f.defjvps(lambda tangent, _, x: jnp.nan_to_num(x / abs(x)) @ tangent)
    return f(x)


def where_is_nan(x):
    roots = root(x)
    is_missing = jnp.isnan(roots)
    return jnp.where(is_missing, 0, roots).sum() / (~is_missing).sum()


def empty_rows(x):
    weights = jax.nn.softmax(jnp.where(np.tri(3, k=-1, dtype=bool), x, -jnp.inf))
    return jnp.where(jnp.isnan(weights).any(1, keepdims=True), 0, weights)


REPLACEMENTS = {
    "nan_to_num": lambda x: jnp.nan_to_num(root(x)),
    "an infinity": lambda x: jnp.nan_to_num(1 / (x - 1), posinf=0),
    "nansum": lambda x: jnp.nansum(root(x)),
    "nanmean": lambda x: jnp.nanmean(root(x)),
    "nanstd": lambda x: jnp.nanstd(root(x)),
    "nanmax": lambda x: jnp.nanmax(root(x)),
    "nanargmin": lambda x: jnp.nanargmin(root(x)),
    "nanquantile": lambda x: jnp.nanquantile(root(x), 0.3),
    "fmax": lambda x: jnp.fmax(root(x), 0),
    "where": where_is_nan,
    "one number": lambda x: jnp.where(jnp.isfinite(root(x[0])), root(x[0]), 0),
    "by -inf": lambda x: jnp.where(jnp.isnan(root(x)), -jnp.inf, root(x)).argmax(),
    "whole rows": empty_rows,
    "a backward rule": lambda x: jax.grad(with_safe_slope)(x - 1),
    "a forward rule": lambda x: jax.grad(with_safe_tangent)(x - 1),
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_a_replaced_value_is_listed_and_ok(name):
    report = find_nan(jax.jit(REPLACEMENTS[name]))(X)
    assert report.ok and len(report.replaced) == 1, report


def test_a_replacement_has_both_of_its_lines():
    (replaced,) = find_nan(where_is_nan)(X).replaced
    assert replaced.source.endswith("# guilty")
    assert replaced.swallowed_at == (__file__, where_is_nan.__code__.co_firstlineno + 3)
    assert "jnp.where(is_missing, 0, roots)" in text(replaced)


def masked_loss(w, data):
    is_known = ~jnp.isnan(data)
    errors = w - jnp.where(is_known, data, 0)
    return jnp.where(is_known, errors**2, 0).sum() / is_known.sum()


def filtered(data):
    def update(state, seen):
        is_missing = jnp.isnan(seen).any()
        return lax.cond(is_missing, lambda: state, lambda: (state + seen) / 2), None

    return lax.scan(update, jnp.zeros(2), data)[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda data: jax.grad(masked_loss)(jnp.ones(2), data),
        lambda data: jnp.where(jnp.isnan(data - 1).any(1)[:, None], 0, data - 1),
        lambda data: jnp.where(jnp.isnan(data), jnp.nanmean(data, 0), data),
        filtered,
    ],
)
def test_missing_data_is_ok(f):
    report = find_nan(f)(MISSING)
    assert report.ok and report.replaced[0].argument == "data", report


def plateau(w):
    optimiser = optax.contrib.reduce_on_plateau(accumulation_size=5)
    return optimiser.update(w, optimiser.init(w), w, value=w @ w)


def lbfgs(w):
    def loss(w):
        return (w**4).sum() + jnp.sin(5 * w).sum()

    optimiser = optax.lbfgs()
    value, grad = jax.value_and_grad(loss)(w)
    state = optimiser.init(w)
    return optimiser.update(grad, state, w, value=value, grad=grad, value_fn=loss)


def masked(x):
    return jnp.where(ALLOWED, x, -jnp.inf)


UNMENTIONED = {
    "log_softmax": lambda x: steadyjax.log_softmax(x, where=ALLOWED),
    "JAX's log_softmax": lambda x: jax.nn.log_softmax(masked(x) / 0.7),
    "an empty row": lambda x: steadyjax.softmax(x, where=np.zeros(3, bool)),
    "reduce_on_plateau": plateau,
    "L-BFGS": lbfgs,
    "logaddexp": lambda x: jnp.logaddexp(masked(x), masked(x)),
    "logs of 0": lambda x: jnp.exp(jnp.logaddexp(jnp.log(0 * x), jnp.log(0 * x))),
    "nearest of some": lambda x: -lax.top_k(-jnp.where(ALLOWED, x, jnp.inf), 3)[0],
    "a sample": lambda x: jax.random.categorical(jax.random.key(0), masked(x)),
    "gamma": lambda x: jax.random.gamma(jax.random.key(0), abs(x) / 9, (99, 3)),
    "binomial": lambda x: jax.random.binomial(jax.random.key(0), 9 * abs(x), 0.5),
    "poisson": lambda x: jax.random.poisson(jax.random.key(0), 9 * x + 9, (99, 3)),
    "entr": lambda x: jax.scipy.special.entr(x + 1),
    "a sigmoid by hand": lambda x: 1 / (1 + jnp.exp(200 * x)),
    "a harmonic mean": lambda x: 3 / (1 / (x + 1)).sum(),
    "an accepted move": lambda x: jnp.where(jnp.exp(200 * x.sum()) > 0.5, x, -x),
    "a rejected move": lambda x: jnp.where(jnp.log(x + 1).sum() > -1, x, -x),
    "two finite masks": lambda x: (x + 2 * jnp.where(ALLOWED, 0, -3e38)).argmax(),
    "a masked accuracy": lambda x: ((root(x)[:, None] > 1) * (x > 0)[:, None]).sum(),
    "a masked lookup": lambda x: X[root(x).astype(int)][1:],
    "a given infinity, cast": lambda x: masked(x).astype(int),
    "clipped, then cast": lambda x: squares(x).clip(0, 9).astype(int),
    "cast, then clipped": lambda x: (x * squares(x + 1)).astype(int).clip(-9, 9),
    "a masked cast": lambda x: jnp.where(x < 0, squares(x).astype(int), 0),
    "one true answer": lambda x: (root(x) > 1).any(),
}


@pytest.mark.parametrize("name", UNMENTIONED)
def test_a_mask_or_a_routine_nan_is_ok_and_not_mentioned(name):
    report = find_nan(jax.jit(UNMENTIONED[name]))(X)
    assert report.ok and not (report.replaced or report.notes or report.spoiled), report


@pytest.mark.parametrize(
    "use", [jnp.sum, jnp.square, lambda x: x @ x, lambda x: jnp.exp(abs(x))]
)
def test_a_given_infinity_counts_once_it_is_used(use):
    assert not find_nan(lambda x: (x, use(x)))(masked(X)).ok


def test_a_nan_is_not_excused_by_the_best_so_far_that_it_meets():
    def step(best, x):
        loss = root(x).sum()
        return jnp.where(loss < best, loss, best)

    the_cause(step, jnp.float32(jnp.inf), X)


def test_a_function_that_gives_up_is_named_with_its_test():
    def f(matrix):
        return expm(-1e6 * matrix).sum(0)  # guilty

    words = text(the_cause(f, jnp.eye(3) + 1))
    assert "expm gave up" in words and "n_squarings > max_squarings" in words
    assert ", 16) = True" in words


@pytest.mark.parametrize("f", [special.ndtri, special.logit, stats.expon.logpdf])
def test_an_infinity_that_jax_returns_at_an_edge_is_no_mask(f):
    assert not find_nan(f)(
        jnp.array([-1.0 if f is stats.expon.logpdf else 0.0, 0.5])
    ).ok


def test_an_operand_that_was_already_huge_is_traced_to_its_line():
    def sample(log_std, noise):
        std = jnp.exp(log_std)
        scaled = std[:, None] * 1.5
        return scaled * noise  # guilty

    words = text(the_cause(sample, jnp.array([0.0, 88.0]), jnp.float32(2.1)))
    assert "already huge exp(88) gave" in words and "std = jnp.exp(log_std)" in words
    assert "already huge" not in text(the_cause(root, X))


def checked(x, is_bad):
    def fail(x):
        raise ValueError("<b>out of range</b>")

    return lax.cond(is_bad, lambda: jax.pure_callback(fail, x, x), lambda: x)


def test_an_error_at_run_time_comes_with_the_nan_behind_it(capfd):
    report = find_nan(jax.jit(lambda x: checked(x, ~(root(x).sum() < 9))))(X)
    assert report.causes[0].source.endswith("# guilty") and report.error
    assert "ValueError: <b>out of range</b>" in text(report)
    assert capfd.readouterr().err == ""


def by_checkify(value):
    checkify.checkify(lambda: checkify.check(value < 9, "too large"))()[0].throw()


def by_callback(value):
    jax.debug.callback(lambda number: int(number), value)


@pytest.mark.parametrize("check", [by_checkify, by_callback])
def test_a_check_with_no_result_that_raises(check):
    def step(x):
        check(root(x).sum())
        return x + 1

    the_cause(step, X)
    assert find_nan(step)(X + 1).ok


def test_an_error_with_no_nan_behind_it_is_not_ok():
    report = find_nan(jax.jit(lambda x: checked(x, x[0] < 0)))(X)
    assert not report.ok and report.causes == () and "out of range" in text(report)


def test_a_function_that_cannot_be_replayed_is_not_ok():
    def f(x):
        ref = jax.new_ref(root(x))
        return ref[...].argmax()

    report = find_nan(jax.jit(f))(X)
    assert not report.ok and "can't be replayed" in text(report)
