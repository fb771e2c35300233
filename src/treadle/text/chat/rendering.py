"""Rendering chat templates in sandboxes. They come with models, so they are not trusted."""

import os
import pickle
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from treadle.errors import SandboxError, TreadleError
from treadle.sandbox.fork_server import ForkServer, RefusedError, Sandbox

_QUEUE_SECONDS = 0.05  # to wait for a busy sandbox, as a new one must compile the template again


def render(source: str, context: Mapping[str, Any]) -> str:
    with _pool(os.getpid()).borrow() as sandbox:
        with _explained("the model's chat template does not compile", "give it a plain prompt"):
            sandbox.prepare(("compile", (source,)))
        with _explained("the chat template failed", "change the messages to suit this model"):
            return str(sandbox.call("render", pickle.dumps(context)))


def start_early() -> None:
    """Start the processes in the background, so that they are ready once a model has loaded."""

    def render_nothing() -> None:
        with suppress(TreadleError):  # the first chat will meet that itself
            render("", {})

    _pool(os.getpid())
    threading.Thread(target=render_nothing, daemon=True).start()


def close_idle() -> None:
    """End the processes, unless one is rendering. The next chat starts them again."""
    _pool(os.getpid()).close_idle()


@contextmanager
def _explained(cause: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RefusedError, SandboxError) as error:
        kind = SandboxError if isinstance(error, SandboxError) else TreadleError
        raise kind(f"{cause} ({error}); {remedy}") from None


class _Pool:
    """One sandbox serves all threads, but for those that a slow rendering would hold up."""

    def __init__(self) -> None:
        self._server = ForkServer("treadle.sandbox.templates:TemplateRenderer")
        self._idle: SimpleQueue[Sandbox] = SimpleQueue()
        self._lock, self._borrowers = threading.Lock(), 0

    @contextmanager
    def borrow(self) -> Iterator[Sandbox]:
        with self._lock:
            patience = _QUEUE_SECONDS if self._borrowers else 0
            self._borrowers += 1
        sandbox = Sandbox(self._server)
        try:
            with suppress(Empty):
                sandbox = self._idle.get(timeout=patience)
            yield sandbox
        finally:
            if sandbox.is_slow or not self._idle.empty():
                sandbox.close()
            else:
                self._idle.put(sandbox)
            with self._lock:
                self._borrowers -= 1

    def close_idle(self) -> None:
        with self._lock:
            if not self._borrowers:
                while not self._idle.empty():
                    self._idle.get().close()
                self._server.close()


@cache
def _pool(process: int) -> _Pool:
    """A process that a user's program forks must not speak on its parent's connections."""
    return _Pool()
