"""The model as it is served: its names, and how much work it takes on."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import TypeVar

from treadle.llm import LLM
from treadle.options import USUAL_ADAPTER
from treadle.sandbox.limits import is_cancelled
from treadle.server.bodies import Body
from treadle.server.errors import ApiError
from treadle.server.metrics import Metrics
from treadle.server.work import AnyWork

_T = TypeVar("_T")
_B = TypeVar("_B", bound=Body)

MAX_TOKENIZING = 32  # requests to /tokenize at a time; they take no place in the queue
_FEW_SEQUENCES = 4
_CALM_BEAT, _BUSY_BEAT = 0.025, 0.1  # seconds


class Service:
    """The model, its metrics and its queue. It is for the event loop's thread."""

    def __init__(self, llm: LLM, name: str, max_queue: int) -> None:
        self.llm, self.metrics = llm, Metrics(llm)
        self.names = [name, *(each for each in llm.adapters if each != USUAL_ADAPTER)]
        self._max_queue, self._admitted = max_queue, 0
        self._tokenizers = asyncio.Semaphore(MAX_TOKENIZING)
        self._threads = ThreadPoolExecutor(max_queue + MAX_TOKENIZING, "treadle-prepare")

    def choose(self, model: str | None) -> tuple[str, str | None]:
        """A model's name and its adapter. While there is only one, any name means that."""
        if model in self.names[1:]:
            return str(model), model
        if model and model != self.names[0] and len(self.names) > 1:
            message = f"there is no model {model!r:.60}; use {', '.join(self.names)}"
            raise ApiError(404, message, code="model_not_found", param="model")
        return self.names[0], None

    def seconds_to_next_write(self) -> float:
        """The time to the streams' common beat. A write for each token would slow the model."""
        return -monotonic() % (_CALM_BEAT if self._admitted <= _FEW_SEQUENCES else _BUSY_BEAT)

    def failed(self, error: ApiError) -> ApiError:
        """Count an error that a client is about to get, even in the middle of a stream."""
        return self.metrics.counted(error)

    async def start(self, work: AnyWork) -> None:
        """Wait for the model of admitted work, and start the work."""
        work.llm = self.llm
        await self._prepare(work.start)

    async def tokenizing(self, body: _B, task: Callable[[LLM, _B], _T]) -> _T:
        """Run a task that generates nothing, with the model that the body names."""
        async with self._tokenizers:
            return await self._prepare(partial(task, self.llm, body))

    async def _prepare(self, task: Callable[[], _T]) -> _T:
        """Do what may wait for a template or a grammar. Cancelling this stops that work too.

        Each such task has a thread, so that slow ones cannot use up a pool that others need.
        """
        is_abandoned, context = threading.Event(), copy_context()
        context.run(is_cancelled.set, is_abandoned.is_set)
        try:
            return await asyncio.wrap_future(self._threads.submit(context.run, task))
        finally:
            is_abandoned.set()

    @contextmanager
    def admitting(self, work: AnyWork) -> Iterator[None]:
        """A place in the queue. However the block is left, what remains of the work is dropped."""
        size, limit = work.size, self._max_queue
        if size > limit:
            raise ApiError(400, f"the request has {size} sequences; ask for at most {limit}")
        if self._admitted + size > limit:
            message = f"the queue of {limit} sequences is full; try again shortly"
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._admitted += size
        try:
            yield
        finally:
            self._admitted -= size
            self.metrics.record(work.requests)
            work.cancel()
