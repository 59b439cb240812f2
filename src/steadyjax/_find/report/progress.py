"""A line on stderr that shows that a long run is alive."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 5.0
SECONDS_BETWEEN_UPDATES = 1.0
SECONDS_BETWEEN_LOG_LINES = 10.0


class Progress:
    """Call `tick` for each piece of work. A short run prints nothing.

    A terminal or a notebook gets one line, which is rewritten. A log gets a few.
    """

    def __init__(self, tool: str) -> None:
        self.tool = tool
        self.start = time.monotonic()
        self.next_update = self.start + QUIET_SECONDS
        self.width = 0
        self.is_counted = False
        self.begin("")

    def begin(self, work: str, total: int | None = None) -> None:
        self.work = work
        self.of_total = f" of {total:,}" if total else ""
        self.count = 0

    def tick(self) -> None:
        self.count += not self.is_counted
        self.refresh()

    @contextlib.contextmanager
    def counting(self, work: str, total: int | None) -> Iterator[Callable[[int], None]]:
        """Give a function that sets the count. Only the outermost one is shown."""
        if self.is_counted:
            yield lambda _: self.refresh()
            return

        def show(count: int) -> None:
            self.count = count
            self.refresh()

        outer = self.work, self.of_total, self.count
        self.begin(work, total)
        self.is_counted = True
        try:
            yield show
        finally:
            self.is_counted = False
            self.work, self.of_total, self.count = outer

    def refresh(self) -> None:
        """Show that a long piece of work is still going on."""
        if (now := time.monotonic()) >= self.next_update:
            gap = SECONDS_BETWEEN_UPDATES if _is_screen() else SECONDS_BETWEEN_LOG_LINES
            self.next_update = now + gap
            done = f"{self.work} {self.count:,}{self.of_total}"
            self._show(f"{self.tool}: {done}, after {now - self.start:.0f} s")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.width:
            self._show("")

    def _show(self, text: str) -> None:
        if _is_screen():
            self.width = max(self.width, len(text))
            print(text.ljust(self.width), end="\r", file=sys.stderr, flush=True)
        else:
            print(text, file=sys.stderr, flush=True)


def _is_screen() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules
