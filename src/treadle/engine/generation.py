"""Writing one reply: from logits to tokens, and from tokens to pieces of text."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from treadle.backends.drawing import NOT_FINITE, Draw, Floats
from treadle.engine.logprobs import Logprobs, logprobs_of
from treadle.engine.sampling import Sampler
from treadle.engine.stages import Stage
from treadle.errors import TreadleError

if TYPE_CHECKING:
    from treadle.engine.bans import Bans
    from treadle.text import TextStream

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """One token, and the text that it settles. That may be empty, or include held-back text."""

    text: str
    token: int
    finish_reason: FinishReason | None = None
    index: int = 0  # which of several completions it belongs to
    logprobs: Logprobs | None = None
    is_reasoning: bool = False  # or one of the tags around that, and so no part of the answer


def not_finite() -> TreadleError:
    return TreadleError(
        "the model's logits are not finite numbers; its weights are probably damaged, so "
        "download or convert them again"
    )


class Generation:
    """`tokens` is the prompt and the reply so far. Accepting adds one, or takes some back."""

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        max_tokens: int,
        end_ids: Collection[int],
        text: "TextStream | None",
        stages: Sequence[Stage] = (),
        bans: "Bans | None" = None,
        alternatives: int | None = None,
    ) -> None:
        """Pieces have log-probabilities if there is a number of `alternatives`."""
        self.tokens = prompt.copy()
        self._sampler, self._end_ids, self._text = sampler, end_ids, text
        self._stages = [*stages, bans] if bans else stages
        self._bans, self._alternatives = bans, alternatives
        # Pieces that a banned string may yet take back, each with the text as it was before.
        self._held: deque[tuple[Piece, TextStream | None]] = deque()
        self._end = len(prompt) + max_tokens
        self.finished = max_tokens == 0

    @property
    def room(self) -> int:
        """How many more tokens there may be."""
        return self._end - len(self.tokens)

    def draw(self, ahead: int = 0) -> Draw | None:
        """How a device may draw the next token or a later one; None if the logits are needed."""
        if self._sampler.needs_logits or self._alternatives is not None or self._active_stages():
            return None
        return self._sampler.draw(len(self.tokens) + ahead, self.room == ahead + 1)

    def accept_logits(self, logits: Floats) -> list[Piece]:
        """Gives the pieces that are now final."""
        logits, length = logits[: self._sampler.vocabulary], len(self.tokens)
        pieces: list[Piece] = []
        while len(self.tokens) == length:  # a token that is banned by itself needs no new logits
            pieces = self._accept(self._choose(logits), logits)
        return pieces

    def accept_token(self, token: int) -> list[Piece]:
        """The same for the outcome of a `draw`."""
        return self._accept(token, None)

    def _active_stages(self) -> list[Stage]:
        return [stage for stage in self._stages if stage.is_active]

    def _choose(self, logits: Floats) -> int:
        if not (stages := self._active_stages()):
            return self._sampler.choose(logits, len(self.tokens))
        if not math.isfinite(logits.max()):  # which a mask could hide
            return NOT_FINITE
        logits = logits.copy()
        for stage in stages:
            stage.apply(logits)
        if (token := self._sampler.choose(logits, len(self.tokens))) == NOT_FINITE:
            raise TreadleError(
                "the settings together forbid every token; loosen logit_bias, banned_strings, "
                "token_healing or the constraint"
            )
        return token

    def _accept(self, token: int, logits: Floats | None) -> list[Piece]:
        if token == NOT_FINITE:
            raise not_finite()
        is_end, text, before = token in self._end_ids, "", self._text
        if before and not is_end:
            stream = before.fork() if self._bans else before
            text = stream.push(token)
            if self._bans and (count := self._bans.check(token, stream)) is not None:
                self._take_back(count)
                return []
            self._text = stream
        self.tokens.append(token)
        for stage in () if is_end else self._stages:
            stage.push(token)
        self._held.append((self._piece(token, text, logits), before))
        doubtful = self._bans.doubtful if self._bans and not self.finished else 0
        return [self._held.popleft()[0] for _ in range(len(self._held) - doubtful)]

    def _piece(self, token: int, text: str, logits: Floats | None) -> Piece:
        stream = self._text
        reason: FinishReason | None = None
        is_complete = any(stage.is_complete for stage in self._stages)
        if token in self._end_ids or is_complete or (stream and stream.stopped):
            reason = "stop"
        elif not self.room:
            reason = "length"
        if stream and reason:
            text += stream.finish()
        self.finished = reason is not None
        logprobs = None
        if logits is not None and self._alternatives is not None:
            logprobs = logprobs_of(logits, token, self._alternatives)
        is_reasoning = stream is not None and stream.reasoning.has_last_token
        return Piece(text, token, reason, logprobs=logprobs, is_reasoning=is_reasoning)

    def _take_back(self, count: int) -> None:
        self._sampler.retry()
        for _ in range(count):
            _, self._text = self._held.pop()
            token = self.tokens.pop()
            for stage in self._stages:
                stage.pop(token)
