"""Answering a request, whole or as server-sent events, for as long as its client is there."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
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
        work = self._work
        await self._service.start(work)
        if work.body.stream:
            stream = EventStream(work, send, self._service.seconds_to_next_write)
            failed = self._service.failed
            return await stream.run(lambda error: failed(self._failure(error)).body)
        try:
            results = [await request for request in work.requests]
        except Exception as error:
            raise self._failure(error) from error
        response = await asyncio.to_thread(lambda: JSONResponse(work.whole(results)))
        await response(scope, receive, send)

    def _failure(self, error: Exception) -> ApiError:
        """The error for a client. Once it is generating, a request is seldom at fault itself."""
        if not isinstance(error, TreadleError):
            _log.error("generation failed", exc_info=error)
            return as_api_error(error)
        if self._work.may_contradict and not isinstance(error, HostError):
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
    """Sends pieces as server-sent events. While a client does not read, its generation pauses."""

    def __init__(
        self, work: AnyWork, send: Send, seconds_to_next_write: Callable[[], float]
    ) -> None:
        self._work, self._send, self._seconds_to_next_write = work, send, seconds_to_next_write

    async def run(self, describe: Callable[[Exception], Json]) -> None:
        """Send all events. The status goes first, so a failure becomes the last event."""
        work, headers = self._work, [(b"content-type", b"text/event-stream; charset=utf-8")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            with running(*map(self._relay, range(work.size))) as relays:
                results = await asyncio.gather(*relays)
            if work.body.stream_options.include_usage:
                await self._write(work.usage_chunk(results))
        except Exception as error:
            await self._write(describe(error))
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _relay(self, index: int) -> Result:
        """Writes one choice: its first piece and its last at once, the others a few at a time."""
        work, request, last = self._work, self._work.requests[index], list[Piece]()
        if chunk := work.opening(index):
            await self._write(chunk)
        async for pieces in request.bursts(self._seconds_to_next_write):
            if pieces[-1].finish_reason:
                last = pieces
            elif chunk := work.chunk(index, pieces, None):
                await self._write(chunk)
        if chunk := work.chunk(index, last, result := request.result()):
            await self._write(chunk)
        return result

    async def _write(self, event: Json) -> None:
        body = f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
