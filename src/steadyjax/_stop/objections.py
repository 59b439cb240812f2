"""Deciding, with a replay, about infinities that no argument simply passes on."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from steadyjax._find.nan.report import NanReport
from steadyjax._find.report.text import listed
from steadyjax._find.trace.function import is_float
from steadyjax._stop.call import Infinity, Results
from steadyjax._stop.infinities import masked_by_flags
from steadyjax._stop.replay import replayed

BY_NUMPY = (
    "NumPy computed an infinity in this call{places}. If this result is only a "
    "placeholder, write it as `np.inf`."
)
NO_SOURCE = "It was made outside JAX, as by NumPy or SciPy, or in another thread."
IF_MEANT = "If the infinity is meant, return a finite number in its place."
IF_PLAIN = (
    " Or put stop_on_nan around a jitted function, which gets its batch as an argument "
    "and returns arrays."
)


@dataclass(frozen=True)
class Case:
    """A call's results, and what is known of their infinities without a replay."""

    results: Results
    new: set[Infinity]  # Those that earlier calls don't explain.
    given: set[Infinity]  # Of those, the ones that stand-ins have cleared.
    unheld: set[Infinity]  # Of all, the ones that no argument holds or masks.
    always_finite: set[int]  # The results that earlier calls gave, and with none.

    @property
    def needs_a_replay(self) -> bool:
        """Stand-ins alone would pass a loss that a batch's infinity has spoiled."""
        unheld = self.new & self.unheld
        return self.given != self.new or not all(map(self._is_a_callback_s, unheld))

    def objection(self) -> NanReport | str | None:
        """Why a replay doesn't show the new ones to be meant."""
        results, new, given = self.results, self.new, self.given
        # Stand-ins clear the suspects too, whose NaN may be that of a skipped batch.
        report = replayed(results.call, results, with_suspects=given != new)
        if isinstance(report, str):
            meant = (given - self._spoiled_by_an_input()) | masked_by_flags(results)
            return None if new <= meant else self._with_advice(report)
        if results.call.recording and results.is_spoiled_by_numpy:
            places = [x.address for x in results.call.recording.surroundings.places]
            return BY_NUMPY.format(places=f", at {listed(places)}" if places else "")

        # `find_nan` counts a best loss that is scaled. Alone, it would get no replay.
        doubted = (new - given) | self.unheld
        held = set(results.names(results.infinities.keys() - doubted))
        if set(report.spoiled) - held.difference(results.names(doubted)):
            return report
        # A report is also clean if the infinities weren't there the second time.
        with results.call.callbacks_played():
            again = results.repeatable.again()
        if not new <= again.infinities.keys():
            return report
        if given == new and self._was_read_from_a_batch(again):
            report = replayed(results.call, results)
            if isinstance(report, str) or report.spoiled:
                return report
        return None if self._have_sources(again) else self._with_advice(NO_SOURCE)

    def _with_advice(self, reason: str) -> str:
        return f"{reason} {IF_MEANT}{'' if self.results.call.is_compiled else IF_PLAIN}"

    def _is_a_callback_s(self, infinity: Infinity) -> bool:
        """Whether it is a mask or a placeholder, and a callback gave one."""
        recording = self.results.call.recording
        answers = recording.tape.given.values() if recording else ()
        if self.results.is_mask(infinity):
            return any(x.size > 1 for x in answers)
        was_finite = infinity.position in self.always_finite
        return not was_finite and any(x.size == 1 for x in answers)

    def _spoiled_by_an_input(self) -> set[Infinity]:
        """Those that aren't masks, if an infinite array went in and isn't passed on."""
        results = self.results
        others = {x for x in self.given & self.unheld if not results.is_mask(x)}
        if not others:
            return set()
        call = results.repeatable
        passed_on = {entries.shape for entries in results.infinities.values()}
        shapes = {np.shape(call.kept[i]) for i in call.infinite}
        return others if shapes - {(), *passed_on} else set()

    def _was_read_from_a_batch(self, again: Results) -> bool:
        """Whether `float(loss)` may have read one that an infinite array spoiled."""
        results = self.results
        read = {x.value for x in self.new & self.unheld & results.foreign}
        if not any(x.value in read for x in self._suspects(again)):
            return False
        call = results.repeatable
        return any(np.ndim(call.kept[i]) for i in call.infinite)

    def _have_sources(self, again: Results) -> bool:
        """Whether JAX handed over each foreign one, or the step wrote or held it."""
        results, recording = self.results, self.results.call.recording
        if recording is None or recording.surroundings.has_signalled:
            return True  # Those have been gone through, for NumPy's sake.
        explains, doubted = recording.surroundings.explains, self.new & self.unheld
        # A result that used to be finite may have been spoiled by a number from Python.
        if any(
            x.position in self.always_finite and not results.is_mask(x) for x in doubted
        ) and not all(explains(x, was_finite=False) for x in self._infinite_numbers()):
            return False
        return bool(self._suspects(again)) or all(
            explains(results.floats[x.position], x.position in self.always_finite)
            for x in doubted & results.foreign
        )

    def _infinite_numbers(self) -> list[Any]:
        """Those that the step handed to JAX, and that aren't arrays or arguments."""
        playback, *values = self.results.repeatable.given
        slots = playback.foreign & {i for x in playback.operations for i in x.inputs}
        used = (x for i, x in zip(playback.inputs, values, strict=True) if i in slots)
        numbers = (x for x in used if is_float(x) and not isinstance(x, jax.Array))
        return [x for x in numbers if np.ndim(x) == 0 and np.isinf(x)]

    def _suspects(self, again: Results) -> list[Infinity]:
        return [x for x in again.infinities if x.position in self.results.suspects]
