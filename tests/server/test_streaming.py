import asyncio
from types import SimpleNamespace

from support.calls import BROKEN_CALL, CALL, PARAMETERS

from treadle import Sampling
from treadle.engine.generation import Piece
from treadle.engine.job import Job
from treadle.engine.sequence import TokenSequence
from treadle.request import Request
from treadle.server.apis.replies import ReplyProgress
from treadle.server.responding import EventStream
from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.reply import ReplyFormat, splitter_for


def stream(request, events, send, seconds_to_next_write):
    work = SimpleNamespace(size=1, requests=[request], events=events, opening=list, keep_alive=list)
    work.closing, work.encode, work.END_OF_STREAM = lambda _: [], repr, ""
    return EventStream(work, send, seconds_to_next_write).run(asyncio.sleep(0), repr)


def test_each_write_has_all_that_came_since_the_last():
    job, written = Job(TokenSequence(), [0]), []
    request = Request(SimpleNamespace(submit=len, cancel=len, resume=id, wait=len), job)
    beats = iter([[2, 3, 4], [5, 6], [7, 8, 9], [10]])

    def feed(tokens):
        job.pieces += [Piece("", token, "stop" if token == 10 else None) for token in tokens]
        job.notify()
        if 10 in tokens:
            job.end()

    def events(index, pieces, result):
        written.append(([piece.token for piece in pieces], result and result.finish_reason))
        return [{}]

    def seconds_to_next_write():
        feed(next(beats))
        return 0

    async def send(message):
        pass

    feed([1])
    asyncio.run(stream(request, events, send, seconds_to_next_write))
    assert written == [(each, None) for each in ([1], [2, 3, 4], [5, 6], [7, 8, 9])] + [
        ([10], "stop")
    ]


def test_a_call_that_breaks_between_two_writes_is_only_text():
    splitter = splitter_for(Reasoning(), ReplyFormat(), {"find": PARAMETERS})
    body = SimpleNamespace(stream=True, parallel_tool_calls=True)
    reader = SimpleNamespace(read=lambda *_: splitter.push(f"{BROKEN_CALL}\n{CALL}", True))
    new = ReplyProgress(reader, body).read([], is_last=True)
    assert new.text == BROKEN_CALL
    assert [(delta.number, delta.status) for delta in new.call_deltas] == [(0, "done")]


def test_generation_pauses_while_the_client_does_not_read(llm):
    async def main():
        has_begun, may_go = asyncio.Event(), asyncio.Event()

        async def send(message):
            if message.get("body"):
                has_begun.set()
                await may_go.wait()

        streaming = asyncio.create_task(stream(request, lambda *_: [{}], send, lambda: 0))
        await has_begun.wait()
        await llm.submit([2], endless, max_tokens=600)
        assert not request.done
        may_go.set()
        await streaming

    endless = Sampling(ignore_eos=True)
    request = llm.submit([1], endless, max_tokens=600)
    asyncio.run(main())
    assert len(request.result().tokens) == 600
