"""What `stop_on_nan` adds to a healthy training step."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from steadyjax import stop_on_nan
from tools.bench.finding import Size, loss, weights

FEWEST_ROUNDS = 4
SECONDS_PER_ROW = 3.0


class Work(NamedTuple):
    name: str
    size: Size
    sequences: int
    donates: bool
    logs: bool = False  # A plain function round the jitted one, with `float(loss)`.


class Cost(NamedTuple):
    plain_seconds: float
    watched_seconds: float
    state_bytes: int
    extra_bytes: int  # Held from one call to the next.


def training_step(work: Work) -> tuple[Callable[..., Any], Any, jax.Array]:
    """A transformer's step with Adam, its first state, and a batch."""
    size, adam = work.size, optax.adam(1e-4)

    def batch_loss(params: Any, batch: jax.Array) -> jax.Array:
        return jax.vmap(lambda tokens: loss(params, tokens, size.heads))(batch).mean()

    def step(state: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
        params, moments = state
        value, grads = jax.value_and_grad(batch_loss)(params, batch)
        updates, moments = adam.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), value

    params = weights(size, broken=False)
    tokens = jnp.arange(work.sequences * size.tokens) * 7 % size.vocabulary
    jitted = jax.jit(step, donate_argnums=(0,) if work.donates else ())

    def logging(state: Any, batch: jax.Array) -> tuple[Any, float]:
        state, value = jitted(state, batch)
        return state, float(value)

    return (
        logging if work.logs else jitted,
        (params, adam.init(params)),
        tokens.reshape(work.sequences, -1),
    )


def live_bytes() -> int:
    return sum(array.nbytes for array in jax.live_arrays())


def cost(work: Work) -> Cost:
    """Call the two in turn, so that a busy moment slows both. Wait for each call."""
    plain, state, batch = training_step(work)
    watched = stop_on_nan(plain)
    before = live_bytes()
    for _ in range(2):  # Everything has been compiled by then.
        state = watched(state, batch)[0]
    extra_bytes = live_bytes() - before

    rounds: list[list[float]] = []
    spent = 0.0
    while len(rounds) < FEWEST_ROUNDS or spent < SECONDS_PER_ROW:
        rounds.append([])
        # On a CPU, every other call may pay for new memory. So swap the order.
        order = -1 if len(rounds) % 2 else 1
        for step in (plain, watched)[::order]:
            start = time.perf_counter()
            state = jax.block_until_ready(step(state, batch))[0]
            rounds[-1].append(time.perf_counter() - start)
        rounds[-1] = rounds[-1][::order]
        spent += sum(rounds[-1])
    plain_seconds, watched_seconds = map(statistics.median, zip(*rounds, strict=True))
    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    return Cost(plain_seconds, watched_seconds, state_bytes, extra_bytes)


def all_work() -> list[Work]:
    sequences = 8 if jax.default_backend() == "cpu" else 64
    big = f"100 million parameters, {sequences * Size().tokens:,} tokens"
    tiny = Size(layers=1, width=8, heads=2, vocabulary=16, tokens=4)
    return [
        Work(f"{big}, donated", Size(), sequences, donates=True),
        Work("The same, inside a plain function", Size(), sequences, True, logs=True),
        Work(f"{big}, not donated", Size(), sequences, donates=False),
        Work("900 parameters, 4 tokens, donated", tiny, 1, donates=True),
        Work("The same, inside a plain function", tiny, 1, donates=True, logs=True),
    ]


def print_table(works: list[Work] | None = None) -> None:
    print("| Step | Time in ms, with / without | Ratio | Extra MiB / the state's |")
    print("|---|--:|--:|--:|")
    for work in works or all_work():
        plain, watched, state, extra = cost(work)
        print(
            f"| {work.name} | {1000 * watched:,.2f} / {1000 * plain:,.2f} "
            f"| {watched / plain:.2f} | {extra / 2**20:,.0f} / {state / 2**20:,.0f} |",
            flush=True,
        )
