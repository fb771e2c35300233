"""A request to continue one context. The engine's thread writes to it, and any other may read."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np

from treadle.backends.sampler import Floats, SampleSpec
from treadle.engine.generation import FinishReason, Generation, Piece, not_finite
from treadle.engine.sampling.logprobs import Logprobs
from treadle.engine.sequence import TokenSequence


@dataclass(frozen=True)
class Result:
    """New text only. `tokens` includes the end token or stop string that `text` leaves out."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | Literal["cancelled"]
    prompt_tokens: int
    cached_tokens: int  # of the prompt, which did not have to be computed
    accepted_drafts: int  # tokens that speculation guessed, and so took no step of their own
    prompt_seconds: float  # until the first token
    decode_seconds: float  # from the first token to the last
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None  # for each token but the first

    @property
    def tokens_per_second(self) -> float:
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else 0.0


class Watch(NamedTuple):
    """Asks for the logits after each of a prompt's tokens, from the one at `first` on."""

    first: int
    callback: Callable[[int, Floats], object]  # gets a token's index, and rows from that one on


class Job:
    """Without a generation, it only runs the prompt and keeps the logits."""

    def __init__(
        self,
        sequence: TokenSequence,
        prompt: list[int],
        generation: Generation | None = None,
        watch: Watch | None = None,
    ) -> None:
        self.sequence, self.generation, self.watch = sequence, generation, watch
        self.logits: Floats | None = None  # after the prompt; may be set beforehand if known
        self.prompt_logprobs: list[Logprobs] | None = None
        self.tokens = generation.tokens if generation else prompt
        self.is_healed = len(self.tokens) < len(prompt)
        self.pieces: deque[Piece] = deque()  # but those that a stream has taken
        self.index = 0
        self.is_streamed = False  # if so, it pauses when its reader is far behind
        self.is_paused = self.is_cancelled = self.finished = False
        self.is_settled = True  # False while its last token waits for the next mask
        self.error: BaseException | None = None
        # Called on the engine's thread: at the end, and when there are new pieces.
        self.on_end: list[Callable[[], object]] = []
        self.on_pieces: list[Callable[[], object]] = []
        self.cached_tokens: int | None = None
        self._prompt_tokens, self._accepted_drafts = len(prompt), 0
        self._started, self._first, self._last = perf_counter(), 0.0, 0.0

    @property
    def is_complete(self) -> bool:
        if self.error:
            return True
        is_done = self.generation.finished if self.generation else self.logits is not None
        return is_done and not self.watch

    def samples(self, count: int) -> list[SampleSpec]:
        """For the next tokens; fewer if the logits are needed."""
        if not self.generation or self.watch:
            return []
        return list(filter(None, map(self.generation.sample, range(count))))

    @property
    def pending(self) -> Future[Any] | None:
        """A mask that is still being computed. Until it is done, the job can take no step."""
        return self.generation.pending if self.generation and not self.error else None

    def accept(
        self, outcomes: Sequence[int] | Floats, drafts: Sequence[int] = (), deadline: float = 0
    ) -> None:
        """Take drawn tokens or logits: what follows the last token, and then each right draft.

        The mask after a draft has to come by the `deadline`, or the later drafts are dropped.
        """
        try:
            if self.watch:
                outcomes = self._show(self.watch, np.asarray(outcomes))
            for outcome, draft in zip(outcomes, [*drafts, None], strict=False):
                if self.is_complete:
                    break
                length = len(self.tokens)
                self._accept(outcome)
                is_right = self.tokens[length:] == [draft]
                self._accepted_drafts += is_right
                if not (self.settle(deadline if is_right else 0) and is_right):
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
        self.pieces += [replace(piece, index=self.index) for piece in pieces]
        self._last = perf_counter()
        self._first = self._first or self._last
        self.is_settled = True
        return True

    def _show(self, watch: Watch, rows: Floats) -> Floats:
        """Gives the row after the prompt's last token, if that is among them."""
        if not np.isfinite(rows.max(1)).all():
            raise not_finite()
        watch.callback(watch.first, rows)
        end = watch.first + len(rows)
        self.watch = watch._replace(first=end) if end < len(self.tokens) else None
        return rows[:0] if self.watch else rows[-1:]

    @property
    def watched(self) -> int | None:
        return self.watch.first if self.watch else None

    def _accept(self, outcome: Any) -> None:
        self.is_settled = False
        if generation := self.generation:
            if isinstance(outcome, int):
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
        for listener in [*self.on_pieces, *self.on_end]:
            listener()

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


def changes(jobs: Sequence[Job], *, of_pieces: bool) -> Iterator[Job]:
    """Each job at once, whenever it has new pieces if asked, and at its end. Raises its error."""
    changed: SimpleQueue[Job] = SimpleQueue()
    going = set(jobs)
    with ExitStack() as listening:
        for job in jobs:
            listeners = job.on_pieces if of_pieces else job.on_end
            listeners.append(listener := partial(changed.put, job))
            listening.callback(listeners.remove, listener)
            listener()
        while going:
            job = changed.get()
            is_over = job.finished  # before its pieces are read, to which the engine may add
            yield job
            if is_over and job.error:
                raise job.error
            if is_over:
                going.discard(job)
