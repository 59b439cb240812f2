"""One call of a step: its arguments as they were before it, and what came of it."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr
from numpy.typing import NDArray

from steadyjax._find.trace.function import argument_name, parameter_names
from steadyjax._flax import tied_like
from steadyjax._stop import arrays, guards
from steadyjax._stop.arrays import is_deleted
from steadyjax._stop.callbacks import Change
from steadyjax._stop.playback import is_spoiled_by_numpy, playback_of
from steadyjax._stop.recording import Recording

TRACED = (
    "stop_on_nan looks at the values of each call, so it can't be inside `jit`, "
    "`scan`, `grad` or `vmap`. Put it outermost, as in `stop_on_nan(jax.jit(step))`. "
    "The step without it is `step.__wrapped__`."
)


class Arguments(NamedTuple):
    """All that a function gets, with what a `partial` or a method has bound."""

    bound: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    bound_kwargs: dict[str, Any]

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return partial(function, *self.bound, **self.bound_kwargs)

    def apply(self, function: Callable[..., Any]) -> Any:
        return self.bind(function)(*self.args, **self.kwargs)


class Call:
    """A call that is about to be made, or has been."""

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, number: int
    ) -> None:
        self.function = function
        self.number = number
        self.arguments = arguments  # The step may delete these, or change them.
        self.given, self.structure = jax.tree.flatten(arguments, guards.is_iterator)
        _require_values(self.given)
        self.layouts = list(map(arrays.layout, self.given))
        # An array that has to move to other devices isn't donated, so shardings count.
        self.kind = hash(self.structure), *self.layouts
        self.kept = _read(self.given)  # The same leaves, safe from the step.
        self.recording: Recording | None = None

    def keep(self, positions: list[int], copy: arrays.Copier) -> None:
        originals = [self.given[position] for position in positions]
        copies = copy(originals, [self.layouts[position] for position in positions])
        for position, array in zip(positions, copies, strict=True):
            self.kept[position] = array

    def make(self, step: Callable[..., Any], is_recorded: bool) -> Any:
        args, kwargs = self.arguments.args, self.arguments.kwargs
        if not is_recorded:
            return step(*args, **kwargs)
        # It adds to `kept`.
        self.recording = Recording(self.function, self.given, self.kept)
        if self.number == 0:  # A best loss so far may be returned and replaced.
            self.recording.surroundings.remember()
        with self.recording.on():
            return step(*args, **kwargs)

    def read(self, leaves: list[Any]) -> list[Any]:
        """With what each `jax.Ref` holds in its place, as if the step had read it."""
        if self.recording is None or jax.Ref not in set(map(type, leaves)):
            return _read(leaves)
        with self.recording.on():
            return _read(leaves)

    def callbacks_played(
        self, stand_in: Change | None = None
    ) -> AbstractContextManager[None]:
        """In this, a run of what is `repeatable` gets the answers that the call got."""
        if self.recording is None:
            return nullcontext()
        return self.recording.tape.playing(stand_in)

    def repeatable(self, results: list[Any]) -> "Call":
        """A call that gives these results, and can be traced or made again."""
        if self.recording is None:
            return self
        playback, inputs = playback_of(self.recording, results)
        arguments = Arguments((), (playback, *inputs), {}, {})
        return Call(operator.call, arguments, self.number)

    def with_leaves(self, leaves: list[Any]) -> Arguments:
        tree = jax.tree.unflatten(self.structure, leaves)
        rebuilt: Arguments = tied_like(self.arguments, tree)
        return rebuilt

    def argument_names(self) -> list[str]:
        """For each leaf that the arguments have now, as `find_nan` names it."""
        bound, args, kwargs, bound_kwargs = self.arguments
        parameters = parameter_names(self.function, bound + args)
        keyed: list[tuple[int | str, Any]] = [*enumerate(bound + args)]
        keyed += [*sorted(kwargs.items()), *sorted(bound_kwargs.items())]
        return [
            argument_name(parameters, key, list(path))
            for key, argument in keyed
            for path, _ in jax.tree.leaves_with_path(argument, guards.is_iterator)
        ]

    def deleted(self) -> list[int]:
        return [position for position, x in enumerate(self.given) if is_deleted(x)]

    @property
    def is_compiled(self) -> bool:
        """Whether the function's Python code only runs to trace it, as under `jit`."""
        lower = getattr(self.function, "lower", None)
        # `functools.wraps` lends a plain function the attributes of a `pmap`.
        lent = getattr(getattr(self.function, "__wrapped__", None), "lower", None)
        return lower is not None and lower is not lent

    @property
    def is_whole(self) -> bool:
        return not any(map(is_deleted, self.kept))

    def before(self) -> Arguments:
        """The arguments as they were, in new containers."""
        leaves = [
            jax.new_ref(kept) if isinstance(given, jax.Ref) else kept
            for given, kept in zip(self.given, self.kept, strict=True)
        ]
        return self.with_leaves(leaves)

    @cached_property
    def infinite(self) -> list[int]:
        """The positions of the leaves that may have held an infinity."""
        return sorted(arrays.not_finite(dict(enumerate(self.kept))))

    def trace(self, inputs: Sequence[int], outputs: Sequence[int] = ()) -> Any:
        """A jaxpr, from the leaves at these positions to the results at those."""

        def flat_step(*tracers: Any) -> list[Any]:
            leaves = list(self.given)
            for position, tracer in zip(inputs, tracers, strict=True):
                leaves[position] = tracer
            arguments = self.with_leaves(leaves)
            returned = jax.tree.map(_opened, arguments.apply(self.function))
            results = jax.tree.leaves((returned, arguments))
            return [results[position] for position in outputs]

        return jax.make_jaxpr(flat_step)(*(self.kept[i] for i in inputs))

    def again(self) -> "Results":
        """What the step gives for copies of the same arguments."""

        def copied(x: Any) -> Any:
            return x.copy() if isinstance(x, jax.Array | np.ndarray) else x

        arguments = tied_like(self.arguments, jax.tree.map(copied, self.before()))
        call = Call(self.function, arguments, self.number)
        return Results(call, arguments.apply(self.function))


class Infinity(NamedTuple):
    position: int  # Of the result that holds it.
    value: float


class Results:
    """The floats that a call returned, or stored in an argument as Flax NNX does.

    Each has a position, which is the same from call to call.
    """

    def __init__(self, call: Call, returned: Any) -> None:
        self.call = call
        leaves, self.guards = guards.leaves_and_guards(returned)
        if any(map(_hides_fields, leaves)):
            returned = jax.tree.map(_opened, returned)
            leaves, self.guards = guards.leaves_and_guards(returned)
        self.returned = returned
        _require_values(leaves)

        given = set(map(id, call.given))
        after, held_guards = guards.leaves_and_guards(call.arguments)
        self.guards += [
            guard
            for guard in held_guards
            if not given.issuperset(map(id, jax.tree.leaves(guard)))
        ]
        self.first_stored = len(leaves)
        leaves += [None if id(x) in given else x for x in call.read(after)]
        self.floats = _floats(leaves)
        if call.recording and not self.floats:  # Its state is on `self`, say.
            leaves += call.read(call.recording.survivors())
            self.floats = _floats(leaves)
        self.leaves = leaves
        self.totals = arrays.totals(self.floats)

        self.nans: set[int] = set()
        self.infinities: dict[Infinity, NDArray[np.bool_]] = {}  # And their entries.
        for position, total in self.totals.items():
            if not math.isfinite(total):
                self._look_into(position)

    @property
    def stored(self) -> set[int]:
        return {position for position in self.floats if position >= self.first_stored}

    @cached_property
    def repeatable(self) -> Call:
        return self.call.repeatable(self.leaves)

    @property
    def suspects(self) -> range:
        """The positions of what a playback returns after these results."""
        if self.call.recording is None:
            return range(0)
        playback = self.repeatable.given[0]
        return range(len(self.leaves), len(playback.outputs))

    @property
    def foreign(self) -> set[Infinity]:
        """Those in results that no recorded operation made, and no argument is."""
        if self.call.recording is None:
            return set()
        playback = self.repeatable.given[0]
        slots = playback.outputs
        return {x for x in self.infinities if slots[x.position] in playback.foreign}

    @cached_property
    def is_spoiled_by_numpy(self) -> bool:
        recording = self.call.recording
        return recording is not None and is_spoiled_by_numpy(
            recording, self.repeatable.given[0]
        )

    def _look_into(self, position: int) -> None:
        x = arrays.on_host(self.floats[position])
        if np.isnan(x).any() or (np.iscomplexobj(x) and np.isinf(x).any()):
            self.nans.add(position)
            return
        for infinity in np.inf, -np.inf:
            if (entries := np.asarray(x == infinity)).any():
                self.infinities[Infinity(position, infinity)] = entries

    def is_mask(self, infinity: Infinity) -> bool:
        return infinity.value < 0 and not self.infinities[infinity].all()

    def names(self, infinities: set[Infinity]) -> tuple[str, ...]:
        """Of the results with a NaN, or with one of these."""
        names = self.all_names()
        positions = self.nans | {each.position for each in infinities}
        return tuple(names[position] for position in sorted(positions))

    def all_names(self) -> list[str]:
        paths = jax.tree.leaves_with_path
        names = [f"result{keystr(path)}" for path, _ in paths(self.returned)]
        names += [f"the new {name}" for name in self.call.argument_names()]
        others = range(len(self.leaves) - len(names))
        return names + [f"array {n} that the step kept" for n in others]


def _require_values(leaves: list[Any]) -> None:
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, leaves))):
        raise TypeError(TRACED)


def _read(leaves: list[Any]) -> list[Any]:
    """The leaves, with what each `jax.Ref` holds now in its place."""
    return [x[...] if type(x) is jax.Ref else x for x in leaves]


def _floats(leaves: list[Any]) -> dict[int, Any]:
    return arrays.floats(dict(enumerate(leaves)))


def _hides_fields(leaf: Any) -> bool:
    """Whether it is a record that is not a pytree, such as a plain dataclass."""
    if isinstance(leaf, jax.Array) or callable(leaf):
        return False
    return hasattr(leaf, "__dict__") or hasattr(leaf, "__dataclass_fields__")


def _opened(leaf: Any) -> Any:
    if not _hides_fields(leaf):
        return leaf
    fields = getattr(leaf, "__dataclass_fields__", None) or vars(leaf)
    return {name: getattr(leaf, name, None) for name in fields}
