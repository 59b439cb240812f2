"""Hearing NumPy compute an infinity, even under `np.errstate(over="ignore")`.

NumPy can hand its overflows and divisions by zero to a handler, in place of warning or
keeping quiet. Ours then warns, or doesn't, as NumPy would have. All settings are read
and made through two private functions, where we put the handler in and hide it.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

KINDS = "over", "divide"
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
    token = _listeners.set((*_listeners.get(), listener))
    try:
        np.seterr()  # This makes the settings again.
        yield
    finally:
        _listeners.reset(token)
        np.seterr()


@functools.cache
def _tap() -> None:
    try:
        config: Any = importlib.import_module("numpy._core._ufunc_config")
        read, make = config._get_extobj_dict, config._make_extobj
    except (ImportError, AttributeError):  # The step must still run.
        return

    def read_plain() -> Any:
        settings = read()
        if settings["call"] is _HANDLER:
            settings |= _translated(settings, PLAIN_MODES) | {"call": None}
        return settings

    def make_heard(**changes: Any) -> Any:
        if not _listeners.get() and read()["call"] is not _HANDLER:
            return make(**changes)
        old = read_plain()
        new = {
            kind: changes.get(kind) or changes.get("all") or old[kind] for kind in KINDS
        }
        new["call"] = changes.get("call", old["call"])
        is_free = new["call"] is None and all(new[x] not in PLAIN_MODES for x in KINDS)
        if _listeners.get() and is_free:
            new = _translated(new, HEARD_MODES) | {"call": _HANDLER}
        return make(**changes | new)

    config._get_extobj_dict, config._make_extobj = read_plain, make_heard


def _translated(settings: dict[str, Any], modes: dict[str, str]) -> dict[str, Any]:
    return {kind: modes.get(settings[kind], settings[kind]) for kind in KINDS}
