"""A reply as a response, or as its events."""

import time
from collections.abc import Sequence
from itertools import count

from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.errors import TooLongError
from treadle.server.apis.blocks import Block, BlockWork
from treadle.server.apis.responses.body import Translation
from treadle.server.apis.responses.output import MessageItem, OutputItem, ReasoningItem, call_item
from treadle.server.apis.responses.store import ResponseStore
from treadle.server.errors import ApiError
from treadle.server.work import Json


class ResponsesWork(BlockWork):
    """One request to /v1/responses."""

    ID_PREFIX = "resp_"

    def __init__(
        self, translation: Translation, model: str, lora: str | None, store: ResponseStore
    ) -> None:
        super().__init__(translation.chat, model, lora)
        self._translation, self._asked, self._store = translation, translation.body, store
        self._items: list[OutputItem] = []
        self._unsent_logprobs: list[Json] = []
        self._numbers, self._is_created = count(), False

    def start(self) -> None:
        try:
            super().start()
        except TooLongError as error:
            if self._asked.truncation == "auto":
                raise TooLongError(f"truncation is not supported, and {error}") from error
            raise

    def opening(self) -> list[Json]:
        if self._is_created:
            return []
        self._is_created, response = True, self._snapshot("in_progress")
        return [_about(response, "created"), _about(response)]

    def keep_alive(self) -> list[Json]:
        return self.opening() or [_about(self._snapshot("in_progress"))]

    def events(self, index: int, pieces: Sequence[Piece], result: Result | None) -> list[Json]:
        if self.body.logprobs:
            self._unsent_logprobs += self._logprobs(pieces)
        return super().events(index, pieces, result)

    def closing(self, results: Sequence[Result]) -> list[Json]:
        return [_about(self._response(results[0]))]

    def failure(self, error: ApiError) -> list[Json]:
        """Codex reads the failed response, and OpenAI's client raises the event's `error`."""
        code = error.code or ("invalid_prompt" if error.status < 500 else "server_error")
        cause = {"code": code, "message": str(error)}
        return [
            *self.opening(),
            {"type": "error", **cause, "param": error.param, **error.openai_body},
            _about(self._snapshot("failed") | {"error": cause}),
        ]

    def encode(self, event: Json) -> str:
        return super().encode(event | {"sequence_number": next(self._numbers)})

    def _opened(self, block: Block) -> list[Json]:
        item: OutputItem
        if block.kind == "text":
            item = MessageItem(block, self._unsent_logprobs)
        elif block.kind == "call":
            item = call_item(block, self._translation.tools[block.name])
        else:
            is_packed = "reasoning.encrypted_content" in self._asked.include
            item = ReasoningItem(block, bool(self._asked.reasoning.summary), is_packed)
        self._items.append(item)
        return [_about_item(item, "added"), *item.opened()]

    def _grown(self, block: Block, text: str) -> list[Json]:
        return self._items[-1].grown(text)

    def _closed(self, block: Block) -> list[Json]:
        if block.kind == "call":
            self._unsent_logprobs.clear()
        return [*self._items[-1].closed(), _about_item(self._items[-1], "done")]

    def _response(self, result: Result) -> Json:
        """The response, which is stored before its client can name it. It has no broken call."""
        self._items = [
            item for item in self._items if item.block.kind != "call" or item.block.status == "done"
        ]
        if self._is_cut_off:
            response = self._snapshot("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._snapshot("completed") | {"completed_at": int(time.time())}
        response["usage"] = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": result.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": len(result.tokens),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.tokens),
        }
        if self._asked.store:
            self._store.add(response, self._translation.inputs)
        return response

    def _snapshot(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [item.as_json() for item in self._items],
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
            "temperature": self.body.temperature,
            "top_p": self.body.top_p,
            "background": False,
            **self._translation.repeated,
        }


def _about(response: Json, name: str | None = None) -> Json:
    """An event that carries the response. Its name is usually the response's status."""
    return {"type": f"response.{name or response['status']}", "response": response}


def _about_item(item: OutputItem, name: str) -> Json:
    index = item.block.index
    return {"type": f"response.output_item.{name}", "output_index": index, "item": item.as_json()}
