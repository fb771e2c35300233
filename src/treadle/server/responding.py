"""Seeing a request's work through, for as long as its client is there."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import TypeVar

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.errors import ApiError, as_api_error
from treadle.server.service import Service
from treadle.server.streaming import EventStream
from treadle.server.tasks import running
from treadle.server.work import AnyWork

_T = TypeVar("_T")
_log = logging.getLogger("treadle")


class WorkResponse(Response):
    def __init__(self, service: Service, work: AnyWork) -> None:
        super().__init__()
        self._service, self._work = service, work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admitting(self._work):
            await while_connected(receive, self._respond(scope, receive, send))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._work
        await self._service.prepare(work.start)
        if work.body.stream:
            stream = EventStream(work, send, self._service.seconds_to_next_write)
            counted = self._service.metrics.counted
            return await stream.run(lambda error: counted(self._failure(error)).body)
        try:
            results = [await request for request in work.requests]
        except Exception as error:
            raise self._failure(error) from error
        response = await asyncio.to_thread(lambda: JSONResponse(work.whole(results)))
        await response(scope, receive, send)

    def _failure(self, error: Exception) -> ApiError:
        """Once it is generating, a request is seldom at fault itself."""
        is_refusal = isinstance(error, TreadleError)
        if is_refusal and self._work.may_contradict:
            return as_api_error(error)
        _log.error("generation failed", exc_info=error)
        return ApiError(500, str(error)) if is_refusal else as_api_error(error)


async def while_connected(receive: Receive, work: Awaitable[_T]) -> _T | None:
    """The work's result. If the client leaves first, the work is cancelled and there is none."""
    with running(work, _departure(receive)) as (working, leaving):
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        result: _T | None = (working if working.done() else leaving).result()
        return result


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
