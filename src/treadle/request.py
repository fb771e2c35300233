"""A request that runs in the background, for threads and for asyncio."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, TypeVar

from treadle.engine.engine import Engine
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result
from treadle.engine.reader import Reader
from treadle.engine.sampling.logprobs import Logprobs

if TYPE_CHECKING:
    from asyncio import Task

_T = TypeVar("_T")


class Request:
    """One prompt that is being continued in the background. `LLM.submit` makes one.

    Each loop over it starts from its first piece. It pauses while it is far ahead of an open loop.
    """

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine, self._job = engine, job
        engine.submit([job])

    @property
    def done(self) -> bool:
        return self._job.finished

    @property
    def is_healed(self) -> bool:
        """Whether its first token takes the place of the prompt's last."""
        return self._job.is_healed

    @property
    def prompt_logprobs(self) -> list[Logprobs] | None:
        """The prompt's log-probabilities, if asked for. They are complete by the first piece."""
        return self._job.prompt_logprobs

    def cancel(self) -> None:
        """Stop after the present step. The result then has what there is so far."""
        self._engine.cancel([self._job])

    def result(self) -> Result:
        with self._cancelled_by(KeyboardInterrupt):
            self._engine.wait([self._job])
        return self._job.result()

    def __iter__(self) -> Iterator[Piece]:
        with self._cancelled_by(KeyboardInterrupt), self._reader(wants_pieces=True) as reader:
            yield from reader.pieces()

    def __await__(self) -> Generator[Any, None, Result]:
        async def result() -> Result:
            await anext(self._bursts(wants_pieces=False), None)
            return self._job.result()

        return result().__await__()

    def __aiter__(self) -> AsyncIterator[Piece]:
        pieces = (piece async for burst in self._bursts(wants_pieces=True) for piece in burst)
        return _TaskBound(pieces, self.cancel)

    def bursts(self, interval: Callable[[], float] | None = None) -> AsyncIterator[list[Piece]]:
        """Its pieces, as many at a time as have come.

        After each burst, more gather for `interval()` seconds, unless the request ends or pauses.
        """
        return _TaskBound(self._bursts(wants_pieces=True, interval=interval), self.cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _reader(self, wants_pieces: bool) -> Reader:
        return Reader([self._job], self._engine.resume, wants_pieces=wants_pieces)

    async def _bursts(
        self, wants_pieces: bool, interval: Callable[[], float] | None = None
    ) -> AsyncGenerator[list[Piece], None]:
        from asyncio import CancelledError  # slow to import, and most programs have no use for it

        with self._cancelled_by(CancelledError), self._reader(wants_pieces) as reader:
            async for burst in reader.bursts(interval):
                yield burst

    @contextmanager
    def _cancelled_by(self, interruption: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except interruption:
            self.cancel()
            raise


class _TaskBound(AsyncIterator[_T]):
    """An async iterator that calls `cancel` if the task is cancelled in the body of its loop.

    A generator cannot tell that from a `break`, after which a request goes on.
    """

    def __init__(self, items: AsyncGenerator[_T, None], cancel: Callable[[], None]) -> None:
        self._items, self._watch = items, _TaskWatch(cancel)
        # Leaving an `async for` drops its iterator at once, before a timeout uncancels the task.
        weakref.finalize(self, self._watch.leave)

    async def __anext__(self) -> _T:
        import asyncio

        self._watch.follow(asyncio.current_task())
        return await anext(self._items)

    async def aclose(self) -> None:
        self._watch.leave()
        await self._items.aclose()


class _TaskWatch:
    """Watches the task that last read from an iterator."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self._cancel = cancel
        self._task: Task[Any] | None = None
        self._cancellations = 0  # that the task had when it read

    def follow(self, task: "Task[Any] | None") -> None:
        if task and task is not self._task:
            self.leave()
            task.add_done_callback(self.leave)  # for an iterator that a variable keeps
        self._task, self._cancellations = task, task.cancelling() if task else 0

    def leave(self, *_: object) -> None:
        task, self._task = self._task, None
        if task:
            task.remove_done_callback(self.leave)
            if task.cancelled() or task.cancelling() > self._cancellations:
                self._cancel()
