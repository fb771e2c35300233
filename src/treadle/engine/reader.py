"""Streaming: the one way by which threads and asyncio tasks get a job's pieces, or wait for it."""

import math
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Self

from treadle.engine.generation import Piece
from treadle.engine.job import Job

MAX_UNREAD = 64  # pieces by which a job may lead its reader before it pauses


class Reader:
    """Follows jobs, inside a `with` block, until all have ended. It raises any one's error.

    A reader of pieces applies back-pressure: a job pauses while it is `MAX_UNREAD` ahead of all of
    its readers. A job with no reader, or with one that only waits for its end, never pauses.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        resume: Callable[[Job], None],
        *,
        wants_pieces: bool,
        keeps_pieces: bool = True,
    ) -> None:
        """Unless it `keeps_pieces`, it takes them out of the jobs, so that memory stays flat."""
        self._resume, self._wants_pieces, self._keeps_pieces = resume, wants_pieces, keeps_pieces
        self._read = dict.fromkeys(jobs, 0)  # how many pieces, of each job that has not ended
        self._changed = deque(jobs)
        self._wake: Callable[[], object] = lambda: None
        self._is_eager = wants_pieces  # otherwise only an end or a pause wakes it

    def __enter__(self) -> Self:
        for job in self._read:
            job.listeners[self._notify] = MAX_UNREAD if self._wants_pieces else math.inf
        return self

    def __exit__(self, *exception: object) -> None:
        for job in self._read:
            del job.listeners[self._notify]
            if self._wants_pieces:
                self._resume(job)  # even if it is only about to pause

    def pieces(self) -> Iterator[Piece]:
        """Each piece as it comes. The thread blocks in between."""
        signals: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe against Ctrl-C
        self._wake = lambda: signals.put(None)
        while self._read:
            for burst in self._arrived():
                yield from burst
            if self._read:
                signals.get()

    async def bursts(
        self, interval: Callable[[], float] | None = None
    ) -> AsyncGenerator[list[Piece], None]:
        """Lists of the pieces that have come. After each, more gather for `interval()` seconds."""
        import asyncio  # slow to import, and most programs have no use for it

        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                if not signal.is_set():  # waking the loop takes time from the model
                    loop.call_soon_threadsafe(signal.set)

        self._wake = wake
        while self._read:
            signal.clear()
            self._is_eager = self._wants_pieces
            for burst in self._arrived():
                self._is_eager = not interval
                yield burst
            if self._read:
                seconds = interval() if interval and not self._is_eager else None
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await signal.wait()

    def _notify(self, job: Job) -> None:
        """Called on the engine's thread, when a job has new pieces, pauses or ends."""
        if self._wants_pieces or job.finished or job.is_paused:
            self._changed.append(job)
        if self._is_eager or job.finished or job.is_paused:
            self._wake()

    def _arrived(self) -> Generator[list[Piece], None, None]:
        """The new pieces of each job that has changed. They count as read when it is resumed."""
        for job in dict.fromkeys(self._changed.popleft() for _ in range(len(self._changed))):
            if job not in self._read:
                continue
            is_over = job.finished  # before its pieces are read, to which the engine may add
            if not self._keeps_pieces:
                while job.pieces:
                    yield [job.pieces.pop(0)]
            elif self._wants_pieces and (burst := job.pieces[self._read[job] :]):
                yield burst
                self._read[job] += len(burst)
                job.listeners[self._notify] = self._read[job] + MAX_UNREAD
            if is_over:
                del self._read[job], job.listeners[self._notify]
                if job.error:
                    raise job.error
            elif job.is_paused:
                self._resume(job)
