"""A reply as blocks that open, grow and close, as the Messages and Responses APIs send it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.server.apis.replies import ReplyWork
from treadle.server.bodies.chat import ChatBody
from treadle.server.work import Json, compact_json, new_id
from treadle.text.chat.tools.formats import CallDelta

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """A run of reasoning or of text, or one call, whose text is its arguments in JSON."""

    index: int
    kind: Kind
    name: str = ""  # of a call's tool
    status: Literal["open", "done", "broken"] = "open"
    parts: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: new_id(""))

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockWork(ReplyWork):
    """One reply, sent as blocks of which only the last is open. Its events have names."""

    def __init__(self, body: ChatBody, model: str, lora: str | None) -> None:
        super().__init__(body, model, lora)
        self._blocks: list[Block] = []
        self._is_cut_off = False  # by a limit
        self._stop_string: str | None = None  # the client's own, and not one that ends a turn

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _response(self, result: Result) -> Json:
        """All of the reply, once its blocks are closed."""

    def whole(self, results: Sequence[Result]) -> Json:
        self.events(0, list(self.requests[0]), results[0])
        return self._response(results[0])

    def events(self, index: int, pieces: Sequence[Piece], result: Result | None) -> list[Json]:
        reply = self._progress[index].read(pieces, is_last=result is not None)
        if result:
            self._is_cut_off = result.finish_reason != "stop"
            if pieces and pieces[-1].stop_string not in self.llm.tokenizer.chat.stops:
                self._stop_string = pieces[-1].stop_string
        events: list[Json] = []
        deltas = iter(reply.call_deltas)
        while self._is_open("call") and (delta := next(deltas, None)):
            events += self._add_to_call(delta)
        events += self._add("reasoning", reply.reasoning)
        events += self._add("text", reply.text)
        for delta in deltas:
            events += self._add_to_call(delta)
        if result:
            events += self._close("broken" if self._is_cut_off else "done")
        return events

    def encode(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {compact_json(event)}\n\n"

    def _is_open(self, kind: Kind) -> bool:
        return any(last.kind == kind and last.status == "open" for last in self._blocks[-1:])

    def _add(self, kind: Kind, text: str, name: str = "") -> Iterator[Json]:
        if (text or name) and not self._is_open(kind):
            yield from self._close("done")
            self._blocks.append(Block(len(self._blocks), kind, name))
            yield from self._opened(self._blocks[-1])
        if text:
            self._blocks[-1].parts.append(text)
            yield from self._grown(self._blocks[-1], text)

    def _add_to_call(self, delta: CallDelta) -> Iterator[Json]:
        yield from self._add("call", delta.arguments, delta.name)
        if delta.status != "open":
            yield from self._close(delta.status)

    def _close(self, status: Literal["done", "broken"]) -> list[Json]:
        if not self._blocks or self._blocks[-1].status != "open":
            return []
        self._blocks[-1].status = status
        return self._closed(self._blocks[-1])
