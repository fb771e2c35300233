"""The way in: a checkpoint, a back end and an engine put together."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np

from treadle import session_file
from treadle.checks import check_whole
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result
from treadle.engine.sampling import Sampling, checked
from treadle.engine.scheduler import Context
from treadle.files import as_path
from treadle.loading import Model, Plan
from treadle.options import LoadOptions, keywords_from
from treadle.runtime import Prompt, Runtime
from treadle.session import Session

if TYPE_CHECKING:
    from treadle.text import Tokenizer

_MAX_CHOICES = 4096


class LLM:
    """A model from a hub id, a folder or a file. `LoadOptions` lists the keywords."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._runtime = Runtime(Plan(model, LoadOptions.from_keywords(options)))
        self._engine = self._runtime.engine

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        """Load with the flags that `add_args` gave a parser."""
        return cls(args.model, **keywords_from(args))

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._runtime.generations.tokenizer

    @property
    def length(self) -> int:
        """The most tokens in a sequence, prompt and reply together."""
        return self._runtime.length

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        n: Literal[1] = 1,
        add_bos: bool | None = None,
    ) -> Result: ...

    @overload
    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        n: int = 1,
        add_bos: bool | None = None,
    ) -> list[Result]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        n: int = 1,
        add_bos: bool | None = None,
    ) -> Result | list[Result]:
        """Continue a prompt. Several prompts or choices give a list, each prompt's `n` in turn."""
        requests = self._requests(prompt, sampling, max_tokens, n, add_bos)
        with self._chosen(requests, sampling, max_tokens, n) as jobs:
            self._engine.run(jobs)
        results = [job.result() for job in jobs]
        return results if _is_batch(prompt) or n > 1 else results[0]

    def stream(
        self,
        prompt: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        n: int = 1,
        add_bos: bool | None = None,
    ) -> Iterator[Piece]:
        """As `generate`, a token at a time. Leaving the loop early stops the work."""
        requests = self._requests(prompt, sampling, max_tokens, n, add_bos)

        def pieces() -> Iterator[Piece]:
            with self._chosen(requests, sampling, max_tokens, n) as jobs:
                for index, job in enumerate(jobs):
                    job.index = index
                yield from self._engine.stream(jobs)

        return pieces()

    def _requests(
        self,
        prompt: Any,
        sampling: Sampling | None,
        max_tokens: int | None,
        n: int,
        add_bos: bool | None,
    ) -> list[Job]:
        """A job for each prompt. A bad request is refused here, before any prompt is read."""
        check_whole("n", n or 0, 1, _MAX_CHOICES)
        prompts = prompt if _is_batch(prompt) else [prompt]
        contexts = [Context(self._runtime.tokens(p, add_bos), is_temporary=n == 1) for p in prompts]
        return [self._runtime.job(context, sampling, max_tokens) for context in contexts]

    @contextmanager
    def _chosen(
        self, requests: list[Job], sampling: Sampling | None, max_tokens: int | None, n: int
    ) -> Iterator[list[Job]]:
        """A job for each choice. A prompt with several is read once, and then forked."""
        contexts, jobs = [request.context for request in requests], requests
        try:
            if n > 1:
                prefills, jobs = [Job(context) for context in contexts], []
                self._engine.run(prefills)
                for prefill, choice in product(prefills, range(n)):
                    contexts.append(twin := self._engine.fork(prefill.context))
                    twin.is_temporary = True
                    jobs.append(self._runtime.job(twin, sampling, max_tokens, choice, n))
                    jobs[-1].follow(prefill)
                for prefill in prefills:
                    self._engine.abandon(prefill.context)
            yield jobs
        finally:
            for context in contexts:
                self._engine.abandon(context)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
    ) -> Result:
        """The assistant's next reply, under the model's chat template."""
        prompt = self.tokenizer.encode_chat(messages)
        sampling = checked(sampling).stopping_at(self.tokenizer.chat.stops)
        return self.generate(prompt, sampling, max_tokens=max_tokens)

    def session(self, path: str | Path | None = None) -> Session:
        """An empty session, or the one saved at `path`."""
        context = Context() if path is None else session_file.load(self._runtime, as_path(path))
        return Session(self._runtime, context)

    def warmup(self) -> None:
        """Run a prompt and a few tokens, so that the first request does not pay for cold memory."""
        self._runtime.warmup()

    def close(self) -> None:
        """Stop the threads and return the memory."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, np.ndarray):
        return prompt.ndim > 1
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, str)
    return is_list and len(prompt) > 0 and isinstance(prompt[0], Sequence | np.ndarray)
