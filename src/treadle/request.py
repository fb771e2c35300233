"""A request that runs in the background, for threads and for asyncio."""

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, Self

from treadle.engine.engine import Engine
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result, changes
from treadle.engine.logprobs import Logprobs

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

    async def __aiter__(self) -> AsyncIterator[Piece]:
        async for pieces in self.bursts():
            for piece in pieces:
                yield piece

    async def bursts(self) -> AsyncIterator[list[Piece]]:
        """Its pieces, as many at a time as have come."""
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
