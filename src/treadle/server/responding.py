"""Seeing a request's work through, for as long as its client is there."""

import asyncio
import logging

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.errors import ApiError, as_api_error
from treadle.server.service import Service
from treadle.server.streaming import EventStream
from treadle.server.tasks import running
from treadle.server.work import AnyWork

_log = logging.getLogger("treadle")


class WorkResponse(Response):
    def __init__(self, service: Service, work: AnyWork) -> None:
        super().__init__()
        self._service, self._work = service, work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with (
            self._service.admitting(self._work),
            running(self._respond(scope, receive, send), _departure(receive)) as tasks,
        ):
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._work
        await asyncio.to_thread(work.start)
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


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
