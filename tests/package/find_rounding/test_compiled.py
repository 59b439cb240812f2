"""A program gives the same results with its layers in loops, exactly in integers."""

import os
import re
import threading
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from steadyjax._find import progress
from steadyjax._find.rounding import blocks, body, flows, loops, parts, store
from steadyjax._find.rounding.compiled import Compiled
from tests.package.devices import cpu_only

SEEDS = range(int(os.environ.get("FIND_SEEDS", "6")))
LAYERS = 8


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(parts, "FEWEST_SAVED", 1)
    monkeypatch.setattr(blocks, "LONGEST", 5)
    monkeypatch.setattr(blocks, "TURN_COST", 0.5)
    monkeypatch.setattr(blocks, "BLOCK_COST", 0)
    monkeypatch.setattr(flows, "LONG_BODY", 10)
    monkeypatch.setattr(store, "MOST_BRANCHES", 2)


def inputs(layers=LAYERS):
    rng = np.random.default_rng(0)
    x, *weights = rng.integers(1, 1000, (1 + layers, 3), np.int32)
    return rng.integers(1, 9, layers, np.int32), (x, weights)


def compiled(function, layers=LAYERS):
    return Compiled(function, *inputs(layers), progress.Progress("test"))


def assert_same_results(function):
    switches, arguments = inputs()
    run = compiled(function)
    for each in switches, switches[::-1]:
        expected = function(list(each), *arguments)
        jax.tree.map(np.testing.assert_array_equal, run(each, *arguments), expected)


def chain(switches, x, weights):
    for switch, w in zip(switches, weights, strict=True):
        x = (x * w + switch) ^ x
    return x


def numbered_layers(switches, x, weights):
    for number in range(LAYERS):
        x = lax.mul(x, np.int32(2 * number + 3)) ^ weights[0]
    return x


def sliced_weights(switches, x, weights):
    stack = jnp.stack(weights)
    for number in range(LAYERS):
        x = x * 3 + stack[number]
    return x


def branches_that_differ_in_a_constant(switches, x, weights):
    for number, switch in enumerate(switches):
        x = lax.cond(switch > 4, lambda x, n=number % 3: x * 3 + n, lambda x: -x, x)
    return x


def branches_that_differ_in_order(switches, x, weights):
    for number, w in enumerate(weights):
        subtract = (lambda a, b: a - b) if number % 3 else (lambda a, b: b - a)
        x = 3 * lax.cond(switches[0] > 0, subtract, lambda a, b: a, x, w)
    return x


def there_and_back(switches, x, weights):
    saved = [x]
    for w in weights:
        saved.append(saved[-1] * w + 1)
    gradients = []
    for w, h in zip(weights[::-1], saved[-2::-1], strict=True):
        gradients.append(x ^ h)
        x = x * 5 - w
    return x, gradients, saved[2], saved[5] + saved[3]


def two_carries_that_start_as_one(switches, x, weights):
    a = b = x
    for w in weights:
        a, b = a * w + b, a ^ b
    return a, b


def one_carry_that_starts_as_two(switches, x, weights):
    other = weights[0]
    for w in weights:
        x = other = (x * w) ^ (other + 1)
    return x


def shares_what_the_first_layer_made(switches, x, weights):
    first = None
    for w in weights:
        h = x * w
        first = h if first is None else first
        x = (h + 7) ^ first
    return x


def skips_a_layer(switches, x, weights):
    states = [x, x + 1]
    for w in weights:
        states.append(states[-1] * w + states[-2])
    return states[-1]


def carries_a_key(switches, x, weights):
    keys = [jax.random.key(0)]
    for switch in switches:
        keys.append(jax.random.fold_in(keys[-1], switch))
    return [jax.random.key_data(key) for key in keys[1::3]]


@pytest.mark.parametrize(
    "function",
    [
        chain,
        numbered_layers,
        sliced_weights,
        branches_that_differ_in_a_constant,
        branches_that_differ_in_order,
        there_and_back,
        two_carries_that_start_as_one,
        one_carry_that_starts_as_two,
        shares_what_the_first_layer_made,
        skips_a_layer,
        carries_a_key,
    ],
)
@pytest.mark.parametrize("large", [1, 1000], ids=["in place", "copied"])
def test_layers_become_a_loop_with_the_same_results(function, large, monkeypatch):
    monkeypatch.setattr(body, "LARGE", large)
    monkeypatch.setattr(loops, "run", Mock(wraps=loops.run))
    assert_same_results(function)
    assert loops.run.called


@pytest.mark.parametrize("seed", SEEDS)
def test_layers_with_random_wiring_and_a_few_odd_steps(seed):
    def function(switches, x, weights):
        rng = np.random.default_rng(seed)
        operations = [lax.add, lax.sub, lax.mul, lax.bitwise_xor]

        def step():
            return rng.choice(operations), rng.geometric(0.4)

        layer = [step() for _ in range(rng.integers(1, 6))]
        values = [x]
        for switch, w in zip(switches, weights, strict=True):
            values.append(values[-1] * (2 * switch + 1) + w)
            for usual in layer:
                operation, back = step() if rng.random() < 0.05 else usual
                values.append(
                    operation(values[-1], values[-min(back + 1, len(values))])
                )
        return values[-1], [value for value in values if rng.random() < 0.2]

    assert_same_results(function)


def test_more_layers_do_not_lengthen_the_compiled_program():
    def shared_weights(switches, x, weights):
        return chain(switches, x, weights[:1] * len(weights))

    few, many = (compiled(shared_weights, n).executable.as_text() for n in (10, 100))
    assert few.count(" = ") == many.count(" = ")


def mixed_layers(seed, count):
    """Three kinds of layer in no order, and then a backward pass of a sort."""
    kinds = [
        lambda x, w: (x * w + 1) ^ x,
        lambda x, w: jnp.outer(x, w[:2]).sum(1) - x,
        lambda x, w: (x.astype(jnp.uint8) * 3).astype(x.dtype) + x * w,
    ]

    def function(switches, x, weights):
        rng = np.random.default_rng(seed)
        states = [x + switches[0]]
        order = rng.integers(len(kinds), size=count)
        for kind in order:
            states.append(kinds[kind](states[-1], weights[0]))
        x = states[-1]
        for kind, state in zip(order[::-1], states[-2::-1], strict=True):
            x = kinds[kind](x, state)
        return x, [state for state in states if rng.random() < 0.1]

    return function


@pytest.mark.parametrize("seed", SEEDS)
def test_layers_of_several_kinds_in_any_order(seed, monkeypatch):
    monkeypatch.setattr(blocks, "LONGEST", [2, 5, 800][seed % 3])
    monkeypatch.setattr(loops, "run", Mock(wraps=loops.run))
    assert_same_results(mixed_layers(seed, 30))
    assert loops.run.called


@pytest.mark.parametrize("in_a_scan", [False, True])
def test_ten_times_the_layers_hardly_lengthen_the_compiled_program(in_a_scan):
    def program(count):
        layers = mixed_layers(0, count)

        def scanning(switches, x, weights):
            return lax.scan(
                lambda x, _: (layers(switches, x, weights)[0], 0), x, length=2
            )

        return compiled(scanning if in_a_scan else layers).executable.as_text()

    few, many = program(50), program(500)
    assert many.count(" = ") < 2 * few.count(" = ")


def scanned(function, turns=3, reverse=False):
    """It gives scalars, arrays, one value twice, a weight, a switch and a literal."""

    def outer(switches, x, weights):
        weights = [(w * 3 + 1) ^ w for w in weights]  # These are then in a bank.

        def turn(x, row):
            results = jax.tree.leaves(function(switches, x + row, weights))
            sizes = [(result * 3).max() for result in results * 4]
            return results[0], (sizes, results, sizes[0], weights[1], switches[2], 7)

        rows = jnp.arange(turns)
        last, (sizes, *others) = lax.scan(turn, x, rows, reverse=reverse)
        return last, sizes, others, sizes[1].sum() + last

    return outer


def in_a_branch(function):
    def outer(switches, x, weights):
        def branch(offset):
            return lambda: function(switches, x + offset, weights)

        return lax.cond(switches[0] > switches[-1], branch(1), branch(2))

    return outer


@pytest.mark.parametrize("function", [chain, there_and_back, mixed_layers(0, 12)])
@pytest.mark.parametrize(
    ("wrap", "opened"),
    [
        (scanned, 1),
        (lambda f: scanned(f, reverse=True), 1),
        (lambda f: scanned(f, turns=0), 1),
        (lambda f: scanned(f, turns=flows.MOST_TURNS + 1), 0),
        (in_a_branch, 1),
        (lambda f: scanned(in_a_branch(f)), 2),
    ],
    ids=["scan", "reversed", "empty", "many turns", "cond", "cond in scan"],
)
def test_a_long_body_is_opened_with_the_same_results(
    function, wrap, opened, monkeypatch
):
    monkeypatch.setattr(flows, "run", Mock(wraps=flows.run))
    assert_same_results(wrap(function))
    assert flows.run.call_count == opened


def test_no_traced_value_outlives_its_body():
    with jax.checking_leaks():
        assert_same_results(scanned(in_a_branch(there_and_back)))


def test_a_scan_that_each_layer_has_is_still_shared(monkeypatch):
    def layers(switches, x, weights):
        for _ in range(LAYERS):
            x, _ = lax.scan(lambda x, _: (chain(switches, x, weights), 0), x, length=2)
        return x

    monkeypatch.setattr(flows, "run", Mock(wraps=flows.run))
    assert_same_results(layers)
    assert not flows.run.called


def copies_in_loops(function):
    """The shapes of what the compiled program copies outside its main computation."""
    inner, _ = compiled(function).executable.as_text().split("\nENTRY ")
    shapes = re.findall(r"\[([\d,]+)\]\S* copy\(", inner)
    return {tuple(map(int, shape.split(","))) for shape in shapes}


@cpu_only("reads what the CPU's compiler made")
def test_a_loop_does_not_copy_its_banks():
    def each_bank_feeds_the_other(switches, x, weights):
        states = [(x, x.astype(jnp.int8))]
        for _ in range(20):
            wide, small = states[-1]
            states.append((small.astype(wide.dtype) * 3, wide.astype(small.dtype) * 5))
        return states

    shapes = copies_in_loops(each_bank_feeds_the_other)
    assert not [shape for shape in shapes if shape[1:] == (3,)]


@cpu_only("reads what the CPU's compiler made")
def test_a_loop_copies_small_weights_but_not_large_ones(monkeypatch):
    def function(switches, x, weights):
        x = x[0]
        for w in weights:
            x = (x * w).sum() + 1
        return x

    assert (3,) in copies_in_loops(function)
    monkeypatch.setattr(body, "LARGE", 3)
    assert (3,) not in copies_in_loops(function)


@cpu_only("reads what the CPU's compiler made")
def test_a_block_with_one_turn_is_not_run_on_every_round_of_the_loop():
    def odd_one_in_the_middle(switches, x, weights):
        for number, kind in enumerate(np.random.default_rng(0).integers(2, size=30)):
            x = (x * 3 + 1) ^ x if kind else lax.rev(x, [0]) * x - 5
            if number == 15:
                w = jnp.outer(weights[0], weights[1])
                x = x + lax.cummax(lax.sort(lax.clamp(0, w.T, 500)) @ w, 0).sum(0)
        return x

    computations = compiled(odd_one_in_the_middle).executable.as_text().split("\n\n")
    one_round = max(computations, key=lambda text: text.count(" while("))
    assert one_round.count(" while(") > 3
    assert " conditional(" not in one_round


def test_a_loop_keeps_only_the_turns_that_are_read_later():
    def one_tap(switches, x, weights):
        states = [jnp.tile(x, 10_000)]
        for switch in switches:
            states.append(states[-1] * 3 + switch)
        return states[20] + states[-1]

    memory = compiled(one_tap, 100).executable.memory_analysis()
    assert memory.temp_size_in_bytes < 10 * (3 * 10_000 * 4)


def test_a_long_loop_over_tiny_arrays_is_not_made_into_one_kernel():
    program = compiled(numbered_layers).executable.as_text()
    assert " while(" in program
    assert "xla_cpu_small_call" not in program


def test_callbacks_in_a_loop_run_in_order():
    seen = []

    def function(switches, x, weights):
        for switch in switches:
            jax.debug.callback(lambda n: seen.append(int(n)), switch, ordered=True)
            x = x * 3 + switch
        return x

    switches, arguments = inputs()
    compiled(function)(switches, *arguments)
    jax.effects_barrier()
    assert seen == switches.tolist()


def test_no_traced_value_outlives_its_section(monkeypatch):
    monkeypatch.setattr(parts, "FEWEST_SAVED", 1000)
    with jax.checking_leaks():
        assert_same_results(there_and_back)


def test_progress_shows_while_it_compiles(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_UPDATES", 0.01)
    shown = []
    was_shown = threading.Event()
    meter = progress.Progress("tool")
    monkeypatch.setattr(meter, "_show", lambda x: (shown.append(x), was_shown.set()))
    assert meter.wait_for("compiling", lambda: was_shown.wait(60))
    assert shown[0].startswith("tool: compiling, after ")
