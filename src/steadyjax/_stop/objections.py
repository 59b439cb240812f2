"""Deciding, with a replay, about infinities that no argument simply passes on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from steadyjax._find.nan.report import NanReport
from steadyjax._find.report.text import listed
from steadyjax._stop.arrays import on_host
from steadyjax._stop.call import Infinity, Results
from steadyjax._stop.infinities import masked_by_flags
from steadyjax._stop.masks import Entries, follows
from steadyjax._stop.replay import replayed

CAST_ERROR = 2.0**-7  # That of a cast to bfloat16, with room to spare.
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
            return self._without_a_replay(report)
        if results.call.recording and results.is_spoiled_by_numpy:
            places = [x.address for x in results.call.recording.surroundings.places]
            return BY_NUMPY.format(places=f", at {listed(places)}" if places else "")

        # `find_nan` counts a best loss that is scaled. Alone, it would get no replay.
        doubted = (new - given) | {
            x for x in self.unheld if not self._is_a_callback_s(x)
        }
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
            if isinstance(report, str):
                return self._without_a_replay(report)
            if report.spoiled:
                return report
        return None if self._have_sources(again) else self._with_advice(NO_SOURCE)

    def _without_a_replay(self, reason: str) -> str | None:
        given = self.given - self._spoiled_by_an_input()
        is_meant = self.new <= given | masked_by_flags(self.results)
        return None if is_meant else self._with_advice(reason)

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
        """Those that an infinite array may have led to, other than by passing on."""
        results, doubted = self.results, self.given & self.unheld
        batches = self._infinite_arrays() if doubted else []

        def is_spoiled(infinity: Infinity) -> bool:
            if infinity in results.foreign and self._is_a_placeholder(infinity):
                return False
            entries = results.infinities[infinity]
            same = [x == infinity.value for x in batches]
            if any(x.shape == entries.shape and x[entries].all() for x in same):
                return False
            if results.is_mask(infinity):
                return follows(entries, (x == np.inf for x in batches))
            return not all(map(is_passed_on, batches))

        def is_passed_on(x: Any) -> bool:
            return any(
                entries.shape == x.shape and (x == each.value)[entries].all()
                for each, entries in results.infinities.items()
            )

        return set(filter(is_spoiled, doubted))

    def _is_a_placeholder(self, infinity: Infinity) -> bool:
        recording, position = self.results.call.recording, infinity.position
        if recording is None or position in self.always_finite:
            return False
        return recording.surroundings.explains(self.results.floats[position], False)

    def _infinite_operands(self) -> list[Any]:
        """What the step took or drew, less what it only returned."""
        call, recording = self.results.repeatable, self.results.call.recording
        if recording is None:
            return [call.kept[i] for i in call.infinite]
        playback = call.given[0]
        used = {slot for each in playback.operations for slot in each.inputs}
        inputs = (call.kept[i] for i in call.infinite if playback.inputs[i - 1] in used)
        return [*inputs, *recording.tape.given.values()]

    def _infinite_arrays(self) -> list[Any]:
        return [on_host(x) for x in self._infinite_operands() if np.ndim(x)]

    def _was_read_from_a_batch(self, again: Results) -> bool:
        """Whether `float(loss)` may have read one that an infinite batch spoiled."""
        results = self.results
        read = {x.value for x in self.new & self.unheld & results.foreign}
        was_read = any(x.value in read for x in self._suspects(again))
        return was_read and bool(self._infinite_arrays() or self._stray_numbers())

    def _have_sources(self, again: Results) -> bool:
        """Whether JAX handed over each foreign one, or the step wrote or held it."""
        results, recording = self.results, self.results.call.recording
        if recording is None or recording.surroundings.has_signalled:
            return True  # Those have been gone through, for NumPy's sake.
        explains, doubted = recording.surroundings.explains, self.new & self.unheld
        if any(
            follows(results.infinities[x], self._scaled_by_numpy()) for x in doubted
        ):
            return False
        # A result that used to be finite may have been spoiled by a number from Python.
        spoiled = (x.position for x in doubted if not results.is_mask(x))
        if self.always_finite.intersection(spoiled) and self._stray_numbers():
            return False
        return bool(self._suspects(again)) or all(
            explains(results.floats[x.position], x.position in self.always_finite)
            for x in doubted & results.foreign
        )

    def _stray_numbers(self) -> list[Any]:
        """The infinite ones that the step handed to JAX, and didn't write or hold."""
        if (recording := self.results.call.recording) is None:
            return []
        numbers = (x for x in self._infinite_operands() if not isinstance(x, jax.Array))
        infinite = (x for x in numbers if np.ndim(x) == 0 and np.isinf(x))
        return [x for x in infinite if not recording.surroundings.explains(x, False)]

    def _scaled_by_numpy(self) -> Iterator[Entries]:
        """The infinities of each NumPy argument that reached JAX only as `0.1 * x`."""
        call = self.results.call
        for x in (call.given[i] for i in call.infinite):
            if isinstance(x, np.ndarray):
                alike = [y for y in self._infinite_arrays() if y.shape == x.shape]
                sizes = (abs(y).astype(float) for y in alike)
                if alike and not any(np.allclose(y, abs(x), CAST_ERROR) for y in sizes):
                    yield np.isinf(x)

    def _suspects(self, again: Results) -> list[Infinity]:
        return [x for x in again.infinities if x.position in self.results.suspects]
