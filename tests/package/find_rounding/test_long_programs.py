"""Programs with many lines, which are tried in groups, and with long loops."""

import re
from collections import Counter
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from steadyjax import find_rounding
from steadyjax._find.report import progress
from steadyjax._find.rounding import search
from steadyjax._find.trace import compiled
from tests.package.find_nan.marks import text
from tests.package.find_rounding.marks import first_cause

X = np.random.default_rng(0).normal(size=64).astype(np.float16)
IN_GROUPS = "tried only in groups"


def model_of(lines, **names):
    """`lines[i]` is on line `i + 2`."""
    exec("\n    ".join(["def model(x):", *lines, "return x"]), names)
    return names["model"]


@pytest.fixture
def ticks(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(progress.Progress, "tick", lambda p: counts.update([p.work]))
    return counts


def test_the_worst_groups_are_opened(ticks):
    lines = ["x = x * 1.5", "x = x / 1.5"] * 50
    lines[20] = "x = 1.5 * ((x + 512) - 512)"
    lines[76] = "x = 1.5 * ((x + 2048) - 2048)"
    report = find_rounding(model_of(lines))(X)
    assert [cause.line - 2 for cause in report.causes[:2]] == [76, 20]
    assert 0 < ticks["trying group"] < len(lines) / 2
    assert IN_GROUPS not in text(report)


def test_small_roundings_that_add_up_do_not_open_every_group(ticks):
    lines = ["x = x + 2**-12"] * 256  # Each loses its step, and a group loses eight.
    lines[100] = "x = (x + 32) - 32"
    report = find_rounding(model_of(lines), tolerance=0.001)(1 + abs(X) / 8)
    assert report.causes[0].line - 2 == 100
    assert 0 < ticks["trying group"] < len(lines) / 4
    bound = re.search(rf"{IN_GROUPS}, .*? error of (\S+)\. ", text(report))
    eight_steps = 8 * 2**-12 / np.mean(1 + abs(X) / 8)
    assert float(bound[1]) == pytest.approx(eight_steps, rel=0.05)


def calling_a_helper(gains):
    """Line `i + 2` calls a helper, which loses as many digits as `gains[i]` says."""

    def helper(x, gain):
        return (x + gain) - gain

    calls = [f"x = helper(x, gains[{i}]) + 2**-10" for i in range(len(gains))]
    return model_of(calls, helper=helper, gains=np.float16(gains))


@pytest.mark.parametrize("guilty", [[217], [3, 290]])
def test_the_guilty_callers_of_a_helper_are_found_among_hundreds(ticks, guilty):
    gains = np.zeros(300)
    gains[guilty] = [1024, 2048][: len(guilty)]
    report = find_rounding(calling_a_helper(gains))(X)
    called_by = re.search(r"called by(.*?)if widened", text(report))[1]
    assert [int(n) - 2 for n in re.findall(r"<string>:(\d+)", called_by)] == guilty
    assert "perhaps others" not in called_by
    assert ticks["looking closer, with trial"] < 70


def test_a_helper_that_is_guilty_at_hundreds_of_lines_says_that_some_were_left():
    report = find_rounding(calling_a_helper(np.full(300, 1024)))(X)
    assert re.search(r"called by each of .* and perhaps others", text(report))


@pytest.mark.parametrize(
    ("count", "every", "is_complete"),
    [(64, 2, True), (200, 40, True), (200, 10, False), (400, 1, False)],
)
def test_only_guilty_scopes_are_named_and_counted(ticks, count, every, is_complete):
    def model(x):
        results = []
        for number in range(count):
            gain = 0 if number % every else 1024
            with jax.named_scope(f"layer{number}"):
                results.append((x + gain) - gain)
        return results

    scopes = re.search(r" scope (.*?)if widened", text(find_rounding(model)(X)))[1]
    named = [int(number) for number in re.findall(r"layer(\d+)", scopes)]
    assert named
    assert not any(number % every for number in named)
    total = len(named) + int(re.search(r"and (\d+) more", scopes)[1])
    assert total == count // every if is_complete else total < count // every
    assert ("perhaps others" not in scopes) == is_complete
    assert ticks["looking closer, with trial"] < 110


def test_the_one_weight_that_overflows_is_found_among_hundreds(ticks):
    weights = {f"w{number}": np.float32(X) for number in range(300)}
    weights["w171"] = weights["w171"] * 1e6

    def decay(weights):
        return jax.tree.map(lambda w: w / 1024, weights)

    report = find_rounding(decay, "float16")(weights)
    assert "weights['w171'] reaches" in text(report)
    assert ticks["looking closer, with trial"] < 50


def searched(errors):
    """The groups, after a search of lines whose errors add up, and its trials."""
    trials = Mock(error=Mock(side_effect=lambda sites: errors[list(sites)].sum()))
    groups = search._Groups(trials, [[index] for index in range(len(errors))])
    groups.search()
    return groups, trials.error.call_count


def test_a_worse_line_is_found_behind_groups_of_small_roundings():
    errors = np.zeros(2048)
    errors[:64], errors[64:128] = 5e-4, 4e-4  # Groups of 0.032 and 0.026.
    errors[256:320], errors[300] = 5e-4, 0.01  # This one is followed first.
    errors[1500] = 0.02
    groups, _ = searched(errors)
    assert max(groups.line_errors, key=groups.line_errors.get) == 1500


@pytest.mark.parametrize("seed", range(5))
def test_no_line_that_matters_is_passed_over_without_a_note(seed):
    rng = np.random.default_rng(seed)
    errors = 1e-5 * rng.lognormal(sigma=seed, size=2048)
    groups, trials = searched(errors)
    assert trials <= search.MOST_GROUPS + search.MOST_CAUSES * 2 * np.log2(64)
    left = groups.worst_of(groups.unopened)
    bound = groups.unopened[left] if left else max(groups.line_errors.values()) / 10
    assert np.delete(errors, list(groups.line_errors)).max() <= bound


def test_a_group_is_left_once_its_error_is_seen_to_be_spread_evenly():
    errors = np.full(2048, 1e-4)
    errors[1500] = 0.02
    _, trials = searched(errors)
    to_the_bad_line = 2 * np.log2(2048 / search.MOST_GROUPS)
    assert trials == search.MOST_GROUPS + to_the_bad_line + 2


def test_two_equally_bad_lines_in_one_group_are_both_found():
    errors = np.full(2048, 1e-6)
    errors[[10, 50]] = 0.02
    groups, _ = searched(errors)
    assert {10, 50} <= set(groups.line_errors)


def training_step(layers, x, key):
    def loss(layers):
        h = x
        for number, w in enumerate(layers):
            with jax.named_scope(f"layer{number}"):
                keep = jax.random.bernoulli(
                    jax.random.fold_in(key, number), 0.9, x.shape
                )
                h = h + jnp.tanh(h @ w.T) * keep / (1 + number)
        h, _ = lax.scan(lambda h, row: (h + row / 8, None), h, layers[0])
        coarse = lax.optimization_barrier(h + 200) - 200  # guilty
        return jnp.mean(coarse**2)

    value, gradient = jax.value_and_grad(loss)(layers)
    return {"loss": value, "gradient": gradient, "x": x, "again": value, "one": 1.0}


def accumulating(layers, xs, key):
    def add(total, x):
        results = lax.cond(
            x[0, 0] < 100,
            lambda: training_step(layers, x, key),
            lambda: jax.tree.map(jnp.zeros_like, training_step(layers, x, key)),
        )
        return jax.tree.map(jnp.add, total, results["gradient"]), results["loss"]

    return lax.scan(add, jax.tree.map(jnp.zeros_like, layers), xs)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_compiled_loop_gives_the_report_of_one_that_is_not(monkeypatch, dtype):
    weights = np.random.default_rng(0).normal(size=(5, 4, 4))
    weights = jnp.asarray(weights, "f4" if dtype else "bfloat16")
    arguments = list(weights[2:]), weights[:2], jax.random.key(0)

    plain = find_rounding(accumulating, dtype)(*arguments)
    assert plain.causes[0].source.endswith("# guilty")
    monkeypatch.setattr(compiled, "LONG", 1)
    assert str(find_rounding(accumulating, dtype)(*arguments)) == str(plain)


def compilations(caplog, f, *args):
    jax.clear_caches()
    caplog.clear()
    with jax.log_compiles():
        assert find_rounding(jax.jit(f))(*args).causes
    return sum(line.startswith("Compiling") for line in caplog.messages)


def test_more_lines_of_one_kind_compile_nothing_more(caplog):
    def model(count):
        return model_of(["x = x * 1.5", "x = x / 1.5"] * count + ["x = (x * 400) ** 2"])

    assert compilations(caplog, model(100), X) == compilations(caplog, model(1), X)


@pytest.mark.parametrize("loop", ["scan", "nested scans", "while", "collective"])
def test_a_long_loop_over_small_arrays_is_not_run_from_python(monkeypatch, loop):
    def add(total, _=None):
        return total + 1, None  # guilty

    def repeated(f, count):
        return lambda total, _=None: lax.scan(f, total, length=count)

    def until_done(total):
        state = lax.while_loop(
            lambda state: state[0] < 10_000,
            lambda state: (state[0] + 1, add(state[1])[0]),
            (0, total),
        )
        return state[1]

    def on_a_mesh(total):
        f = repeated(lambda total, _: add(lax.pmax(total, "i")), 10_000)
        mesh = jax.sharding.Mesh(jax.devices(), "i")
        return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(total)

    f = {
        "scan": repeated(add, 10_000),
        "nested scans": repeated(repeated(repeated(repeated(add, 10), 10), 10), 10),
        "while": until_done,
        "collective": on_a_mesh,
    }[loop]
    monkeypatch.setattr(progress.Progress, "refresh", refresh := Mock())
    assert first_cause(f, jnp.zeros((), jnp.bfloat16)).error == pytest.approx(0.9744)
    assert 0 < refresh.call_count < 100  # It is called for each operation.
