"""Hearing each compiled program that Python code runs, without changing its results.

This is the package's only use of private JAX. The public way is a trace of our own, but
under one Flax NNX refuses to update a model, and `jax.set_mesh` raises.

JAX runs every `jit` and every eager operation from a cache in C++, and on a miss goes
through one Python function. So while someone listens, we make the cache miss, and stand
in for that function. If a new JAX defeats this, the listener is told and the step runs.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Protocol

import jax
from jax.extend.core.primitives import jit_p

from steadyjax._stop.arrays import plain_settings

DEAF = "this JAX doesn't show what it computes"


class Listener(Protocol):
    def run(self, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        """Do what `jit_p.impl` does."""

    def run_compiled(self, compiled: Any, args: Any, kwargs: Any) -> Any:
        """Call a function that was compiled ahead of time."""

    def miss(self, reason: str) -> None:
        """Something is about to run unheard."""


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It hears this thread alone."""
    with jax.no_tracing(False):  # That setting takes any miss for a new trace.
        if (switch := _switch()) is None:
            listener.miss(DEAF)
            yield
        else:
            with _heard_by((*_listeners.get(), listener), switch):
                yield


@contextlib.contextmanager
def _heard_by(listeners: tuple[Listener, ...], switch: Any) -> Iterator[None]:
    token = _listeners.set(listeners)
    previous = switch.swap_local(bool(listeners))
    try:
        yield
    finally:
        switch.set_local(previous)
        _listeners.reset(token)


@functools.cache
def _switch() -> Any:
    """A setting that is part of the cache's key, or None if this JAX can't be heard."""
    try:
        switch = _tapped()
        with ThreadPoolExecutor() as pool:  # Away from the caller's mesh or trace.
            return switch if pool.submit(_is_heard, switch).result() else None
    except Exception:  # Whatever has changed, the user's step must not meet it.
        return None


def _is_heard(switch: Any) -> bool:
    probe, double = _Probe(), jax.jit(lambda x: 2 * x)
    with plain_settings(), jax.no_tracing(False):
        double(0)  # Now it is in the cache.
        with _heard_by((probe,), switch):
            results = int(double(1)), int(double(2))
    return results == (2, 4) and probe.count == 2


def _tapped() -> Any:
    from jax._src import config, pjit

    switch = config.config_ext.Config("stop_on_nan", False, include_in_jit_key=True)
    on_a_miss = pjit._pjit_call_impl_python
    call_compiled: Any = jax.stages.Compiled.__call__

    def heard_on_a_miss(*operands: Any, **params: Any) -> Any:
        if not (listeners := _listeners.get()):
            return on_a_miss(*operands, **params)
        with _heard_by(listeners[:-1], switch):
            outputs = listeners[-1].run(operands, params)
        return outputs, None, None, []  # With no executable, it misses next time too.

    @functools.wraps(call_compiled)
    def heard_call(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (listeners := _listeners.get()):
            return call_compiled(compiled, *args, **kwargs)
        with _heard_by(listeners[:-1], switch):
            return listeners[-1].run_compiled(compiled, args, kwargs)

    pjit._pjit_call_impl_python = heard_on_a_miss
    jax.stages.Compiled.__call__ = heard_call  # type: ignore[assignment]
    return switch


def is_pure(compiled: Any) -> bool:
    """Whether a function that was compiled ahead of time can safely run again."""
    try:
        call = compiled._executable.unsafe_call
        output_types(compiled)
        holds_refs = call.mut and call.mut.in_mut
        return not (call.has_unordered_effects or call.ordered_effects or holds_refs)
    except AttributeError:
        return False


def output_types(compiled: Any) -> list[Any]:
    """Its public `out_info` raises if it takes a `jax.Ref`."""
    return list(compiled._executable.out_avals[: compiled.out_tree.num_leaves])


class _Probe:
    count = 0

    def run(self, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        self.count += 1
        return list(jit_p.impl(*operands, **params))

    def run_compiled(self, compiled: Any, args: Any, kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    def miss(self, reason: str) -> None:
        pass
