"""What ends a sandbox's work: its limits of time and memory, and cancellation."""

import faulthandler
import mmap
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from treadle.errors import SandboxError

_STACK_BYTES = 100 << 20  # llguidance recurses through a schema's references


class Limits(NamedTuple):
    """What a sandbox's process may take. The operating system enforces it."""

    seconds: float = 5  # of processor time for one call, so that a busy machine changes nothing
    memory: int = 10**9  # bytes, beyond what the process starts with


LIMITS = Limits()


def confine(limits: Limits) -> None:
    """Limit this process's memory, and have the system end it first when memory runs out."""
    if sys.platform == "win32":
        return
    import resource

    def set_limit(kind: int, wanted: int) -> None:
        _, hard = resource.getrlimit(kind)
        is_capped = hard != resource.RLIM_INFINITY
        resource.setrlimit(kind, (min(wanted, hard) if is_capped else wanted, hard))

    set_limit(resource.RLIMIT_CORE, 0)
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_bytes().split()[0])
        set_limit(resource.RLIMIT_AS, pages * mmap.PAGESIZE + limits.memory)
        set_limit(resource.RLIMIT_STACK, _STACK_BYTES)
        with suppress(OSError):  # some containers forbid it
            Path("/proc/self/oom_score_adj").write_bytes(b"1000")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Ends the process if the block takes longer, even inside a library that holds the GIL."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def is_timeout(exit_code: int) -> bool:
    """Whether `time_limit` ended a process."""
    if sys.platform == "win32":
        return exit_code == 1
    return exit_code == -signal.SIGPROF


POLL_SECONDS = 0.1  # between two checks of a thread that waits

# A context variable, since the server reaches a sandbox through the public API.
is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


def check_cancelled() -> None:
    if is_cancelled.get()():
        raise SandboxError("the request was cancelled")
