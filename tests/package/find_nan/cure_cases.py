"""Faulty programs, each with what a reader would write after reading its cure.

A program maps an array to an array. `exact` is what its author meant, in NumPy or SciPy
and float64, and where it can be, by another formula.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.linalg
from jax import lax, nn
from jax.scipy import special, stats
from scipy import special as sp
from scipy import stats as st

import steadyjax
from steadyjax._find.nan import cures
from steadyjax._find.report.cure import Cure

F32 = jnp.float32
FULL = ("float32",)
HALF = ("float16",)
EACH = ("float32", "bfloat16", "float16")


class Case(NamedTuple):
    faulty: Callable
    cure: Cure
    follows: str  # The words that the reader acts on.
    x: Any
    cured: Callable
    exact: Callable
    dtypes: tuple[str, ...] = FULL
    bias: float = 0  # How far the cure itself may move a value or a slope.


CASES = []


def case(*args, **kwargs):
    def register(faulty):
        CASES.append(Case(faulty, *args, **kwargs))
        return faulty

    return register


# Values that were given.

KEEP = np.array([True, False, True])


@case(
    cures.BAD_ARGUMENT,
    "replace it before any arithmetic",
    x=[1, np.nan, 3],
    cured=lambda x: jnp.where(jnp.isnan(x), 0, x) ** 2,
    exact=lambda x: np.nan_to_num(x) ** 2,
)
def missing_argument(x):
    return x**2  # guilty


READINGS = np.float32([2, np.nan, 3])


@case(
    cures.MISSING_DATA,
    "replace it with 0 before any arithmetic",
    x=[1, 2, 3],
    cured=lambda x: jnp.where(KEEP, x * jnp.where(KEEP, READINGS, 0), 0),
    exact=lambda x: x * [2, 0, 3],
)
def missing_readings(x):
    products = x * READINGS  # guilty
    return jnp.where(KEEP, products, 0)


PADDED = np.array([KEEP, [False] * 3])


@case(
    cures.EMPTY_ROW,
    "steadyjax.softmax(x, where=mask)",
    x=[[1, 2, 3], [4, 5, 6]],
    cured=lambda x: steadyjax.softmax(x, where=PADDED),
    exact=lambda x: PADDED * sp.expit((x[0, 0] - x[0, 2]) * np.array([1, 0, -1])),
    dtypes=EACH,
)
def padded_row(x):
    scores = jnp.where(PADDED, x, -jnp.inf)
    return nn.softmax(scores)  # guilty


def top_p_with_the_best(x):
    keep = jnp.cumsum(nn.softmax(x, -1), -1) < 0.7
    return nn.softmax(jnp.where(keep.at[:, 0].set(True), x, -jnp.inf))


@case(
    cures.EMPTY_ROW,
    "always keep the best entry",
    x=[[9, 1, 0], [0.25, 0.125, 0.125], [0, 0, 0]],
    cured=top_p_with_the_best,
    exact=lambda x: np.array(
        [[1, 0, 0], [*sp.softmax(x[1, :2]), 0], [*sp.softmax(x[2, :2]), 0]]
    ),
    dtypes=EACH,
)
def top_p(x):
    keep = jnp.cumsum(nn.softmax(x, -1), -1) < 0.7
    return nn.softmax(jnp.where(keep, x, -jnp.inf))  # guilty


def masked_logs(x, fill=-jnp.inf):
    return nn.log_softmax(jnp.where(KEEP, x, fill))


def entropy_terms(x):
    logs = masked_logs(x)
    w = jnp.exp(logs)
    return -w * jnp.where((w == 0) & jnp.isinf(logs), 0, logs)


@case(
    cures.ZERO_TIMES_INFINITY,
    "w * jnp.where((w == 0) & jnp.isinf(x), 0, x)",
    x=[1, 2, 3],
    cured=lambda x: entropy_terms(x).sum(),
    exact=lambda x: st.entropy(sp.softmax(x[KEEP])),
)
def entropy_of_masked_actions(x):
    logs = masked_logs(x)
    return -(jnp.exp(logs) * logs).sum()  # guilty


def divergence(p, q):
    return (jnp.exp(p) * (p - q)).sum()


@case(
    cures.INFINITY,
    "-1e30 in float32",
    x=[1, 2, 3],
    cured=lambda x: divergence(*(masked_logs(F32(y), -1e30) for y in (x, 2 * x))),
    exact=lambda x: st.entropy(sp.softmax(x[KEEP]), sp.softmax(2 * x[KEEP])),
    dtypes=EACH,
)
def divergence_of_masked_actions(x):
    p, q = masked_logs(x), masked_logs(2 * x)
    gaps = p - q  # guilty
    return (jnp.exp(p) * gaps).sum()


def forward_algorithm(x, log_zero):
    alpha = jnp.array([0, log_zero, log_zero]) + x[0]
    for row in x[1:]:
        moved = jnp.append(log_zero, alpha[:-1])
        alpha = nn.logsumexp(jnp.stack([alpha, moved]), 0) + row  # guilty
    return alpha[-1]


@case(
    cures.INFINITY,
    "-1e30 in float32",
    x=np.arange(9).reshape(3, 3) / 4,
    cured=lambda x: forward_algorithm(x, -1e30),
    exact=np.trace,
)
def unreachable_states(x):
    return forward_algorithm(x, -jnp.inf)


BOUNDS = np.float32([2, np.inf, 3])


@case(
    cures.INFINITY,
    "replace it with jnp.where before this step",
    x=[1, 2, 3],
    cured=lambda x: jnp.where(KEEP, nn.sigmoid(x) * jnp.where(KEEP, BOUNDS, 1), x),
    exact=lambda x: np.array([2 * sp.expit(x[0]), x[1], 3 * sp.expit(x[2])]),
)
def no_upper_bound(x):
    bounded = nn.sigmoid(x) * BOUNDS  # guilty
    return jnp.where(KEEP, bounded, x)


GROUPS = np.array([0, 0, 2])


@case(
    cures.EMPTY_MAX,
    "jnp.where(count > 0, largest, 0)",
    x=[1, 2, 3],
    cured=lambda x: (
        KEEP * jnp.where(np.bincount(GROUPS) > 0, jax.ops.segment_max(x, GROUPS, 3), 0)
    ),
    exact=lambda x: np.array([x[1], 0, x[2]]),
)
def node_without_neighbours(x):
    pooled = jax.ops.segment_max(x, GROUPS, 3)
    return KEEP * pooled  # guilty


LABELS = np.array([2, -100, 0])


@case(
    cures.OUT_OF_RANGE,
    "replace it with 0 first, and mask the result",
    x=[1, 2, 3],
    cured=lambda x: jnp.where(KEEP, jnp.take(x, jnp.where(KEEP, LABELS, 0)), 0) ** 2,
    exact=lambda x: np.array([x[2], 0, x[0]]) ** 2,
)
def padding_label(x):
    return jnp.take(x, LABELS) ** 2  # guilty


@case(
    cures.OUT_OF_RANGE,
    "make the table larger",
    x=[1, 2, 3],
    cured=lambda x: jnp.take(x, GROUPS),
    exact=lambda x: x[GROUPS],
)
def small_table(x):
    table = x[:2]
    return jnp.take(table, GROUPS)  # guilty


# Roots and powers.


def root_with_two_wheres(s):
    return jnp.where(s == 0, 0, jnp.sqrt(jnp.where(s == 0, 1, s)))


@case(
    cures.ROOT,
    "two jnp.where",
    x=[[0, 0], [3, 4]],
    cured=lambda x: root_with_two_wheres((x * x).sum(-1)),
    exact=lambda x: np.hypot(*x.T),
    dtypes=EACH,
)
def length_of_zeros(x):
    return jnp.linalg.norm(x, axis=-1)  # guilty


@case(
    cures.ROOT,
    "jnp.sqrt(s + 1e-12)",
    x=[[1, 1], [1, 4]],
    cured=lambda x: jnp.sqrt(x.var(-1) + 1e-12),
    exact=lambda x: abs(x[:, 0] - x[:, 1]) / 2,
    dtypes=("float32", "bfloat16"),
)
def constant_feature(x):
    return x.std(-1)  # guilty


@case(
    cures.HALF_EPSILON,
    "do this in float32",
    x=[[1, 1], [1, 4]],
    cured=lambda x: jnp.sqrt(F32(x).var(-1) + 1e-12),
    exact=lambda x: abs(x[:, 0] - x[:, 1]) / 2,
    dtypes=HALF,
)
def epsilon_rounded_away(x):
    return jnp.sqrt(x.var(-1) + 1e-12)  # guilty


def rms_norm(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


@case(
    cures.RECIPROCAL_ROOT,
    "lax.rsqrt(s + 1e-6)",
    x=[[0, 0], [3, 4]],
    cured=lambda x: rms_norm(F32(x) if x.dtype == "float16" else x),
    exact=lambda x: x / np.hypot(np.hypot(*x.T) / 2**0.5, 1e-3)[:, None],
    dtypes=EACH,
)
def rms_norm_of_padding(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True))  # guilty


@case(
    cures.RECIPROCAL_ROOT,
    "lax.rsqrt(s + 1e-6)",
    x=[[1e-15, 0], [3, 4]],
    cured=rms_norm,
    exact=lambda x: x / np.hypot(np.hypot(*x.T) / 2**0.5, 1e-3)[:, None],
)
def rms_norm_with_a_tiny_epsilon(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-30)  # guilty


@case(
    cures.NEGATIVE,
    "subtract the mean before you square",
    x=900 + np.random.default_rng(0).integers(-2, 3, (16, 32)) / 64,
    cured=lambda x: lax.rsqrt(((x - x.mean(-1)[:, None]) ** 2).mean(-1) + 1e-5),
    exact=lambda x: ((x - 900).var(-1) + 1e-5) ** -0.5,
)
def variance_from_moments(x):
    variance = (x * x).mean(-1) - x.mean(-1) ** 2
    return lax.rsqrt(variance + 1e-5)  # guilty


@case(
    cures.NEGATIVE,
    "jnp.maximum(s, 1e-12) in float32",
    x=[1.25, 0.5],
    cured=lambda x: jnp.sqrt(jnp.maximum(F32(1 - x * x), 1e-12)),
    exact=lambda x: np.sqrt(1 - x * x + 0j).real,
    dtypes=EACH,
)
def negative_discriminant(x):
    return jnp.sqrt(1 - x * x)  # guilty


@case(
    cures.MASKED_TOO_LATE,
    "give it a safe operand first",
    x=[4, -1],
    cured=lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), x),
    exact=lambda x: np.array([x[0] ** 0.5, x[1]]),
)
def root_in_one_branch(x):
    root = jnp.sqrt(x)  # guilty
    return jnp.where(x > 0, root, x)


@case(
    cures.POWER,
    "jnp.exp(p * jax.nn.log_sigmoid(-x))",
    x=[20, 1],
    cured=lambda x: jnp.exp(0.25 * nn.log_sigmoid(-x)),
    exact=lambda x: sp.expit(-x) ** 0.25,
    dtypes=EACH,
)
def focal_weight(x):
    miss = 1 - nn.sigmoid(x)
    return miss**0.25  # guilty


@case(
    cures.POWER,
    "add an epsilon to the base",
    x=[0, 2],
    cured=lambda x: (x * x + 1e-12) ** 0.75,
    exact=lambda x: abs(x) ** 1.5,
)
def compressed_power_spectrum(x):
    return (x * x) ** 0.75  # guilty


@case(
    cures.NEGATIVE_BASE,
    "jnp.sign(x) * jnp.abs(x)**p",
    x=[-8, 27],
    cured=lambda x: jnp.sign(x) * jnp.abs(x) ** (1 / 3),
    exact=np.cbrt,
)
def cube_root_as_a_power(x):
    return x ** (1 / 3)  # guilty


@case(
    cures.NEGATIVE_BASE,
    "jnp.maximum(x, 1e-12) in float32",
    x=[-0.125, 0.5],
    cured=lambda x: jnp.maximum(F32(x), 1e-12) ** 2.2,
    exact=lambda x: np.array([0, x[1] ** 2.2]),
    dtypes=EACH,
)
def gamma_correction(x):
    return x**2.2  # guilty


# Division.


def unit_rows(x):
    s = (x * x).sum(-1, keepdims=True)
    return x / jnp.sqrt(jnp.where(s == 0, 1, s))


@case(
    cures.SAFE_DENOMINATOR,
    "do that inside the root",
    x=[[0, 0], [3, 4]],
    cured=unit_rows,
    exact=lambda x: np.array([x[0], x[1] / np.hypot(*x[1])]),
    dtypes=EACH,
)
def weight_norm(x):
    return x / jnp.sqrt((x * x).sum(-1, keepdims=True))  # guilty


@case(
    cures.SAFE_DENOMINATOR,
    "x / jnp.where(d == 0, 1, d)",
    x=[[0, 0], [3, 4]],
    cured=lambda x: x / jnp.where((d := x.sum(-1, keepdims=True)) == 0, 1, d),
    exact=lambda x: np.array([x[0], x[1] / x[1].sum()]),
    dtypes=EACH,
)
def shares_of_nothing(x):
    return x / x.sum(-1, keepdims=True)  # guilty


@case(
    cures.SAFE_DENOMINATOR,
    "use softmax",
    x=[-200, -201],
    cured=nn.softmax,
    exact=lambda x: np.exp(x) / np.exp(x).sum(),
)
def responsibilities(x):
    densities = jnp.exp(x)
    return densities / densities.sum()  # guilty


@case(
    cures.SAFE_DENOMINATOR,
    "choose its series with a second jnp.where",
    x=[0, 1],
    cured=lambda x: jnp.where(
        x == 0, 1 + x / 2, jnp.expm1(x) / jnp.where(x == 0, 1, x)
    ),
    exact=sp.exprel,
)
def gating_rate(x):
    return jnp.expm1(x) / x  # guilty


DIVISORS = np.float32([2, 0, 4])


@case(
    cures.SAFE_DENOMINATOR,
    "mask the result unless x is 0 too",
    x=[1, 2, 3],
    cured=lambda x: jnp.where(KEEP, x / jnp.where(DIVISORS == 0, 1, DIVISORS), 0),
    exact=lambda x: x * [0.5, 0, 0.25],
)
def ratio_in_one_branch(x):
    ratios = x / DIVISORS  # guilty
    return jnp.where(KEEP, ratios, 0)


APART = ~np.eye(2, dtype=bool)


def potential(x):
    s = ((x[:, None] - x) ** 2).sum(-1)
    return jnp.where(APART, 1 / jnp.sqrt(jnp.where(s == 0, 1, s)), 0)


@case(
    cures.DIVISION,
    "jnp.where(d == 0, 1, d) and mask the result",
    x=[[1, 2], [4, 6]],
    cured=potential,
    exact=lambda x: APART / np.hypot(*(x[0] - x[1])),
    dtypes=EACH,
)
def charge_meets_itself(x):
    distances = jnp.sqrt(((x[:, None] - x) ** 2).sum(-1))
    return 1 / distances  # guilty


@case(
    cures.DIVISION,
    "Add an epsilon to the denominator",
    x=[1, 3, 2],
    cured=lambda x: nn.softmax(x / (0.0 + 1e-6)) * x,
    exact=lambda x: x * [0, 1, 0],
)
def temperature_of_zero(x):
    scaled = x / 0.0  # guilty
    return nn.softmax(scaled) * x


@case(
    cures.TINY_DENOMINATOR,
    "Raise its epsilon to 1e-12",
    x=[-1, 2],
    cured=lambda x: 1 / jnp.maximum(x, 1e-12),
    exact=lambda x: np.array([1e12, 1 / x[1]]),
    dtypes=("float32", "bfloat16"),
)
def floor_too_low(x):
    return 1 / jnp.maximum(x, 1e-25)  # guilty


@case(
    cures.TINY_DENOMINATOR,
    "subtract logs instead",
    x=[10, -80],
    cured=lambda x: x[0] - x[1],
    exact=lambda x: np.log(np.exp(x[0]) / np.exp(x[1])),
)
def likelihood_ratio(x):
    p, q = jnp.exp(x)
    return jnp.log(p / q)  # guilty


@case(
    cures.EMPTY_MEAN,
    "jnp.where(count > 0, count, 1)",
    x=[[1, 2, 3], [4, 5, 6]],
    cured=lambda x: (
        x.sum(-1, where=PADDED) / jnp.where((n := PADDED.sum(-1)) > 0, n, 1)
    ),
    exact=lambda x: np.array([x[0, KEEP].mean(), 0]),
)
def mean_of_padding(x):
    return x.mean(-1, where=PADDED)  # guilty


# Logs.


@case(
    cures.LOG_OF_ZERO,
    "use log_softmax",
    x=[0, -120, 1],
    cured=nn.log_softmax,
    exact=lambda x: np.log(sp.softmax(x)),
    dtypes=EACH,
)
def log_of_a_softmax(x):
    p = nn.softmax(x)
    return jnp.log(p)  # guilty


@case(
    cures.LOG_OF_ZERO,
    "add logs in place of multiplying",
    x=[-60, -70],
    cured=lambda x: nn.log_sigmoid(x).sum() / np.log(2),
    exact=lambda x: np.log2(sp.expit(x).prod()),
)
def bits_of_a_product(x):
    likelihood = nn.sigmoid(x).prod()
    return jnp.log2(likelihood)  # guilty


@case(
    cures.LOG_OF_ZERO,
    "logcdf",
    x=[-20, 1],
    cured=stats.norm.logcdf,
    exact=lambda x: np.log(sp.ndtr(x)),
)
def probit(x):
    return jnp.log(stats.norm.cdf(x))  # guilty


@case(
    cures.LOG_OF_ZERO,
    "Otherwise add an epsilon",
    x=[0, 2],
    cured=lambda x: jnp.log(x * x + 1e-6),
    exact=lambda x: 2 * np.log(np.hypot(x, 1e-3)),
)
def spectrogram_of_silence(x):
    return jnp.log(x * x)  # guilty


@case(
    cures.ZERO_TIMES_LOG,
    "w * jnp.log(jnp.where(w == 0, 1, p))",
    x=[1, 2, 3],
    cured=lambda x: (
        -(w := nn.softmax(x, where=KEEP)) * jnp.log(jnp.where(w == 0, 1, w))
    ),
    exact=lambda x: sp.entr(KEEP * np.exp(x) / np.exp(x[KEEP]).sum()),
    dtypes=EACH,
)
def entropy(x):
    p = nn.softmax(x, where=KEEP)
    logs = jnp.log(p)  # guilty
    return -p * logs


@case(
    cures.ZERO_TIMES_LOG,
    "log_sigmoid",
    x=[30, 1, -2],
    cured=lambda x: KEEP * nn.log_sigmoid(x) + ~KEEP * nn.log_sigmoid(-x),
    exact=lambda x: np.log(sp.expit(np.where(KEEP, x, -x))),
)
def binary_cross_entropy(x):
    p, y = nn.sigmoid(x), F32(KEEP)
    return y * jnp.log(p) + (1 - y) * jnp.log(1 - p)  # guilty


SCORES = np.float32([0, 1, 2])


@case(
    cures.SLOPE_OF_LOG,
    "pass it to steadyjax.logsumexp as b",
    x=[0.75, 0.25, 0],
    cured=lambda w: steadyjax.logsumexp(SCORES, b=w),
    exact=lambda w: np.log(w @ np.exp(np.float64(SCORES))),
    dtypes=EACH,
)
def mixture(w):
    logs = jnp.log(w)  # guilty
    return nn.logsumexp(logs + SCORES)


@case(
    cures.MASKED_TOO_LATE,
    "give it a safe operand first",
    x=[1, 0, 3],
    cured=lambda x: jnp.where(KEEP, jnp.log(jnp.where(KEEP, x, 1)), 0),
    exact=lambda x: sp.xlogy(KEEP, x),
)
def log_of_padding(x):
    logs = jnp.log(x)  # guilty
    return jnp.where(KEEP, logs, 0)


@case(
    cures.LOG_OF_NEGATIVE,
    "train its log instead",
    x=[-0.5, 2],
    cured=lambda log_scale: log_scale + 1 / jnp.exp(log_scale),
    exact=lambda x: -st.expon.logpdf(1, scale=np.exp(x)),
)
def scale_stepped_below_zero(scale):
    return jnp.log(scale) + 1 / scale  # guilty


SIGNS = np.float32([1, 1, -1])


@case(
    cures.LOG_OF_NEGATIVE,
    "return_sign=True",
    x=[0, 1, 2],
    cured=lambda x: jnp.stack(nn.logsumexp(x, b=SIGNS, return_sign=True)),
    exact=lambda x: np.array([np.log(-SIGNS @ np.exp(x)), -1]),
)
def sum_with_signs(x):
    return jnp.log(SIGNS @ jnp.exp(x))  # guilty


# The edges of other domains.


def cosine(x):
    return x[0] / jnp.sqrt(x @ x)


@case(
    cures.ARC,
    "jnp.clip(x, -1 + 1e-6, 1 - 1e-6)",
    x=[2, 0],
    cured=lambda x: jnp.arccos(jnp.clip(F32(cosine(x)), -1 + 1e-6, 1 - 1e-6)) ** 2,
    exact=lambda x: np.arctan2(x[1], x[0]) ** 2,
    dtypes=EACH,
)
def angle_between_equal_directions(x):
    clipped = jnp.clip(cosine(x), -1, 1)
    return jnp.arccos(clipped) ** 2  # guilty


@jax.custom_jvp
def squared_arccos(c):
    return jnp.arccos(c) ** 2


squared_arccos.defjvps(lambda dc, _, c: -2 * dc / jnp.sinc(jnp.arccos(c) / np.pi))


@case(
    cures.ARC,
    "write a custom_jvp",
    x=[1, 0.5],
    cured=squared_arccos,
    exact=lambda c: (np.arccos(c + 0j) ** 2).real,
)
def slope_at_a_cosine_of_one(c):
    return jnp.arccos(c) ** 2  # guilty


@case(
    cures.ARCCOSH,
    "jnp.maximum(x, 1 + 1e-6)",
    x=[0, 1],
    cured=lambda x: jnp.arccosh(jnp.maximum(F32(1 + 2 * x * x), 1 + 1e-6)) ** 2,
    exact=lambda x: 4 * np.arcsinh(x) ** 2,
    dtypes=EACH,
)
def hyperbolic_distance(x):
    return jnp.arccosh(1 + 2 * x * x) ** 2  # guilty


@case(
    cures.INVERSE,
    "keep the value from before that step",
    x=[12, 0.5],
    cured=lambda raw: stats.norm.logpdf(raw) + jnp.tanh(raw),
    exact=lambda x: st.norm.logpdf(x) + np.tanh(x),
    dtypes=EACH,
)
def squashed_policy(raw):
    action = jnp.tanh(raw)
    unsquashed = jnp.arctanh(action)  # guilty
    return stats.norm.logpdf(unsquashed) + action


RECORDED = np.float32([1, 0.5])


@case(
    cures.INVERSE,
    "convert to float32, and clip to 1e-6 inside each end",
    x=[2, 3],
    cured=lambda x: x * lax.erf_inv(jnp.clip(RECORDED, -1 + 1e-6, 1 - 1e-6)),
    exact=lambda x: x * sp.erfinv([1 - 1e-6, 0.5]),
    dtypes=EACH,
    bias=2e-3,  # float32 rounds 1 - 1e-6 to 1 - 1.013e-6.
)
def data_at_the_end_of_its_range(x):
    return x * lax.erf_inv(jnp.asarray(RECORDED, x.dtype))  # guilty


def safe_angle(point):
    x, y = F32(point)
    at_origin = x * x + y * y == 0
    return jnp.arctan2(jnp.where(at_origin, 0, y), jnp.where(at_origin, 1, x))


@case(
    cures.ANGLE,
    "put x = 1 and y = 0 there with jnp.where",
    x=[[0, 3], [0, 4]],
    cured=safe_angle,
    exact=lambda p: np.array([0, np.arctan(p[1, 1] / p[0, 1])]),
    dtypes=EACH,
)
def heading_at_rest(point):
    return jnp.arctan2(point[1], point[0])  # guilty


@case(
    cures.GAMMA,
    "jax.nn.softplus(x) + 1e-6 in float32",
    x=[-120, 2],
    cured=lambda x: lax.lgamma(nn.softplus(F32(x)) + 1e-6),
    exact=lambda x: np.log(sp.gamma(np.logaddexp(x, 0) + 1e-6)),
    dtypes=EACH,
)
def concentration_of_zero(x):
    return special.gammaln(nn.softplus(x))  # guilty


@case(
    cures.DISTRIBUTION,
    "work from the logits",
    x=[30, 1],
    cured=lambda x: nn.log_sigmoid(-x),
    exact=lambda x: np.log(sp.expit(-x)),
)
def confident_and_wrong(x):
    return stats.bernoulli.logpmf(0, nn.sigmoid(x))  # guilty


@case(
    cures.DISTRIBUTION,
    "add 1e-6 in float32",
    x=[0, 1],
    cured=lambda x: stats.chi2.logpdf(F32(x) + 1e-6, 2),
    exact=lambda x: -np.log(2) - x / 2,
)
def sample_of_zero(x):
    return stats.chi2.logpdf(x, 2)  # guilty


@case(
    cures.DISTRIBUTION,
    "1e-6 + (1 - 2e-6) * x in float32",
    x=[0, 0.5],
    cured=lambda x: stats.beta.logpdf(1e-6 + (1 - 2e-6) * F32(x), 1, 3),
    exact=lambda x: np.log(3 * (1 - x) ** 2),
)
def proportion_of_zero(x):
    return stats.beta.logpdf(x, 1, 3)  # guilty


@case(
    cures.DOMAIN,
    "Clip it to just inside the domain",
    x=[1.125, 0.5],
    cured=lambda x: special.betainc(2.0, 3.0, jnp.clip(x, 1e-6, 1 - 1e-6)),
    exact=st.beta(2, 3).cdf,
)
def cdf_beyond_its_support(x):
    return special.betainc(2.0, 3.0, x)  # guilty


# Matrices.


@case(
    cures.EQUAL_VALUES,
    "call eigvalsh or svdvals",
    x=np.diag([1, 3, 1]),
    cured=lambda a: jnp.linalg.svdvals(a).sum(),
    exact=lambda a: np.trace(scipy.linalg.sqrtm(a.T @ a)),
)
def nuclear_norm(a):
    u, _, vh = jnp.linalg.svd(a, full_matrices=False)  # guilty
    return jnp.trace(u.T @ a @ vh.T)


def tilt(vectors):
    return vectors[0, -1] / vectors[1, -1]


@case(
    cures.EQUAL_VALUES,
    "adding a small diagonal whose entries differ",
    x=np.diag([0.5, 3, 0.5]),
    cured=lambda a: tilt(jnp.linalg.eigh(a + jnp.diag(1e-5 * jnp.arange(3)))[1]),
    exact=lambda a: tilt(np.linalg.eigh(a + a.T)[1]),
)
def top_eigenvector(a):
    _, vectors = jnp.linalg.eigh(a)  # guilty
    return tilt(vectors)


def kernel(x, xp=jnp):
    return xp.exp(-((x[:, None] - x) ** 2))


@case(
    cures.CHOLESKY,
    "Add a small multiple of the identity",
    x=[0, 0, 1],
    cured=lambda x: jnp.log(
        jnp.diag(jnp.linalg.cholesky(kernel(x) + 1e-2 * jnp.eye(3)))
    ).sum(),
    exact=lambda x: np.log(np.linalg.eigvalsh(kernel(x, np)) + 1e-2).sum() / 2,
)
def repeated_input(x):
    factor = jnp.linalg.cholesky(kernel(x))  # guilty
    return jnp.log(jnp.diag(factor)).sum()


def fit(x, inverse):
    a = jnp.stack([x, x], 1)
    return a @ inverse(a.T @ a) @ a.T @ SCORES


@case(
    cures.SINGULAR,
    "Add a small multiple of the identity",
    x=[0, 0, 1],
    cured=lambda x: fit(x, lambda g: jnp.linalg.inv(g + 0.03 * jnp.eye(2))),
    exact=lambda x: x * (x @ SCORES) / (x @ x + 0.015),
)
@case(
    cures.SINGULAR,
    "use jnp.linalg.pinv",
    x=[0, 0, 1],
    cured=lambda x: fit(x, jnp.linalg.pinv),
    exact=lambda x: x * (x @ SCORES) / (x @ x),
)
def repeated_feature(x):
    return fit(x, lambda g: jnp.linalg.inv(g))  # guilty


@case(
    cures.DETERMINANT,
    "jnp.linalg.slogdet",
    x=np.full(8, 1e6),
    cured=lambda x: jnp.linalg.slogdet(jnp.diag(x))[1],
    exact=lambda x: np.log(x).sum(),
)
def log_determinant(x):
    volume = jnp.linalg.det(jnp.diag(x))  # guilty
    return jnp.log(volume)


# Overflow.


@case(
    cures.EXP,
    "use jax.nn's instead",
    x=[100, 1],
    cured=nn.softplus,
    exact=lambda x: np.log1p(np.exp(x)),
    dtypes=EACH,
)
def softplus(x):
    return jnp.log1p(jnp.exp(x))  # guilty


@case(
    cures.EXP,
    "work with logs",
    x=[100, 99],
    cured=lambda x: jnp.exp(x[0] - x[1]),
    exact=lambda x: np.exp(x[0]) / np.exp(x[1]),
)
def ratio_of_exps(x):
    new, old = jnp.exp(x)  # guilty
    return new / old


@case(
    cures.LATE_CLIP,
    "Clip the operand of exp, not its result",
    x=[100, 1],
    cured=lambda x: jnp.minimum(jnp.exp(jnp.minimum(x, 10)), 5),
    exact=lambda x: np.minimum(np.exp(x), 5),
    dtypes=EACH,
)
def capped_ratio(x):
    ratio = jnp.exp(x)  # guilty
    return jnp.minimum(ratio, 5)


@case(
    cures.HYPERBOLIC,
    "jnp.logaddexp(x, -x) - log(2)",
    x=[100, -1],
    cured=lambda x: jnp.logaddexp(x, -x) - jnp.log(2),
    exact=lambda x: np.log(np.cosh(x)),
    dtypes=EACH,
)
def log_cosh_loss(x):
    return jnp.log(jnp.cosh(x))  # guilty


@case(
    cures.HYPERBOLIC,
    "Otherwise clip the operand",
    x=[100, -1],
    cured=lambda x: 1 / jnp.cosh(jnp.clip(x, -30, 30)),
    exact=lambda x: 1 / np.cosh(x),
)
def soliton(x):
    return 1 / jnp.cosh(x)  # guilty


@case(
    cures.FACTORIAL,
    "from gammaln",
    x=[50, 3],
    cured=lambda x: special.gammaln(x + 1),
    exact=lambda x: np.log(sp.gamma(x + 1)),
)
def log_factorial(x):
    return jnp.log(special.gamma(x + 1))  # guilty


@case(
    cures.BESSEL,
    "Use i0e or i1e",
    x=[100, 1],
    cured=lambda x: jnp.log(special.i0e(x)) + abs(x),
    exact=lambda x: np.log(sp.i0(x)),
)
def von_mises_normaliser(x):
    return jnp.log(special.i0(x))  # guilty


def descend(x, rate):
    def body(x, _):
        return x - rate * x, None  # guilty

    return lax.scan(body, x, length=8)[0]


@case(
    cures.OVERFLOW,
    "lower the learning rate",
    x=[1, 2],
    cured=lambda x: descend(x, 0.25),
    exact=lambda x: 0.75**8 * x,
)
def divergent_descent(x):
    return descend(x, 1e6)


@case(
    cures.OVERFLOW,
    "add logs instead",
    x=[1e20, 1e21],
    cured=lambda x: jnp.exp(jnp.log(x).sum() / 2),
    exact=st.gmean,
)
def geometric_mean(x):
    product = x.prod()  # guilty
    return product**0.5


@case(
    cures.OVERFLOW,
    "divide by the lax.stop_gradient of the largest entry",
    x=[3e19, 4e19],
    cured=lambda x: (m := lax.stop_gradient(abs(x).max())) * jnp.linalg.norm(x / m),
    exact=lambda x: np.hypot(*x),
)
def long_vector(x):
    return jnp.linalg.norm(x)  # guilty


@case(
    cures.HALF_OVERFLOW,
    "Compute this in float32",
    x=[300, 400],
    cured=lambda x: jnp.sqrt((F32(x) ** 2).sum()),
    exact=lambda x: np.hypot(*x),
    dtypes=HALF,
)
def squares(x):
    total = (x**2).sum()  # guilty
    return jnp.sqrt(total)


def with_loss_scale(x, scale):
    """The gradient is multiplied by `scale` on its way in, and divided after."""

    def scaled_slope(y, factor):
        return lax.stop_gradient(y) + (y - lax.stop_gradient(y)) * factor

    half = scaled_slope(F32(x), 1 / scale).astype(x.dtype)
    y = 100 * half  # guilty
    return scaled_slope(F32(y), scale)


@case(
    cures.SCALED_OVERFLOW,
    "Lower the loss scale",
    x=[1, 2],
    cured=lambda x: with_loss_scale(x, 2.0**6),
    exact=lambda x: 100 * x,
    dtypes=HALF,
)
def loss_scale_too_high(x):
    return with_loss_scale(x, 2.0**12)


@case(
    cures.SCALED_OVERFLOW,
    "If there is no loss scale, compute this in float32",
    x=[0.25, 0.5],
    cured=lambda x: F32(x) / 512 * 512 * 512,
    exact=lambda x: 512 * x,
    dtypes=HALF,
)
def gradient_overflows_on_its_way(x):
    small = x / 512
    middle = small * 512  # guilty
    return middle * 512


def in_float8(x):
    scale = lax.stop_gradient(abs(x).max()) / 448
    return F32((x / scale).astype(jnp.float8_e4m3fn)) * scale


@case(
    cures.FLOAT8_OVERFLOW,
    "Divide by a scale first",
    x=[896, 3],
    cured=in_float8,
    exact=lambda x: x,
)
def cast_to_float8(x):
    small = x.astype(jnp.float8_e4m3fn)  # guilty
    return F32(lax.optimization_barrier(small))  # Or a GPU would remove both casts.


# An optimiser.


def adam_step(w, eps_root):
    adam = optax.adam(0.1, eps_root=eps_root)
    update, _ = adam.update(w * KEEP, adam.init(w))  # guilty
    return w + update


@case(
    cures.ADAM,
    "eps_root, such as 1e-16",
    x=[1, 2, -3],
    cured=lambda w: adam_step(w, 1e-16),
    exact=lambda w: w - 0.1 * np.sign(w) * KEEP,
)
def through_adam(w):
    return adam_step(w, 0)
