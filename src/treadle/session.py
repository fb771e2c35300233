"""A sequence that is kept between calls."""

import weakref
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from threading import RLock

import numpy as np
from numpy.typing import NDArray

from treadle.engine import session_file
from treadle.engine.batcher import still_generating
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result
from treadle.engine.sampling.params import Sampling
from treadle.engine.sequence import TokenSequence
from treadle.errors import TreadleError
from treadle.runtime import Prompt, Runtime
from treadle.util.files import as_path


class Session:
    """All that was fed and generated so far. `LLM.session` makes one.

    Threads may share it: their calls take turns. While a stream is open, calls that would compute
    are refused, as its reader might never come back.
    """

    def __init__(
        self,
        runtime: Runtime,
        sequence: TokenSequence,
        tokens: list[int],
        logits: NDArray[np.float32] | None = None,
    ) -> None:
        # The context is only a cache: a job may run ahead of its reader, or be given up.
        self._runtime, self._sequence, self._tokens, self._logits = (
            runtime,
            sequence,
            tokens,
            logits,
        )
        self._is_streaming, self._lock = False, RLock()
        weakref.finalize(self, runtime.engine.abandon, sequence)

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    @property
    def logits(self) -> NDArray[np.float32]:
        """The scores of the next token."""
        with self._lock:
            if self._logits is None:
                self._read(self._tokens)
            return np.array(self._logits)

    def feed(self, prompt: Prompt, *, add_bos: bool | None = None) -> "Session":
        """Read text or token ids. If that fails or is interrupted, none of them is added."""
        with self._lock:
            added = self._runtime.tokens(prompt, add_bos, after=len(self._tokens))
            self._read(self._tokens + added)
        return self

    def generate(
        self, sampling: Sampling | None = None, *, max_tokens: int | None = None
    ) -> Result:
        with self._lock:
            job = self._job(sampling, max_tokens)
            self._runtime.engine.run([job])
            if job.pieces:
                self._tokens, self._logits = job.tokens, None
        return job.result()

    def stream(
        self, sampling: Sampling | None = None, *, max_tokens: int | None = None
    ) -> Iterator[Piece]:
        with self._lock:
            job = self._job(sampling, max_tokens)
            tokens, self._is_streaming = job.tokens.copy(), True
        try:
            with closing(self._runtime.engine.stream([job])) as pieces:
                for piece in pieces:
                    with self._lock:
                        tokens.append(piece.token)
                        self._tokens, self._logits = tokens, None
                    yield piece
        finally:
            self._is_streaming = False  # with no lock, as the collector may run this on any thread

    def fork(self) -> "Session":
        """An independent copy. The two share the memory that they have in common."""
        with self._lock:
            twin = self._runtime.engine.fork(self._sequence)
            return Session(self._runtime, twin, self.tokens, self._logits)

    def save(self, path: str | Path) -> None:
        with self._lock:
            session_file.save(
                self._runtime, self._sequence, self.tokens, self._logits, as_path(path)
            )

    def _read(self, tokens: list[int]) -> None:
        self._check_ready(tokens)
        self._runtime.engine.run([job := Job(self._sequence, tokens)])
        self._tokens, self._logits = tokens, job.logits

    def _job(self, sampling: Sampling | None, max_tokens: int | None) -> Job:
        self._check_ready(self._tokens)
        job = self._runtime.job(self._sequence, self._tokens, sampling, max_tokens)
        job.logits = self._logits if job.tokens == self._tokens else None  # unless it is healed
        return job

    def _check_ready(self, tokens: list[int]) -> None:
        if not tokens:
            raise TreadleError("the session is empty; feed it a prompt first")
        if self._is_streaming:
            raise still_generating()
