"""Starting sandboxes, and calling into them.

A fork server is a process that sets a service up once. Each sandbox is a fork of it, so it is
ready in a millisecond or two, and can be killed with no harm to any other.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import psutil

from treadle.errors import HostError, SandboxError
from treadle.sandbox.child import FORK, QUESTION, REAP, REFUSAL
from treadle.sandbox.limits import LIMITS, POLL_SECONDS, check_cancelled, is_timeout
from treadle.util.machine import child_environment

_CAN_FORK = hasattr(os, "fork")
_POLLS_UNTIL_SLOW = 3
_LOW_PRIORITY = getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10)

Call = tuple[str, Sequence[Any]]  # a method's name, and its arguments


class RefusedError(Exception):
    """The service raised an exception, whose message this has."""


class CrashError(SandboxError):
    """A sandbox's process ended, and not for its time limit."""


class _Process:
    """The parent's end of a child process."""

    def __init__(self, connection: Connection, pid: int, end: Callable[[], int]) -> None:
        """`end` kills it, and gives its exit code."""
        self.connection, self.pid, self._end = connection, pid, end
        self.is_slow = False  # it has had a long call, and now yields to the model's threads
        self.setup: Call | None = None

    @property
    def is_lost(self) -> bool:
        """Whether it has ended. Between calls it is silent, so anything to read is its end."""
        return self.connection.poll()

    def send(self, message: Any) -> None:
        self.connection.send_bytes(pickle.dumps(message))

    def receive(self, answer: Callable[[Any], Any], wait: Callable[[], None] = lambda: None) -> Any:
        """The outcome of a call, once its questions have been answered."""
        while True:
            wait()
            kind, value = self.connection.recv()
            if kind == REFUSAL:
                raise RefusedError(value)
            if kind != QUESTION:
                return value
            self.send(answer(value))

    def wait(self) -> None:
        """Until it has something to say, or the work is cancelled."""
        for polls in count(1):
            if self.connection.poll(POLL_SECONDS):
                return
            check_cancelled()
            if polls == _POLLS_UNTIL_SLOW:
                self.is_slow = True
                with suppress(psutil.Error):  # it has just ended, or is lower already
                    psutil.Process(self.pid).nice(_LOW_PRIORITY)

    def end(self) -> int:
        with self.connection:
            return self._end()


class ForkServer:
    """The process from which a service's sandboxes are forked. Threads may share it.

    It starts when it is first needed, and again if it was lost.
    """

    def __init__(
        self,
        service: str,
        arguments: Callable[[], Sequence[Any]] = tuple,
        answer: Callable[[Any], Any] = lambda question: None,
    ) -> None:
        """`service` is "module:Class". That gets a function to call `answer`, then `arguments`."""
        self._service, self._arguments, self.answer = service, arguments, answer
        self._lock = threading.RLock()
        self._server: _Process | None = None

    def fork(self) -> _Process:
        try:
            if not _CAN_FORK:
                return self._spawn()
            with self._lock:
                if self._server and self._server.is_lost:
                    self.close()
                self._server = self._server or self._spawn()
                return self._fork_from(self._server)
        except (EOFError, OSError) as error:
            raise HostError(
                f"a process for templates, grammars or patterns cannot start ({error!r}); "
                "free some memory, or allow more processes"
            ) from error

    def close(self) -> None:
        """End its process and all of its forks."""
        with self._lock:
            if server := self._server:
                self._server = None
                server.end()

    def _spawn(self) -> _Process:
        process = _start_child()
        try:
            process.send((self._service, self._arguments(), tuple(LIMITS), _CAN_FORK))
            process.receive(self.answer)
        except BaseException:
            process.end()
            raise
        return process

    def _fork_from(self, server: _Process) -> _Process:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            pid = self._command(server, (FORK, ()), theirs)
        if isinstance(pid, OSError):
            raise pid
        return _Process(ours, pid, partial(self._end_fork, server, ours, pid))

    def _end_fork(self, server: _Process, connection: Connection, pid: int) -> int:
        with self._lock:
            if server is not self._server:  # it went with its server
                return -signal.SIGKILL
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # the id is its own until it is reaped
        with suppress(EOFError, OSError):  # freeing much memory is slow, so wait without the lock
            while True:
                connection.recv_bytes()
        with self._lock, suppress(EOFError, OSError):
            return int(self._command(server, (REAP, [pid])))
        return -signal.SIGKILL

    def _command(self, server: _Process, call: Call, passed: Connection | None = None) -> Any:
        try:
            server.send(call)
            if passed:
                reduction.send_handle(server.connection, passed.fileno(), server.pid)
                # That undoes it if the program has set a default timeout for sockets.
                os.set_blocking(server.connection.fileno(), True)
            return server.receive(self.answer)
        except BaseException:  # such as Ctrl-C, after which replies would be out of step
            if server is self._server:
                self.close()
            raise


class Sandbox:
    """Calls a service's methods in a process of their own, under `LIMITS`. It is for one thread.

    A call that passes a limit or is cancelled ends the process. `prepare` starts a new one, so a
    service keeps nothing that it cannot work out again.
    """

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._process: _Process | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_slow(self) -> bool:
        return self._process is not None and self._process.is_slow

    @property
    def private_bytes(self) -> int:
        """The memory that ending its process would free."""
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).memory_full_info().uss if self._process else 0
        return 0

    def prepare(self, setup: Call) -> None:
        """See that it has a process, and that this was the last setup that it ran."""
        check_cancelled()
        if self._process and self._process.is_lost:
            self.close()
        self._process = process = self._process or self._server.fork()
        if setup != process.setup:
            process.setup = None
            self.call(setup[0], *setup[1])
            process.setup = setup

    def close(self) -> int:
        """End its process, and give the exit code."""
        process, self._process = self._process, None
        return process.end() if process else 0

    def call(self, method: str, *arguments: Any) -> Any:
        """The method's result, once the sandbox is prepared."""
        process = self._process
        assert process
        try:
            process.send((method, arguments))
            return process.receive(self._server.answer, process.wait)
        except (EOFError, OSError):
            if is_timeout(self.close()):
                raise SandboxError(f"it takes more than {LIMITS.seconds} s") from None
            raise CrashError(
                f"it takes more than {LIMITS.memory / 1e9:g} GB of memory, or nests too deeply"
            ) from None
        except RefusedError:
            raise
        except BaseException:
            self.close()
            raise


def _start_child() -> _Process:
    """In a process group of its own, which is spared Ctrl-C and can be killed as a whole."""
    ours, theirs = multiprocessing.Pipe()
    start = partial(
        subprocess.Popen,
        [sys.executable, "-P", "-m", "treadle.sandbox.child"],
        stdout=subprocess.DEVNULL,
        env=child_environment(),
    )
    with theirs:
        if sys.platform == "win32":
            child = start(stdin=subprocess.PIPE, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP)
            with child.stdin as pipe:
                reduction.dump(theirs, pipe)
        else:
            # Not a session: Linux shares time between those equally, whatever their priority.
            child = start(stdin=theirs.fileno(), process_group=0)

    def end() -> int:
        if sys.platform == "win32":
            child.kill()
        else:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        return child.wait()

    return _Process(ours, child.pid, end)
