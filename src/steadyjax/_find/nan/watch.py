"""Running iterations of a loop compiled, until one of them does something new.

That is to bring a bad value to an operation or an output where the replay has not yet
seen one of its kind.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find.nan import decisions, flags
from steadyjax._find.nan.bad_entries import INFINITE, MINUS_INF, NAN, PLUS_INF
from steadyjax._find.trace import loops
from steadyjax._find.trace import program as ir
from steadyjax._find.trace.context import Context
from steadyjax._find.trace.devices import side_by_side
from steadyjax._find.trace.evaluator import Evaluator, Run
from steadyjax._find.trace.function import is_float
from steadyjax._find.trace.hooks import arrays_of
from steadyjax._find.trace.program import Value

# Where most bad values begin. One of them may hide among those that an output has.
POLES = {"div", "exp", "log", "log1p", "pow", "rsqrt", "sqrt"}
OUTPUT_KINDS = (PLUS_INF, MINUS_INF, NAN)


class Alarm(IntEnum):
    QUIET = 0
    SEEN_BEFORE = 1
    NEW = 2


class Lookout(NamedTuple):
    """Bad values to look for at an operation: in its result if it is a pole."""

    op: ir.Operation
    kinds: tuple[int, ...]


class Stretch(NamedTuple):
    """The state of a loop after some iterations. The lists go by device."""

    number: Any  # That of the next iteration.
    alarm: Any
    carries: list[list[Any]]
    stacks: list[list[Any]]
    healed: Any  # Whether each output of the body has been all finite.


def lookouts_at(op: ir.Operation) -> list[Lookout]:
    if op.name in POLES:
        return [Lookout(op, (NAN,)), Lookout(op, INFINITE)]
    if tested := flags.looked_for(op):
        return [
            Lookout(op, kinds) for kinds in ((NAN,), INFINITE) if kinds[0] in tested
        ]
    return [Lookout(op, (NAN,))] if decisions.can_swallow(op) else []


def is_callback(op: ir.Operation) -> bool:
    return op.name.endswith("callback")


def compiled_stretch(
    loop: ir.Scan | ir.While, lookouts: Sequence[Lookout], contexts: list[Context]
) -> Callable[..., Stretch]:
    """A function that stops at `stop`, at the end, or just after a new iteration.

    `seen` says which lookouts have seen their kind, and `held` which outputs have.
    """
    inside = [context._replace(is_traced=True) for context in contexts]

    @partial(jax.jit, donate_argnames="stacks")
    def stretch(
        inputs: list[list[Any]],
        carries: list[list[Any]],
        stacks: list[list[Any]],
        start: Any,
        stop: Any,
        seen: Any,
        held: Any,
    ) -> Stretch:
        watch = _Watch(loop, lookouts, seen)

        def runs_from(state: Stretch, evaluator: Evaluator[Any]) -> Any:
            for own, context, carry, stack in zip(
                inputs, inside, state.carries, state.stacks, strict=True
            ):
                values: list[Value[Any]] = list(map(Value, own))
                run = loops.started(evaluator, loop, values, context, list(stack))
                run.carry = list(map(Value, carry))
                yield run

        def goes_on(state: Stretch) -> Any:
            plain = Evaluator[Any]()
            tests = [run.test(state.number) for run in runs_from(state, plain)]
            answers = jnp.stack(arrays_of(plain.finish(side_by_side(tests))))
            return (state.number < stop) & (state.alarm < Alarm.NEW) & answers.any()

        def iterate(state: Stretch) -> Stretch:
            runs, number = list(runs_from(state, watch)), state.number
            tests = watch.finish(side_by_side([run.test(number) for run in runs]))
            steps = [run.advance(number, t) for run, t in zip(runs, tests, strict=True)]
            outputs = watch.finish(side_by_side(steps))
            each = [list(map(_holds, arrays_of(own))) for own in outputs]
            holds = jnp.array(each, bool).reshape(held.shape)
            alarm = jnp.where((holds & ~held).any(), Alarm.NEW, watch.alarm[...])
            return Stretch(
                number + 1,
                alarm,
                [arrays_of(run.carry) for run in runs],
                [run.stacks for run in runs],
                state.healed | ~holds.any(-1),
            )

        healed = jnp.zeros(held.shape[:2], bool)
        first = Stretch(start, watch.alarm[...], carries, stacks, healed)
        return lax.while_loop(goes_on, iterate, first)

    return stretch


class _Watch(Evaluator[Any]):
    """It keeps the alarm in a `Ref`, which loops and branches at any depth can set."""

    def __init__(
        self, loop: ir.Scan | ir.While, lookouts: Sequence[Lookout], seen: Any
    ) -> None:
        self.alarm = jax.new_ref(jnp.int32(Alarm.QUIET))
        self.seen = seen
        self.numbers = {lookout: number for number, lookout in enumerate(lookouts)}
        self.pending: list[tuple[int, Any]] = []
        inner = ir.equations_in(*loop.bodies)
        self.inner_tests = {each.test for each in inner if isinstance(each, ir.While)}

    def operation(
        self, op: ir.Operation, inputs: list[Value[Any]], context: Context
    ) -> list[Value[Any]]:
        if is_callback(op):  # It may raise, or have effects. The replay will run it.
            self.alarm[...] = jnp.int32(Alarm.NEW)
            return [Value(self.zeros(kind)) for kind in op.result_types]
        results = super().operation(op, inputs, context)
        arrays = arrays_of(results if op.name in POLES else inputs)
        for lookout in lookouts_at(op):
            test = jnp.isnan if NAN in lookout.kinds else jnp.isinf
            found = [test(x).any() for x in arrays if _may_be_bad(x)]
            self.pending += [(self.numbers[lookout], each) for each in found]
        return results

    def program(
        self, program: ir.Program, inputs: list[Value[Any]], context: Context
    ) -> Run[Any]:
        results = yield from super().program(program, inputs, context)
        if program in self.inner_tests:  # What a callback didn't give can't end it.
            self._flush()
            return [Value(results[0].array & (self.alarm[...] < Alarm.NEW))]
        return results

    def crossing(self, values: list[Value[Any]], place: Any) -> list[Value[Any]]:
        self._flush()
        return values

    def traced(self, flow: ir.Equation, inputs: Any, contexts: list[Context]) -> Any:
        self._flush()
        return super().traced(flow, inputs, contexts)

    def _flush(self) -> None:
        if self.pending:
            numbers, found = zip(*self.pending, strict=True)
            is_old = self.seen[np.array(numbers)]
            levels = jnp.where(is_old, Alarm.SEEN_BEFORE, Alarm.NEW).astype(jnp.int32)
            level = (levels * jnp.stack(found).astype(jnp.int32)).max()
            self.alarm[...] = jnp.maximum(self.alarm[...], level)
            self.pending = []


def _may_be_bad(array: Any) -> bool:
    """Not a literal, unless it is NaN. An infinite one is a mask, or a test's limit."""
    is_literal = isinstance(array, np.ndarray)
    return is_float(array) and (not is_literal or bool(np.isnan(array).any()))


def _holds(array: Any) -> list[Any]:
    """Whether it has each of `OUTPUT_KINDS`."""
    if not is_float(array):
        return [False] * len(OUTPUT_KINDS)
    is_infinite = jnp.isinf(array)
    is_negative = jnp.real(array) < 0
    tests = is_infinite & ~is_negative, is_infinite & is_negative, jnp.isnan(array)
    return [test.any() for test in tests]
