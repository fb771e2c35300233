"""Seeing a request's work through, for as long as its client is there."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.errors import ApiError, as_api_error
from treadle.server.service import Service
from treadle.server.work import Json, Work

# A write for each token would take a CPU's time from the model, and no reader could tell.
_SECONDS_BETWEEN_WRITES = 0.04
_log = logging.getLogger("treadle")


class WorkResponse(Response):
    def __init__(self, service: Service, work: Work[Any]) -> None:
        super().__init__()
        self._service, self._work = service, work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admitting(self._work):
            await _first_of(self._respond(scope, receive, send), _departure(receive))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._work
        await asyncio.to_thread(work.start)
        if work.body.stream:
            return await self._stream(send)
        try:
            results = [await request for request in work.requests]
        except Exception as error:
            raise self._failure(error) from error
        response = await asyncio.to_thread(lambda: JSONResponse(work.whole(results)))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(chunks: list[Json], end: str = "") -> None:
            lines = "".join(
                f"data: {json.dumps(each, separators=(',', ':'))}\n\n" for each in chunks
            )
            body = (lines + end).encode()
            await send({"type": "http.response.body", "body": body, "more_body": not end})

        work, headers = self._work, [(b"content-type", b"text/event-stream; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        relays = [asyncio.create_task(_relay(work, n, write)) for n in range(len(work.requests))]
        try:
            await asyncio.gather(*relays)
            results = [request.result() for request in work.requests]
            last = [work.usage_chunk(results)] if work.body.stream_options.include_usage else []
        except Exception as error:
            last = [self._failure(error).body]
        finally:
            for relay in relays:
                relay.cancel()
        await write(last, "data: [DONE]\n\n")

    def _failure(self, error: Exception) -> ApiError:
        if not isinstance(error, TreadleError):
            _log.error("generation failed", exc_info=error)
        elif not self._work.may_contradict:
            return ApiError(500, str(error))
        return as_api_error(error)


async def _relay(
    work: Work[Any], index: int, write: Callable[[list[Json]], Awaitable[None]]
) -> None:
    """Writes one choice: its first piece and its last at once, and the others a few at a time."""
    request, unsent, due = work.requests[index], [], 0.0
    async for piece in request:
        unsent.append(piece)
        if (now := monotonic()) >= due and not piece.finish_reason:
            if chunk := work.chunk(index, unsent, None):
                await write([chunk])
                due = now + _SECONDS_BETWEEN_WRITES
            unsent = []
    if chunk := work.chunk(index, unsent, await request):
        await write([chunk])


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _first_of(*coroutines: Awaitable[None]) -> None:
    tasks = list(map(asyncio.ensure_future, coroutines))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
