"""Answering a request, whole or as server-sent events, for as long as its client is there."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Any, TypeVar

from fastapi.responses import JSONResponse, Response
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.errors import HostError, TreadleError
from treadle.server.errors import ApiError, as_api_error
from treadle.server.service import Service
from treadle.server.work import AnyWork, Json

MAX_SILENCE = 5.0  # seconds, after which a stream sends a keep-alive

_T = TypeVar("_T")
_log = logging.getLogger("treadle")


class WorkResponse(Response):
    """A response that admits its work to the queue, starts it and sends the outcome."""

    def __init__(self, service: Service, work: AnyWork) -> None:
        super().__init__()
        self._service, self._work = service, work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admitting(self._work):
            await while_connected(receive, self._respond(scope, receive, send))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, work = self._service, self._work
        if work.body.stream:
            stream = EventStream(work, send, service.seconds_to_next_write)
            return await stream.run(
                service.start(work), lambda error: service.failed(self._failure(error))
            )
        await service.start(work)
        try:
            results = [await request for request in work.requests]
        except Exception as error:
            raise self._failure(error) from error
        response = await asyncio.to_thread(lambda: JSONResponse(work.whole(results)))
        await response(scope, receive, send)

    def _failure(self, error: Exception) -> ApiError:
        """The error for a client. Once it is generating, a request is seldom at fault itself."""
        if isinstance(error, ApiError):
            return error
        if not isinstance(error, TreadleError):
            _log.error("generation failed", exc_info=error)
            return as_api_error(error)
        may_be_at_fault = self._work.may_contradict or len(self._work.requests) < self._work.size
        if may_be_at_fault and not isinstance(error, HostError):
            return as_api_error(error)
        _log.error("generation failed: %s", error)
        return ApiError(500, str(error))


async def while_connected(receive: Receive, work: Awaitable[_T]) -> _T | None:
    """The work's result. If the client leaves first, the work is cancelled and there is none."""
    with running(work, _departure(receive)) as (working, leaving):
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        result: _T | None = (working if working.done() else leaving).result()
        return result


async def unless_gone(request: Request, response: Awaitable[Response]) -> Response:
    """A response that is given up if its client leaves first."""
    if ready := await while_connected(request.receive, response):
        return ready
    raise ClientDisconnect


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@contextmanager
def running(*awaitables: Awaitable[Any]) -> Iterator[list[asyncio.Future[Any]]]:
    """Tasks that last as long as a block. Unlike a TaskGroup, it raises only what is awaited."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(each) for each in awaitables]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()  # which also keeps asyncio from logging the failure of one that is done


class EventStream:
    """Sends work as server-sent events. While a client does not read, its generation pauses."""

    def __init__(
        self, work: AnyWork, send: Send, seconds_to_next_write: Callable[[], float]
    ) -> None:
        self._work, self._send, self._seconds_to_next_write = work, send, seconds_to_next_write
        self._written_at = monotonic()

    async def run(self, start: Awaitable[None], describe: Callable[[Exception], ApiError]) -> None:
        """Start the work, and send all events. Once the status is sent, a failure is an event.

        The status waits for a moment, so that a refusal can have its own.
        """
        work = self._work
        with running(start) as [starting]:
            await asyncio.wait([starting], timeout=MAX_SILENCE)
            if starting.done():
                starting.result()
            headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                with running(self._keep_alive()):
                    await starting
                    await self._write(work.opening())
                    with running(*map(self._relay, range(work.size))) as relays:
                        results = await asyncio.gather(*relays)
                last = work.closing(results)
            except Exception as error:
                last = work.failure(describe(error))
        text = "".join(map(work.encode, last)) + work.END_OF_STREAM
        await self._send({"type": "http.response.body", "body": text.encode()})

    async def _relay(self, index: int) -> Result:
        """Writes one sequence: its first piece and its last at once, the others a few at a time."""
        work, request, last = self._work, self._work.requests[index], list[Piece]()
        async for pieces in request.bursts(self._seconds_to_next_write):
            if pieces[-1].finish_reason:
                last = pieces
            else:
                await self._write(work.events(index, pieces, None))
        await self._write(work.events(index, last, result := request.result()))
        return result

    async def _keep_alive(self) -> None:
        while True:
            if (seconds := self._written_at + MAX_SILENCE - monotonic()) > 0:
                await asyncio.sleep(seconds)
            elif events := self._work.keep_alive():
                await self._write(events)
            else:
                await self._write_text(": keep-alive\n\n")

    async def _write(self, events: list[Json]) -> None:
        if events:
            await self._write_text("".join(map(self._work.encode, events)))

    async def _write_text(self, text: str) -> None:
        self._written_at = monotonic()
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": True})
