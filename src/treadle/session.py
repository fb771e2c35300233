"""A sequence that is kept between calls."""

import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle import session_file
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result
from treadle.engine.sampling import Sampling
from treadle.engine.scheduler import Context
from treadle.errors import TreadleError
from treadle.files import as_path
from treadle.runtime import Prompt, Runtime


class Session:
    """All that was fed and generated so far. `LLM.session` makes one."""

    def __init__(self, runtime: Runtime, context: Context) -> None:
        self._runtime, self._context = runtime, context
        weakref.finalize(self, runtime.engine.abandon, context)

    @property
    def tokens(self) -> list[int]:
        return self._context.tokens.copy()

    @property
    def logits(self) -> NDArray[np.float32]:
        """The scores of the next token."""
        while (logits := self._context.logits) is None:
            self._runtime.engine.run([Job(self._started_context())])
        return logits.copy()

    def feed(self, prompt: Prompt, *, add_bos: bool | None = None) -> "Session":
        """Read text or token ids. If that fails or is interrupted, none of them is added."""
        tokens = self._runtime.tokens(prompt, add_bos, after=len(self._context.tokens))
        self._runtime.engine.feed(self._context, tokens)
        return self

    def generate(
        self, sampling: Sampling | None = None, *, max_tokens: int | None = None
    ) -> Result:
        job = self._runtime.job(self._started_context(), sampling, max_tokens)
        self._runtime.engine.run([job])
        return job.result()

    def stream(
        self, sampling: Sampling | None = None, *, max_tokens: int | None = None
    ) -> Iterator[Piece]:
        job = self._runtime.job(self._started_context(), sampling, max_tokens)
        yield from self._runtime.engine.stream([job])

    def fork(self) -> "Session":
        """An independent copy. The two share the memory that they have in common."""
        return Session(self._runtime, self._runtime.engine.fork(self._context))

    def save(self, path: str | Path) -> None:
        session_file.save(self._runtime, self._context, as_path(path))

    def _started_context(self) -> Context:
        if not self._context.tokens:
            raise TreadleError("the session is empty; feed it a prompt first")
        return self._context
