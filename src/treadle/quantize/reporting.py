"""Progress of work that takes minutes or hours, in lines that also suit a log."""

import sys
import time
from collections.abc import Callable


def reporter(activity: str, total: int, done: int = 0) -> Callable[[int], None]:
    """Returns a function to call with each amount of work that has been done."""
    started, before, shown = time.monotonic(), done, -1

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if (percent := 100 * done // total) == shown:
            return
        shown, line = percent, f"{activity}: {percent}%"
        if before < done < total:
            seconds = (time.monotonic() - started) * (total - done) / (done - before)
            left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
            line += f", about {left} left"
        rewrites = sys.stderr.isatty() and done < total
        print(
            f"{line:50}" if sys.stderr.isatty() else line,
            end="\r" if rewrites else "\n",
            file=sys.stderr,
            flush=True,
        )

    advance(0)
    return advance
