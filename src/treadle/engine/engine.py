"""The engine's main loop, and the handle through which other threads use it.

All of the engine's work is done on one thread. So it needs no locks, and neither Ctrl-C nor the
garbage collector lands in the middle of a step.
"""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from treadle.engine.core import EngineCore, Status
from treadle.engine.generation import Piece
from treadle.engine.job import Job
from treadle.engine.reader import Reader
from treadle.engine.sequence import TokenSequence
from treadle.errors import TreadleError, closed

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Commands = SimpleQueue[Callable[[EngineCore], object] | None]  # None ends the loop


def _main_loop(core: EngineCore, commands: _Commands) -> None:
    """Obey the commands that have come, run one step of the model, and do it again."""
    is_busy = False
    while True:
        try:
            if not _obey(core, commands, waits=not is_busy):
                break
            is_busy = core.step()
        except BaseException as error:  # such as a lack of memory; later jobs start afresh
            core.fail_all(error)
    core.close()


def _obey(core: EngineCore, commands: _Commands, waits: bool) -> bool:
    """Run the queued commands; if it `waits`, at least one. False once it is told to stop."""
    for _ in range(commands.qsize() or (1 if waits else 0)):
        if not (command := commands.get()):
            return False
        command(core)
    return True


class Engine:
    """Runs jobs in the background, batched together. Any thread may call its methods."""

    def __init__(self, core: EngineCore) -> None:
        commands: _Commands = SimpleQueue()
        self._core, self._commands, self._process = core, commands, os.getpid()
        core.wake = partial(commands.put, lambda core: None)
        thread = threading.Thread(
            target=_main_loop, args=(core, commands), name="treadle", daemon=True
        )
        thread.start()
        # It also runs when the engine is dropped, and when the program ends.
        self._stop = weakref.finalize(self, _stop, commands, thread)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._commands.put(lambda core: core.add_all(jobs))
        self.check()

    def run(self, jobs: Sequence[Job]) -> None:
        """Submit jobs and wait for their end. An error or an interruption cancels the rest."""
        try:
            self.submit(jobs)
            self.wait(jobs)
        finally:
            self.cancel(jobs)

    def wait(self, jobs: Sequence[Job]) -> None:
        with Reader(jobs, self.resume, wants_pieces=False) as reader:
            list(reader.pieces())

    def stream(self, jobs: Sequence[Job]) -> Generator[Piece, None, None]:
        """Submit jobs and yield their pieces, which are not kept. Leaving cancels the rest."""
        for index, job in enumerate(jobs):
            job.index = index
        try:
            with Reader(jobs, self.resume, wants_pieces=True, keeps_pieces=False) as reader:
                self.submit(jobs)
                yield from reader.pieces()
        finally:
            self.cancel(jobs)

    def cancel(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if not job.finished:
                self._commands.put(partial(EngineCore.remove, job=job))
                job.is_cancelled = True  # which cuts short a step that only such jobs are in

    def resume(self, job: Job) -> None:
        self._commands.put(partial(EngineCore.resume, job=job))

    def abandon(self, sequence: TokenSequence) -> None:
        """Free a sequence's memory. This is safe in a finalizer."""
        self._commands.put(lambda core: core.scheduler.forget(sequence))

    def fork(self, sequence: TokenSequence) -> TokenSequence:
        return self.call(lambda core: core.scheduler.fork(sequence))

    def call(
        self, task: Callable[Concatenate[EngineCore, _P], _T], *values: _P.args, **named: _P.kwargs
    ) -> _T:
        """Run a function on the engine's thread, between two steps, and give its result."""
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def report(core: EngineCore) -> None:
            try:
                outcomes.put((task(core, *values, **named), None))
            except BaseException as error:
                outcomes.put((None, error))

        self._commands.put(report)
        self.check()
        result, error = outcomes.get()
        if error:
            raise error
        return cast(_T, result)

    def status(self) -> Status:
        self.check()
        return self._core.status()

    def check(self) -> None:
        """Refuse if the engine cannot work. Unless this raises, all earlier commands are obeyed."""
        if self._process != os.getpid():
            raise TreadleError("the model was loaded before this process forked; load it again")
        if not self._stop.alive:
            raise closed()

    def close(self) -> bool:
        """End all jobs and free the model. Says whether this was the call that did so."""
        if self._process != os.getpid() or not self._stop():
            return False
        del self._core
        return True


def _stop(commands: _Commands, thread: threading.Thread) -> bool:
    commands.put(None)
    if thread is not threading.current_thread():  # the collector may run on any thread
        thread.join()
    return True
