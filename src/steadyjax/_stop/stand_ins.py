"""Telling a given infinity from a computed one, at compiled speed.

The step is run again with a huge finite number standing in for each infinity in its
arguments and constants. An entry that a given infinity reaches is then huge and finite,
and one that overflows or meets a pole is still infinite. The compiler drops all that
the results in question don't need, such as the backward pass.
"""

import contextlib
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from steadyjax._find.trace import internals
from steadyjax._find.trace.function import is_float, is_inexact
from steadyjax._stop.arrays import on_host, plain_settings
from steadyjax._stop.call import Call, Infinity, Results
from steadyjax._stop.callbacks import require_tapped

# Each leaves room to divide a mask by a temperature, or to add several.
HUGE = 2.0**100
HUGE_FLOAT16 = 2.0**13
MOST_PROGRAMS = 100  # An argument that can't be traced may be new on each call.
EXTREMES = {"min": jnp.less, "max": jnp.greater}
# These may pick a stand-in and drop an infinity, where the real step had a tie.
PICKS = {
    *("reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min"),
    *("cummax", "cummin", "cumlogsumexp", "scatter-max", "scatter-min"),
    *("sort", "top_k", "approx_top_k", "gather", "dynamic_slice"),
}


class Rerun(NamedTuple):
    # From a call's leaves, the sign of each output where it is huge and finite, or 0.
    signs: Callable[[list[Any]], list[Any]]
    huge: float


class StandIns:
    def __init__(self) -> None:
        self.programs: dict[Hashable, Rerun | None] = {}
        self.numbers: dict[int, set[Any]] = {}  # Up to two values of each.

    def given(self, asked: set[Infinity], results: Results) -> set[Infinity]:
        """Those that it shows to be given. None are, if it can't run the step."""
        if not asked:
            return set()
        outputs = tuple(sorted({each.position for each in asked}))
        try:
            with plain_settings(), internals.quiet_callbacks():
                if results.is_spoiled_by_numpy:
                    return set()
                signs = self._signs(results, outputs)
        except Exception:  # Whatever it is, a replay can still decide.
            return set()
        found = {x: signs[x.position][results.infinities[x]] for x in asked}
        return {x for x in asked if (found[x] == np.sign(x.value)).all()}

    def _signs(self, results: Results, outputs: tuple[int, ...]) -> dict[int, Any]:
        call, count = results.repeatable, len(outputs)
        wanted = *outputs, *results.suspects
        if results.call.recording and not call.given[0].can_be_traced:
            rerun = self._in_pieces(call, wanted, count)
        else:
            rerun = self._program(call, wanted, count)
        with results.call.callbacks_played(partial(_finite_on_host, huge=rerun.huge)):
            signs = rerun.signs(_finite_leaves(call, rerun.huge))
        return dict(zip(outputs, map(on_host, signs), strict=True))

    def _in_pieces(self, call: Call, wanted: tuple[int, ...], count: int) -> Rerun:
        """All of it runs, and a piece that is already compiled keeps its constants."""
        playback, *_ = call.given
        dtypes = [jnp.result_type(call.kept[i]) for i in call.infinite]
        dtypes += (y.dtype for x in playback.operations for y in x.program.output_types)
        huge = HUGE_FLOAT16 if jnp.float16 in dtypes else HUGE
        key = playback, wanted, count, huge
        if rerun := self.programs.get(key):
            return rerun
        finite = playback.with_code(cache(partial(_with_stand_ins, huge=huge)))

        def signs(leaves: list[Any]) -> list[Any]:
            results = finite(*leaves[1:])
            return _huge_signs([results[i] for i in wanted], count, huge)

        if len(self.programs) < MOST_PROGRAMS:
            self.programs[key] = Rerun(signs, huge)
        return Rerun(signs, huge)

    def _program(self, call: Call, wanted: tuple[int, ...], count: int) -> Rerun:
        """A Python number may be static, so it is traced only once it has changed."""
        arrays, counters = [], []
        for position, leaf in enumerate(call.given):
            if isinstance(leaf, jax.Array | np.ndarray):
                arrays.append(position)
            elif isinstance(leaf, int | float | np.number):
                values = self.numbers.setdefault(position, set())
                if len(values) < 2:
                    values.add(leaf)
                if len(values) == 2:
                    counters.append(position)

        for inputs in arrays + counters, arrays:
            static = sorted(set(range(len(call.given))).difference(inputs))
            fixed = tuple((i, call.given[i]) for i in static)
            key = call.kind, call.structure, wanted, count, fixed
            if key not in self.programs and len(self.programs) < MOST_PROGRAMS:
                self.programs[key] = None
                with contextlib.suppress(Exception):
                    traced = call.trace(inputs, wanted)
                    require_tapped(traced)
                    self.programs[key] = _compiled(traced, inputs, count)
            if rerun := self.programs.get(key):
                return rerun
        raise NotImplementedError("it can't be traced")


def _compiled(traced: Any, inputs: list[int], count: int) -> Rerun:
    if internals.refs_in(traced):
        raise NotImplementedError("it would change a `jax.Ref`")
    huge = HUGE_FLOAT16 if jnp.float16 in _dtypes(traced) else HUGE
    step = core.jaxpr_as_fun(_with_stand_ins(traced, huge))
    signs = jax.jit(lambda *leaves: _huge_signs(step(*leaves), count, huge))
    return Rerun(lambda leaves: signs(*(leaves[i] for i in inputs)), huge)


def _huge_signs(results: list[Any], count: int, huge: float) -> list[Any]:
    """Of the first `count`. If a suspect after those is infinite, every sign is 0."""
    is_clear = ~jnp.array([jnp.isinf(x).any() for x in results[count:]], bool).any()
    return [
        jnp.where(is_clear & _is_a_stand_in(y, huge), jnp.sign(y), 0)
        for y in results[:count]
    ]


def _is_a_stand_in(x: Any, huge: float) -> Any:
    """For each entry. One may have been scaled on its way."""
    return jnp.isfinite(x) & (abs(x) > huge**0.5)


def _finite_leaves(call: Call, huge: float) -> list[Any]:
    finite = {i: _finite(call.kept[i], huge, jnp) for i in call.infinite}
    return [finite.get(i, x) for i, x in enumerate(call.kept)]


def _finite(x: Any, huge: float, xp: Any) -> Any:
    return xp.where(xp.isinf(x), xp.sign(x) * huge, x)


def _finite_on_host(x: Any, huge: float) -> Any:
    return _finite(x, huge, np).astype(x.dtype)


def _dtypes(traced: Any) -> list[Any]:
    equations = internals.equations(traced)
    variables = [x for eqn in equations for x in (*eqn.invars, *eqn.outvars)]
    types = *internals.input_types(traced), *(x.aval for x in variables)
    return [getattr(each, "dtype", None) for each in types]


def _extreme(prefers: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    """It keeps an infinity, which in `minimum(best, loss)` a stand-in would hide."""
    return jnp.where(jnp.isfinite(x + y), jnp.where(prefers(x, y), x, y), x + y)


def _picked(eqn: Any, huge: float, *operands: Any) -> Any:
    """A stand-in that is picked from among infinities counts as one of them."""
    results = eqn.primitive.bind(*operands, **eqn.params)
    is_tie = jnp.array([jnp.isinf(x).any() for x in operands]).any()

    def exposed(y: Any) -> Any:
        if not is_float(y):
            return y
        return jnp.where(is_tie & _is_a_stand_in(y, huge), y * jnp.inf, y)

    return jax.tree.map(exposed, results)


def _with_stand_ins(traced: Any, huge: float) -> Any:
    """With no infinite constant, and no print."""

    def constant(x: Any) -> Any:
        if is_float(x) and np.isinf(value := on_host(x)).any():
            return _finite_on_host(value, huge)
        return x

    def unless_a_print(eqn: Any) -> Any:
        has_refs = any(isinstance(x.aval, jax.ref.AbstractRef) for x in eqn.invars)
        return eqn if eqn.outvars or has_refs else None

    def keeping_infinities(eqn: Any) -> Any:
        name = eqn.primitive.name
        if name in EXTREMES and is_inexact(eqn.outvars[0].aval.dtype):
            return internals.as_call_of(eqn, partial(_extreme, EXTREMES[name]))
        if name in PICKS and is_inexact(eqn.outvars[0].aval.dtype):
            return internals.as_call_of(eqn, partial(_picked, eqn, huge))
        return eqn

    return internals.rewritten(traced, unless_a_print, constant, keeping_infinities)
