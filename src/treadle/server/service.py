"""What every endpoint goes through: the queue, the choice of a model, and the server's defaults."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from time import monotonic
from typing import TypeVar

from treadle.embedder import Embedder
from treadle.llm import LLM
from treadle.models.pooling import Task
from treadle.sandbox.limits import is_cancelled
from treadle.server import log
from treadle.server.bodies.base import Body
from treadle.server.bodies.defaults import Defaults
from treadle.server.errors import ApiError
from treadle.server.metrics import Metrics
from treadle.server.models.catalog import Catalog
from treadle.server.models.hosted import HostedModel
from treadle.server.models.pool import Lease, ModelPool
from treadle.server.work import AnyWork

_T = TypeVar("_T")
_B = TypeVar("_B", bound=Body)

_MAX_TOKENIZING = 32  # requests to /tokenize at a time; they take no place in the queue
_FEW_SEQUENCES = 4
_CALM_INTERVAL, _BUSY_INTERVAL = 0.025, 0.1  # seconds between a stream's writes


class Service:
    """The models, their metrics and their one queue. It is for the event loop's thread."""

    def __init__(
        self, catalog: Catalog, pool: ModelPool, defaults: Defaults, max_queue: int
    ) -> None:
        self.catalog, self.pool, self.metrics = catalog, pool, Metrics(pool)
        self._defaults, self._max_queue, self._admitted = defaults, max_queue, 0
        self._leases: dict[AnyWork, Lease] = {}
        self._tokenizers = asyncio.Semaphore(_MAX_TOKENIZING)
        self._threads = ThreadPoolExecutor(max_queue + _MAX_TOKENIZING, "treadle-prepare")

    def choose(self, model: str | None) -> tuple[str, str | None]:
        """The name to answer a request under, and its adapter. Nothing is loaded yet."""
        name, target = self.catalog.choose(model, "generate")
        return name, target.lora

    def seconds_to_next_write(self) -> float:
        """The time until all streams write, together. A write for each token slows the model."""
        interval = _CALM_INTERVAL if self._admitted <= _FEW_SEQUENCES else _BUSY_INTERVAL
        return -monotonic() % interval

    def failed(self, error: ApiError) -> ApiError:
        """Count and log an error that a client is about to get, even in the middle of a stream."""
        log.entry.get().error = error.status
        self.metrics.count_error(error.status)
        return error

    @contextmanager
    def admitting(self, work: AnyWork) -> Iterator[None]:
        """A place in the queue, and a lease on the model.

        However the block is left, what remains of the work is dropped.
        """
        log.entry.get().work = work
        with self._place(work.size), self.pool.lease(self._model(work.model)) as self._leases[work]:
            try:
                yield
            finally:
                del self._leases[work]
                self.metrics.record(work.requests)
                work.cancel()

    @contextmanager
    def _place(self, size: int) -> Iterator[None]:
        """A place in the queue for so many sequences."""
        limit = self._max_queue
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

    async def start(self, work: AnyWork) -> None:
        """Wait for the model of admitted work, and start the work."""
        work.body = self._defaults.applied(work.body)
        work.llm = await self._leases[work]
        await self._prepare(self._model(work.model), work.start)

    async def tokenizing(self, body: _B, task: Callable[[LLM, _B], _T]) -> _T:
        """Run a task that generates nothing, with the model that the body names."""
        is_chat = bool(getattr(body, "messages", None))
        model = self._model(getattr(body, "model", None), "generate" if is_chat else None)
        with self.pool.lease(model) as lease:
            llm = await lease
            async with self._tokenizers:
                return await self._prepare(model, partial(task, llm, self._defaults.applied(body)))

    async def pooling(
        self, asked: str | None, task: Task, run: Callable[[Embedder, str], tuple[_T, int]]
    ) -> _T:
        """Embed or rerank, in one place of the queue.

        `run` gets the model and its name, and gives a result and how many tokens that took.
        """
        name, (model, _) = self.catalog.choose(asked, task)
        figures = log.entry.get().figures
        figures.append(f"model={name}")
        with self._place(1), self.pool.lease(model) as lease:
            embedder = (await lease).embedder(task)
            result, tokens = await self._prepare(model, partial(run, embedder, name))
        figures.append(f"prompt={tokens}")
        self.metrics.count_pooled(tokens)
        return result

    def _model(self, name: str | None, task: Task | None = None) -> HostedModel:
        return self.catalog.choose(name, task)[1].model

    async def _prepare(self, model: HostedModel, task: Callable[[], _T]) -> _T:
        """Do what may wait for a template or a grammar. Cancelling this stops that work too.

        Each such task has a thread, so that slow ones cannot use up a pool that others need.
        """
        is_abandoned, context = threading.Event(), copy_context()
        context.run(is_cancelled.set, is_abandoned.is_set)
        outcome = asyncio.wrap_future(self._threads.submit(context.run, task))
        self.pool.keep_until(model, outcome)  # an abandoned thread takes a moment to notice
        try:
            await asyncio.wait([outcome])  # which, unlike a plain await, never cancels it
            return outcome.result()
        finally:
            is_abandoned.set()
            outcome.add_done_callback(asyncio.Future.exception)  # or asyncio would log it
