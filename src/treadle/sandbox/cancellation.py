"""Telling sandboxed work that nobody waits for it any more."""

from collections.abc import Callable
from contextvars import ContextVar

from treadle.errors import SandboxError

POLL_SECONDS = 0.1  # between two checks of a thread that waits

# A context variable, since the server reaches a sandbox through the public API.
is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


def check_cancelled() -> None:
    if is_cancelled.get()():
        raise SandboxError("the request was cancelled")
