"""The main program of a fork server, and of the sandboxes that it forks.

The parent sends a service's class and arguments, and then calls of its methods. Each gets a
`RESULT` or a `REFUSAL`, perhaps after some `QUESTION`s that the parent answers.
"""

import os
import pickle
import pkgutil
import signal
import sys
from contextlib import suppress
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

from treadle.sandbox.limits import Limits, confine, time_limit

RESULT, REFUSAL, QUESTION = range(3)
FORK, REAP = "fork", "reap"
_MAX_MESSAGE = 1000


class _Child:
    """A child process's end of its connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def run(self) -> None:
        name, arguments, limits, forks = self._connection.recv()
        try:
            service = pkgutil.resolve_name(name)(self._ask, *arguments)
        except BaseException as error:  # a Rust panic is not an Exception
            return self._refuse(error)
        del arguments
        self._reply(RESULT, None)
        if forks:
            self._fork_on_demand()
        self._serve(service, Limits(*limits))

    def _fork_on_demand(self) -> None:
        """The fork server's loop. It returns only in a fork, which has a connection of its own."""
        for inherited in signal.SIGCHLD, signal.SIGPROF:  # the parent may ignore them
            signal.signal(inherited, signal.SIG_DFL)
        # A service manager tells every process to stop, while the parent finishes its requests.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            while True:
                command, arguments = self._connection.recv()
                if command == REAP:
                    _, status = os.waitpid(arguments[0], 0)
                    self._reply(RESULT, os.waitstatus_to_exitcode(status))
                    continue
                with Connection(reduction.recv_handle(self._connection)) as theirs:
                    pid: int | OSError
                    try:
                        pid = os.fork()
                    except OSError as error:  # which must not end the sandboxes that there are
                        pid = error
                    if pid == 0:
                        self._connection = Connection(os.dup(theirs.fileno()))
                        return
                self._reply(RESULT, pid)
        except (EOFError, OSError):  # the parent is gone, and its sandboxes go too
            os.killpg(0, signal.SIGKILL)

    def _serve(self, service: Any, limits: Limits) -> None:
        # The parent says why a sandbox ended, in place of a library's last words.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        confine(limits)
        while True:
            method, arguments = self._connection.recv()
            try:
                with time_limit(limits.seconds):
                    result = getattr(service, method)(*arguments)
            except MemoryError:
                return
            except BaseException as error:
                self._refuse(error)
            else:
                self._reply(RESULT, result)

    def _ask(self, question: Any) -> Any:
        self._reply(QUESTION, question)
        return self._connection.recv()

    def _refuse(self, error: BaseException) -> None:
        self._reply(REFUSAL, str(error)[:_MAX_MESSAGE])

    def _reply(self, kind: int, value: Any) -> None:
        self._connection.send_bytes(pickle.dumps((kind, value)))


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # the parent is gone
        _Child(pickle.load(sys.stdin.buffer) if sys.platform == "win32" else Connection(0)).run()
    os._exit(0)  # freeing each object would copy the pages that a fork shares
