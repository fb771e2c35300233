"""A request that runs in the background, for threads and for asyncio."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from treadle.engine.engine import Engine
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result, changes
from treadle.engine.sampling.logprobs import Logprobs

if TYPE_CHECKING:
    from asyncio import Task

_T = TypeVar("_T")
Listeners = list[Callable[[], object]]


class Request:
    """`LLM.submit` makes one. Each loop over it starts from its first piece."""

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
        """If they were asked for. They are complete before the first piece comes."""
        return self._job.prompt_logprobs

    def cancel(self) -> None:
        """Stop after the present step. The result then has what there is so far."""
        self._engine.cancel([self._job])

    def result(self) -> Result:
        for _ in self._changes(of_pieces=False):
            pass
        return self._job.result()

    def __iter__(self) -> Iterator[Piece]:
        read = 0
        for _ in self._changes(of_pieces=True):
            while read < len(self._job.pieces):
                yield self._job.pieces[read]
                read += 1

    def __await__(self) -> Generator[Any, None, Result]:
        async def result() -> Result:
            async for _ in self._async_changes(self._job.on_end):
                pass
            return self._job.result()

        return result().__await__()

    def __aiter__(self) -> AsyncIterator[Piece]:
        pieces = (piece async for burst in self._bursts() for piece in burst)
        return _TaskBound(pieces, self.cancel)

    def bursts(self) -> AsyncIterator[list[Piece]]:
        """Its pieces, as many at a time as have come."""
        return _TaskBound(self._bursts(), self.cancel)

    async def _bursts(self) -> AsyncGenerator[list[Piece], None]:
        read, pieces = 0, self._job.pieces
        async for _ in self._async_changes(self._job.on_pieces):
            if burst := [pieces[index] for index in range(read, len(pieces))]:
                read += len(burst)
                yield burst

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _changes(self, of_pieces: bool) -> Iterator[Job]:
        try:
            yield from changes([self._job], of_pieces=of_pieces)
        except KeyboardInterrupt:
            self.cancel()
            raise

    async def _async_changes(self, listeners: Listeners) -> AsyncIterator[None]:
        """Yields at once, whenever these listeners are called, and last when the job has ended."""
        import asyncio  # slow to import, and most programs have no use for it

        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                if not signal.is_set():  # waking the loop takes time from the model
                    loop.call_soon_threadsafe(signal.set)

        listeners.append(wake)
        try:
            while not self.done:
                yield
                await signal.wait()
                signal.clear()
            yield
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            listeners.remove(wake)
        if self._job.error:
            raise self._job.error


class _TaskBound(AsyncIterator[_T]):
    """An async iterator that calls `cancel` if the task is cancelled in the body of its loop.

    A generator cannot tell that from a `break`, after which a request goes on.
    """

    def __init__(self, items: AsyncGenerator[_T, None], cancel: Callable[[], None]) -> None:
        self._items, self._reader = items, _Reader(cancel)
        # Leaving an `async for` drops its iterator at once, before a timeout uncancels the task.
        weakref.finalize(self, self._reader.leave)

    async def __anext__(self) -> _T:
        import asyncio

        self._reader.follow(asyncio.current_task())
        return await anext(self._items)

    async def aclose(self) -> None:
        self._reader.leave()
        await self._items.aclose()


class _Reader:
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
