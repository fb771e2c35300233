"""The server's log: a line for each request, which holds nothing that was said."""

import asyncio
import logging
import re
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.server.work import AnyWork

CLIENT_LEFT = 499  # nginx's status for a request that was given up before its answer

_ROUTINE_PATHS = re.compile(r"/health|/metrics|/page/.*")  # they would drown the other lines
_STORED_ID = re.compile(r"resp_\w+")  # whoever knows one can read its conversation
_MAX_PATH = 100
_log = logging.getLogger("treadle")


@contextmanager
def logging_to_stderr(is_verbose: bool) -> Iterator[None]:
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG if is_verbose else logging.INFO)
    try:
        yield
    finally:
        _log.removeHandler(handler)
        _log.setLevel(logging.NOTSET)


class _StderrHandler(logging.Handler):
    """Drops lines while stderr is full, as a pipe that nobody reads would stop the server."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError):  # Windows can ask this only of a socket
            if not select.select([], [sys.stderr], [], 0)[1]:
                return
        with suppress(OSError):
            print(f"{self.format(record)}\n", end="", file=sys.stderr, flush=True)


@dataclass
class Entry:
    """What is known of a request so far."""

    status: int = CLIENT_LEFT
    error: int | None = None  # the status of a failure, which in a stream comes after a 200
    work: AnyWork | None = None
    figures: list[str] = field(default_factory=list)  # of a request that generates nothing


entry: ContextVar[Entry] = ContextVar("entry")  # of the request that is being served


class RequestLog:
    """Middleware that logs each request when it has ended."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        own, start = Entry(), monotonic()

        async def send_noting(message: Message) -> None:
            own.status = message.get("status", own.status)
            await send(message)

        entry.set(own)
        try:
            await self._app(scope, receive, send_noting)
        finally:
            path = _STORED_ID.sub("ID", quote(scope["path"])[:_MAX_PATH])
            words = [scope["method"], path, str(own.status)]
            words += [f"error={own.error}"] if own.error not in (None, own.status) else []
            words += [f"seconds={monotonic() - start:.2f}"]
            words += await _figures(own.work) if own.work else own.figures
            own.work = None  # a connection that is kept open keeps this context
            if _log.isEnabledFor(logging.DEBUG) and scope.get("client"):
                words.append(f"client={scope['client'][0]}")
            is_routine = own.status < 400 and _ROUTINE_PATHS.fullmatch(scope["path"])
            _log.log(logging.DEBUG if is_routine else logging.INFO, "%s", " ".join(words))


async def _figures(work: AnyWork) -> list[str]:
    """The model, tokens and speed of work that has ended or has been cancelled."""
    words = [f"model={work.model}"]
    try:
        results = await asyncio.gather(*work.requests)
    except Exception:  # which its client has been told of
        return words
    if not results:
        return words
    firsts = results[:: work.body.n]  # a prompt is counted once
    return [
        *words,
        f"prompt={sum(each.prompt_tokens for each in firsts)}",
        f"cached={sum(each.cached_tokens for each in firsts)}",
        f"generated={sum(len(each.tokens) for each in results)}",
        f"first_token={min(each.prompt_seconds for each in results):.2f}",
        f"tokens/s={sum(each.tokens_per_second for each in results):.1f}",
        f"finish={','.join(sorted({each.finish_reason for each in results}))}",
    ]
