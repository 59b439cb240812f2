"""Keeping what each `io_callback` gave, so that a replay needn't call it again.

It may draw a batch, move an environment on, or write a log.
"""

import contextlib
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

from steadyjax._find.trace import internals
from steadyjax._find.trace.function import is_float
from steadyjax._stop import numpy_signals
from steadyjax._stop.masks import is_mask

UNRECORDED = "it has an io_callback that its first call with these shapes didn't have"
ENTRY_BYTES = 300  # About what an entry takes, besides its arrays.

Change = Callable[[Any], Any]


class Site:
    """It takes a callback's place in a program, and asks the tape that ran it last."""

    def __init__(self, callback: Callable[..., Any], takes_device: bool) -> None:
        self.callback = callback
        self.takes_device = takes_device
        self.tape: Callable[[], Tape | None] = lambda: None

    def __call__(self, *operands: Any) -> Any:
        device, *others = operands if self.takes_device else (0, *operands)
        if (tape := self.tape()) is None:
            return self.callback(*others)
        return tape.answer(self, int(device), others)


class Tape:
    """The answers to the callbacks of one call, by site and device."""

    def __init__(self, most_bytes: int) -> None:
        self.room = most_bytes  # Below 0, it has stopped recording.
        self.given: dict[int, Any] = {}  # By `id`, the masks and placeholders in it.
        self._stand_in: Change | None = None
        self._sites: set[Site] = set()
        self._answers: dict[tuple[Site, int], list[Any]] = defaultdict(list)
        self._played: Counter[tuple[Site, int]] | None = None

    def tapped(self, jaxpr: Any) -> Any:
        """The program to run in this one's place."""
        if not jaxpr.effects:
            return jaxpr
        if jaxpr not in _thread.programs:
            _thread.programs[jaxpr] = _with_sites(jaxpr)
        program, sites = _thread.programs[jaxpr]
        self._connect(sites)
        return program if sites else jaxpr

    def answer(self, site: Site, device: int, operands: Any) -> Any:
        answers = self._answers[site, device]
        if self._played is None:
            return self._recorded(answers, site, operands)
        # A finder runs the program several times, so the tape is a loop.
        answer = answers[self._played[site, device] % len(answers)]
        self._played[site, device] += 1
        if isinstance(answer, Exception):
            raise answer
        if self._stand_in is None:
            return answer
        return [self._stand_in(x) if id(x) in self.given else x for x in answer]

    def _recorded(self, answers: list[Any], site: Site, operands: Any) -> Any:
        signals: list[bool] = []
        try:
            with numpy_signals.listening(signals.append):
                results = site.callback(*operands)
        except Exception as error:
            answers.append(error)
            raise
        if self.room >= 0:
            answer = list(map(np.array, results))  # It may reuse its buffer.
            answers.append(answer)
            self.room -= ENTRY_BYTES + sum(x.nbytes for x in answer)
            self.given |= {id(x): x for x in answer if _is_given(x, operands, signals)}
        return results

    @contextlib.contextmanager
    def playing(self, stand_in: Change | None = None) -> Iterator[None]:
        """With `stand_in` applied to each answer that is `given`."""
        self.wait()
        self._played, self._stand_in = Counter(), stand_in
        self._connect(self._sites)
        try:
            yield
        finally:
            self.wait()

    def wait(self) -> None:
        """For the callbacks that are still due. An error comes with the results too."""
        if self._sites:
            with contextlib.suppress(Exception):
                jax.effects_barrier()

    def _connect(self, sites: set[Site]) -> None:
        self._sites |= sites
        for site in sites:
            site.tape = weakref.ref(self)


def _is_given(answer: Any, operands: Any, signals: list[bool]) -> bool:
    """Whether it holds an infinity that neither JAX nor NumPy computed."""
    if not _is_infinite(answer) or any(signals) or any(map(_is_infinite, operands)):
        return False
    return is_mask(answer) or (answer.size == 1 and not signals)


def _is_infinite(x: Any) -> bool:
    return is_float(x) and bool(np.isinf(np.asarray(x)).any())


class _Thread(threading.local):
    """Each has sites of its own, since two may run one step at once."""

    def __init__(self) -> None:
        self.programs: weakref.WeakKeyDictionary[Any, tuple[Any, set[Site]]]
        self.programs = weakref.WeakKeyDictionary()


_thread = _Thread()


def in_program(jaxpr: Any) -> list[Any]:
    """Its `io_callback` equations, at any depth."""
    equations = internals.equations(jaxpr) if jaxpr.effects else ()
    return [eqn for eqn in equations if eqn.primitive.name == internals.IO_CALLBACK]


def require_tapped(jaxpr: Any) -> None:
    """A static argument may turn one on, in a step that isn't being recorded."""
    for eqn in in_program(jaxpr):
        if eqn.outvars and not isinstance(eqn.params["callback"], Site):
            raise NotImplementedError(UNRECORDED)


def _with_sites(jaxpr: Any) -> tuple[Any, set[Site]]:
    sites: set[Site] = set()

    def equation(eqn: Any) -> Any:
        if eqn.primitive.name != internals.IO_CALLBACK:
            return eqn
        if isinstance(callback := eqn.params["callback"], Site) and callback in sites:
            return eqn  # The inside of a call that was made below.
        axes = tuple(internals.manual_axes(eqn))  # Along these, each device calls back.
        sites.add(site := Site(callback, takes_device=bool(axes)))
        params = eqn.params | {"callback": site}
        if not axes:
            return eqn.replace(params=params)
        return internals.as_call_of(
            eqn, lambda *x: eqn.primitive.bind(lax.axis_index(axes), *x, **params)
        )

    program = internals.rewritten(jaxpr, equation) if in_program(jaxpr) else None
    return program, sites
