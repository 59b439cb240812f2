"""Tracing and calling the user's function, without changing its arguments."""

import copy
import inspect
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from steadyjax._find.trace import internals
from steadyjax._find.trace.leak_guard import protected
from steadyjax._flax import tied_like

REFS = (
    "a `jax.Ref`, which a call could change. Pass a function that takes and returns "
    "plain arrays."
)
NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Trace(NamedTuple):
    jaxpr: Any
    inputs: list[tuple[str, Any]]  # The name and value of each of its inputs.
    output_names: list[str]

    @property
    def donates(self) -> bool:
        return internals.donates(self.jaxpr)

    def call_on_copies(self) -> dict[str, Any]:
        """A function may donate an array that it holds. Its trace can take a copy."""
        run = internals.with_constants(self.jaxpr, _copied)
        with warnings.catch_warnings():  # Its caller may have silenced this one.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            results = run(*(_copied(array) for _, array in self.inputs))
        return dict(zip(self.output_names, results, strict=True))


class Wrapper:
    """One of ours round a user's function. It can't be traced, so we look inside it."""

    __wrapped__: Callable[..., Any]


def unbound(
    f: Callable[..., Any],
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The function at the heart of `f`, and the arguments that are bound to it."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while True:
        if isinstance(f, Wrapper):
            f = f.__wrapped__
        elif isinstance(f, partial):
            args, kwargs, f = (*f.args, *args), f.keywords | kwargs, f.func
        elif inspect.ismethod(f):
            args, f = (f.__self__, *args), f.__func__
        elif any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(f)):
            return operator.call, (f, *args), kwargs
        else:
            return f, args, kwargs


class Invocation:
    """A function, the arguments to call it with, and a test of which results count."""

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        counts: Callable[[Any], bool],
        named_like: "Invocation | None" = None,
    ) -> None:
        self.counts = counts
        # What the function is bound to is an argument too, to be named and kept safe.
        self.f, bound, bound_kwargs = unbound(f)
        args, kwargs = (*bound, *args), bound_kwargs | kwargs
        self.parameters = parameter_names(self.f, args)
        self.bound_count = len(bound)
        if named_like:  # Another function, that gets the same arguments.
            own = (self.parameters + ["self"] * len(bound))[: len(bound)]
            self.parameters = own + named_like.parameters[named_like.bound_count :]

        self.given = args, kwargs
        with_paths, self.structure = jax.tree.flatten_with_path((args, kwargs))
        self.leaves = [leaf for _, leaf in with_paths]
        self.names = [self._argument_name(path) for path, _ in with_paths]
        for name, leaf in zip(self.names, self.leaves, strict=True):
            _require_usable(leaf, name)

    def with_arrays(self, change: Callable[[Any], Any]) -> "Invocation":
        """The same call, with `change` applied to each argument that is traced."""
        changed = copy.copy(self)
        changed.leaves = [change(x) if _is_input(x) else x for x in self.leaves]
        return changed

    def trace(self, traced_as: Callable[[Any], Any] = lambda x: x) -> Trace:
        positions = [i for i, leaf in enumerate(self.leaves) if _is_input(leaf)]
        inputs = [(self.names[i], self.leaves[i]) for i in positions]
        output_names: list[str] = []

        def flat_function(*tracers: Any) -> list[Any]:
            leaves = list(self.leaves)
            for position, tracer in zip(positions, tracers, strict=True):
                leaves[position] = tracer
            results = self.results(leaves)
            output_names.extend(results)
            return list(results.values())

        try:
            with protected([self.f, *self.leaves]):
                jaxpr = jax.make_jaxpr(flat_function)(
                    *(traced_as(x) for _, x in inputs)
                )
        except NEEDS_VALUES as error:
            raise TypeError(
                "This function can't be traced, because its Python code needs the "
                "value of an array, as `if x > 0`, `float(x)`, `x[mask]` and NumPy's "
                "functions do. Pass only the part that `jax.jit` would accept, such as "
                "the step without its logging. Or use `lax.cond` or `jnp.where` "
                "there.\n\n"
                f"JAX says: {error}"
            ) from error
        if internals.refs_in(jaxpr):
            raise TypeError(f"This function uses {REFS}")
        return Trace(jaxpr, inputs, output_names)

    def call(self, trace: Trace | None) -> dict[str, Any]:
        """Run it as its user would, unless its trace shows that it donates."""
        if trace and trace.donates:
            return trace.call_on_copies()
        return self.results(self.leaves)

    def results(self, leaves: list[Any]) -> dict[str, Any]:
        """What it returns, or stores in an argument as Flax NNX does."""
        # New containers and NumPy arrays, so that it can't change the user's.
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
        args, kwargs = tied_like(self.given, jax.tree.unflatten(self.structure, leaves))
        returned = _as_dict(self.f(*args, **kwargs))

        results = {}
        for path, leaf in jax.tree.leaves_with_path(returned):
            name = f"result{keystr(path)}"
            _require_no_hidden_arrays(leaf, name)
            results[name] = leaf
        given = set(map(id, leaves))
        for path, leaf in jax.tree.leaves_with_path((args, kwargs)):
            if id(leaf) not in given:
                results[f"the new {self._argument_name(path)}"] = leaf
        return {name: leaf for name, leaf in results.items() if self.counts(leaf)}

    def _argument_name(self, path: tuple[Any, ...]) -> str:
        group, argument, *rest = path
        key = argument.key if group.idx == 1 else argument.idx
        return argument_name(self.parameters, key, rest)


def parameter_names(f: Callable[..., Any], args: tuple[Any, ...]) -> list[str]:
    """For a function and arguments that have come from `unbound`."""
    if f is operator.call:
        return ["self", *_positional_parameters(args[0])]
    return _positional_parameters(f)


def argument_name(parameters: list[str], key: int | str, path: list[Any]) -> str:
    """Such as `state.params['w']`, from a position or a keyword and the path inside."""
    if isinstance(key, int):
        key = parameters[key] if key < len(parameters) else f"args[{key}]"
    return f"{key}{keystr(tuple(path))}"


def is_float(leaf: Any) -> bool:
    """Whether this is a number or an array that could hold a NaN."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return is_inexact(leaf.dtype)
    return isinstance(leaf, float | complex)


def is_number(leaf: Any) -> bool:
    return is_float(leaf) or isinstance(leaf, jax.Array | np.ndarray)


@cache
def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def without_keys(array: Any) -> Any:
    """A random key's numbers, or else the array itself."""
    is_key = isinstance(array, jax.Array) and jnp.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )
    return jax.random.key_data(array) if is_key else array


def _as_dict(returned: Any) -> Any:
    """A mapping that is no pytree, as the output of a `transformers` model is."""
    is_leaf = isinstance(returned, Mapping) and jax.tree_util.all_leaves([returned])
    return dict(returned) if is_leaf else returned


def _copied(array: Any) -> Any:
    return array.copy() if isinstance(array, jax.Array) else array


def _is_input(leaf: Any) -> bool:
    """Whether to trace this leaf. Others stay as they are, since they may be static."""
    if isinstance(leaf, float | np.floating):
        return math.isnan(leaf)
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray) and is_float(leaf)
    )


def _positional_parameters(f: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:  # It is written in C.
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _require_usable(leaf: Any, name: str) -> None:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            f"`{name}` is a tracer, and has no values to look at. Put `jit`, `grad` "
            "and `vmap` inside: give the tool `jax.grad(f)` as its function."
        )
    if isinstance(leaf, jax.Ref):
        raise TypeError(f"`{name}` is {REFS}")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(
            f"`{name}` has been deleted, as happens when a step donates it. Keep a "
            "copy from before the step, with `jax.tree.map(jnp.copy, state)`."
        )


def _require_no_hidden_arrays(leaf: Any, name: str) -> None:
    """A fault in an object that isn't a pytree would go unseen."""
    if isinstance(leaf, jax.Array):
        return
    fields = jax.tree.leaves(getattr(leaf, "__dict__", None) and dict(vars(leaf)))
    if any(isinstance(field, jax.core.Tracer) for field in fields):
        raise TypeError(
            f"`{name}` is a {type(leaf).__name__}, which holds arrays but is not a "
            "pytree. Return its fields, or use `jax.tree_util.register_dataclass`."
        )
