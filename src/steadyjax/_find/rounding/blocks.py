"""Cutting a program into blocks that recur, as the layers of an unrolled model do.

It is byte-pair encoding, as in a tokenizer. Each step is a letter, and neighbours are
joined into words for as long as that pays. Longer words mean more steps to compile,
and shorter ones mean more turns of a loop.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from steadyjax._find.steps import Step

LONGEST = 800  # Steps. Up to here, XLA takes about as long to compile each.
# Rough costs, in units of the time that it takes to compile a step.
TURN_COST = 3  # That of passing values to a block and back, in all the trials.
BLOCK_COST = 10  # That of compiling the loop around a block.

Word = tuple[int, ...]
Pair = tuple[Word, Word]


class Wire(NamedTuple):
    """Where an input comes from, if that is inside its block."""

    step: int
    output: int


Wiring = tuple[tuple[Wire | None, ...], ...]  # For each input of each step.


class Turn(NamedTuple):
    """Steps in a row. The turns of one block have the same signatures and wiring."""

    block: int
    steps: Sequence[Step]
    wiring: Wiring


def turns_of(steps: Sequence[Step]) -> list[Turn]:
    """The same steps in the same order."""
    words = _letters(steps)
    while pairs := _pairs_to_join(words):
        words = _joined(words, pairs)

    blocks: dict[Hashable, int] = {}
    turns = []
    edges = pairwise(accumulate(map(len, words), initial=0))
    for word, (start, stop) in zip(words, edges, strict=True):
        wiring = _wiring(steps[start:stop])
        block = blocks.setdefault((word, wiring), len(blocks))
        turns.append(Turn(block, steps[start:stop], wiring))
    return turns


def saved_by_a_loop(turns: Sequence[Turn]) -> int:
    lengths = {turn.block: len(turn.steps) for turn in turns}
    cost = sum(lengths.values()) + BLOCK_COST * len(lengths) + TURN_COST * len(turns)
    return sum(len(turn.steps) for turn in turns) - cost


def _letters(steps: Sequence[Step]) -> list[Word]:
    """A rare step goes by its types alone, since each layer may slice out its own row.

    It is rare if it comes once, or twice, as when a backward pass does it again.
    """
    counts = Counter(step.kind for step in steps)
    return [(s.kind if counts[s.kind] > 2 else s.signature,) for s in steps]


def _pairs_to_join(words: list[Word]) -> set[Pair]:
    """The commonest of those that are worth it, leaving out any that could overlap."""
    uses = Counter(words)
    pairs: set[Pair] = set()
    firsts: set[Word] = set()
    seconds: set[Word] = set()
    commonest = 0
    for (first, second), count in Counter(pairwise(words)).most_common():
        if count < commonest / 2:
            break
        could_overlap = first in seconds or second in firsts
        if not could_overlap and _is_worth_joining(first, second, count, uses):
            commonest = max(commonest, count)
            pairs.add((first, second))
            firsts.add(first)
            seconds.add(second)
    return pairs


def _is_worth_joining(
    first: Word, second: Word, count: int, uses: Counter[Word]
) -> bool:
    if first == second:  # Four in a row are three pairs, but give two words.
        joins, words_used = (count + 1) // 2, count + 1
    else:
        joins, words_used = count, count
    no_longer_needed = [word for word in {first, second} if uses[word] <= words_used]
    saved = TURN_COST * joins + sum(len(word) + BLOCK_COST for word in no_longer_needed)
    length = len(first) + len(second)
    return length <= LONGEST and saved > length + BLOCK_COST


def _joined(words: list[Word], pairs: set[Pair]) -> list[Word]:
    joined = []
    index = 0
    while index < len(words):
        if index + 1 < len(words) and (words[index], words[index + 1]) in pairs:
            joined.append(words[index] + words[index + 1])
            index += 2
        else:
            joined.append(words[index])
            index += 1
    return joined


def _wiring(steps: Sequence[Step]) -> Wiring:
    makers: dict[Hashable, Wire] = {
        variable: Wire(index, output)
        for index, step in enumerate(steps)
        for output, variable in enumerate(step.outputs)
    }
    return tuple(tuple(map(makers.get, step.inputs)) for step in steps)
