"""Each cure is printed for its fault, and whoever follows it gets right numbers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from jax.scipy.linalg import expm

from steadyjax import find_nan
from steadyjax._find.nan import cures
from steadyjax._find.report.cure import Cure
from tests.package.find_nan.cure_cases import CASES
from tests.package.find_nan.marks import text

pytestmark = pytest.mark.usefixtures("full_float32")
CURES = {name: cure for name, cure in vars(cures).items() if isinstance(cure, Cure)}


def weighted_sum(y):
    """Unequal weights, since the plain sum of a softmax has a gradient of 0."""
    return (y.ravel() * (1 + np.arange(y.size, dtype=np.float32) % 3)).sum()


def with_gradient(f):
    def both(x):
        def loss(x):
            y = f(x)
            return weighted_sum(y), y

        return jax.grad(loss, has_aux=True)(x)

    return jax.jit(both)


def central_differences(f, x):
    slopes = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[index] = np.fmax(1e-7, 1e-8 * abs(x[index]))
        rise = np.asarray(f(x + step)) - np.asarray(f(x - step))
        slopes[index] = weighted_sum(rise) / (2 * step[index])
    return slopes


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(case, dtype, id=f"{case.faulty.__name__}-{dtype}")
        for case in CASES
        for dtype in case.dtypes
    ],
)
def test_the_cure_is_printed_and_works(case, dtype):
    x = jnp.asarray(np.asarray(case.x, np.float32), dtype)
    cause = find_nan(with_gradient(case.faulty))(x).causes[0]
    assert cause.source.endswith("# guilty"), cause
    assert case.cure.advice in text(cause) and case.follows in case.cure.advice

    gradient, value = with_gradient(case.cured)(x)
    wide = np.asarray(x, np.float64)
    # 1e-5 allows for an epsilon of 1e-6, and for the error of the differences.
    tolerance = max(1e-5, 4 * float(jnp.finfo(dtype).eps), case.bias)
    for actual, expected in [
        (value, case.exact(wide)),
        (gradient, central_differences(case.exact, wide)),
    ]:
        assert np.isfinite(expected).all()
        actual = np.asarray(actual, np.float64)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def test_more_squarings_in_float64_cure_a_stiff_matrix():
    def decay(rates, **options):
        return jnp.diag(expm(-jnp.diag(rates), **options))

    rates = np.array([1e6, 1.0])
    assert cures.SQUARINGS.advice in text(find_nan(decay)(rates))
    with jax.enable_x64():
        gradient, value = with_gradient(lambda x: decay(x, max_squarings=32))(rates)
    np.testing.assert_allclose(value, np.exp(-rates), rtol=1e-9)
    np.testing.assert_allclose(gradient, -np.exp(-rates) * [1, 2], rtol=1e-9)


# That one has its test above, and the padding's is in tests/frameworks/test_diffrax.py.
@pytest.mark.parametrize("name", sorted(CURES.keys() - {"SQUARINGS", "PADDING"}))
def test_each_cure_and_each_of_its_alternatives_has_a_case(name):
    assert any(case.cure is CURES[name] for case in CASES)
    for sentence in re.split(r"(?<=\.) (?=[A-Z])", CURES[name].advice):
        if sentence.startswith(("If ", "Otherwise ")):
            followed = [case.follows for case in CASES]
            assert any(words in sentence for words in followed), sentence


def test_the_advice_about_jaxs_logsumexp_is_true():
    slope = jax.grad(lambda w: jax.nn.logsumexp(jnp.zeros(2), b=w))(jnp.float32([1, 0]))
    assert slope[1] == 0  # It should be 1.


def angle(x):
    return jnp.angle(lax.complex(x, x))


def eigenvectors(a):
    _, vectors = lax.linalg.eig(
        a, compute_left_eigenvectors=False, enable_eigvec_derivs=True
    )
    return vectors.real


# Other ways to the same faults: a function, where it fails, and its cure.
KIN = [
    (lax.sqrt, 0, cures.ROOT),
    (jnp.cbrt, 0, cures.ROOT),
    (lax.acos, 1, cures.ARC),
    (jnp.arcsin, 1.5, cures.ARC),
    (jnp.arccosh, 0.5, cures.ARCCOSH),
    (jnp.arctanh, 1.5, cures.INVERSE),
    (lambda x: special.ndtri(x).sum(), [0, 0.5], cures.INVERSE),
    (angle, 0, cures.ANGLE),
    (lambda x: lax.atan2(x, x), 0, cures.ANGLE),
    (jnp.log10, 0, cures.LOG_OF_ZERO),
    (jnp.log1p, -1, cures.LOG_OF_ZERO),
    (jnp.log2, -1, cures.LOG_OF_NEGATIVE),
    (lambda x: jax.nn.logsumexp(x, b=-x), [1, 2], cures.LOG_OF_NEGATIVE),
    (lax.lgamma, -1, cures.GAMMA),
    (lax.digamma, 0, cures.GAMMA),
    (special.gamma, 0, cures.GAMMA),
    (lambda x: lax.igamma(x, 1.0), -1, cures.DOMAIN),
    (lambda x: x**x, -2, cures.NEGATIVE_BASE),
    (lambda x: x**-1, 0, cures.DIVISION),
    (lambda x: x**-0.5, 0, cures.DIVISION),
    (lambda x: 1 % x, 0, cures.DIVISION),
    (lambda x: x.var(ddof=1), [1], cures.EMPTY_MEAN),
    (lambda x: jnp.average(x, weights=0 * x), [1, 2], cures.EMPTY_MEAN),
    (
        lambda x: x.max(1, where=x > 2, initial=-jnp.inf).sum(),
        [[1], [3]],
        cures.EMPTY_MAX,
    ),
    (jnp.exp2, 200, cures.LATE_CLIP),
    (jnp.sinh, 100, cures.HYPERBOLIC),
    (lambda x: 2**x, 200, cures.OVERFLOW),
    (lambda x: x @ x, [1e20, 1], cures.OVERFLOW),
    (jnp.cumprod, [1e20, 1e20], cures.OVERFLOW),
    (lambda a: jnp.linalg.solve(a, a[0] + 1), np.ones((2, 2)), cures.SINGULAR),
    (lambda a: jnp.linalg.slogdet(a)[1], np.ones((3, 3)), cures.SINGULAR),
    (lambda a: jnp.linalg.qr(a)[0], [[1, 0], [2, 0]], cures.SINGULAR),
    (eigenvectors, np.eye(2), cures.EQUAL_VALUES),
]
if jax.__version_info__ >= (0, 12, 2):
    KIN += [
        (lambda x: jnp.hypot(x, x), 0, cures.ROOT),
        (lax.log2p1, -1, cures.LOG_OF_ZERO),
        (lax.exp2m1, 200, cures.EXP),
        (lax.acospi, 1, cures.ARC),
        (lax.tanpi, 0.5, cures.DOMAIN),
        (lambda x: lax.atan2pi(x, x), 0, cures.ANGLE),
    ]


@pytest.mark.parametrize(("f", "x", "cure"), KIN)
def test_a_related_fault_gets_the_same_cure(f, x, cure):
    report = find_nan(with_gradient(f))(jnp.array(x, float))
    assert cure.advice in text(report.causes[0])
