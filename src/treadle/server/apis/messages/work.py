"""A reply as Anthropic's message, or as its events."""

import json
from collections.abc import Sequence

from treadle.engine.job import Result
from treadle.server.apis.blocks import Block, BlockWork
from treadle.server.apis.messages.body import thinking_only_if_asked
from treadle.server.apis.translation import pack_reasoning
from treadle.server.bodies.chat import ChatBody
from treadle.server.errors import BAD_REPLY, ApiError
from treadle.server.work import Json

# The type of a block's deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWork(BlockWork):
    """One request to /v1/messages."""

    ID_PREFIX = "msg_"

    def __init__(self, body: ChatBody, model: str, lora: str | None, shows_thinking: bool) -> None:
        """Thinking that is not shown travels in its block's signature."""
        super().__init__(body, model, lora)
        self._shows_thinking = shows_thinking

    def start(self) -> None:
        self.body = thinking_only_if_asked(self.body)
        super().start()

    def opening(self) -> list[Json]:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        return [{"type": "message_start", "message": message}]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def closing(self, results: Sequence[Result]) -> list[Json]:
        ending = {"delta": self._stop(results[0]), "usage": self._usage(results[0])}
        return [{"type": "message_delta", **ending}, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body]

    def _opened(self, block: Block) -> list[Json]:
        content = self._content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grown(self, block: Block, text: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        is_hidden = block.kind == "reasoning" and not self._shows_thinking
        return [_delta(block, {"type": kind, field: "" if is_hidden else text})]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            signature = self._content(block)["signature"]
            return [_delta(block, {"type": "signature_delta", "signature": signature}), stop]
        if block.status == "broken" and not (self._is_cut_off or self._stop_string):
            # No event takes a block back, and clients would run the part that they have.
            message = f"the model wrote a malformed call of {block.name}; try again"
            raise ApiError(BAD_REPLY, message)
        return [stop]

    def _response(self, result: Result) -> Json:
        content = [self._content(block) for block in self._blocks]
        return self._message(content, self._stop(result), self._usage(result))

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        header = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**header, "content": content, **stop, "usage": usage}

    def _content(self, block: Block) -> Json:
        text, is_open = block.text, block.status == "open"
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "call":
            call = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name}
            return {**call, "input": {} if is_open else json.loads(text)}
        shown, hidden = (text, "") if self._shows_thinking else ("", text)
        signature = "" if is_open else pack_reasoning(hidden)
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def _stop(self, result: Result) -> Json:
        # Clients run every call that they have if the reason is tool_use.
        calls = {block.status for block in self._blocks if block.kind == "call"}
        if self._is_cut_off:
            is_at_limit = len(result.tokens) == self.body.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif calls == {"done"}:
            reason = "tool_use"
        elif self._stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_string}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, result: Result) -> Json:
        return {
            "input_tokens": result.prompt_tokens - result.cached_tokens,
            "cache_read_input_tokens": result.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(result.tokens),
            "output_tokens_details": {"thinking_tokens": self._reasoning_tokens},
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
