"""The loop that plans a step, runs it and records it, for all jobs at once."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import KINDS, PAGE, Backend, Segment, pages_for
from treadle.engine.generation import Piece
from treadle.engine.job import Job
from treadle.engine.scheduler import Context, Scheduler
from treadle.errors import TreadleError


class Memory(NamedTuple):
    """What a back end holds of a context's first `cached` tokens."""

    cached: int
    pages: Sequence[NDArray[Any]]  # for each kind, those that the next token sees
    state: NDArray[np.float32]


class Engine:
    """Whoever waits for a job runs the steps, which advance every caller's jobs."""

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        resources = backend.resources
        self.scheduler = Scheduler(
            resources.pages,
            backend.window,
            resources.states,
            resources.rows,
            resources.outputs,
            backend.copy_page,
        )
        self._jobs: dict[Context, Job] = {}
        self._unsettled: list[Job] = []  # of the last step; Ctrl-C may have cut that short
        # The garbage collector reports these at any moment, so they wait for a safe one.
        self._abandoned: deque[Job | Context] = deque()
        self.abandon = self._abandoned.append
        self._is_torn = False  # whether the last change to the scheduler was cut short
        self._lock, self._process = RLock(), os.getpid()

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            raise TreadleError("the model is closed; load it again")
        return self._backend

    def close(self) -> None:
        if self._process != os.getpid():
            return
        with self._lock:
            if backend := self._backend:
                self._backend = None
                del self.scheduler
                backend.close()

    def run(self, jobs: Sequence[Job]) -> None:
        with self._submitted(jobs):
            for job in jobs:
                while not job.finished:
                    self._step(job)
                if job.error:
                    raise job.error

    def stream(self, jobs: Sequence[Job]) -> Iterator[Piece]:
        """The pieces of all of the jobs, as they come."""
        # Other callers' steps must not add tokens to a kept context that its reader never takes.
        for job in jobs:
            job.allowance = math.inf if job.context.is_temporary else 1
        going = dict.fromkeys(jobs)
        with self._submitted(jobs):
            while going:
                for job in list(going):
                    is_over = job.finished  # before the pieces, which another thread may add to
                    while job.pieces:
                        yield job.pieces.popleft()
                        job.allowance += 1
                    if job.error:
                        raise job.error
                    if is_over:
                        del going[job]
                if going:
                    self._step(next(iter(going)))

    def feed(self, context: Context, tokens: Sequence[int]) -> None:
        """Add all of the tokens, or none."""
        with self._exclusive():
            self._check_idle(context)
            before = len(context.tokens), context.logits
            self.scheduler.take_snapshot(context)
        try:
            context.extend(tokens)
            self.run([Job(context)])
        except BaseException:
            with self._exclusive():
                self.scheduler.rewind(context, *before)
            raise
        finally:
            with self._exclusive():
                self.scheduler.drop_snapshot(context)

    def fork(self, context: Context) -> Context:
        with self._exclusive():
            return self.scheduler.fork(context)

    def export(self, context: Context) -> tuple[Context, Memory]:
        """A copy of the context, and of its memory."""
        with self._exclusive() as backend:
            cached = context.cached
            pages = [backend.read_pages(kind, self._seen(context, kind, cached)) for kind in KINDS]
            for kind in self.scheduler.pools if cached % PAGE else ():
                backend.erase(kind, pages[kind][-1], cached % PAGE)
            copy = Context(context.tokens.copy(), logits=context.logits)
            return copy, Memory(cached, pages, backend.read_state(context.state))

    def page_counts(self, cached: int) -> list[int]:
        """How many of each kind the memory of this many tokens has."""
        with self._exclusive():
            pools, first = self.scheduler.pools, self.scheduler.first_page
            return [pages_for(cached) - first(k, cached) if k in pools else 0 for k in KINDS]

    def restore(self, context: Context, memory: Memory) -> None:
        """Give a new context its memory. One page's content may stand for all of its kind."""
        with self._exclusive() as backend:
            self.scheduler.start(context)
            if memory.cached and self.scheduler.make_room(context, memory.cached):
                for kind in self.scheduler.pools:
                    backend.write_pages(
                        kind, self._seen(context, kind, memory.cached), memory.pages[kind]
                    )
                backend.write_state(context.next_state, memory.state)
                self.scheduler.advance(context, memory.cached)
            self.scheduler.stop(context)

    def _seen(self, context: Context, kind: int, cached: int) -> list[int]:
        return context.pages[kind][self.scheduler.first_page(kind, cached) : pages_for(cached)]

    @contextmanager
    def _exclusive(self) -> Iterator[Backend]:
        if self._process != os.getpid():  # the threads stayed behind, perhaps holding the lock
            raise TreadleError("the model was loaded before this process forked; load it again")
        with self._lock:
            backend = self.backend
            if self._is_torn:
                self.scheduler.recount()
            self._is_torn = True
            self._settle()
            while self._abandoned:
                gone = self._abandoned[0]
                if isinstance(gone, Context):
                    self._jobs.pop(gone, None)
                    self.scheduler.forget(gone)
                else:
                    self._retire(gone)
                self._abandoned.popleft()
            yield backend
            self._settle()
            self._is_torn = False

    def _check_idle(self, context: Context) -> None:
        if context in self._jobs:
            raise TreadleError("the session is still generating; finish or close that stream first")

    @contextmanager
    def _submitted(self, jobs: Sequence[Job]) -> Iterator[None]:
        try:
            with self._exclusive():
                self._unsettled = list(jobs)
                for job in jobs:
                    self._check_idle(job.context)
                    self._jobs[job.context] = job
                    self.scheduler.start(job.context)
                    if not job.finished and job.context.logits is not None:
                        job.accept_logits(job.context.logits)
            yield
        finally:
            self._abandoned.extend(jobs)

    def _settle(self) -> None:
        for job in self._unsettled:
            if job.finished:
                self._retire(job)
            elif job.is_paused:
                self.scheduler.stop(job.context)
        self._unsettled = []

    def _retire(self, job: Job) -> None:
        if self._jobs.get(job.context) is job:
            self.scheduler.stop(job.context)
            del self._jobs[job.context]

    def _step(self, awaited: Job) -> None:
        with self._exclusive() as backend:
            if awaited.finished or awaited.is_paused:  # by another thread's step
                return
            self.scheduler.start(awaited.context)
            planned = self.scheduler.plan()
            batch = [_segment(context, count) for context, count in planned]
            self._unsettled = jobs = [self._jobs[context] for context, _ in planned]
            waiting = [job for job, segment in zip(jobs, batch, strict=True) if segment.outputs]
            draws = [draw for job in waiting if (draw := job.next_draw())]
            if len(draws) == len(waiting):  # no logits have to leave the device
                for job, token in zip(waiting, backend.draw(batch, draws), strict=True):
                    job.accept_token(token)
            else:
                for job, logits in zip(waiting, backend.step(batch), strict=True):
                    job.accept_logits(logits)
            for job, (context, count) in zip(jobs, planned, strict=True):
                if not job.error:
                    self.scheduler.advance(context, count)


def _segment(context: Context, count: int) -> Segment:
    start, end = context.cached, context.cached + count
    outputs, states = int(end == len(context.tokens)), (context.state, context.next_state)
    return Segment(context.tokens[start:end], start, context.pages, outputs, *states)
