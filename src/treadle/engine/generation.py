"""Writing one reply: from logits to tokens, and from tokens to pieces of text."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from treadle.backends.base import Outcome, ScoredToken
from treadle.backends.edits import Edit, fit_a_device
from treadle.backends.sampler import ALL_FORBIDDEN, NOT_FINITE, Floats, SampleSpec
from treadle.engine.sampling.banned_strings import BannedStrings
from treadle.engine.sampling.logits_processors import LogitsProcessor
from treadle.engine.sampling.logprobs import Logprobs, logprobs_of, reported
from treadle.engine.sampling.sampler import Sampler
from treadle.errors import TreadleError
from treadle.text.stream import TextStream

if TYPE_CHECKING:
    from treadle.engine.sampling.constraint import Constraint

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
    stop_string: str | None = None  # on the last piece, if one ended the reply


def not_finite() -> TreadleError:
    return TreadleError(
        "the model's logits are not finite numbers; its weights are probably damaged, so "
        "download or convert them again, or on a GPU try --device cpu"
    )


class _Unsettled(NamedTuple):
    """The last token, of which the constraint has yet to say whether it ends the reply."""

    token: int
    text: str
    logprobs: Logprobs | None
    text_before: TextStream | None


class Generation:
    """The state of one reply: its sampler, logits processors, detokenizer and reasons to stop.

    `tokens` is the prompt and the reply so far. Accepting adds one, or takes some back.
    """

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        max_tokens: int,
        end_ids: Collection[int],
        text: TextStream | None,
        make_processors: Callable[[], Iterable[LogitsProcessor]] = tuple,
        constraint: "Constraint | None" = None,
        bans: BannedStrings | None = None,
        alternatives: int | None = None,
    ) -> None:
        """Pieces have log-probabilities if there is a number of `alternatives`."""
        self.tokens = prompt.copy()
        self._sampler, self._end_ids, self._text = sampler, end_ids, text
        self._make_processors, self._constraint = make_processors, constraint
        self._bans, self._alternatives = bans, alternatives
        self._unsettled: _Unsettled | None = None
        # Pieces that a banned string may yet take back, each with the text as it was before.
        self._held: deque[tuple[Piece, TextStream | None]] = deque()
        self._end = len(prompt) + max_tokens
        self.finished = max_tokens == 0

    @property
    def room(self) -> int:
        """How many more tokens there may be."""
        return self._end - len(self.tokens)

    @property
    def pending(self) -> Future[Any] | None:
        """A mask that is still being computed, for which `settle` would wait."""
        return self._constraint.pending if self._constraint else None

    def sample_specs(self, drafts: Sequence[int] = ()) -> list[SampleSpec]:
        """How a device may sample the next token, and the one after each draft.

        The list ends where the logits are needed here.
        """
        if not (spec := self._device_spec(len(self.tokens))):
            return []
        if drafts and all(processor.follows_drafts for processor in self._processors):
            return [spec, *self._specs_after(drafts)]
        return [spec]

    def draft_spec(self, ahead: int) -> SampleSpec:
        """How a drafter samples the next token or a later one, which is without any edit."""
        return self._sampler.spec(len(self.tokens) + ahead)

    def accept_logits(self, logits: Floats) -> None:
        """Choose the next token. `settle` has to follow."""
        logits, length = logits[: self._sampler.vocabulary], len(self.tokens)
        while len(self.tokens) == length:  # a token that is banned by itself needs no new logits
            self._accept(self._choose(logits), logits)

    def accept_token(self, sampled: int | ScoredToken) -> None:
        """The same for a token that the back end has sampled."""
        self._accept(sampled if isinstance(sampled, int) else sampled.token, sampled)

    def settle(self) -> list[Piece]:
        """Decide whether the last token ends the reply, and give the pieces that are now final."""
        last, self._unsettled = self._unsettled, None
        if not last:
            return []
        self._held.append((self._piece(last), last.text_before))
        doubtful = self._bans.doubtful if self._bans and not self.finished else 0
        return [self._held.popleft()[0] for _ in range(len(self._held) - doubtful)]

    def close(self) -> None:
        """Free what only generating needs, as a batch's results are kept until all have ended."""
        if self._constraint:
            self._constraint.close()
        self._processors = []
        self._constraint = self._bans = self._text = None
        self._held.clear()

    @cached_property
    def _processors(self) -> list[LogitsProcessor]:
        """The logits processors, made at the first token so that waiting prompts take no memory."""
        return [*self._make_processors(), *filter(None, [self._constraint, self._bans])]

    def _active_processors(self) -> list[LogitsProcessor]:
        return [processor for processor in self._processors if processor.is_active]

    def _device_spec(self, position: int) -> SampleSpec | None:
        """The spec of the token that the processors now stand before, unless it needs the host."""
        if self._sampler.needs_logits(position):
            return None
        edits: list[Edit] = []
        for processor in self._active_processors():
            if (own := processor.edits(self._sampler.vocabulary)) is None:
                return None
            edits += own
        if edits and not fit_a_device(edits):
            return None
        return self._sampler.spec(position, edits, self._alternatives)

    def _specs_after(self, drafts: Sequence[int]) -> list[SampleSpec]:
        """The spec after each draft, found by showing the drafts to the processors for a moment."""
        specs, pushed = [], []
        for draft in drafts:
            if not 0 <= draft < self._sampler.vocabulary:  # a prompt may have such ids
                break
            pushed.append(draft)
            for processor in self._processors:
                processor.push(draft)
            if not (spec := self._device_spec(len(self.tokens) + len(pushed))):
                break
            specs.append(spec)
        for draft in reversed(pushed):
            for processor in self._processors:
                processor.pop(draft)
        return specs

    def _choose(self, logits: Floats) -> int:
        if not (processors := self._active_processors()):
            return self._sampler.choose(logits, len(self.tokens))
        if not math.isfinite(logits.max()):  # which a mask could hide
            return NOT_FINITE
        logits = logits.copy()
        for processor in processors:
            processor.apply(logits)
        token = self._sampler.choose(logits, len(self.tokens))
        return ALL_FORBIDDEN if token == NOT_FINITE else token

    def _accept(self, token: int, outcome: Outcome) -> None:
        if token == NOT_FINITE:
            raise not_finite()
        if token == ALL_FORBIDDEN:
            raise TreadleError(
                "the settings together forbid every token; loosen logit_bias, banned_strings, "
                "allowed_token_ids, token_healing or the constraint"
            )
        is_end, text, before = token in self._end_ids, "", self._text
        if before and not is_end:
            stream = before.fork() if self._bans else before
            text = stream.push(token)
            if self._bans and (count := self._bans.check(token, stream)) is not None:
                return self._take_back(count)
            self._text = stream
        self.tokens.append(token)
        for processor in () if is_end else self._processors:
            processor.push(token)
        self._unsettled = _Unsettled(token, text, self._logprobs(token, outcome), before)

    def _logprobs(self, token: int, outcome: Outcome) -> Logprobs | None:
        if self._alternatives is None or isinstance(outcome, int):
            return None
        if isinstance(outcome, ScoredToken):
            return reported(outcome)
        return logprobs_of(outcome, token, self._alternatives)

    def _piece(self, last: _Unsettled) -> Piece:
        token, text, stream = last.token, last.text, self._text
        reason: FinishReason | None = None
        is_complete = self._constraint is not None and self._constraint.is_complete
        if token in self._end_ids or is_complete or (stream and stream.stopped):
            reason = "stop"
        elif not self.room:
            reason = "length"
        if stream and reason:
            text += stream.finish()
        self.finished = reason is not None
        return Piece(
            text,
            token,
            reason,
            logprobs=last.logprobs,
            is_reasoning=stream is not None and stream.reasoning.has_last_token,
            stop_string=stream.stop_string if stream else None,
        )

    def _take_back(self, count: int) -> None:
        self._sampler.retry()
        for _ in range(count):
            _, self._text = self._held.pop()
            token = self.tokens.pop()
            for processor in self._processors:
                processor.pop(token)
