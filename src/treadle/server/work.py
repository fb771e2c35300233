"""What one HTTP request has the engine do: a choice or several for each of its prompts."""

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
from treadle.server.generation_body import GenerationBody

Json = dict[str, Any]
_B = TypeVar("_B", bound=GenerationBody)


class Work(ABC, Generic[_B]):
    """One HTTP request's sequences, and its response. Each endpoint has a subclass.

    `start` and `whole` may be slow, so they run on threads.
    """

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    llm: LLM  # set before `start`, once the model is loaded

    def __init__(self, body: _B, model: str, lora: str | None) -> None:
        self.body, self.model, self._lora = body, model, lora
        self.requests: list[Request] = []
        self.may_contradict = False  # its own settings can leave it no token to choose
        self._is_cancelled = False
        identity = f"{self.ID_PREFIX}-{secrets.token_hex(12)}"
        self._header = {"id": identity, "created": int(time.time()), "model": model}

    @property
    def size(self) -> int:
        """How many sequences it will have."""
        return self.body.n

    @abstractmethod
    def start(self) -> None:
        """Submit all of its sequences."""

    @abstractmethod
    def _delta(self, index: int, pieces: Sequence[Piece], result: Result | None) -> Json | None:
        """A chunk's choice, if there is something to say. The last pieces come with the result."""

    @abstractmethod
    def _choice(self, index: int, pieces: Sequence[Piece], result: Result) -> Json:
        """The same for all of the pieces at once, in a response that is not streamed."""

    def opening(self, index: int) -> Json | None:
        """A chunk that comes before a choice's first token."""
        return None

    def chunk(self, index: int, pieces: Sequence[Piece], result: Result | None) -> Json | None:
        choice = self._delta(index, pieces, result)
        return choice and self._chunk([{"index": index, **choice}], None)

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        return self._chunk([], self.usage(results))

    def whole(self, results: Sequence[Result]) -> Json:
        choices = [
            {"index": index, **self._choice(index, list(self.requests[index]), result)}
            for index, result in enumerate(results)
        ]
        usage = self.usage(results)
        return {**self._header, "object": self.OBJECT, "choices": choices, "usage": usage}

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

    def cancel(self) -> None:
        """Stop its sequences. This is safe while `start` is still running on its thread."""
        self._is_cancelled = True
        for request in self.requests.copy():
            request.cancel()

    def _submit(self, prompt: Prompt, sampling: Sampling, **options: Any) -> None:
        self.may_contradict = any(
            (sampling.constraint, sampling.banned_strings, sampling.logit_bias)
        )
        for choice in range(count := self.body.n):
            request = self.llm.submit(
                prompt, sampling, lora=self._lora, choice=choice, choices=count, **options
            )
            self.requests.append(request)
            if self._is_cancelled:
                return request.cancel()

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        counts = {"usage": usage} if self.body.stream_options.include_usage else {}
        return {**self._header, "object": self.CHUNK_OBJECT, "choices": choices, **counts}

    def _spelled(self, token: int) -> tuple[str, bytes]:
        """A part of a character is named by its bytes, so that no two alternatives look alike."""
        tokenizer = self.llm.tokenizer
        spelled = tokenizer.token_bytes(token) if token < tokenizer.size else b""
        try:
            return spelled.decode(), spelled
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled), spelled


AnyWork = Work[Any]
