"""The endpoint /v1/completions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Self

from pydantic import Field, model_validator

from treadle.engine.generation import Piece
from treadle.engine.infill import for_infill
from treadle.engine.job import Result
from treadle.engine.sampling.logprobs import Logprobs
from treadle.runtime import Prompt
from treadle.server.bodies.base import Items, also
from treadle.server.bodies.generation import (
    LIMIT_NAMES,
    MAX_ALTERNATIVES,
    GenerationBody,
    TokenLimit,
)
from treadle.server.work import ChoicesWork, Json
from treadle.text.infill import InfillFormat

_Scored = tuple[int, Logprobs | None]


class CompletionBody(GenerationBody):
    """The body of a request for completions."""

    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: TokenLimit = also(*LIMIT_NAMES, default=16)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    add_bos_token: bool = also("add_bos_token", "add_special_tokens", default=True)
    suffix: str = ""
    best_of: int = 1

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.suffix and (self.echo or not all(isinstance(p, str) for p in self.prompts)):
            raise ValueError("suffix needs a prompt of text and no echo; leave one of them out")
        if self.best_of not in (1, self.n):
            raise ValueError("best_of is not supported; use n, with logprobs")
        return self

    @property
    def prompts(self) -> Sequence[Prompt]:
        match self.prompt:
            case [str() | list(), *_]:
                return self.prompt  # type: ignore[return-value]
        return [self.prompt]  # type: ignore[list-item]


class CompletionWork(ChoicesWork[CompletionBody]):
    """One request for completions of one or several prompts."""

    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    @property
    def size(self) -> int:
        return len(self.body.prompts) * self.body.n

    def start(self) -> None:
        body = self.body
        sampling, is_scored = body.sampling(body.logprobs), body.echo and body.logprobs is not None
        self._offsets: dict[int, int] = {}  # of the next token, for each choice that has begun
        format = InfillFormat(self.llm.tokenizer) if body.suffix else None
        self._prompts = [self._read(prompt, format) for prompt in body.prompts]
        sampling = for_infill(sampling, format) if format else sampling
        for _, tokens in self._prompts:
            self._submit(tokens, sampling, max_tokens=body.max_tokens, prompt_logprobs=is_scored)

    def _read(self, prompt: Prompt, format: InfillFormat | None) -> tuple[str, Sequence[int]]:
        tokenizer = self.llm.tokenizer
        if not isinstance(prompt, str):
            is_shown = self.body.echo or self.body.logprobs is not None
            return tokenizer.decode(prompt) if is_shown else "", prompt
        self.llm.check_size(len(prompt) + len(self.body.suffix))
        if format:
            tokens = format.prompt(prompt, self.body.suffix)
        else:
            add_bos = None if self.body.add_bos_token else False
            tokens = tokenizer.encode(prompt, add_bos) if prompt else []
        self.llm.check_size(tokens=len(tokens))  # before the next prompt is tokenized
        return prompt, tokens

    def _delta(self, index: int, pieces: Sequence[Piece], result: Result | None) -> Json | None:
        choice = self._choice(index, pieces, result)
        return choice if any(choice.values()) else None

    def _choice(self, index: int, pieces: Sequence[Piece], result: Result | None) -> Json:
        prompt, tokens = self._prompts[index // self.body.n]
        text = "".join(piece.text for piece in pieces)
        echoed: list[_Scored] = []
        overlap = 0  # characters of the prompt that the first new token spells again
        if index not in self._offsets:
            self._offsets[index] = len(prompt)
            if self.requests[index].is_healed:
                overlap = _characters(self._spelled(tokens[-1])[1])
            if self.body.echo:
                scores = self.requests[index].prompt_logprobs or []
                text, echoed = prompt + text, list(zip(tokens, [None, *scores], strict=False))
        logprobs = None
        if self.body.logprobs is not None:
            new: list[_Scored] = [(piece.token, piece.logprobs) for piece in pieces]
            logprobs = self._logprobs(index, echoed, new, overlap)
        reason = result.finish_reason if result else None
        return {"text": text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(
        self, index: int, echoed: list[_Scored], new: list[_Scored], overlap: int
    ) -> Json:
        scored = echoed + new
        spelled = [self._spelled(token) for token, _ in scored]
        lengths = [_characters(data) for _, data in spelled]
        # Counting back from the prompt's end leaves out a BOS or a space that was put before it.
        old = lengths[: len(echoed)]
        *offsets, end = accumulate(old, initial=self._offsets[index] - sum(old))
        *later, self._offsets[index] = accumulate(lengths[len(old) :], initial=end - overlap)
        return {
            "tokens": [text for text, _ in spelled],
            "token_logprobs": [each and each.chosen for _, each in scored],
            "top_logprobs": [each and self._top(token, each) for token, each in scored],
            "text_offset": [max(0, offset) for offset in offsets + later],
        }

    def _top(self, chosen: int, logprobs: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in [*logprobs.top, (chosen, logprobs.chosen)]:
            top.setdefault(self._spelled(token)[0], logprob)  # two tokens may spell the same
        return top


def _characters(spelled: bytes) -> int:
    """How many begin in these bytes of UTF-8."""
    return sum(byte >> 6 != 0b10 for byte in spelled)
