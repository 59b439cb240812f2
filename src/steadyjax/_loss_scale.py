"""LossScale. Pickles name this module, so it never moves."""

import contextlib
import dataclasses
import json
import operator
from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.typing import ArrayLike

from steadyjax._flax import lost_updates, nnx_state, register_with_flax
from steadyjax._sharding import varying_alike

_STATIC = {"static": True}
_LEAVES = ("scale", "good_steps", "floor_failures")
_LARGEST_IN_FLOAT16 = 2.0**15
_USE_THE_STEPS = (
    "For a Flax NNX or Equinox model, call `scale_loss` in the loss, differentiate it "
    "with `nnx.value_and_grad` or `eqx.filter_value_and_grad`, and then call "
    '`unscale`, `all_finite` and `update`. See "With Flax and Equinox" in the book.'
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossScale:
    """A dynamic loss scale, which keeps float16 gradients in range.

    It is an immutable pytree: carry it through your training step beside the
    optimiser's state. Make one with :meth:`create`. Chapter 13 explains the scheme,
    which is that of Flax's ``DynamicScale``.

    :meth:`value_and_grad` does a whole step for a pytree of parameters. With Flax NNX,
    Equinox or gradient accumulation, use its parts: :meth:`scale_loss`,
    :meth:`unscale`, :meth:`all_finite` and :meth:`update`.

    Leave it out when you cast a training state to half precision. If a cast leaves it
    unable to follow its settings, using it raises a ``TypeError``.

    Attributes:
        scale (jax.Array): The factor by which the next loss will be multiplied.
        good_steps (jax.Array): Finite steps since the last failure or attempt to grow.
        floor_failures (jax.Array): Steps in a row that failed at the smallest scale.

    Example:
        >>> import jax, jax.numpy as jnp, optax
        >>> from steadyjax import LossScale
        >>> def loss(w):
        ...     return 1e-9 * w.astype(jnp.float16).astype(jnp.float32)
        >>> optimiser = optax.sgd(1e8)
        >>> @jax.jit
        ... def step(w, state, scale):
        ...     scale, finite, value, grads = scale.value_and_grad(loss)(w)
        ...     updates, new_state = optimiser.update(grads, state, w)
        ...     new = optax.apply_updates(w, updates), new_state
        ...     return *optax.tree.where(finite, new, (w, state)), scale
        >>> w, state, scale = step(1.0, optimiser.init(1.0), LossScale.create())
        >>> print(f"{w:.2f}, stuck: {scale.stuck}, unscaled: {jax.grad(loss)(1.0)}")
        0.90, stuck: False, unscaled: 0.0
    """

    scale: Array
    good_steps: Array
    floor_failures: Array
    growth_interval: int = dataclasses.field(metadata=_STATIC)
    factor: float = dataclasses.field(metadata=_STATIC)
    minimum: float = dataclasses.field(metadata=_STATIC)
    maximum: float = dataclasses.field(metadata=_STATIC)
    patience: int = dataclasses.field(metadata=_STATIC)

    def __post_init__(self) -> None:
        # Here, and not on import, so that Flax may be imported after this package.
        register_with_flax(type(self), _LEAVES)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # Pickle doesn't call it.

    @classmethod
    def create(
        cls,
        initial: float = 2.0**15,
        growth_interval: int = 2000,
        *,
        factor: float = 2.0,
        minimum: float = 1.0,
        maximum: float = 2.0**24,
        patience: int = 10,
    ) -> Self:
        """Make a loss scale. Powers of two are best, since they scale exactly.

        Args:
            initial: The first scale.
            growth_interval: How many finite steps in a row make the scale grow.
            factor: The scale grows by this factor, and shrinks by it after a failure.
            minimum: The floor. For a static scale, make it equal to the ceiling.
            maximum: The ceiling.
            patience: How many failures in a row at the floor set :attr:`stuck`.

        Raises:
            ValueError: If a setting makes no sense.
        """
        counts = {"growth_interval": growth_interval, "patience": patience}
        for name, count in counts.items():
            if not isinstance(count, Integral) or not 1 <= count < 2**31:
                raise ValueError(f"`{name}` must be a positive int32; got {count!r}.")
        if not 1 + 2.0**-23 <= factor <= 2.0**126:
            raise ValueError(f"`factor` must be finite and above 1; got {factor!r}.")
        # Within these limits, a scale and its reciprocal are both normal in float32.
        if not 2.0**-126 <= minimum <= initial <= maximum <= 2.0**126:
            raise ValueError(
                "the scales must satisfy 2**-126 <= minimum <= initial <= maximum <= "
                f"2**126; got {minimum=}, {initial=}, {maximum=}."
            )
        return cls(
            scale=jnp.float32(initial),
            good_steps=jnp.int32(0),
            floor_failures=jnp.int32(0),
            growth_interval=int(growth_interval),
            factor=float(factor),
            minimum=float(minimum),
            maximum=float(maximum),
            patience=int(patience),
        )

    def _require_room(self) -> None:
        """Raise if a cast has left a scale that overflows, or a count that stalls."""
        scale, *counts = (jnp.result_type(getattr(self, name)) for name in _LEAVES)
        settings = np.array([self.minimum, self.maximum, self.factor])
        with np.errstate(all="ignore"):
            fits = scale.itemsize >= 4 or (settings.astype(scale) == settings).all()
        if not fits or any(count.itemsize < 4 for count in counts):
            raise TypeError(
                f"this LossScale has been cast to {counts[0] if fits else scale}, in "
                "which it can't grow and shrink as it should. Leave it out when you "
                "cast or restore the rest of the state. To mend this one, use "
                "`optax.tree.cast_like(scale, LossScale.create(...))`, with the same "
                "settings."
            )

    @property
    def stuck(self) -> Array:
        """Whether ``patience`` steps in a row have failed at the smallest scale.

        If the loss is finite, the gradients may overflow even at that scale, and a
        ``minimum`` below 1 can be the cure. If no scale helps, the fault is in the data
        or the model, and :func:`find_nan` can name the line.

        Check it outside ``jit``, with ``.any()`` after ``pmap``, and stop the run. One
        finite step clears it.
        """
        return self.floor_failures >= self.patience

    def scale_loss(self, loss: ArrayLike) -> Array:
        """The loss times the scale, in at least float32. Differentiate this.

        Compute the loss in float32: the gradient that enters a float16 loss is the
        scale itself, which overflows above 2**15.

        Raises:
            TypeError: If the loss isn't floating-point.

        Example:
            >>> import jax, jax.numpy as jnp
            >>> from steadyjax import LossScale
            >>> scale = LossScale.create()
            >>> def scaled_loss(w):
            ...     loss = 1e-9 * w.astype(jnp.float16).astype(jnp.float32)
            ...     return scale.scale_loss(loss)
            >>> loss, grad = scale.unscale(jax.value_and_grad(scaled_loss)(3.0))
            >>> finite = scale.all_finite((loss, grad))
            >>> scale = scale.update(finite)
            >>> print(f"{loss:.0e}, {grad:.0e}, {finite}")
            3e-09, 1e-09, True
        """
        if not _has_dtype(loss, jnp.floating):
            raise TypeError(f"`scale_loss` takes a floating-point loss; got {loss!r}.")
        self._require_room()
        wide = _widen(jnp.asarray(loss))
        return wide * self.scale.astype(wide.dtype)

    def unscale(self, tree: Any) -> Any:
        """Divide a pytree of gradients, or a scaled loss, by the scale.

        The results are in at least float32, since the quotient may be too small for
        float16. Leaves that aren't floating-point or complex pass through unchanged.

        Call it on the scale that multiplied the loss, before :meth:`update`, and
        before anything that looks at the gradients' size, such as clipping.
        """
        self._require_room()

        def divide(leaf: Any) -> Any:
            if not _has_dtype(leaf, jnp.inexact):
                return leaf
            wide = _widen(jnp.asarray(leaf))
            return wide / self.scale.astype(wide.dtype)

        return jax.tree.map(divide, tree)

    @staticmethod
    def all_finite(tree: Any, *, axis_name: Hashable | None = None) -> Array:
        """Whether a pytree is free of NaNs and infinities, as one boolean.

        Args:
            tree: Usually ``(loss, grads)``. Only floating-point and complex leaves are
                tested.
            axis_name: The device axis, under ``pmap`` or ``shard_map``. The answer
                then covers every device's tree, and is the same on all of them.
        """
        finite = jnp.bool_(True)
        for leaf in jax.tree.leaves(tree):
            if _has_dtype(leaf, jnp.inexact):
                finite &= jnp.isfinite(leaf).all()
        if axis_name is not None:
            failures = lax.psum(jnp.int32(~finite), axis_name)
            finite = failures == 0
        return jnp.asarray(finite)

    def update(self, finite: ArrayLike) -> Self:
        """The scale that follows a step that was, or was not, finite.

        Call it once for each step of the optimiser, however many microbatches that
        step has.

        Args:
            finite: One boolean, from :meth:`all_finite`. Given a number, it takes 0,
                NaN and the infinities as failures.

        Raises:
            ValueError: If there is more than one answer for each scale.
        """
        self._require_room()
        finite = jnp.asarray(finite)
        # Outside `pmap`, there is a scale for each device, and an answer for each.
        if finite.shape not in ((), jnp.shape(self.scale)):
            raise ValueError(
                "`finite` must be one boolean for the whole step; got the shape "
                f"{finite.shape}. Use `finite.all()`, or `LossScale.all_finite(grads)`."
            )
        if finite.dtype != bool:
            finite = jnp.isfinite(finite) & (finite != 0)

        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        grow = good_steps >= self.growth_interval
        if_finite = jnp.where(grow, self.scale * self.factor, self.scale)
        scale = jnp.where(finite, if_finite, self.scale / self.factor)
        # One that was stored as float16 may have come back infinite.
        scale = jnp.where(jnp.isfinite(self.scale), scale, _LARGEST_IN_FLOAT16)
        failed_at_floor = ~finite & (self.scale <= self.minimum)
        return dataclasses.replace(
            self,
            scale=jnp.clip(scale, self.minimum, self.maximum),
            good_steps=jnp.where(grow, 0, good_steps),
            floor_failures=jnp.where(failed_at_floor, self.floor_failures + 1, 0),
        )

    def value_and_grad(
        self,
        fun: Callable[..., Any],
        has_aux: bool = False,
        axis_name: Hashable | None = None,
        *,
        argnums: int | Sequence[int] = 0,
    ) -> Callable[..., tuple[Self, Array, Any, Any]]:
        """Like ``jax.value_and_grad``, with the backward pass run at this scale.

        Each call counts as a step, so don't carry the scale that it returns from one
        microbatch to the next: 16 that fail would halve it 16 times. Keep one scale for
        them all, and call :meth:`update` once.

        Args:
            fun: Takes the parameters and other arguments, and returns a scalar loss.
                Return it in float32: a float16 loss can't take a scale above 2**15.
            has_aux: ``fun`` returns ``(loss, aux)``.
            axis_name: The device axis, under ``pmap`` or ``shard_map``. The parameters
                must be replicated along it, and ``fun`` must return the mean loss of
                its own shard. Loss and gradients are then averaged over the devices.
            argnums: The position of the parameters among the arguments. With a
                sequence of positions, the gradients are a tuple.

        Returns:
            A function of the same arguments that returns ``(next scale, finite, value,
            grads)``. The value is the true loss, or ``(loss, aux)``, and the gradients
            are unscaled and in at least float32. Skip the update unless ``finite``,
            which covers the loss and the gradients and is the same on every device.

        Raises:
            TypeError: If the parameters hold something with no gradient, such as a
                random key or a function, or if ``fun`` updates an NNX model's state and
                doesn't return it in ``aux``. Use :meth:`scale_loss` for such models.
        """

        def scaled(*args: Any, **kwargs: Any) -> tuple[Array, Any]:
            params = [args[position] for position in _positions(argnums, len(args))]
            state = [nnx_state(tree) for tree in params]
            loss, aux = _loss_and_aux(fun(*args, **kwargs), has_aux)
            for before, tree in zip(state, params, strict=True):
                if lost := lost_updates(before, tree, aux):
                    raise TypeError(
                        f"`fun` updates the model's state ({', '.join(lost[:4])}), and "
                        f"`value_and_grad` would lose the update. {_USE_THE_STEPS}"
                    )
            # Even if `fun` has averaged the loss, each device differentiates its own.
            return _local(self.scale_loss(loss), axis_name), (loss, aux)

        def run(params: Any, *args: Any, **kwargs: Any) -> tuple[Self, Array, Any, Any]:
            arguments = [params, *args]
            for position in _positions(argnums, len(arguments)):
                _check_differentiable(arguments[position], position)
                arguments[position] = _local(arguments[position], axis_name)

            gradient = jax.grad(scaled, argnums, has_aux=True)
            grads, (loss, aux) = gradient(*arguments, **kwargs)
            grads = self.unscale(grads)
            if axis_name is not None:
                loss, grads = lax.pmean((loss, grads), axis_name)
            finite = self.all_finite((loss, grads))
            value = (loss, aux) if has_aux else loss
            return self.update(finite), finite, value, grads

        return run


# A serialised export stores this name, and the settings in the order of their fields.
# JAX refuses the name if this module is reloaded, and the first class then keeps it.
with contextlib.suppress(ValueError):
    export.register_pytree_node_serialization(
        LossScale,
        serialized_name="steadyjax.LossScale",
        serialize_auxdata=lambda settings: json.dumps(settings).encode(),
        deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
    )


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    """`argnums` as a list of indices into `count` arguments."""
    several = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = [operator.index(position) for position in several]
    if not all(-count <= position < count for position in positions):
        raise TypeError(f"got {argnums=}, but only {count} positional arguments.")
    return positions


def _check_differentiable(params: Any, position: int) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not _has_dtype(leaf, jnp.inexact):
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            place = jax.tree_util.keystr(path) or "its top"
            raise TypeError(
                f"argument {position} must hold only floating-point arrays; got {kind} "
                f"at {place}. Pass that in another argument. {_USE_THE_STEPS}"
            )


def _loss_and_aux(value: Any, has_aux: bool) -> tuple[Array, Any]:
    """What `fun` returned, with the loss in at least float32."""
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        raise TypeError("with has_aux=True, `fun` must return (loss, aux).")
    loss, aux = value if has_aux else (value, None)
    if not _has_dtype(loss, jnp.floating):
        raise TypeError(
            "`fun` must return a floating-point loss, or (loss, aux) with "
            f"has_aux=True; got {loss!r}."
        )
    return _widen(jnp.asarray(loss)), aux


def _has_dtype(x: Any, kind: type) -> bool:
    """Whether `x` is an array or a Python number, with a dtype of this kind."""
    if isinstance(x, float | complex):
        return jnp.issubdtype(type(x), kind)
    is_array = isinstance(x, Array | np.ndarray | np.generic)
    return is_array and jnp.issubdtype(x.dtype, kind)


def _widen(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _local(tree: Any, axis_name: Hashable | None) -> Any:
    """This device's own copy of `tree`, whose gradient `shard_map` won't sum for us."""
    if axis_name is None:
        return tree
    device = lax.axis_index(axis_name)
    return jax.tree.map(lambda x: varying_alike(jnp.asarray(x), device)[0], tree)
