"""What one HTTP request has the engine do, and the response that its API makes of that."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.engine.sampling.params import Sampling
from treadle.llm import LLM
from treadle.request import Request
from treadle.runtime import Prompt
from treadle.server.bodies.generation import GenerationBody
from treadle.server.errors import ApiError

Json = dict[str, Any]
_B = TypeVar("_B", bound=GenerationBody)

compact_json = json.JSONEncoder(separators=(",", ":")).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Work(ABC, Generic[_B]):
    """One HTTP request's sequences, and its response. Each endpoint has a subclass.

    `start` and `whole` may be slow, so they run on threads. A stream has the events of `opening`,
    `events` and `closing`. Those of `keep_alive` and `failure` may come even before `start`.
    """

    ID_PREFIX: ClassVar[str]
    END_OF_STREAM: ClassVar[str] = ""

    llm: LLM  # set before `start`, once the model is loaded

    def __init__(self, body: _B, model: str, lora: str | None) -> None:
        self.body, self.model, self._lora = body, model, lora
        self.id, self.created = new_id(self.ID_PREFIX), int(time.time())
        self.requests: list[Request] = []
        self.may_contradict = False  # its own settings can leave it no token to choose
        self._is_cancelled = False

    @property
    def size(self) -> int:
        """How many sequences it will have."""
        return self.body.n

    @abstractmethod
    def start(self) -> None:
        """Submit all of its sequences."""

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Json:
        """The response, if it is not streamed."""

    @abstractmethod
    def events(self, index: int, pieces: Sequence[Piece], result: Result | None) -> list[Json]:
        """What a stream says of a sequence's new pieces. The last ones come with the result."""

    def opening(self) -> list[Json]:
        return []

    def closing(self, results: Sequence[Result]) -> list[Json]:
        return []

    def keep_alive(self) -> list[Json]:
        """Events that say nothing new. Clients that time events out take no notice of a comment."""
        return []

    def failure(self, error: ApiError) -> list[Json]:
        return [error.openai_body]

    def encode(self, event: Json) -> str:
        return f"data: {compact_json(event)}\n\n"

    def cancel(self) -> None:
        """Stop its sequences. This is safe while `start` is still running on its thread."""
        self._is_cancelled = True
        for request in self.requests.copy():
            request.cancel()

    def _submit(self, prompt: Prompt, sampling: Sampling, **options: Any) -> None:
        bans = sampling.banned_strings, sampling.logit_bias, sampling.allowed_token_ids
        self.may_contradict = any((sampling.constraint, *bans))
        for choice in range(count := self.body.n):
            request = self.llm.submit(
                prompt, sampling, lora=self._lora, choice=choice, choices=count, **options
            )
            self.requests.append(request)
            if self._is_cancelled:
                return request.cancel()

    def _spelled(self, token: int) -> tuple[str, bytes]:
        """A part of a character is named by its bytes, so that no two alternatives look alike."""
        tokenizer = self.llm.tokenizer
        spelled = tokenizer.token_bytes(token) if token < tokenizer.size else b""
        try:
            return spelled.decode(), spelled
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled), spelled


class ChoicesWork(Work[_B]):
    """Work whose response has a choice for each sequence, as OpenAI's completions do."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    END_OF_STREAM = "data: [DONE]\n\n"

    @abstractmethod
    def _delta(self, index: int, pieces: Sequence[Piece], result: Result | None) -> Json | None:
        """A chunk's choice, if there is something to say."""

    @abstractmethod
    def _choice(self, index: int, pieces: Sequence[Piece], result: Result) -> Json:
        """The same for all of the pieces at once, in a response that is not streamed."""

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [
            {"index": index, **self._choice(index, list(self.requests[index]), result)}
            for index, result in enumerate(results)
        ]
        return self._header(self.OBJECT) | {"choices": choices, "usage": self.usage(results)}

    def events(self, index: int, pieces: Sequence[Piece], result: Result | None) -> list[Json]:
        choice = self._delta(index, pieces, result)
        return [self._chunk([{"index": index, **choice}])] if choice else []

    def closing(self, results: Sequence[Result]) -> list[Json]:
        is_wanted = self.body.stream_options.include_usage
        return [self._chunk([], self.usage(results))] if is_wanted else []

    def usage(self, results: Sequence[Result]) -> Json:
        firsts = results[:: self.body.n]  # a prompt is counted once
        prompt = sum(result.prompt_tokens for result in firsts)
        completion = sum(len(result.tokens) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_per_sec": round(sum(each.tokens_per_second for each in results), 1),
        }

    def _header(self, kind: str) -> Json:
        return {"id": self.id, "created": self.created, "model": self.model, "object": kind}

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> Json:
        counts = {"usage": usage} if self.body.stream_options.include_usage else {}
        return self._header(self.CHUNK_OBJECT) | {"choices": choices, **counts}


AnyWork = Work[Any]
