"""`find_rounding` on GPT-2, and on programs beside ones that are ten times as long.

Each measurement has a new process, for the reasons in `finding`.
"""

import itertools
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter, truediv
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from steadyjax import find_rounding
from steadyjax._find.rounding.trials import Trials
from tools import gpt2, pretrained
from tools.bench.finding import Size, in_new_process, loss, peak_mib, weights

TOKENS = 64
PAIRS = 3
# The same operations, each time in another order.
LAYERS = [
    "x = x + jnp.tanh(x @ w) / 8",
    "x = x + jnp.tanh(x / 8) @ w",
    "x = x - jnp.tanh(x) @ w / 8",
    "x = x + jnp.tanh(x @ w / 8)",
]
GUILTY = {"float16": "variance = ", "bfloat16": "return x @ table.T"}

Lines = Callable[[int], list[str]]  # From a count to that many lines of source.


class Search(NamedTuple):
    seconds: float
    compilations: int  # Of the program that the trials run.
    trials: int
    trial_seconds: float
    trial_ratio: float  # To a float32 run.
    peak_mib: float


def seconds_for(f: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(f(*args))
    return time.perf_counter() - start


def unrolled(model: SimpleNamespace) -> Callable[..., Any]:
    """GPT-2 with a Python loop, as most Flax models have. It unstacks the weights."""
    stacked = model.params["blocks"]
    model.params["blocks"] = [
        jax.tree.map(itemgetter(number), stacked) for number in range(model.LAYERS)
    ]

    def forward(params: Any, tokens: jax.Array) -> Any:
        x = params["token_table"][tokens] + params["position_table"][: len(tokens)]
        for block in params["blocks"]:
            x = model.block(block, x)
        x = model.layer_norm(params["final_norm"], x)
        return model.output_layer(params["token_table"], x)

    return forward


def gpt2_search(dtype: str, layers: str) -> Search:
    model = gpt2.load()
    forward = unrolled(model) if layers == "unrolled" else model.gpt2
    arguments = model.params, model.tokens[:TOKENS]
    plain = jax.jit(forward)
    jax.block_until_ready(plain(*arguments))

    trials: list[float] = []
    float32_runs: list[float] = []  # One after each trial, since speeds drift.
    compilations: list[str] = []
    untimed = Trials.error

    def timed(*args: Any) -> float:
        start = time.perf_counter()
        error = untimed(*args)
        trials.append(time.perf_counter() - start)
        float32_runs.append(seconds_for(plain, *arguments))
        return error

    def count(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration"):
            compilations.append(str(details["fun_name"]))

    jax.monitoring.register_event_duration_secs_listener(count)
    start = time.perf_counter()
    with mock.patch.object(Trials, "error", timed):
        report = find_rounding(forward, dtype)(*arguments)
    assert report.causes[0].source.startswith(GUILTY[dtype]), report
    return Search(
        seconds=time.perf_counter() - start - sum(float32_runs),
        compilations=sum("wide_twin" in name for name in compilations),
        trials=len(trials),
        trial_seconds=statistics.median(trials),
        trial_ratio=statistics.median(map(truediv, trials, float32_runs)),
        peak_mib=peak_mib(),
    )


def like_lines(count: int) -> list[str]:
    return LAYERS[:1] * count


def mixed_lines(count: int) -> list[str]:
    return random.Random(0).choices(LAYERS, k=count)


def random_formulas(count: int) -> list[str]:
    rng = random.Random(0)

    def formula(depth: int) -> str:
        if depth == 0:
            return rng.choice(["x", "x @ w", f"x * {rng.uniform(0.5, 1):.3f}"])
        if rng.random() < 0.5:
            function = rng.choice(["tanh", "sin", "cos", "abs", "square"])
            return f"jnp.{function}({formula(depth - 1)})"
        return f"({formula(depth - 1)}) {rng.choice('+-*')} ({formula(0)})"

    return [
        f"x = x + jnp.tanh({formula(rng.randint(0, 2))}) / {rng.randint(32, 64)}"
        for _ in range(count)
    ]


def new_shapes(count: int) -> list[str]:
    """The worst case, in which no two lines can share their compiled code."""
    widths = random.Random(0).sample(range(2, 257), count)
    return [f"x = x + jnp.tanh(x @ w[:, :{n}]) @ w[:{n}]" for n in widths]


def long_program(lines_for: Lines, count: int) -> tuple[Any, tuple[jax.Array, ...]]:
    """Its middle line rounds coarsely."""
    lines = lines_for(count)
    lines[count // 2] = "x = (x + 1000) - 1000"
    names: dict[str, Any] = {"jnp": jnp}
    exec("\n    ".join(["def model(w, x):", *lines, "return x"]), names)

    rng = np.random.default_rng(0)
    w = jnp.bfloat16(rng.normal(0, 0.01, (256, 256)))
    x = jnp.bfloat16(rng.normal(size=(64, 256)))
    return jax.jit(names["model"]), (w, x)


def seconds_with_lines(lines_for: Lines, count: int) -> float:
    model, arguments = long_program(lines_for, count)
    jax.block_until_ready(model(*arguments))  # As has anyone who saw it go wrong.
    start = time.perf_counter()
    report = find_rounding(model)(*arguments)
    assert report.causes[0].line == 2 + count // 2, report
    return time.perf_counter() - start


def seconds_to_compile(count: int) -> float:
    """What XLA takes for the program alone, with nothing of ours in it."""
    model, arguments = long_program(new_shapes, count)
    return seconds_for(model.lower(*arguments).compile)


def summed(gradient: Callable[..., Any]) -> Callable[..., Any]:
    """Over two microbatches, in a `scan`."""

    def accumulate(params: Any, tokens: jax.Array) -> Any:
        def add(total: Any, microbatch: jax.Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, gradient(params, microbatch)), None

        zeros = jax.tree.map(jnp.zeros_like, params)
        return jax.lax.scan(add, zeros, tokens.reshape(2, -1))[0]

    return accumulate


def seconds_with_depth(layers: int, in_microbatches: bool = False) -> float:
    """The gradient of an unrolled transformer, whose norm overflows in float16."""
    size = Size(layers, width=128, heads=4, vocabulary=1000, tokens=TOKENS)
    params = weights(size, broken=False)
    first = params["layers"][0]  # It puts hundreds in one feature of the stream.
    first["down"] = first["down"].at[:, 0].multiply(5000)
    gradient = jax.grad(partial(loss, heads=size.heads))
    gradient = jax.jit(summed(gradient) if in_microbatches else gradient)
    start = time.perf_counter()
    report = find_rounding(gradient, "float16")(params, jnp.arange(TOKENS))
    assert "(x * x).mean" in report.causes[0].source, report
    return time.perf_counter() - start


def print_gpt2_table() -> None:
    print(
        "| Layers | Cast to | Whole search, s | Compilations | Trials | One trial, s "
        "| Ratio to a float32 run | Peak MiB |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for layers, dtype in itertools.product(["scanned", "unrolled"], GUILTY):
        search = in_new_process(gpt2_search, dtype, layers)
        print(
            f"| {layers} | {dtype} | {search.seconds:.0f} | {search.compilations} "
            f"| {search.trials} | {search.trial_seconds:.2f} "
            f"| {search.trial_ratio:.1f} | {search.peak_mib:,.0f} |",
            flush=True,
        )


def print_scaling(work: str, measure: Callable[[int], float], length: int) -> None:
    """Times vary from run to run, so one pair of runs says little."""
    short_times, long_times, ratios = [], [], []
    for _ in range(PAIRS):
        short_times.append(in_new_process(measure, length))
        long_times.append(in_new_process(measure, 10 * length))
        ratios.append(long_times[-1] / short_times[-1])
    short, long, ratio = map(statistics.median, (short_times, long_times, ratios))
    print(
        f"| {length} {work} | {short:.1f} | {long:.1f} | {ratio:.1f} "
        f"| {min(ratios):.1f} to {max(ratios):.1f} |",
        flush=True,
    )


def print_table() -> None:
    if reason := pretrained.reason_to_skip():
        print(f"GPT-2 was not timed, since {reason}.")
    else:
        print_gpt2_table()
    print("\n| Program | Time, s | At ten times the length, s | Ratio | Its range |")
    print("|---|--:|--:|--:|--:|")
    print_scaling("layers", seconds_with_depth, 4)
    in_microbatches = partial(seconds_with_depth, in_microbatches=True)
    print_scaling("in microbatches", in_microbatches, 4)
    programs = [like_lines, mixed_lines, random_formulas]
    for lines_for, count in [*itertools.product(programs, [30, 100]), (new_shapes, 25)]:
        work = lines_for.__name__.replace("_", " ")
        print_scaling(work, partial(seconds_with_lines, lines_for), count)
    print_scaling("new shapes, a plain `jit` alone", seconds_to_compile, 25)
