"""`pmap`, `shard_map` and sharded arrays, on the two devices that the tests have."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from steadyjax import find_nan
from steadyjax._find.nan.long_loops import LongLoops
from steadyjax._find.nan.replay import Replay
from steadyjax._find.report.progress import Progress
from steadyjax._find.trace.reader import read
from tests.package.devices import two_devices
from tests.package.find_nan.marks import harmless_one, text, the_cause
from tests.package.nesting import COLLECTIVES, on_two_devices

pytestmark = two_devices
each_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
SECOND_HALF_HAS_A_ZERO = np.float32([[1, 2], [3, 4], [5, 6], [0, 0]])


def loss(w, x):
    lengths = jnp.linalg.norm(x * w, axis=-1)  # guilty
    return lengths.mean() * harmless_one()


def test_one_bad_device_under_pmap():
    @partial(jax.pmap, axis_name="i", donate_argnums=0)
    def step(w, x):
        return w - lax.pmean(jax.grad(loss)(w, x), "i")

    w = jax.pmap(lambda w: w)(jnp.ones((2, 2)))
    cause = the_cause(step, w, SECOND_HALF_HAS_A_ZERO.reshape(2, 2, 2))
    assert (cause.devices, cause.index) == (((1,),), (1,))
    assert "on device 1" in text(cause)
    assert not w.is_deleted()


@each_mesh
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_one_bad_device_under_shard_map(kind, wrap):
    @jax.shard_map(in_specs=(P(), P("i")), out_specs=P())
    def mean_loss(w, x):
        table = jnp.zeros((3, 2)).at[jnp.array([0, 0])].add(x * w)
        return lax.pmean(loss(w, x) + table.sum(), "i")

    with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,))):
        x = jax.device_put(SECOND_HALF_HAS_A_ZERO, P("i"))
        assert the_cause(wrap(jax.grad(mean_loss)), jnp.ones(2), x).devices == ((1,),)


@each_mesh
def test_sharded_arrays_under_jit(kind):
    def noisy(w, x, key):
        noise = jax.random.normal(key, x.shape)
        picked = jnp.take_along_axis(x, jnp.argmax(x, -1, keepdims=True), -1)
        _, rows = lax.scan(lambda c, _: (c, x * w), 0, length=2)
        return loss(w, rows[0] * noise) + picked.sum()

    mesh = jax.make_mesh((2,), ("i",), (kind,))
    x = jax.device_put(SECOND_HALF_HAS_A_ZERO, NamedSharding(mesh, P("i")))
    w, key = jax.device_put((jnp.ones(2), jax.random.key(0)), NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        assert the_cause(jax.jit(jax.grad(noisy)), w, x, key).index == (3,)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_replay_gives_what_the_devices_give(name):
    f = jax.jit(on_two_devices(name))
    x = np.arange(16, dtype=np.float32).reshape(4, 4) ** 2
    program = read(jax.make_jaxpr(f)(x))
    replay = Replay(LongLoops(program), Progress("test"))
    (result,) = replay.outputs(program, [("x", x)])
    np.testing.assert_array_equal(result.array, f(x), strict=True)


def test_a_nan_that_a_collective_drops_is_not_blamed():
    @partial(jax.pmap, axis_name="i")
    def pass_on(x, y):
        dropped = jnp.log(x)
        sent = jnp.sqrt(y)  # guilty
        return lax.ppermute(dropped + sent, "i", [(0, 1)])

    cause = the_cause(pass_on, np.float32([1, -1]), np.float32([-1, -1]))
    assert cause.devices == ((0,),)


def test_a_sum_that_overflows_belongs_to_no_one_device():
    @partial(jax.pmap, axis_name="i")
    def total(x):
        return lax.psum(x, "i")  # guilty

    cause = the_cause(total, np.float16([60000, 60000]))
    assert (cause.operation, cause.devices) == ("psum", ())


def test_every_bad_device_is_listed():
    report = find_nan(jax.pmap(jnp.log))(np.float32([-1, -1]))
    assert [cause.devices for cause in report.causes] == [((0,), (1,))]
