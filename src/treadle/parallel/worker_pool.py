"""The leader's side of its workers: the rendezvous, calls to them, and the watchdog."""

import json
import secrets
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from treadle.errors import TreadleError, closed
from treadle.load import torchrun
from treadle.options import LoadOptions, adapters_of
from treadle.parallel.channel import (
    HEARTBEATS_PER_TIMEOUT,
    TIMEOUT_VARIABLE,
    Channel,
    Rendezvous,
    StallDetector,
    timeout_seconds,
    to_json,
)
from treadle.util.machine import child_environment, start_module

_T = TypeVar("_T")

_LOOPBACK = "127.0.0.1"
_MAX_REGISTRATION_BYTES = 200
_MIN_START_SECONDS = 20  # that a worker may take to start, however short the timeout
_CONNECT_TIMEOUTS = 6  # NCCL takes its time among many GPUs


class WorkerPool:
    """The workers of one model, which are ranks 1 and up.

    It has a thread that listens to each, and a watchdog that notices a hang. Its first failure is
    final: the workers are stopped, and every later call raises it.
    """

    def __init__(self, ranks: int) -> None:
        self._ranks, self._timeout = range(1, ranks), timeout_seconds()
        self._heartbeat_seconds = self._timeout / HEARTBEATS_PER_TIMEOUT
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # unless torchrun started them
        self._channels: dict[int, Channel] = {}
        self._results: dict[int, SimpleQueue[Any]] = {n: SimpleQueue() for n in self._ranks}
        self._stalls = dict.fromkeys(self._ranks, 0)  # from each worker's last heartbeat
        self._watched_thread: int | None = None
        self._stall_timeouts = 1
        self._stopping = threading.Lock()
        self.failure: str | None = None
        self.on_stop: Callable[[], None] = lambda: None
        threading.Thread(target=self._watchdog, daemon=True).start()

    def spawn(self, model: Path, options: LoadOptions) -> None:
        """Start the workers on this machine, and wait for them to register."""
        fields = vars(options) | {"lora": adapters_of(options.lora), "gpu_split": None}
        with socket.create_server((_LOOPBACK, 0)) as listener:
            rendezvous = Rendezvous(_LOOPBACK, listener.getsockname()[1], secrets.token_hex())
            for rank in self._ranks:
                self._processes[rank] = process = start_module(
                    "treadle.parallel.worker", child_environment(), subprocess.DEVNULL
                )
                assert process.stdin
                arguments = json.dumps([rendezvous, rank, model, fields], default=to_json)
                with suppress(BrokenPipeError), process.stdin as pipe:
                    pipe.write(arguments.encode())
            self._accept_all(listener, rendezvous.secret)

    def adopt_torchrun(self) -> None:
        """Have torchrun's other processes register as the workers, and wait for them."""
        if torchrun.is_posted("rendezvous"):
            raise TreadleError(
                "the processes of torchrun work for one model, and end with it; start it again for "
                "the next"
            )
        with socket.create_server(("", 0)) as listener:
            port, secret = listener.getsockname()[1], secrets.token_hex()
            torchrun.post("rendezvous", Rendezvous(torchrun.leader_host(), port, secret))
            self._accept_all(listener, secret)

    def send(self, rank: int, *message: Any) -> None:
        self.check()
        try:
            self._channels[rank].send(*message)
        except OSError:
            self._results[rank].get()  # its listener finds out why
        self.check()

    def broadcast(self, *message: Any) -> None:
        for rank in self._ranks:
            self.send(rank, *message)

    def results(self) -> list[Any]:
        """Wait for the next result of each worker."""
        self.check()
        results = [self._results[rank].get() for rank in self._ranks]
        self.check()
        return results

    def check(self) -> None:
        """Raise the pool's failure, if it has one."""
        if self.failure:
            raise TreadleError(self.failure)

    def wait_for_connection(self, connect: Callable[[], _T]) -> _T:
        """Call a function that waits for the workers, and give up if one is lost.

        It runs on another thread, since gloo and NCCL heed neither such a loss nor Ctrl-C.
        """
        result: Future[_T] = Future()

        def run() -> None:
            try:
                result.set_result(connect())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        for _ in range(_CONNECT_TIMEOUTS * HEARTBEATS_PER_TIMEOUT):
            is_done = wait([result], self._heartbeat_seconds).done
            self.check()
            if is_done:
                return result.result()
        raise TreadleError(
            f"the ranks have not connected; check the network, or raise {TIMEOUT_VARIABLE}"
        )

    @contextmanager
    def collective(self, timeouts: int = 1) -> Iterator[None]:
        """Marks work that all ranks do together.

        They stop if the leader fails, or if all stall for so many timeouts.
        """
        self.check()
        self._watched_thread, self._stall_timeouts = threading.get_ident(), timeouts
        try:
            yield
        except Exception as error:
            if not self.failure:
                time.sleep(self._heartbeat_seconds)  # a lost worker may be the cause
            self._stop(f"rank 0 failed ({error!r:.300}); load the model again")
            raise TreadleError(self.failure or "") from error
        finally:
            self._watched_thread = None
        self.check()

    def close(self) -> None:
        self._stop(str(closed()), is_planned=True)

    def _accept_all(self, listener: socket.socket, secret: str) -> None:
        listener.settimeout(self._heartbeat_seconds)
        seconds_left = max(self._timeout, _MIN_START_SECONDS)
        while missing := [rank for rank in self._ranks if rank not in self._channels]:
            ended = [n for n, process in self._processes.items() if process.poll() is not None]
            self.check()
            if lost := [rank for rank in missing if rank in ended or seconds_left <= 0]:
                raise TreadleError(f"rank {lost[0]} did not start; see what it printed")
            try:
                self._register(listener.accept()[0], secret, missing)
            except TimeoutError:
                seconds_left -= self._heartbeat_seconds

    def _register(self, connection: socket.socket, secret: str, missing: list[int]) -> None:
        """Keep a connection whose first message has the secret and a missing rank."""
        connection.settimeout(self._heartbeat_seconds)
        channel = Channel(connection)
        with suppress(OSError, ValueError, TypeError):
            given, rank = channel.receive(_MAX_REGISTRATION_BYTES)
            if secrets.compare_digest(given, secret) and rank in missing:
                connection.settimeout(None)
                with self._stopping:
                    self._channels[rank] = channel
                return threading.Thread(target=self._listen, args=[rank], daemon=True).start()
        channel.close()

    def _listen(self, rank: int) -> None:
        try:
            while not self.failure:
                match self._channels[rank].receive():
                    case "result", result:
                        self._results[rank].put(result)
                    case "heartbeat", stalls:
                        self._stalls[rank] = stalls
                    case "error", message:
                        self._stop(f"rank {rank} failed: {message}")
        except (OSError, ValueError):
            self._stop(f"rank {rank} has died, perhaps for lack of memory; load the model again")

    def _watchdog(self) -> None:
        """Stop the pool if a worker falls silent, or if all ranks stall in a collective.

        It counts heartbeats and reads no clock, so time spent suspended is not taken for a hang.
        """
        own_stalls = StallDetector()
        while not self.failure:
            for rank, channel in self._channels.copy().items():
                channel.missed_heartbeats += 1
                if channel.missed_heartbeats > HEARTBEATS_PER_TIMEOUT:
                    self._time_out(f"rank {rank} has not been heard from")
            stalls = [own_stalls.poll(self._watched_thread), *self._stalls.values()]
            if min(stalls) > HEARTBEATS_PER_TIMEOUT * self._stall_timeouts:
                self._time_out("no rank has got any further", self._stall_timeouts)
            time.sleep(self._heartbeat_seconds)

    def _time_out(self, cause: str, timeouts: int = 1) -> None:
        remedy = f"load the model again, or raise {TIMEOUT_VARIABLE}"
        self._stop(f"{cause} for {timeouts * self._timeout:.0f} s; {remedy}")

    def _stop(self, reason: str, is_planned: bool = False) -> None:
        """End the workers, and wake whoever waits for them. Only the first reason counts."""
        with self._stopping:
            if self.failure:
                return
            self.failure = reason
            for process in self._processes.values():  # they hold nothing that is worth saving
                process.kill()
                process.wait()
            for channel in self._channels.values():
                if is_planned:  # torchrun's processes then end without an error
                    with suppress(OSError):
                        channel.send("close")
                channel.close()
            self.on_stop()
            for results in self._results.values():
                results.put(None)
