"""Writing one reply: from logits to tokens, and from tokens to pieces of text."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from treadle.backends.drawing import NOT_FINITE, Draw, Floats, draw_token
from treadle.engine.logprobs import Logprobs
from treadle.engine.sampling import Sampler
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
    logprobs: Logprobs | None = None


def not_finite() -> TreadleError:
    return TreadleError(
        "the model's logits are not finite numbers; its weights are probably damaged, so "
        "download or convert them again"
    )


class Generation:
    """`tokens` is the prompt and the reply so far. Accepting adds one, and may take some back."""

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        max_tokens: int,
        end_ids: Collection[int],
        text: "TextStream | None",
    ) -> None:
        self.tokens = prompt.copy()
        self._sampler, self._end_ids, self._text = sampler, end_ids, text
        self._end = len(prompt) + max_tokens
        self.finished = max_tokens == 0

    @property
    def room(self) -> int:
        """How many more tokens there may be."""
        return self._end - len(self.tokens)

    def draw(self, ahead: int = 0) -> Draw | None:
        """How a device may draw the next token or a later one; None if the logits are needed."""
        return self._sampler.draw(len(self.tokens) + ahead, self.room == ahead + 1)

    def accept_logits(self, logits: Floats) -> list[Piece]:
        return self.accept_token(draw_token(logits, self._sampler.draw(len(self.tokens))))

    def accept_token(self, token: int) -> list[Piece]:
        """Gives the pieces that are now final."""
        if token == NOT_FINITE:
            raise not_finite()
        self.tokens.append(token)
        stream, is_end = self._text, token in self._end_ids
        text = stream.push(token) if stream and not is_end else ""
        reason: FinishReason | None = None
        if is_end or (stream and stream.stopped):
            reason = "stop"
        elif not self.room:
            reason = "length"
        if stream and reason:
            text += stream.finish()
        self.finished = reason is not None
        return [Piece(text, token, reason)]
