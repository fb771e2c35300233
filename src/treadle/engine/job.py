"""A request to continue one context, and what it yields."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from treadle.backends.drawing import Draw, Floats
from treadle.engine.generation import FinishReason, Generation, Piece, not_finite
from treadle.engine.scheduler import Context
from treadle.errors import TreadleError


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


class Job:
    """Without a generation, it only runs the context's tokens and keeps the logits."""

    def __init__(self, context: Context, generation: Generation | None = None) -> None:
        self.context, self._generation = context, generation
        self.pieces: deque[Piece] = deque()  # but those that a stream has taken
        self._piece_count = 0
        self.index = 0
        self.allowance = math.inf  # how many pieces it may have before it pauses
        self.error: TreadleError | None = None
        self.finished = generation is not None and generation.finished
        self._prompt_tokens, self._cached_tokens = len(context.tokens), context.cached
        self._started = self._first = self._last = perf_counter()

    @property
    def is_paused(self) -> bool:
        return self._piece_count >= self.allowance

    def follow(self, prefill: "Job") -> None:
        """Count the job that read this one's prompt as a part of it."""
        self._started, self._cached_tokens = prefill._started, prefill._cached_tokens

    def next_draw(self) -> Draw | None:
        return self._generation.draw() if self._generation else None

    def accept_logits(self, logits: Floats) -> None:
        """Take the logits that follow the context's last token."""
        if self._generation:
            self._accept(self._generation.accept_logits, logits)
        elif np.isfinite(logits).all():
            self.context.logits, self.finished = logits.copy(), True
        else:
            self.error, self.finished = not_finite(), True

    def accept_token(self, token: int) -> None:
        assert self._generation
        self._accept(self._generation.accept_token, token)

    def _accept(self, accept: Callable[[Any], list[Piece]], outcome: Any) -> None:
        assert self._generation
        try:
            pieces = accept(outcome)
        except TreadleError as error:  # one bad job stops no other
            self.error, self.finished = error, True
            return
        tokens, context = self._generation.tokens, self.context
        del context.tokens[len(tokens) :]
        context.extend(tokens[len(context.tokens) :])
        self._last = perf_counter()
        if not self._piece_count:
            self._first = self._last
        self.pieces += (replace(piece, index=self.index) for piece in pieces)
        self._piece_count += len(pieces)
        self.finished = self._generation.finished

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
