"""A line on stderr that shows that a long run is alive."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")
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
        self.begin("")

    def begin(self, work: str, total: int | None = None) -> None:
        self.work = work
        self.of_total = f" of {total:,}" if total else ""
        self.count = 0

    def tick(self) -> None:
        self.count += 1
        self._update(f"{self.work} {self.count:,}{self.of_total}")

    def wait_for(self, work: str, job: Callable[[], Result]) -> Result:
        """Do a job that can't tick on another thread. Ctrl-C stops the waiting."""
        pool = ThreadPoolExecutor(1)
        future = pool.submit(job)
        pool.shutdown(wait=False)
        while wait([future], SECONDS_BETWEEN_UPDATES).not_done:
            self._update(work)
        return future.result()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.width:
            self._show("")

    def _update(self, done: str) -> None:
        now = time.monotonic()
        if now >= self.next_update:
            gap = SECONDS_BETWEEN_UPDATES if _is_screen() else SECONDS_BETWEEN_LOG_LINES
            self.next_update = now + gap
            self._show(f"{self.tool}: {done}, after {now - self.start:.0f} s")

    def _show(self, text: str) -> None:
        if _is_screen():
            self.width = max(self.width, len(text))
            print(text.ljust(self.width), end="\r", file=sys.stderr, flush=True)
        else:
            print(text, file=sys.stderr, flush=True)


def _is_screen() -> bool:
    return sys.stderr.isatty() or "ipykernel" in sys.modules
