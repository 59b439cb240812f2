"""Running turns in a loop, so that XLA compiles each block only once.

An outer loop goes round the blocks. Each has an inner loop, which runs for as long as
the next turn is its own. In a `switch`, XLA would copy the banks at each turn.
"""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from steadyjax._find.program import Atom
from steadyjax._find.rounding import body
from steadyjax._find.rounding.banks import Banks
from steadyjax._find.rounding.blocks import Turn
from steadyjax._find.rounding.store import Store, entry


@dataclass(frozen=True)
class Loop:
    turns: Sequence[Turn]


class _State(NamedTuple):
    next_turn: Any
    stacks: list[Any]  # One for each bank.


def run(loop: Loop, store: Store, needed_later: set[Atom]) -> None:
    """Add to the store those of its results that are needed later."""
    banks = Banks(loop.turns, needed_later)
    blocks: dict[int, list[Turn]] = {}
    numbers = []  # That of each turn, among those of its block.
    for turn in loop.turns:
        numbers.append(len(blocks.setdefault(turn.block, [])))
        blocks[turn.block].append(turn)
    no_block = max(blocks) + 1
    order = [*(turn.block for turn in loop.turns), no_block]

    def is_next(block: int, state: _State) -> Any:
        return entry(order, state.next_turn) == block

    def take_turn(block: int, state: _State) -> _State:
        turns, number = blocks[block], entry(numbers, state.next_turn)
        inputs = (x for turn in turns for step in turn.steps for x in step.inputs)
        rows = ChainMap(banks.rows(inputs, state.stacks), store.rows)
        written = banks.written[block]

        def always() -> list[Any]:
            results = body.run(turns, number, Store(store.arrays, rows))
            return [results[wire.step][wire.output] for wire in written]

        def never() -> list[Any]:
            return [jnp.zeros(bank.shape, bank.dtype) for bank in written.values()]

        # XLA writes to a bank in place only if it can tell that all reading is over.
        # The test names the turn, or XLA would hoist the block and run it each round.
        values = lax.cond(state.next_turn < len(loop.turns), always, never)
        stacks = banks.updated(state.stacks, turns, number, values)
        return _State(state.next_turn + 1, stacks)

    def go_round(state: _State) -> _State:
        for block in blocks:
            test, turn = partial(is_next, block), partial(take_turn, block)
            state = lax.while_loop(test, turn, state)
        return state

    start = _State(np.uint32(0), banks.empty())
    end = lax.while_loop(lambda state: ~is_next(no_block, state), go_round, start)
    store.rows.update(banks.rows(needed_later, end.stacks))
