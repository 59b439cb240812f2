"""LossScale: its schedule, its gradients on one device or several, and its errors."""

import dataclasses
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import export, lax
from numpy import inf, nan
from numpy.testing import assert_array_equal

from steadyjax import LossScale
from tests.package.devices import two_devices
from tools.helpers.checks import assert_close

update = jax.jit(LossScale.update)


def half_loss(w, x):
    """mean(w * x), whose gradient passes through float16."""
    # Without the barrier, a GPU's compiler would remove both casts.
    narrow = lax.optimization_barrier(jnp.float16(w))
    return (jnp.float32(narrow) * x).mean()


@jax.jit
def run(scale, xs):
    def step(scale, x):
        scale, finite, loss, grad = scale.value_and_grad(half_loss)(1.0, x)
        return scale, (finite, loss, grad, scale.stuck)

    return lax.scan(step, scale, xs)


@given(st.lists(st.booleans(), max_size=40))
def test_schedule_matches_a_plain_model(outcomes):
    scale = LossScale.create(4, 3, minimum=2, maximum=16, patience=2)
    size, streak, failures = 4, 0, 0
    for finite in outcomes:
        scale = update(scale, finite)
        failures = failures + 1 if not finite and size == 2 else 0
        streak = streak + 1 if finite else 0
        if not finite:
            size = max(size / 2, 2)
        elif streak % 3 == 0:
            size = min(size * 2, 16)
        assert (scale.scale, scale.stuck) == (size, failures >= 2)


def test_grows_after_exactly_the_interval_and_stops_at_the_ceiling():
    scale, sizes = LossScale.create(1, 2, factor=4, maximum=32), []
    for _ in range(8):
        scale = scale.update(True)
        sizes.append(scale.scale)
    assert sizes == [1, 4, 4, 16, 16, 32, 32, 32]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_rescues_a_gradient_that_float16_loses(transform):
    x = jnp.float32(2.0**-30)
    assert jax.grad(half_loss)(1.0, x) == 0
    _, finite, loss, grad = transform(LossScale.create().value_and_grad(half_loss))(
        1.0, x
    )
    assert (finite, loss, grad) == (True, x, x)


def test_half_precision_parameters_get_float32_gradients():
    params = {"w": jnp.float16([1]), "v": [jnp.bfloat16(1)]}

    def loss(params, *, size):
        return size * sum(jnp.float32(p).sum() for p in jax.tree.leaves(params)), "aux"

    step = LossScale.create().value_and_grad(loss, has_aux=True)
    _, _, value, grads = step(params, size=2.0**-30)
    assert value == (2.0**-29, "aux")
    assert [(g.dtype, g.sum()) for g in jax.tree.leaves(grads)] == [
        (np.float32, 2.0**-30)
    ] * 2


def test_overflow_backs_off_until_the_gradient_fits():
    scale, (finite, losses, grads, stuck) = run(LossScale.create(), jnp.full(4, 4.0))
    assert finite.tolist() == [False, False, True, True] and scale.scale == 2**13
    assert grads.tolist() == [inf, inf, 4, 4]
    assert (losses == 4).all() and not stuck.any()


def test_a_long_run_of_nans_raises_the_alarm_and_does_no_lasting_harm():
    _, (finite, _, grads, stuck) = run(LossScale.create(), jnp.array([nan] * 200 + [3]))
    assert np.flatnonzero(stuck).tolist() == list(range(15 + 9, 200))
    assert finite[-1] and grads[-1] == 3


def test_a_long_run_of_finite_steps_reports_the_true_loss():
    step = jax.jit(lambda scale: scale.value_and_grad(lambda w: 3 + 0 * w)(1.0))
    scale = LossScale.create(growth_interval=1)
    for _ in range(300):
        scale, finite, loss, _ = step(scale)
    assert (scale.scale, finite, loss) == (2**24, True, 3)


def test_an_infinite_loss_fails_even_with_a_finite_gradient():
    _, finite, _, grad = LossScale.create().value_and_grad(lambda w: w + inf)(1.0)
    assert not finite and grad == 1


def on_devices(mapping, step, x):
    """`step` of each half of `x`, with every result stacked by device."""
    if mapping in ("pmap", "vmap"):
        return getattr(jax, mapping)(step, axis_name="i")(x.reshape(2, -1))
    mapped = jax.shard_map(
        lambda x: jax.tree.map(lambda v: v[None], step(x)),
        mesh=jax.sharding.Mesh(jax.devices()[:2], "i"),
        in_specs=jax.P("i"),
        out_specs=jax.P("i"),
        check_vma=mapping == "shard_map",
    )
    return jax.jit(mapped)(x)


each_mapping = pytest.mark.parametrize(
    "mapping",
    [
        pytest.param("pmap", marks=two_devices),
        pytest.param("shard_map", marks=two_devices),
        pytest.param("unchecked", marks=two_devices),
        "vmap",
    ],
)


@each_mapping
@pytest.mark.parametrize("averaged", [False, True], ids=["local loss", "mean loss"])
def test_several_devices_give_the_one_device_gradient(mapping, averaged):
    def loss(w, x):
        return lax.pmean(half_loss(w, x), "i") if averaged else half_loss(w, x)

    def step(x):
        return LossScale.create(2**13).value_and_grad(loss, axis_name="i")(1.0, x)

    _, finite, value, grad = on_devices(mapping, step, np.float32([1, 2, 3, 6]))
    assert_array_equal([finite, value, grad], [[1, 1], [3, 3], [3, 3]])


@each_mapping
def test_one_device_overflows_and_all_back_off(mapping):
    def step(x):
        return LossScale.create().value_and_grad(half_loss, axis_name="i")(1.0, x)

    scale, finite, _, _ = on_devices(mapping, step, np.float32([1, 1, 1, 100]))
    assert_array_equal([finite, scale.scale], [[0, 0], [2**14, 2**14]])


@two_devices
def test_shard_map_sees_that_the_results_are_replicated():
    def step(scale, w, x):
        return scale.value_and_grad(half_loss, axis_name="i")(w, x)

    mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("i")), "out_specs": jax.P()}
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, **specs))
    assert mapped(LossScale.create(8), 1.0, np.float32([1, 2, 3, 6]))[1:] == (
        True,
        3,
        3,
    )


def test_optax_can_do_the_skipping():
    optimiser = optax.apply_if_finite(optax.sgd(0.25), max_consecutive_errors=5)
    w, scale = jnp.float32(1), LossScale.create()
    state = optimiser.init(w)
    for _ in range(3):
        scale, _, _, grad = scale.value_and_grad(half_loss)(w, 4.0)
        updates, state = optimiser.update(grad, state)
        w = optax.apply_updates(w, updates)
    assert (w, state.total_notfinite) == (0, 2)


def test_float64_and_strict_promotion():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        before = LossScale.create()
        after, _, _, grad = before.value_and_grad(jnp.sin)(jnp.float64(1))
        assert before.update(np.float32(nan)).scale == 2**14
        assert grad.dtype == np.float64
        assert_close(grad, np.cos(1))
        assert [v.dtype for v in jax.tree.leaves(after)] == [
            "float32",
            "int32",
            "int32",
        ]


def cast_floats(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == "f4" else x, tree)


@pytest.mark.parametrize(
    ("cast", "dtype", "settings"),
    [
        (optax.tree.cast, "float16", {}),
        (cast_floats, "float16", {}),  # It would overflow.
        (optax.tree.cast, "bfloat16", {}),  # Its count would stall at 256.
        (cast_floats, "bfloat16", {"minimum": 0.1}),  # It would never be stuck.
        (cast_floats, "bfloat16", {"factor": 1.001}),  # It would never move.
    ],
)
def test_a_cast_that_would_spoil_the_scale_is_refused(cast, dtype, settings):
    stored = pickle.dumps(cast(LossScale.create(**settings), dtype))
    scale = pickle.loads(stored)
    for use in update, LossScale.scale_loss, LossScale.unscale:
        with pytest.raises(TypeError, match=f"cast to {dtype}.*cast_like"):
            use(scale, 1.0)
    mended = optax.tree.cast_like(scale, LossScale.create(**settings))
    assert update(mended, False).scale < 2**15


@pytest.mark.parametrize(
    ("dtype", "maximum"), [("bfloat16", 2.0**24), ("float16", 2.0**15)]
)
def test_a_harmless_cast_at_every_step_changes_nothing(dtype, maximum):
    plain = narrow = LossScale.create(2**13, 1, maximum=maximum)
    for finite in [True] * 15 + [False] * 40:
        plain = update(plain, finite)
        narrow = update(cast_floats(narrow, dtype), finite)
        assert jax.tree.leaves(narrow) == jax.tree.leaves(plain)
    assert narrow.stuck


def test_a_scale_that_is_stored_as_float16_between_steps_keeps_working():
    scale, skipped = LossScale.create(growth_interval=3), []
    for _ in range(12):
        scale = optax.tree.cast_like(optax.tree.cast(scale, "float16"), scale)
        scale, (finite, *_) = run(scale, jnp.full(1, 2.0**-20))
        skipped.append(not finite[0])
    assert skipped == [False, False, False, True] * 3


def test_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        LossScale.create().scale = 1


@pytest.mark.parametrize(
    "setting",
    [
        *({"initial": v} for v in (0, -1, nan, inf, 2.0**30)),
        *({"growth_interval": v} for v in (0, 1.5, 2**31)),
        *({"factor": v} for v in (1, 1 + 1e-9, 0.5, nan, inf)),
        *({"minimum": v} for v in (0, 2.0**16)),
        *({"maximum": v} for v in (2, inf)),
        {"patience": 0},
    ],
    ids=str,
)
def test_senseless_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        LossScale.create(**setting)


@pytest.mark.parametrize(
    ("fun", "has_aux", "message"),
    [
        (lambda w: (w, w), False, "has_aux=True"),
        (lambda w: w, True, r"must return \(loss, aux\)"),
        (lambda w: jnp.int32(w), False, "floating-point loss"),
        (lambda w: w * jnp.ones(2), False, "scalar"),
    ],
)
def test_bad_loss(fun, has_aux, message):
    with pytest.raises(TypeError, match=message):
        LossScale.create().value_and_grad(fun, has_aux)(1.0)


@pytest.mark.parametrize("finite", [False, 0, 0.0, nan, inf, -inf, jnp.float16(nan)])
def test_update_takes_these_as_failures(finite):
    scale = LossScale.create(4, 1)
    assert scale.update(finite).scale == update(scale, finite).scale == 2


@pytest.mark.parametrize("finite", [True, np.True_, 1, 1.0])
def test_update_takes_these_as_successes(finite):
    assert LossScale.create(4, 1).update(finite).scale == 8


@pytest.mark.parametrize("finite", [[True, False], np.ones(1, bool), np.ones((2, 2))])
def test_update_refuses_several_answers_for_one_scale(finite):
    with pytest.raises(ValueError, match="one boolean"):
        LossScale.create().update(finite)


def test_update_takes_an_answer_for_each_replica():
    replicas = jax.tree.map(lambda x: jnp.stack([x, x]), LossScale.create(4))
    assert replicas.update(np.array([False, False])).scale.tolist() == [2, 2]
    assert replicas.update(False).scale.tolist() == [2, 2]


def test_a_floor_below_one_cures_a_gradient_that_overflows_unscaled():
    xs = jnp.full(4, 2.0**17)
    scale, (_, losses, _, _) = run(LossScale.create(1, patience=2), xs)
    assert scale.stuck and np.isfinite(losses).all()
    scale, (_, _, grads, _) = run(LossScale.create(1, patience=2, minimum=2**-8), xs)
    assert not scale.stuck and grads[-1] == 2**17


@pytest.mark.parametrize("x", [2.0**-30, 1.0, 4.0, nan])
def test_the_steps_compose_to_value_and_grad(x):
    scale = LossScale.create(growth_interval=1)
    scaled = jax.value_and_grad(lambda w: scale.scale_loss(half_loss(w, x)))(1.0)
    loss, grad = scale.unscale(scaled)
    finite = scale.all_finite((loss, grad))
    assert_array_equal(
        jax.tree.leaves((scale.update(finite), finite, loss, grad)),
        jax.tree.leaves(scale.value_and_grad(half_loss)(1.0, x)),
    )


def test_scale_loss_widens_before_it_multiplies():
    scaled = LossScale.create().scale_loss(jnp.float16(4))
    assert (scaled.dtype, scaled) == (np.float32, 2**17)


@pytest.mark.parametrize("loss", [1, (1.0, "aux"), None, jnp.sin])
def test_scale_loss_refuses_what_is_not_a_loss(loss):
    with pytest.raises(TypeError, match="floating-point loss"):
        LossScale.create().scale_loss(loss)


def test_unscale_widens_before_it_divides():
    grads = [jnp.float16(2**-20), np.float16(2**-20), 2.0**-20, jnp.complex64(1j)]
    assert LossScale.create().unscale(grads) == [2**-35] * 3 + [2**-15 * 1j]


def test_leaves_without_a_gradient_are_passed_over():
    of_an_integer = jax.grad(lambda n: 1.0, allow_int=True)(1)
    others = [None, 3, jnp.int8(3), jax.random.key(0), jnp.sin, "name", of_an_integer]
    unscaled = LossScale.create().unscale(others)
    assert all(new is old for new, old in zip(unscaled, others, strict=True))
    assert LossScale.all_finite(others)


@pytest.mark.parametrize(
    "bad", [nan, -inf, np.float16([1, inf]), jnp.bfloat16(nan), complex(0, inf)]
)
def test_all_finite_finds_one_bad_number(bad):
    assert LossScale.all_finite({"a": jnp.ones(3), "c": 1.0})
    assert not LossScale.all_finite({"a": jnp.ones(3), "b": [bad], "c": 1.0})


@each_mapping
@pytest.mark.parametrize("last", [1, inf])
def test_all_finite_agrees_across_devices(mapping, last):
    def step(x):
        return LossScale.all_finite(x, axis_name="i")

    finite = on_devices(mapping, step, np.float32([1, 1, 1, last]))
    assert finite.tolist() == [last == 1] * 2


@pytest.mark.parametrize("failing", [0, 1, 16])
def test_sixteen_microbatches_move_the_scale_once(failing):
    scale = LossScale.create()

    def add(total, x):
        grad = jax.grad(lambda w: scale.scale_loss(half_loss(w, x)))(1.0)
        return total + scale.unscale(grad), None

    total, _ = lax.scan(add, 0.0, jnp.ones(16).at[:failing].set(2.0**17))
    after = scale.update(scale.all_finite(total))
    expected = (inf, 2**14, 0) if failing else (16, 2**15, 1)
    assert (total, after.scale, after.good_steps) == expected


@pytest.mark.parametrize("argnums", [1, -1, (1,), (2, 1), [1, 2]], ids=str)
def test_argnums_means_what_it_does_in_jax(argnums):
    def loss(count, a, b, *, shift):
        return count * a["w"] * b**2 + shift

    args = 2, {"w": 3.0}, 5.0
    ours = LossScale.create().value_and_grad(loss, argnums=argnums)(*args, shift=1)
    assert ours[2:] == jax.value_and_grad(loss, argnums)(*args, shift=1)


@each_mapping
def test_argnums_on_several_devices(mapping):
    def loss(x, w, v):
        return half_loss(w * v, x)

    def step(x):
        gradient = LossScale.create(8).value_and_grad(
            loss, axis_name="i", argnums=(1, 2)
        )
        return gradient(x, 1.0, 2.0)[3]

    grads = on_devices(mapping, step, np.float32([1, 2, 3, 6]))
    assert_array_equal(grads, [[6, 6], [3, 3]])


@pytest.mark.parametrize("argnums", [1, -2, (0, 1)], ids=str)
def test_argnums_beyond_the_arguments(argnums):
    with pytest.raises(TypeError, match="only 1 positional"):
        LossScale.create().value_and_grad(jnp.sin, argnums=argnums)(1.0)


@pytest.mark.parametrize("leaf", [3, jax.random.key(0), jnp.sin])
def test_a_parameter_without_a_gradient_is_named(leaf):
    with pytest.raises(TypeError, match=r"at \['odd'\].*scale_loss"):
        LossScale.create().value_and_grad(lambda p: p["w"])({"w": 1.0, "odd": leaf})


def test_the_loss_may_cast_its_parameters_in_place_and_take_them_by_name():
    def loss(params):
        params["w"] = jnp.float16(params["w"])
        return jnp.float32(params["w"])

    params = {"w": 2.0}
    assert LossScale.create().value_and_grad(loss)(params=params)[2:] == (2, {"w": 1})
    assert type(params["w"]) is float


def test_a_serialised_export_takes_and_returns_a_scale():
    scale = LossScale.create(9, 5, factor=3, minimum=0.1, maximum=81, patience=2)
    stored = export.export(update)(scale, True).serialize()
    after = export.deserialize(stored).call(scale, False)
    assert jax.tree.structure(after) == jax.tree.structure(scale)
    assert after.scale == 3
    assert b"steadyjax.LossScale" in stored and b"[5, 3.0, 0.1, 81.0, 2]" in stored


def test_imports_no_framework():
    program = """
import sys, steadyjax
steadyjax.LossScale.create().value_and_grad(lambda w: w)(1.0)
assert not {"flax", "equinox", "optax"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
