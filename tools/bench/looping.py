"""`find_nan` beside JAX's own checks, on long loops whose fault comes halfway along."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from tools.bench.finding import finds_the_line, in_new_process, jaxs_checks, plain_call

Program = tuple[Callable[..., Any], tuple[Any, ...]]


def log_gains(length: int) -> jax.Array:
    return jnp.zeros(length).at[length // 2].set(100)


def recurrent_net(length: int) -> Program:
    def total(w: jax.Array, xs: jax.Array) -> jax.Array:
        def cell(state: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
            return jnp.tanh(state @ w) * jnp.exp(x), None

        return lax.scan(cell, jnp.ones(32), xs)[0].sum()

    return jax.jit(jax.grad(total)), (jnp.eye(32), log_gains(length))


def training_run(length: int) -> Program:
    """Epochs of 50 steps of Adam, on a net with three layers of 64."""
    adam = optax.adam(1e-3)

    def loss(layers: Any, batch: jax.Array) -> jax.Array:
        x = batch
        for w in layers:
            x = jax.nn.relu(x @ w)
        return ((x - batch) ** 2).mean()

    def train(key: jax.Array, gains: jax.Array) -> Any:
        def step(state: Any, log_gain: jax.Array) -> tuple[Any, jax.Array]:
            layers, moments, key = state
            key, draw = jax.random.split(key)
            batch = jnp.exp(log_gain) * jax.random.normal(draw, (32, 64))
            value, grads = jax.value_and_grad(loss)(layers, batch)
            updates, moments = adam.update(grads, moments)
            return (optax.apply_updates(layers, updates), moments, key), value

        def epoch(state: Any, row: jax.Array) -> tuple[Any, jax.Array]:
            return lax.scan(step, state, row)

        layers = list(jax.random.normal(key, (3, 64, 64)) / 8)
        state, losses = lax.scan(epoch, (layers, adam.init(layers), key), gains)
        return state[0], losses

    return jax.jit(train), (jax.random.key(0), log_gains(length).reshape(-1, 50))


def seconds(
    tool: Callable[..., None], program: Callable[[int], Program], length: int
) -> float:
    f, arguments = jax.block_until_ready(program(length))
    start = time.perf_counter()
    tool(f, *arguments)
    return time.perf_counter() - start


def print_table() -> None:
    print("| Loop | `find_nan`, s | In first calls | In times of JAX's checks |")
    print("|---|--:|--:|--:|")
    rows = [
        ("A recurrent net's gradient", recurrent_net, 1000),
        ("A recurrent net's gradient", recurrent_net, 10_000),
        ("A training run in two nested scans", training_run, 1000),
    ]
    for name, program, length in rows:
        ours, plain, peer = (
            in_new_process(seconds, tool, program, length)
            for tool in (finds_the_line, plain_call, jaxs_checks)
        )
        figures = f"{ours:.1f} | {ours / plain:.1f} | {ours / peer:.2f}"
        print(f"| {name}, {length:,} steps | {figures} |", flush=True)
