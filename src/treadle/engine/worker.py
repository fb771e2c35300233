"""The engine's thread. Ctrl-C and the garbage collector never land in the middle of its work."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from treadle.errors import TreadleError, closed

_T = TypeVar("_T")
Task = Callable[[], object]


class Worker:
    """Does tasks in the order that they were posted."""

    def __init__(self, last_task: Task) -> None:
        """That is done when the worker is stopped or dropped, or when the program ends."""
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._process = os.getpid()
        thread = threading.Thread(target=_work, args=[self._tasks], name="treadle", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._tasks, thread, last_task)

    def post(self, task: Callable[..., object], *arguments: Any) -> None:
        """Safe at any moment. Once the worker has stopped, nothing comes of it."""
        self._tasks.put(partial(task, *arguments))

    def check(self) -> None:
        """Unless this raises, all that was posted before will be done."""
        if self._process != os.getpid():
            raise TreadleError("the model was loaded before this process forked; load it again")
        if not self._stop.alive:
            raise closed()

    def call(self, task: Callable[..., _T], *arguments: Any) -> _T:
        outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def report() -> None:
            try:
                outcomes.put((task(*arguments), None))
            except BaseException as error:
                outcomes.put((None, error))

        self.post(report)
        self.check()
        result, error = outcomes.get()
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def stop(self) -> bool:
        """Wait for what has been posted. Says whether this was the call that stopped it."""
        return self._process == os.getpid() and bool(self._stop())


def _work(tasks: SimpleQueue[Task | None]) -> None:
    while task := tasks.get():
        task()
        del task  # or it would keep the model in memory


def _stop(tasks: SimpleQueue[Task | None], thread: threading.Thread, last: Task) -> bool:
    tasks.put(last)
    tasks.put(None)
    if thread is not threading.current_thread():  # the collector may run on any thread
        thread.join()
    return True
