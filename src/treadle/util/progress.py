"""Progress: a bar on a terminal's stderr, or else lines in the log, which the server shows."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_SECONDS_BETWEEN_LINES = 2
_log = logging.getLogger("treadle")


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show progress, and yield a function that advances it from any thread."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield _ProgressLines(description, total).advance
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


class _ProgressLines:
    """Logs the percentage at the start, and then every few seconds while it grows."""

    def __init__(self, description: str, total: int) -> None:
        self._description, self._total, self._done = description, max(1, total), 0
        self._lock = threading.Lock()
        self._show(0)

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            percent = 100 * self._done // self._total
            if percent > self._shown and monotonic() >= self._shown_at + _SECONDS_BETWEEN_LINES:
                self._show(percent)

    def _show(self, percent: int) -> None:
        self._shown, self._shown_at = percent, monotonic()
        _log.info("%s: %d%%", self._description, percent)
