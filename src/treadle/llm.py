"""`LLM`: the class that users call."""

import argparse
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from treadle.embedder import Embedder
from treadle.engine.chat import Chat, ChatPiece, ChatResult, Messages, ToolChoice, Tools
from treadle.engine.core import Status
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result
from treadle.engine.sampling.params import Sampling
from treadle.errors import TreadleError
from treadle.load.description import ModelSource
from treadle.load.plan import LoadPlan
from treadle.models.pooling import Task, check_task
from treadle.options import LoadOptions, keywords_from
from treadle.request import Request
from treadle.runtime import Lora, Prompt, Runtime, follow_if_asked
from treadle.session import Session, load_session
from treadle.text.chat.images import USE_IMAGE_PARTS
from treadle.text.chat_turn import ReplyReader
from treadle.text.tokenizer import Tokenizer
from treadle.util.checks import check_whole
from treadle.util.files import as_path

_MAX_CHOICES = 4096


class LLM:
    """A loaded model, from a hub id, a folder or a file. `LoadOptions` lists the keywords."""

    def __init__(self, model: ModelSource, **options: Any) -> None:
        chosen = LoadOptions.from_keywords(options)
        follow_if_asked(model, chosen)
        plan = LoadPlan(model, chosen)
        self.task: Task = plan.task  # "generate", "embed" or "rerank"
        self._runtime = Runtime(plan)
        self._engine = self._runtime.engine
        self._embedder = Embedder(self._runtime, plan) if plan.pooling else None

    @classmethod
    def from_args(cls, args: argparse.Namespace) -> Self:
        """Load with the flags that `add_args` gave a parser."""
        return cls(args.model, **keywords_from(args))

    @property
    def tokenizer(self) -> Tokenizer:
        return self._runtime.generations.tokenizer

    @property
    def adapters(self) -> list[str]:
        """The names of the LoRA adapters."""
        return list(self._runtime.adapters)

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
        lora: Lora = None,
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
        lora: Lora = None,
    ) -> list[Result]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        n: int = 1,
        add_bos: bool | None = None,
        lora: Lora = None,
    ) -> Result | list[Result]:
        """Continue a prompt. Several prompts or choices give a list, each prompt's `n` in turn."""
        jobs = self._jobs(prompt, sampling, max_tokens, n, add_bos, lora)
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
        lora: Lora = None,
    ) -> Iterator[Piece]:
        """As `generate`, a token at a time. Leaving the loop early stops the work."""
        return self._engine.stream(self._jobs(prompt, sampling, max_tokens, n, add_bos, lora))

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        add_bos: bool | None = None,
        lora: Lora = None,
        prompt_logprobs: bool = False,
        choice: int = 0,
        choices: int = 1,
    ) -> Request:
        """Start on one prompt in the background, and return at once.

        With a seed, each `choice` of several gives what `generate` does in that place.
        """
        check_task(self.task, "generate")
        check_whole("choices", choices or 0, 1, _MAX_CHOICES)
        check_whole("choice", -1 if choice is None else choice, 0, choices - 1)
        runtime, tokens = self._runtime, self._runtime.tokens(prompt, add_bos)
        job = runtime.job(runtime.sequence(lora), tokens, sampling, max_tokens, choice, choices)
        if prompt_logprobs:
            runtime.score_prompt(job, tokens, sampling)
        return Request(self._engine, job)

    def _jobs(
        self,
        prompt: Any,
        sampling: Sampling | None,
        max_tokens: int | None,
        n: int,
        add_bos: bool | None,
        lora: Lora,
    ) -> list[Job]:
        """A job for each choice of each prompt. A bad request is refused before any runs."""
        check_task(self.task, "generate")
        check_whole("n", n or 0, 1, _MAX_CHOICES)
        runtime, prompts = self._runtime, prompt if _is_batch(prompt) else [prompt]
        return [
            runtime.job(runtime.sequence(lora), tokens, sampling, max_tokens, choice, n)
            for tokens, choice in product([runtime.tokens(p, add_bos) for p in prompts], range(n))
        ]

    @overload
    def chat(
        self, messages: Messages, sampling: Sampling | None = None, **options: Any
    ) -> ChatResult: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], sampling: Sampling | None = None, **options: Any
    ) -> list[ChatResult]: ...

    def chat(
        self, messages: Any, sampling: Sampling | None = None, **options: Any
    ) -> ChatResult | list[ChatResult]:
        """The assistant's next reply, under the model's chat template. Several chats give a list.

        The options are `max_tokens`, `lora`, `tools`, `tool_choice`, `continue_final_message` and
        the template's variables.
        """
        jobs, readers = self._chat_jobs(messages, sampling, **options)
        self._engine.run(jobs)
        results = []
        for job, reader in zip(jobs, readers, strict=True):
            reply = reader.read(job.pieces, is_last=True)
            parts = {name: getattr(reply, name) for name in ("text", "reasoning", "tool_calls")}
            results.append(ChatResult(**vars(job.result()) | parts))
        return results if _is_batch(messages) else results[0]

    def stream_chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling: Sampling | None = None,
        **options: Any,
    ) -> Iterator[ChatPiece]:
        """As `chat`, a token at a time. Leaving the loop early stops the work."""
        jobs, readers = self._chat_jobs(messages, sampling, **options)

        def split(piece: Piece) -> ChatPiece:
            reply = readers[piece.index].read([piece], is_last=piece.finish_reason is not None)
            return ChatPiece(**vars(piece) | vars(reply))

        return (split(piece) for piece in self._engine.stream(jobs))

    def _chat_jobs(
        self,
        messages: Any,
        sampling: Sampling | None,
        *,
        max_tokens: int | None = None,
        lora: Lora = None,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        **variables: Any,
    ) -> tuple[list[Job], list[ReplyReader]]:
        check_task(self.task, "generate")
        if misplaced := variables.keys() & {"n", *vars(Sampling())}:
            raise TreadleError(f"a chat has no option {min(misplaced)}; use Sampling for samplers")
        if misplaced := variables.keys() & {"image", "images"}:
            raise TreadleError(f"a chat has no option {min(misplaced)}; {USE_IMAGE_PARTS}")
        offered, choice = [] if tool_choice == "none" else tools or [], ToolChoice.of(tool_choice)
        jobs, readers = [], []
        for each in messages if _is_batch(messages) else [messages]:
            chat = Chat(self.tokenizer, each, sampling, offered, choice, variables)
            jobs += self._jobs(chat.turn.prompt, chat.sampling, max_tokens, 1, None, lora)
            readers.append(chat.turn.reader())
        return jobs, readers

    def session(self, path: str | Path | None = None, *, lora: Lora = None) -> Session:
        """An empty session, or the one saved at `path`."""
        check_task(self.task, "generate")
        runtime, sequence = self._runtime, self._runtime.sequence(lora, is_temporary=False)
        if path is None:
            return Session(runtime, sequence, [])
        return Session(runtime, sequence, *load_session(runtime, sequence, as_path(path)))

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """An embedding of each text, as `[texts, width]`. One text alone gives one vector."""
        embedder, batch = self.embedder("embed"), _listed(texts)
        if is_ids := bool(batch) and isinstance(batch[0], Integral):
            batch = [batch]
        vectors = embedder.embed(batch, prompt, prompt_name, dimensions, normalize, truncate).values
        return vectors[0] if is_ids or isinstance(texts, str) else vectors

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> NDArray[np.float32]:
        """How relevant each document is to the query: a score for each, in their order."""
        embedder = self.embedder("rerank")
        return embedder.rerank(query, _listed(documents), prompt, prompt_name, truncate).values

    def embedder(self, task: Task) -> Embedder:
        """What does this task for `embed` or `rerank`. It also counts the tokens."""
        check_task(self.task, task)
        assert self._embedder
        self._engine.check()
        return self._embedder

    def check_size(self, characters: int = 0, tokens: int = 0) -> None:
        """Refuse a prompt that cannot fit. Tokenizing megabytes to find that out takes seconds."""
        self._runtime.check_size(characters, tokens)

    def status(self) -> Status:
        """How busy the engine is. This never waits for a step."""
        return self._engine.status()

    def warmup(self) -> None:
        """Do now what first requests would wait for. A GPU compiles and tunes all its kernels."""
        (self._embedder or self._runtime).warmup()

    def close(self) -> None:
        """Stop the threads and processes, and return the memory."""
        self._runtime.close()
        if self._embedder:
            self._embedder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, bytes | Mapping | Set) or not isinstance(texts, Iterable):
        raise TreadleError(f"the texts are {texts!r:.60}; give a list of strings")
    return [texts] if isinstance(texts, str) else list(texts)


def _is_batch(prompt: Any) -> bool:
    if isinstance(prompt, np.ndarray):
        return prompt.ndim > 1
    is_list = isinstance(prompt, Sequence) and not isinstance(prompt, str)
    return is_list and len(prompt) > 0 and isinstance(prompt[0], Sequence | np.ndarray)
