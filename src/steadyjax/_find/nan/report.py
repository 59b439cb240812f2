"""What `find_nan` found, for a terminal, a notebook or a test."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from steadyjax._find.report.text import (
    cause_text,
    listed,
    numbered,
    report_text,
)

MOST_CAUSES = 3
ERROR_LINE = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)


class Skip(NamedTuple):
    """What the function's own guards did about the bad values that it returns."""

    is_possible: bool = False  # Each decided something, and no loop's state kept one.
    is_seen: bool = False  # A guard turned down an update.
    loops: tuple[float, ...] = ()  # The length of each around it. A `while` has inf.


@dataclass(frozen=True, repr=False)
class NanCause:
    """A line that made a NaN or an infinity.

    If the line did so more than once, the attributes describe the first time.

    Attributes:
        file: The path of its file.
        line: Its number, from 1.
        source: Its text.
        operation: The JAX primitive, such as ``"exp"``. It is ``None`` for a bad
            argument that is returned unused.
        dtype: The dtype of the bad value.
        operands: The numbers that went in, if the primitive works entry by entry.
        index: The index of the first bad entry. Under ``vmap`` it includes the batch
            axis, and under ``pmap`` or ``shard_map`` it is in the device's own part.
        backward: Whether it happened while computing a derivative.
        iterations: The iteration of each loop around it, outermost first. For a
            ``scan`` this is the index into the scanned arrays, in either pass.
        devices: Every device on which it happened, each as its indices in the mesh.
        argument: If the bad value was passed in, its name, such as ``"batch['x']"``.
        swallowed_at: The file and line at which it decided something, or was replaced.
            It is ``None`` if the value reached a result as it was.
    """

    file: str
    line: int
    source: str
    operation: str | None
    dtype: str
    operands: tuple[Any, ...]
    index: tuple[int, ...]
    backward: bool
    iterations: tuple[int, ...]
    devices: tuple[tuple[int, ...], ...]
    argument: str | None
    swallowed_at: tuple[str, int] | None
    _heading: str = field(compare=False)
    _details: Mapping[str, tuple[str, ...]] = field(compare=False)

    def __repr__(self) -> str:
        return cause_text(self._heading, self.source, self._details)


@dataclass(frozen=True, repr=False)
class NanReport:
    """The result of :func:`find_nan`. Print it, or show it in a notebook.

    Attributes:
        causes: Each :class:`NanCause`, with the one to mend first at the front.
        spoiled: The name of each result that holds a NaN, or an infinity that counts.
        notes: What it couldn't look into or explain.
        affected: The name of each other result that depends on a swallowed NaN.
        replaced: A :class:`NanCause` for each forward value that a test replaced entry
            by entry, as ``nan_to_num`` does. These are not faults.
        error: What the function raised at run time, if anything.
    """

    causes: tuple[NanCause, ...]
    spoiled: tuple[str, ...]
    notes: tuple[str, ...]
    affected: tuple[str, ...] = ()
    replaced: tuple[NanCause, ...] = ()
    error: Exception | None = None
    _was_checked: bool = True
    _has_masks: bool = False
    _skip: Skip = field(default=Skip(), compare=False)

    @property
    def ok(self) -> bool:
        """Whether it was checked, and there is nothing to mend."""
        return self._was_checked and not (self.causes or self.spoiled or self.error)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        blocks = [
            *numbered("Cause", self.causes, MOST_CAUSES, "report.causes"),
            *numbered("Replaced", self.replaced, MOST_CAUSES, "report.replaced"),
        ]
        return report_text(self._headline(), blocks, self.notes)

    def _headline(self) -> str:
        if self.error:
            behind = (
                "NaN or infinity" if self.causes else "No NaN or infinity was found"
            )
            return f"{behind} behind the error that it raises: {_gist(self.error)}"
        if self.spoiled:
            return f"NaN or infinity in {listed(self.spoiled)}."
        if self.causes:
            return f"NaN or infinity swallowed on the way to {listed(self.affected)}."
        if not self._was_checked:
            return "NaN or infinity may have been swallowed, though none is returned."
        but = ", apart from infinities that were given" if self._has_masks else ""
        return f"No NaN or infinity reaches the result{but}."


def _gist(error: Exception) -> str:
    """JAX puts a callback's own error at the end of a traceback in its message."""
    message = f"{type(error).__name__}: {error}"
    lines = ERROR_LINE.findall(message) or message.splitlines()
    return str(lines[-1])
