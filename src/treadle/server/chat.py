"""The endpoint /v1/chat/completions."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.engine.chat import Chat, ToolChoice
from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.engine.sampling.params import Sampling
from treadle.llm import LLM
from treadle.server.chat_body import ChatBody, Conversation
from treadle.server.work import Json, Work
from treadle.text.chat.tools.formats import ToolCall
from treadle.text.chat_turn import ReplyReader


def chat_of(
    body: Conversation, llm: LLM, sampling: Sampling | None = None, choice: ToolChoice | None = None
) -> Chat:
    llm.check_size(body.characters)
    messages = [message.for_template() for message in body.messages]
    tools = [tool.for_template() for tool in body.offered_tools]
    return Chat(llm.tokenizer, messages, sampling, tools, choice, body.variables)


@dataclass
class _Progress:
    reader: ReplyReader
    has_begun: bool = False
    calls: int = 0
    reasoning_tokens: int = 0


class ChatWork(Work[ChatBody]):
    """One request for chat completions."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def start(self) -> None:
        body = self.body
        sampling = body.sampling(body.top_logprobs if body.logprobs else None)
        choice = ToolChoice(body.is_call_required, body.chosen_tool, body.parallel_tool_calls)
        chat = chat_of(body, self.llm, sampling, choice)
        self._progress = [_Progress(chat.turn.reader()) for _ in range(body.n)]
        self._submit(chat.turn.prompt, chat.sampling, max_tokens=body.max_tokens)

    def opening(self, index: int) -> Json | None:
        self._progress[index].has_begun = True
        delta = {"role": "assistant", "content": None if self.body.tools else ""}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk([choice], None)

    def usage(self, results: Sequence[Result]) -> Json:
        count = sum(each.reasoning_tokens for each in self._progress)
        return super().usage(results) | {"completion_tokens_details": {"reasoning_tokens": count}}

    def _delta(self, index: int, pieces: Sequence[Piece], result: Result | None) -> Json | None:
        progress = self._progress[index]
        reply = progress.reader.read(pieces, is_last=result is not None)
        progress.reasoning_tokens += sum(piece.is_reasoning for piece in pieces)
        calls = reply.tool_calls[: None if self.body.parallel_tool_calls else 1 - progress.calls]
        parts = {
            "role": None if progress.has_begun else "assistant",
            "reasoning_content": reply.reasoning,
            "content": reply.text,
            "tool_calls": [_call(*each) for each in enumerate(calls, progress.calls)],
        }
        progress.has_begun, progress.calls = True, progress.calls + len(calls)
        delta = {key: value for key, value in parts.items() if value}
        reason: str | None = result.finish_reason if result else None
        if reason == "stop" and progress.calls:
            reason = "tool_calls"
        logprobs = self._logprobs(pieces) if self.body.logprobs else None
        choice = {"delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return choice if any(choice.values()) else None

    def _choice(self, index: int, pieces: Sequence[Piece], result: Result) -> Json:
        choice = self._delta(index, pieces, result) or {}
        delta = choice.pop("delta")
        for call in (calls := delta.get("tool_calls", [])):
            del call["index"]
        return {"message": {"content": None if calls else "", "refusal": None, **delta}, **choice}

    def _logprobs(self, pieces: Sequence[Piece]) -> Json:
        """Of the answer's tokens."""

        def entry(token: int, logprob: float) -> Json:
            text, spelled = self._spelled(token)
            return {"token": text, "logprob": logprob, "bytes": list(spelled)}

        special = self.llm.tokenizer.special_ids
        content = [
            entry(piece.token, piece.logprobs.chosen)
            | {"top_logprobs": [entry(*each) for each in piece.logprobs.top]}
            for piece in pieces
            if piece.logprobs and not piece.is_reasoning and piece.token not in special
        ]
        return {"content": content, "refusal": None}


def _call(index: int, call: ToolCall) -> Json:
    return {
        "index": index,
        "id": secrets.token_hex(5)[:9],  # Mistral's templates take back no other length
        "type": "function",
        "function": {
            "name": call.name,
            "arguments": json.dumps(call.arguments, ensure_ascii=False),
        },
    }
