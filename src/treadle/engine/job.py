"""A request to continue one context, and what it yields."""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Literal

import numpy as np

from treadle.backends.drawing import NOT_FINITE, Draw, Floats, draw_token
from treadle.engine.sampling import Sampler
from treadle.engine.scheduler import Context
from treadle.errors import TreadleError

if TYPE_CHECKING:
    from treadle.text import TextStream

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """One token, and the text that it settles. That may be empty, or include held-back text."""

    text: str
    token: int
    finish_reason: FinishReason | None = None
    index: int = 0  # which of several completions it belongs to


@dataclass(frozen=True)
class Result:
    """New text only. `tokens` includes the end token or stop string that `text` leaves out."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be computed
    prompt_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True)
class Generation:
    sampler: Sampler
    max_tokens: int
    end_ids: Collection[int]
    text: "TextStream | None"


class Job:
    """Without a generation, it only runs the context's tokens and keeps the logits."""

    def __init__(self, context: Context, generation: Generation | None = None) -> None:
        self.context, self._generation = context, generation
        self.pieces: deque[Piece] = deque()  # but those that a stream has taken
        self._piece_count = 0
        self.index = 0
        self.allowance = math.inf  # how many pieces it may have before it pauses
        self.error: TreadleError | None = None
        self.finished = generation is not None and generation.max_tokens == 0
        self._prompt_tokens, self._cached_tokens = len(context.tokens), context.cached
        self._started = self._first = self._last = perf_counter()

    @property
    def is_paused(self) -> bool:
        return self._piece_count >= self.allowance

    def follow(self, prefill: "Job") -> None:
        """Count the job that read this one's prompt as a part of it."""
        self._started, self._cached_tokens = prefill._started, prefill._cached_tokens

    def next_draw(self) -> Draw | None:
        if not (generation := self._generation):
            return None
        is_last = self._piece_count + 1 == generation.max_tokens
        return generation.sampler.draw(len(self.context.tokens), is_last)

    def accept_logits(self, logits: Floats) -> None:
        """Take the logits that follow the context's last token."""
        if draw := self.next_draw():
            self.accept_token(draw_token(logits, draw))
        elif np.isfinite(logits).all():
            self.context.logits, self.finished = logits.copy(), True
        else:
            self.accept_token(NOT_FINITE)

    def accept_token(self, token: int) -> None:
        if token == NOT_FINITE:  # one bad job stops no other
            self.error = TreadleError(
                "the model's logits are not finite numbers; its weights are probably damaged, so "
                "download or convert them again"
            )
            self.finished = True
        elif self._generation:
            self._add_token(self._generation, token)

    def _add_token(self, generation: Generation, token: int) -> None:
        self.context.extend([token])
        stream, is_end = generation.text, token in generation.end_ids
        text = stream.push(token) if stream and not is_end else ""
        reason: FinishReason | None = None
        if is_end or (stream and stream.stopped):
            reason = "stop"
        elif self._piece_count + 1 == generation.max_tokens:
            reason = "length"
        if stream and reason:
            text += stream.finish()
        self._last = perf_counter()
        if not self._piece_count:
            self._first = self._last
        self.pieces.append(Piece(text, token, reason, self.index))
        self._piece_count += 1
        self.finished = reason is not None

    def result(self) -> Result:
        return Result(
            text="".join(piece.text for piece in self.pieces),
            tokens=[piece.token for piece in self.pieces],
            finish_reason=(self.pieces[-1].finish_reason if self.pieces else None) or "length",
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            prompt_seconds=self._first - self._started,
            decode_seconds=self._last - self._first,
        )
