"""The engine as any thread may use it. All of its work is done on a thread of its own."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from treadle.engine.batcher import Batcher, Status
from treadle.engine.generation import Piece
from treadle.engine.job import Job, changes
from treadle.engine.sequence import TokenSequence
from treadle.engine.worker import Worker

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Engine:
    def __init__(self, batcher: Batcher) -> None:
        self._batcher, self._worker = batcher, Worker(batcher.close)
        self._is_stepping = self._is_idle = False

    def check(self) -> None:
        """Refuse if it is closed, or belongs to the process that this one was forked from."""
        self._worker.check()

    def close(self) -> bool:
        """Says whether this was the call that closed it."""
        if is_stopped := self._worker.stop():
            del self._batcher
        return is_stopped

    def call(
        self, task: Callable[Concatenate[Batcher, _P], _T], *values: _P.args, **named: _P.kwargs
    ) -> _T:
        """Do something with the batcher, between two steps."""
        return self._worker.call(lambda: task(self._batcher, *values, **named))

    def status(self) -> Status:
        self._worker.check()
        return self._batcher.status()

    def submit(self, jobs: Sequence[Job]) -> None:
        self._post(_add, jobs)
        self._worker.check()

    def cancel(self, jobs: Sequence[Job]) -> None:
        if unfinished := [job for job in jobs if not job.finished]:
            self._post(_remove, unfinished)
            for job in unfinished:
                job.is_cancelled = True

    def abandon(self, sequence: TokenSequence) -> None:
        self._post(lambda batcher: batcher.scheduler.forget(sequence))

    def fork(self, sequence: TokenSequence) -> TokenSequence:
        return self.call(lambda batcher: batcher.scheduler.fork(sequence))

    def run(self, jobs: Sequence[Job]) -> None:
        try:
            self.submit(jobs)
            for _ in changes(jobs, of_pieces=False):
                pass
        finally:
            self.cancel(jobs)

    def stream(self, jobs: Sequence[Job]) -> Generator[Piece, None, None]:
        """The pieces of all of the jobs, as they come."""
        for index, job in enumerate(jobs):
            job.index, job.is_streamed = index, True
        try:
            self.submit(jobs)
            for job in changes(jobs, of_pieces=True):
                while job.pieces:
                    yield job.pieces.popleft()
                if job.is_paused:
                    self._post(Batcher.resume, job)
        finally:
            self.cancel(jobs)

    def _post(self, task: Callable[..., None], *arguments: Any) -> None:
        self._worker.post(self._do, task, *arguments)

    def _do(self, task: Callable[..., None], *arguments: Any) -> None:
        """Each step posts the next, so other tasks wait for one step at most."""
        self._is_idle = False
        try:
            task(self._batcher, *arguments)
        except BaseException as error:  # such as a lack of memory; later jobs start afresh
            self._batcher.fail_all(error)
        if self._batcher.scheduler.active and not (self._is_stepping or self._is_idle):
            self._is_stepping = True
            self._post(self._step)

    def _step(self, batcher: Batcher) -> None:
        self._is_stepping = False
        self._is_idle = not batcher.step()
        if self._is_idle:  # all jobs wait for masks, and any task starts the steps again
            batcher.when_unparked(lambda: self._post(lambda batcher: None))


def _add(batcher: Batcher, jobs: Sequence[Job]) -> None:
    for job in jobs:
        try:
            batcher.add(job)
        except BaseException as error:
            batcher.remove(job, error)
            job.end(error)


def _remove(batcher: Batcher, jobs: Sequence[Job]) -> None:
    for job in jobs:
        batcher.remove(job)
