"""`find_nan`.

| Job | Modules |
|---|---|
| Run the call again, and mark each array | `replay`, `record`, `marks`, `parts` |
| Its NaNs and infinities | `bad_entries`, `lineage`, `maxima`, `shortcut` |
| What they decide, and tests that find them | `swallowing`, `decisions`, `flags` |
| Skip most of a long loop | `long_loops`, `skipping`, `watch`, `lookouts`, `lasting` |
| Follow the marks back from the results | `blame`, `links` |
| Say what counts, and which operation to name | `verdict`, `faults`, `guards` |
| Put it in words | `report`, `wording`, `clues`, `signs`, `cures` |
"""

from collections.abc import Callable
from typing import Any, ParamSpec

import jax

from steadyjax._find.nan.bad_entries import classify
from steadyjax._find.nan.report import NanReport
from steadyjax._find.nan.verdict import Outcome, judged
from steadyjax._find.report.progress import Progress
from steadyjax._find.trace.evaluator import replaying
from steadyjax._find.trace.function import Invocation, Trace, is_number
from steadyjax._find.trace.internals import quiet_callbacks
from steadyjax._find.trace.places import Frame, calling_line

Arguments = ParamSpec("Arguments")


def find_nan(f: Callable[Arguments, Any]) -> Callable[Arguments, NanReport]:
    """Find the line that made a NaN or an infinity on which a result depends.

    The function is called once as it is, and then replayed one operation at a time.
    Each bad entry is followed back to the operation that first computed it. A NaN
    counts even if the result is finite, when it decided a comparison or a sample, or
    made a guard skip the update. One that a mask drops doesn't, and nor does an
    infinity that was given and is only passed on. Chapter 18 explains the method.

    Args:
        f: A forward pass, a gradient or a whole training step, jitted or not. As for
            ``jax.jit``, it must be traceable, and must not store arrays anywhere but in
            its pytree arguments.

    Returns:
        A function that takes the arguments of ``f``, leaves them unchanged, and returns
        a :class:`NanReport`.

    Raises:
        TypeError: If ``f`` can't be traced.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from steadyjax import find_nan
        >>> def length(x):
        ...     return jnp.sqrt(jnp.sum(x * x))
        >>> report = find_nan(jax.grad(length))(jnp.zeros(3))
        >>> report.ok, report.causes[0].source
        (False, 'return jnp.sqrt(jnp.sum(x * x))')
    """
    if not callable(f):
        raise TypeError(
            f"find_nan takes a function, not {type(f).__name__}. Write "
            "find_nan(f)(*args)."
        )

    def find(*args: Arguments.args, **kwargs: Arguments.kwargs) -> NanReport:
        return examined(Invocation(f, args, kwargs, counts=is_number), calling_line())

    return find


def examined(invocation: Invocation, caller: Frame) -> NanReport:
    with jax.debug_nans(False), jax.debug_infs(False), quiet_callbacks():
        with jax.disable_jit(False):
            trace = invocation.trace()
        outcome = _outcome(invocation, trace)
        with replaying(), Progress("find_nan") as progress:
            return judged(trace, outcome, caller, progress)


def _outcome(invocation: Invocation, trace: Trace) -> Outcome:
    try:
        results = jax.block_until_ready(invocation.call(trace))
    except Exception as error:  # It has been traced, so this came at run time.
        return Outcome({}, error)
    kinds = {name: classify(array) for name, array in results.items()}
    return Outcome({name: each for name, each in kinds.items() if each is not None})
