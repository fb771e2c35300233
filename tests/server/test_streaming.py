import asyncio
from types import SimpleNamespace

from treadle.server.streaming import EventStream


class FedRequest:
    """Its pieces are numbers that the test puts in, and None ends it."""

    def __init__(self):
        self.done, self._pieces, self._ended = False, asyncio.Queue(), asyncio.Event()

    def feed(self, pieces):
        for piece in pieces:
            self._pieces.put_nowait(piece)
        if None in pieces:
            self.done = True
            self._ended.set()

    async def __aiter__(self):
        while (piece := await self._pieces.get()) is not None:
            yield piece

    def __await__(self):
        return self._ended.wait().__await__()

    def result(self):
        return "result"


def test_each_write_has_all_that_came_since_the_last():
    request, written = FedRequest(), []
    beats = iter([[2, 3, 4], [5, 6], [7, 8, 9], [10, None]])

    def seconds_to_next_write():
        request.feed(next(beats))
        return 0

    async def send(message):
        pass

    work = SimpleNamespace(
        size=1,
        requests=[request],
        chunk=lambda index, pieces, result: written.append((pieces.copy(), result)),
        body=SimpleNamespace(stream_options=SimpleNamespace(include_usage=False)),
    )
    request.feed([1])
    asyncio.run(EventStream(work, send, seconds_to_next_write).run(repr))
    assert written == [(each, None) for each in ([1], [2, 3, 4], [5, 6], [7, 8, 9])] + [
        ([10], "result")
    ]
