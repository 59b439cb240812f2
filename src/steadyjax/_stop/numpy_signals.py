"""Hearing NumPy compute an infinity, even under `np.errstate(over="ignore")`.

NumPy can hand its overflows and divisions by zero to a handler, in place of warning or
keeping quiet. All of its settings go through one private function, where we turn those
two modes into the handler's. It then warns, or doesn't, as NumPy would have.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

HEARD_MODES = {"warn": "log", "ignore": "call"}
PLAIN_MODES = {heard: plain for plain, heard in HEARD_MODES.items()}

Listener = Callable[[bool], None]  # It is told whether that was an overflow.
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


class _Handler:
    def __call__(self, message: str, flags: int = 0) -> None:
        for listener in _listeners.get():
            listener("overflow" in message)

    def write(self, message: str) -> None:
        self(message)
        warning = message.removeprefix("Warning: ").strip()
        warnings.warn(warning, RuntimeWarning, stacklevel=2)


_HANDLER = _Handler()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It hears this thread alone, and nothing if the user has a handler."""
    _tap()
    is_free = np.geterrcall() is None
    if is_free:
        np.seterrcall(_HANDLER)
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
        if is_free and np.geterrcall() is _HANDLER:
            np.seterrcall(None)


@functools.cache
def _tap() -> None:
    with contextlib.suppress(ImportError, AttributeError):  # The step must still run.
        config: Any = importlib.import_module("numpy._core._ufunc_config")
        config._make_extobj = functools.partial(_settings, config._make_extobj)


def _settings(make: Callable[..., Any], /, **changes: Any) -> Any:
    old = np.geterrcall()
    new = changes.get("call", old)
    if old is _HANDLER or new is _HANDLER:
        for kind in "over", "divide":
            asked, current = changes.get(kind) or changes.get("all"), np.geterr()[kind]
            mode = asked or PLAIN_MODES.get(current, current)
            changes[kind] = HEARD_MODES.get(mode, mode) if new is _HANDLER else mode
    return make(**changes)
