"""Telling a given infinity from a computed one, at compiled speed.

The step is run again with a huge finite number standing in for each infinity in its
arguments and constants. An entry that a given infinity reaches is then huge and finite,
and one that overflows or meets a pole is still infinite. The compiler drops all that
the results in question don't need, such as the backward pass.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from steadyjax._find.trace import internals
from steadyjax._find.trace.function import is_float, is_inexact
from steadyjax._find.trace.primitives import Trait, has
from steadyjax._stop.arrays import on_host, plain_settings
from steadyjax._stop.call import Call, Infinity, Results

# Each leaves room to divide a mask by a temperature, or to add several.
HUGE = 2.0**100
HUGE_FLOAT16 = 2.0**13
MOST_PROGRAMS = 100  # An argument that can't be traced may be new on each call.
EXTREMES = {"min": jnp.less, "max": jnp.greater}

# The sign of each output where it is huge and finite, or else 0.
Rerun = Callable[[Call], dict[int, Any]]


class StandIns:
    def __init__(self) -> None:
        self.programs: dict[Hashable, Rerun | None] = {}
        self.numbers: dict[int, set[Any]] = {}  # Up to two values of each.
        self.calls_back = False  # Whether the step may draw a batch in a callback.

    def given(self, asked: set[Infinity], results: Results) -> set[Infinity]:
        """Those that it shows to be given. None are, if it can't run the step."""
        if not asked:
            return set()
        outputs = tuple(sorted({each.position for each in asked}))
        try:
            with plain_settings(), internals.quiet_callbacks():
                call = results.repeatable
                huge = self._program(call, outputs, results.suspects)(call)
                signs = {position: on_host(x) for position, x in huge.items()}
        except Exception:  # Whatever it is, a replay can still decide.
            return set()
        found = {x: signs[x.position][results.infinities[x]] for x in asked}
        return {x for x in asked if (found[x] == np.sign(x.value)).all()}

    def _program(self, call: Call, outputs: tuple[int, ...], suspects: range) -> Rerun:
        """A Python number may be static, so it is traced only once it has changed."""
        arrays, counters = [], []
        for position, leaf in enumerate(call.given):
            if isinstance(leaf, jax.Array | jax.Ref | np.ndarray):
                arrays.append(position)
            elif isinstance(leaf, int | float | np.number):
                values = self.numbers.setdefault(position, set())
                if len(values) < 2:
                    values.add(leaf)
                if len(values) == 2:
                    counters.append(position)

        for inputs in arrays + counters, arrays:
            static = sorted(set(range(len(call.given))).difference(inputs))
            key = call.kind, outputs, *((i, call.given[i]) for i in static)
            if key not in self.programs and len(self.programs) < MOST_PROGRAMS:
                self.programs[key] = None
                with contextlib.suppress(Exception):
                    traced = call.trace(inputs, (*outputs, *suspects))
                    self.calls_back |= any(map(_draws, _equations(traced)))
                    self.programs[key] = _compiled(traced, inputs, outputs)
            if rerun := self.programs.get(key):
                return rerun
        raise NotImplementedError("it can't be traced")


def _compiled(traced: Any, inputs: list[int], outputs: tuple[int, ...]) -> Rerun:
    """If one of the suspects after the outputs is infinite, every sign is 0."""
    huge = HUGE_FLOAT16 if jnp.float16 in _dtypes(traced) else HUGE
    step = core.jaxpr_as_fun(_with_stand_ins(traced, huge))

    @jax.jit
    def signs(*leaves: Any) -> dict[int, Any]:
        results = step(*leaves)
        suspects = results[len(outputs) :]
        is_clear = ~jnp.array([jnp.isinf(x).any() for x in suspects], bool).any()
        return {
            position: jnp.where(
                is_clear & jnp.isfinite(y) & (abs(y) > huge**0.5), jnp.sign(y), 0
            )
            for position, y in zip(outputs, results, strict=False)
        }

    def rerun(call: Call) -> dict[int, Any]:
        finite = {i: _finite(call.kept[i], huge, jnp) for i in call.infinite}
        return dict(signs(*(finite.get(i, call.kept[i]) for i in inputs)))

    return rerun


def _finite(x: Any, huge: float, xp: Any) -> Any:
    return xp.where(xp.isinf(x), xp.sign(x) * huge, x)


def _dtypes(traced: Any) -> list[Any]:
    variables = [x for eqn in _equations(traced) for x in (*eqn.invars, *eqn.outvars)]
    types = *internals.input_types(traced), *(x.aval for x in variables)
    return [getattr(each, "dtype", None) for each in types]


def _equations(jaxpr: Any) -> Iterator[Any]:
    jaxpr, _ = internals.opened(jaxpr)
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from _equations(inner)


def _draws(eqn: Any) -> bool:
    """Whether it is a callback with both a result and an effect."""
    return bool(eqn.outvars and eqn.effects) and has(eqn.primitive.name, Trait.OPAQUE)


def _extreme(prefers: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    """It keeps an infinity, which in `minimum(best, loss)` a stand-in would hide."""
    return jnp.where(jnp.isfinite(x + y), jnp.where(prefers(x, y), x, y), x + y)


def _gone() -> NoReturn:
    raise NotImplementedError("what the callback gave is gone")


def _with_stand_ins(traced: Any, huge: float) -> Any:
    """With no infinite constant, and no effect on the world."""

    def constant(x: Any) -> Any:
        if isinstance(x, jax.Ref):
            raise NotImplementedError("it would change a `jax.Ref`")
        if is_float(x) and np.isinf(value := on_host(x)).any():
            return _finite(value, huge, np).astype(value.dtype)
        return x

    def equation(eqn: Any) -> Any:
        types = [x.aval for x in eqn.outvars]
        has_refs = any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars)
        if not (types or has_refs):  # A print.
            return None
        if _draws(eqn):  # The compiler drops a pure callback, unless a result needs it.
            return internals.as_call_of(eqn, lambda *_: jax.pure_callback(_gone, types))
        if eqn.primitive.name in EXTREMES and is_inexact(types[0].dtype):
            prefers = EXTREMES[eqn.primitive.name]
            return internals.as_call_of(eqn, partial(_extreme, prefers))
        return eqn

    return internals.rewritten(traced, equation, constant)
