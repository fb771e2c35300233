"""From pieces to server-sent events."""

import asyncio
import json
from collections.abc import Callable

from starlette.types import Send

from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.server.tasks import running
from treadle.server.work import AnyWork, Json


class EventStream:
    def __init__(
        self, work: AnyWork, send: Send, seconds_to_next_write: Callable[[], float]
    ) -> None:
        self._work, self._send, self._seconds_to_next_write = work, send, seconds_to_next_write

    async def run(self, describe: Callable[[Exception], Json]) -> None:
        """The status is sent first, so a failure becomes the last event."""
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
        with running(request) as [ended]:
            async for pieces in request.bursts():
                if pieces[-1].finish_reason:
                    last = pieces
                elif chunk := work.chunk(index, pieces, None):
                    await self._write(chunk)
                    await asyncio.wait([ended], timeout=self._seconds_to_next_write())
        if chunk := work.chunk(index, last, result := request.result()):
            await self._write(chunk)
        return result

    async def _write(self, event: Json) -> None:
        body = f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
