"""The endpoint /v1/chat/completions."""

import secrets
from collections.abc import Sequence
from itertools import groupby

from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.server.apis.replies import ReplyWork
from treadle.server.bodies.chat import ChatBody
from treadle.server.work import ChoicesWork, Json
from treadle.text.chat.tools.formats import CallDelta


class ChatWork(ReplyWork, ChoicesWork[ChatBody]):
    """One request for chat completions."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, lora: str | None) -> None:
        super().__init__(body, model, lora)
        self._is_open = False
        self._calls_begun = [0] * body.n

    def opening(self) -> list[Json]:
        if self._is_open:
            return []
        self._is_open = True
        delta = {"role": "assistant", "content": None if self.body.tools else ""}
        return [self._bare_chunk(index, delta) for index in range(self.size)]

    def keep_alive(self) -> list[Json]:
        unfinished = (index for index, request in enumerate(self.requests) if not request.done)
        return self.opening() or [self._bare_chunk(next(unfinished, 0), {})]

    def usage(self, results: Sequence[Result]) -> Json:
        details = {"reasoning_tokens": self._reasoning_tokens}
        return super().usage(results) | {"completion_tokens_details": details}

    def _bare_chunk(self, index: int, delta: Json) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk([choice])

    def _delta(self, index: int, pieces: Sequence[Piece], result: Result | None) -> Json | None:
        progress = self._progress[index]
        reply = progress.read(pieces, is_last=result is not None)
        calls = groupby(reply.call_deltas, lambda delta: delta.number)
        parts = {
            "reasoning_content": reply.reasoning,
            "content": reply.text,
            "tool_calls": [self._call(index, list(deltas)) for _, deltas in calls],
        }
        delta = {key: value for key, value in parts.items() if value}
        reason: str | None = result.finish_reason if result else None
        if reason == "stop" and progress.calls:
            reason = "tool_calls"
        logprobs = None
        if self.body.logprobs:
            logprobs = {"content": self._logprobs(pieces), "refusal": None}
        choice = {"delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return choice if any(choice.values()) else None

    def _call(self, index: int, deltas: list[CallDelta]) -> Json:
        """More of one call. Only its first part has its id and its name."""
        number, arguments = deltas[0].number, "".join(delta.arguments for delta in deltas)
        if number < self._calls_begun[index]:
            return {"index": number, "function": {"arguments": arguments}}
        self._calls_begun[index] = number + 1
        return {
            "index": number,
            "id": secrets.token_hex(5)[:9],  # Mistral's templates take back no other length
            "type": "function",
            "function": {"name": deltas[0].name, "arguments": arguments},
        }

    def _choice(self, index: int, pieces: Sequence[Piece], result: Result) -> Json:
        choice = self._delta(index, pieces, result) or {}
        delta = choice.pop("delta")
        for call in (calls := delta.get("tool_calls", [])):
            del call["index"]
        message = {"role": "assistant", "content": None if calls else "", "refusal": None}
        return {"message": message | delta, **choice}
