import asyncio
from types import SimpleNamespace

from treadle.engine.generation import Piece
from treadle.engine.job import Job
from treadle.engine.sequence import TokenSequence
from treadle.request import Request
from treadle.server.responding import EventStream


def test_each_write_has_all_that_came_since_the_last():
    job, written = Job(TokenSequence(), [0]), []
    request = Request(SimpleNamespace(submit=len, cancel=len), job)
    beats = iter([[2, 3, 4], [5, 6], [7, 8, 9], [10]])

    def feed(tokens):
        job.pieces += [Piece("", token, "stop" if token == 10 else None) for token in tokens]
        for listener in job.on_pieces:
            listener()
        if 10 in tokens:
            job.end()

    def chunk(index, pieces, result):
        written.append(([piece.token for piece in pieces], result and result.finish_reason))
        return {"choices": []}

    def seconds_to_next_write():
        feed(next(beats))
        return 0

    async def send(message):
        pass

    work = SimpleNamespace(
        size=1,
        requests=[request],
        chunk=chunk,
        opening=lambda index: None,
        body=SimpleNamespace(stream_options=SimpleNamespace(include_usage=False)),
    )
    feed([1])
    asyncio.run(EventStream(work, send, seconds_to_next_write).run(repr))
    assert written == [(each, None) for each in ([1], [2, 3, 4], [5, 6], [7, 8, 9])] + [
        ([10], "stop")
    ]
