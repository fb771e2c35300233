"""Progress: a bar on a terminal's stderr, or else lines in the log, which the server shows."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any

_SECONDS_BETWEEN_LINES = 2
_log = logging.getLogger("treadle")


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show progress, and yield a function that advances it from any thread."""
    if not _has_terminal():
        yield _Lines(f"{description}: %d%%").counter(unit=max(1, total) / 100)
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def download_bar() -> Any:
    """The hub client's `tqdm_class`: its own on a terminal, or else one that logs the bytes."""
    if _has_terminal():
        return None
    from huggingface_hub.utils.tqdm import tqdm

    lines = _Lines("Downloading: %d MB")

    class LoggingBar(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings)  # type: ignore[no-untyped-call]
            if settings.get("unit") == "B":
                self.update = lines.counter(unit=1e6)

    return LoggingBar


def _has_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


class _Lines:
    """Logs a figure at the start, and then every few seconds while it grows."""

    def __init__(self, template: str) -> None:
        self._template, self._lock = template, threading.Lock()
        self._show(0)

    def counter(self, unit: float) -> Callable[[int], None]:
        """A function that adds to a count. Of several counts, the greatest is the figure."""
        count = 0

        def advance(amount: int) -> None:
            nonlocal count
            with self._lock:
                count += amount
                is_due = monotonic() >= self._shown_at + _SECONDS_BETWEEN_LINES
                if is_due and (figure := round(count / unit)) > self._shown:
                    self._show(figure)

        return advance

    def _show(self, figure: int) -> None:
        self._shown, self._shown_at = figure, monotonic()
        _log.info(self._template, figure)
