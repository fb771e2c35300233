"""A job: one prompt's way through the engine, and its result."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np

from treadle.backends.base import Outcomes, ScoredToken
from treadle.backends.sampler import Floats, SampleSpec
from treadle.engine.generation import FinishReason, Generation, Piece, not_finite
from treadle.engine.sampling.logprobs import Logprobs
from treadle.engine.sequence import TokenSequence


@dataclass(frozen=True)
class Result:
    """What was generated for one prompt, without the prompt.

    `tokens` includes the end token or stop string that `text` leaves out.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason | Literal["cancelled"]
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be computed
    accepted_drafts: int  # tokens that were drafted, and so took no step of their own
    prompt_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None  # for each token but the first

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else 0.0


class PromptLogits(NamedTuple):
    """A request for the logits after each of a prompt's tokens, from the one at `first` on."""

    first: int
    callback: Callable[[int, Floats], object]  # gets a token's index, and rows from that one on


class Job:
    """A request to continue one sequence. The engine's thread writes to it, and any may read it.

    Without a generation, it only prefills the prompt and keeps the last logits.
    """

    def __init__(
        self,
        sequence: TokenSequence,
        prompt: list[int],
        generation: Generation | None = None,
        prompt_logits: PromptLogits | None = None,
    ) -> None:
        self.sequence, self.generation, self.prompt_logits = sequence, generation, prompt_logits
        self.logits: Floats | None = None  # after the prompt; may be set beforehand if known
        self.prompt_logprobs: list[Logprobs] | None = None
        self.tokens = generation.tokens if generation else prompt
        self.is_healed = len(self.tokens) < len(prompt)
        self.pieces: list[Piece] = []
        self.index = 0  # among the jobs of its stream
        self.is_paused = self.is_cancelled = self.finished = False
        self.is_settled = True  # False while its last token waits for the next mask
        self.error: BaseException | None = None
        # What to call when it changes, each with how many pieces it may make before it pauses.
        self.listeners: dict[Callable[[Job], object], float] = {}
        self.cached_tokens: int | None = None
        self._prompt_tokens, self._accepted_drafts = len(prompt), 0
        self._started, self._first, self._last = perf_counter(), 0.0, 0.0

    @property
    def is_complete(self) -> bool:
        if self.error:
            return True
        is_done = self.generation.finished if self.generation else self.logits is not None
        return is_done and not self.prompt_logits

    @property
    def is_far_ahead(self) -> bool:
        """Whether it has to wait for its readers."""
        return len(self.pieces) >= max(self.listeners.copy().values(), default=math.inf)

    def sample_specs(self, outputs: int, drafts: Sequence[int]) -> list[SampleSpec | None]:
        """How a device may sample each of a step's outputs; None where its logits are needed."""
        specs: list[SampleSpec] = []
        if outputs and self.generation and not self.prompt_logits:
            try:
                specs = self.generation.sample_specs(drafts)
            except BaseException as error:  # as in `accept`
                self.error = error
        return [*specs, *[None] * (outputs - len(specs))]

    @property
    def pending(self) -> Future[Any] | None:
        """A mask that is still being computed. Until it is done, the job can take no step."""
        return self.generation.pending if self.generation and not self.error else None

    def accept(self, outcomes: Outcomes, drafts: Sequence[int] = (), deadline: float = 0) -> None:
        """Take sampled tokens or logits: what follows the last token, and then each right draft.

        The mask after a draft has to come by the `deadline`, or the later drafts are dropped.
        """
        try:
            if self.prompt_logits:
                outcomes = self._show(self.prompt_logits, np.asarray(outcomes))
            for outcome, draft in zip(outcomes, [*drafts, None], strict=False):
                if self.is_complete:
                    break
                length = len(self.tokens)
                self._accept(outcome)
                if self.tokens[length:] != [draft]:
                    self.settle(deadline=0)
                    break
                self._accepted_drafts += 1
                if not self.settle(deadline):
                    break
        except BaseException as error:  # a library's panic too: one bad job stops no other
            self.error = error

    def settle(self, deadline: float) -> bool:
        """Make the last token's piece, unless its mask is not done by then. Says whether it was."""
        if self.is_settled:
            return True
        if (pending := self.pending) and not wait([pending], deadline - perf_counter()).done:
            return False
        try:
            pieces = self.generation.settle() if self.generation and not self.error else []
        except BaseException as error:
            self.error, pieces = error, []
        self.pieces += [replace(own, index=self.index) for own in pieces] if self.index else pieces
        self._last = perf_counter()
        self._first = self._first or self._last
        self.is_settled = True
        return True

    def _show(self, prompt_logits: PromptLogits, rows: Floats) -> Floats:
        """Hand a prompt's logits to the callback. Gives those of its last token, if they came."""
        if not np.isfinite(rows.max(1)).all():
            raise not_finite()
        prompt_logits.callback(prompt_logits.first, rows)
        end = prompt_logits.first + len(rows)
        self.prompt_logits = prompt_logits._replace(first=end) if end < len(self.tokens) else None
        return rows[:0] if self.prompt_logits else rows[-1:]

    @property
    def logits_from(self) -> int | None:
        return self.prompt_logits.first if self.prompt_logits else None

    def _accept(self, outcome: Any) -> None:
        self.is_settled = False
        if generation := self.generation:
            if isinstance(outcome, int | ScoredToken):
                generation.accept_token(outcome)
            else:
                generation.accept_logits(outcome)
        elif np.isfinite(outcome).all():
            self.logits = np.array(outcome)
        else:
            raise not_finite()

    def end(self, error: BaseException | None = None) -> None:
        if self.finished:
            return
        if self.generation:
            self.generation.close()
        self.error, self.finished = self.error or error, True
        self.notify()

    def notify(self) -> None:
        for listener in self.listeners.copy():
            listener(self)

    def result(self) -> Result:
        if self.error:
            raise self.error
        reason = self.pieces[-1].finish_reason if self.pieces else None
        return Result(
            text="".join(piece.text for piece in self.pieces),
            tokens=[piece.token for piece in self.pieces],
            finish_reason=reason or ("length" if self.is_complete else "cancelled"),
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self.cached_tokens or 0,
            accepted_drafts=self._accepted_drafts,
            prompt_seconds=max(0.0, self._first - self._started),
            decode_seconds=self._last - self._first,
            logprobs=[piece.logprobs for piece in self.pieces if piece.logprobs] or None,
            prompt_logprobs=self.prompt_logprobs,
        )
