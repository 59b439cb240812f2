"""Tracing a `scan` or a `cond` anew, so that a long body can be run in parts too.

That is where the layers are, if a training step scans over microbatches.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax import lax

from steadyjax._find.program import Variable
from steadyjax._find.rounding.store import Store
from steadyjax._find.steps import Body, CondFlow, ScanFlow, Step, Steps

LONG_BODY = 2000  # Steps. A shorter one is as quick to compile as it is.
# Parts are slower to run, so over more turns than this they lose what they saved.
MOST_TURNS = 64

RunBody = Callable[[Steps, Store], None]


def is_worth_opening(step: Step) -> bool:
    flow = step.flow
    if flow is None or (isinstance(flow, ScanFlow) and flow.length > MOST_TURNS):
        return False
    bodies = flow.branches if isinstance(flow, CondFlow) else [flow.body]
    return any(
        len(body.program.steps) > LONG_BODY
        or any(map(is_worth_opening, body.program.steps))
        for body in bodies
    )


def run(step: Step, store: Store, run_body: RunBody) -> None:
    """Add its results to the store, as `run_body` does for a program."""
    if isinstance(step.flow, CondFlow):
        _cond(step.flow, step.outputs, store, run_body)
    elif isinstance(step.flow, ScanFlow):
        _scan(step.flow, step.outputs, store, run_body)


def _cond(
    flow: CondFlow, outputs: Sequence[Variable], store: Store, run_body: RunBody
) -> None:
    def take(branch: Body) -> list[Any]:
        inner = store.for_body(branch, [])
        run_body(branch.program, inner)
        return inner.read_all(branch.program.outputs)

    branches = [partial(take, branch) for branch in flow.branches]
    results = lax.switch(store.read(flow.choice), branches)
    store.arrays.update(zip(outputs, results, strict=True))


def _scan(
    flow: ScanFlow, outputs: Sequence[Variable], store: Store, run_body: RunBody
) -> None:
    program, carried = flow.body.program, len(flow.carry)

    def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        inner = store.for_body(flow.body, carry + rows)
        run_body(program, inner)
        results = inner.read_all(program.outputs)
        return results[:carried], results[carried:]

    start, stacks = store.read_all(flow.carry), store.read_all(flow.stacks)
    last, stacked = lax.scan(turn, start, stacks, flow.length, flow.reverse)
    store.arrays.update(zip(outputs, last + stacked, strict=True))
