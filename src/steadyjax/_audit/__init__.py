"""audit: run the book's hard cases on a function."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from steadyjax._audit.cases import CASES, KINDS
from steadyjax._audit.report import Finding, Report
from steadyjax._audit.trial import Function, Trial, program, run


def audit(fn: Function, kind: str) -> Report:
    """Try your own function on the book's hard inputs, and report what goes wrong.

    Each case is run in float32, bfloat16 and float16 where it applies, alone and in a
    batch, eagerly and under ``jit``. Values and gradients are compared with a 200-digit
    reference, and may be off by 0.01% in float32, or 8 ULP in half precision.

    Args:
        fn: A function of logits that works along their last axis. For
            ``"cross_entropy"`` it also takes integer labels, and returns each example's
            loss. An exception that it raises becomes a finding.
        kind: ``"softmax"``, ``"log_softmax"``, ``"logsumexp"`` or ``"cross_entropy"``.

    Raises:
        TypeError: If ``fn`` can't be called.
        ValueError: If ``kind`` is not one of those.

    Example:
        In a test suite::

            report = audit(my_softmax, "softmax")
            assert report.ok, report
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function; got {fn!r}.")
    if kind not in KINDS:
        raise ValueError(f"`kind` must be one of {', '.join(KINDS)}; got {kind!r}.")

    # Trials share their programs, so that each is traced once for a shape and dtype.
    shared = functools.cache(functools.partial(program, fn, kind))
    with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        outcomes = [
            run(trial, shared(trial.case.factor, trial.mode, trial.quantity))
            for trial in _trials(kind)
        ]
    return Report(kind, len(outcomes), _merged(filter(None, outcomes)))


def _trials(kind: str) -> Iterator[Trial]:
    ways = ("row", "batch"), ("eager", "jit"), ("value", "gradient")
    for case in CASES:
        for way in itertools.product(case.dtypes, *ways):
            trial = Trial(kind, case, *way)
            has_answer = trial.quantity == "value" or "float" in trial.dtype
            if kind in case.kinds and has_answer:
                yield trial


def _merged(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding for each case, quantity and verdict, with the conventions last."""
    merged: dict[tuple[str, str, str], Finding] = {}
    for new in findings:
        key = new.case, new.quantity, new.verdict
        if old := merged.get(key):
            new = dataclasses.replace(old, conditions=old.conditions + new.conditions)
        merged[key] = new
    return tuple(sorted(merged.values(), key=lambda f: f.verdict == "convention"))
