"""Embedding and reranking: texts go through the engine as jobs, and each is pooled into a row."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.engine.core import EngineCore
from treadle.engine.encoder import EncoderSequence
from treadle.engine.job import Job, PromptLogits
from treadle.engine.sequence import TokenSequence
from treadle.errors import TooLongError, TreadleError
from treadle.graph.ops import InputRows
from treadle.load.plan import LoadPlan
from treadle.models.pooling import MODES, Rows
from treadle.runtime import Prompt, Runtime
from treadle.sandbox.limits import check_cancelled
from treadle.text.pooled_inputs import PooledInput, PooledInputs, rerank_template, too_long
from treadle.text.vocabulary import refusing
from treadle.util.checks import check_flag, check_text, check_whole

# A call queues its texts in waves, two at a time. The running calls divide so many steps among
# their waves, so that a newcomer does not wait much longer behind many calls than behind one.
_WAVE_STEPS = 3
_WAVE_TEXTS = 256
_WARMUP_TOKENS = 64
_MAX_PROMPT = 1 << 20  # characters


class Pooled(NamedTuple):
    """The results of a call, one for each text, and how many tokens they took."""

    values: Rows
    tokens: int


class Embedder:
    """Runs an embedding model or a reranker. Any thread may call it, and calls share steps."""

    def __init__(self, runtime: Runtime, plan: LoadPlan) -> None:
        assert plan.pooling
        self._runtime, self._pooling, self._is_encoder = runtime, plan.pooling, plan.is_encoder
        self._wave_tokens = _WAVE_STEPS * plan.step_tokens
        self._calls: set[object] = set()  # those that are running
        self._head = None
        if not isinstance(self._pooling.head, InputRows):  # too small to be worth a GPU or threads
            device = "reference" if plan.options.device == "reference" else "cpu"
            resources = Resources((0, 0), _WAVE_TEXTS, _WAVE_TEXTS, _WAVE_TEXTS, threads=1)
            self._head = backend_for(device)(self._pooling.head, resources)

    def embed(
        self,
        texts: Sequence[Prompt],
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        normalize: bool | None = None,
        truncate: bool = False,
    ) -> Pooled:
        """An embedding of each text, or of each list of token ids."""
        check_whole("dimensions", dimensions, 1, self._pooling.head.width)
        check_flag("normalize", normalize)
        check_flag("truncate", truncate)
        prompt = self._prompt(prompt, prompt_name)
        if any(isinstance(text, str) for text in texts):
            inputs = self._inputs(truncate).texts(_strings(texts, "text"), prompt)
        else:
            inputs = [self._given(index, ids, truncate) for index, ids in enumerate(texts)]
        normalizes = self._pooling.normalizes if normalize is None else normalize
        return self._run(inputs, dimensions, normalizes)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> Pooled:
        """A score for each document."""
        check_flag("truncate", truncate)
        if not isinstance(query, str):
            raise TreadleError(f"the query is {query!r:.60}; use a string")
        documents = _strings(documents, "document")
        prompt, maker = self._prompt(prompt, prompt_name), self._inputs(truncate)
        tokenizer = self._runtime.generations.tokenizer
        if not self._is_encoder and (template := rerank_template(tokenizer, bool(prompt))):
            inputs = maker.questions(template, query, documents, prompt)
        else:
            inputs = maker.pairs(query, documents, prompt)
        scores, tokens = self._run(inputs)
        return Pooled(scores[:, 0], tokens)

    def warmup(self) -> None:
        self._runtime.engine.call(EngineCore.warmup)
        self._run([PooledInput(np.zeros(min(self._runtime.length, _WARMUP_TOKENS), np.int32))])

    def close(self) -> None:
        if self._head:
            self._head.close()

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        check_text("prompt", prompt, _MAX_PROMPT)
        prompts = {"query": "", "document": "", **self._pooling.prompts}
        if name is None:
            return self._pooling.default_prompt if prompt is None else prompt
        if prompt is not None:
            raise TreadleError("both prompt and prompt_name are given; keep one")
        if not isinstance(name, str) or name not in prompts:
            raise TreadleError(f"the model has no prompt {name!r:.60}; use {', '.join(prompts)}")
        return prompts[name]

    def _inputs(self, truncate: bool) -> PooledInputs:
        tokenizer, length = self._runtime.generations.tokenizer, self._runtime.length
        return PooledInputs(tokenizer, length, bool(truncate), self._pooling.lowercases)

    def _given(self, index: int, ids: Any, truncate: bool) -> PooledInput:
        """Token ids, to which nothing is added."""
        length = self._runtime.length
        if not isinstance(ids, Sequence | np.ndarray):
            raise TreadleError(f"text {index} is {ids!r:.60}; use a string, or a list of token ids")
        try:
            tokens = self._runtime.tokens(ids[:length] if truncate else ids)
        except TooLongError:
            raise too_long(f"text {index}", length) from None
        except TreadleError as error:
            raise TreadleError(f"text {index}: {error}") from None
        return PooledInput(np.array(tokens, np.int32))

    def _run(
        self, inputs: Sequence[PooledInput], dimensions: int | None = None, normalizes: bool = False
    ) -> Pooled:
        vocabulary = self._runtime.vocabulary
        for index, each in enumerate(inputs):  # kernels trust the ids
            if each.tokens.max() >= vocabulary:
                raise TreadleError(
                    f"text {index} has a token that the model lacks; use the model's own tokenizer"
                )
        results, done = np.empty((len(inputs), dimensions or self._pooling.head.width), "f4"), 0
        with closing(self._pooled(inputs)) as waves:
            for rows in waves:
                if self._head:
                    rows = self._runtime.engine.call(self._apply_head, rows)
                rows = np.ascontiguousarray(rows[:, :dimensions])
                if normalizes:
                    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
                results[done : done + len(rows)], done = rows, done + len(rows)
        return Pooled(results, sum(len(each.tokens) for each in inputs))

    def _apply_head(self, _: EngineCore, rows: Rows) -> Rows:
        """This is for the engine's thread, so that calls take turns."""
        assert self._head
        return self._head.step([ScheduledChunk.of_rows(rows)]).copy()

    def _pooled(self, inputs: Sequence[PooledInput]) -> Generator[Rows, None, None]:
        """The pooled rows, a wave at a time. The next wave is queued meanwhile."""
        engine, queued = self._runtime.engine, deque[list[_PoolingJob]]()
        self._calls.add(call := object())
        try:
            for wave in chain(self._waves(inputs), [[]]):
                check_cancelled()
                queued.append([self._job(each) for each in wave])
                engine.submit(queued[-1])
                if len(queued) > 1:
                    engine.wait(queued[0])
                    yield np.array([job.row for job in queued.popleft()], np.float32)
        finally:
            self._calls.remove(call)
            engine.cancel([job for jobs in queued for job in jobs])

    def _waves(self, inputs: Sequence[PooledInput]) -> Iterator[Sequence[PooledInput]]:
        start = tokens = 0
        for end, each in enumerate(inputs, 1):
            tokens += len(each.tokens)
            is_full = tokens * len(self._calls) >= self._wave_tokens
            if is_full or end in (start + _WAVE_TEXTS, len(inputs)):
                yield inputs[start:end]
                start, tokens = end, 0

    def _job(self, given: PooledInput) -> "_PoolingJob":
        modes, tokens = self._pooling.modes, given.tokens.tolist()
        first = 0 if self._pooling.includes_prompt else min(given.prompt_end, len(tokens) - 1)
        sequence = self._runtime.sequence()
        if self._is_encoder:
            is_reversed = modes == ("cls",) and not first
            modes = ("lasttoken",) if is_reversed else modes
            sequence = EncoderSequence(
                sequence.adapter, True, is_reversed=is_reversed, second_start=given.second_start
            )
        first = len(tokens) - 1 if modes == ("lasttoken",) else first
        return _PoolingJob(sequence, tokens, modes, first)


def _strings(texts: Sequence[Any], kind: str) -> Sequence[str]:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TreadleError(f"{kind} {index} is {text!r:.60}; use a string")
        with refusing(f"cannot tokenize {kind} {index}", "remove the characters at fault"):
            text.encode()
    return texts


class _PoolingJob(Job):
    """A job that leaves in `row` the pooled rows of its tokens, from the one at `first` on."""

    def __init__(
        self, sequence: TokenSequence, tokens: list[int], modes: Sequence[str], first: int
    ) -> None:
        super().__init__(sequence, tokens, prompt_logits=PromptLogits(first, self._take))
        self._modes, self._first_pooled, self._parts = modes, first, list[Rows]()

    def _take(self, start: int, rows: Rows) -> None:
        """Keep a step's rows. They are pooled together, so that chunks do not change the bits."""
        if start + len(rows) < len(self.tokens):
            return self._parts.append(rows.copy())
        rows, self._parts = np.concatenate([*self._parts, rows]) if self._parts else rows, []
        self.row = np.concatenate([MODES[mode](rows, self._first_pooled) for mode in self._modes])
