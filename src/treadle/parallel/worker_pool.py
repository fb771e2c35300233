"""The leader's side of its workers: calling them, and noticing when one is lost."""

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
from typing import Any, NamedTuple, TypeVar

from treadle.errors import TreadleError
from treadle.load import torchrun
from treadle.options import LoadOptions, adapters_of
from treadle.parallel.channel import BEATS, PATIENCE_VARIABLE, Channel, Motion, encoded, patience
from treadle.util.machine import child_environment, start_module

_T = TypeVar("_T")
_MEETING_BEATS = 6 * BEATS  # NCCL takes its time among many GPUs


class WorkerPool:
    """Its first failure is final: the workers are stopped, and every later call raises it."""

    def __init__(self, ranks: int) -> None:
        self.workers, self.patience = range(1, ranks), patience()
        self.processes: list[subprocess.Popen[bytes]] = []  # unless torchrun started them
        self.on_end: Callable[[], None] = lambda: None
        self._channels: dict[int, Channel] = {}
        self._answers: dict[int, SimpleQueue[bytes]] = {n: SimpleQueue() for n in self.workers}
        self._stillness = dict.fromkeys(self.workers, 0)
        self._caller: int | None = None  # the thread that is in a watched call
        self.failure: str | None = None
        self._ending = threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def missing(self) -> list[int]:
        return [rank for rank in self.workers if rank not in self._channels]

    def add(self, rank: int, channel: Channel) -> None:
        with self._ending:
            self._channels[rank] = channel
        threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def tell(self, rank: int, *message: Any, data: bytes = b"") -> None:
        self.check()
        try:
            self._channels[rank].send(*message, data=data)
        except OSError:
            self._answers[rank].get()  # its listener finds out why
        self.check()

    def tell_all(self, *message: Any) -> None:
        for rank in self.workers:
            self.tell(rank, *message)

    def answers(self) -> list[bytes]:
        self.check()
        answers = [self._answers[rank].get() for rank in self.workers]
        self.check()
        return answers

    def check(self) -> None:
        if self.failure:
            raise TreadleError(self.failure)

    def meet(self, join: Callable[[], _T]) -> _T:
        """A library that waits for the workers heeds neither their loss nor Ctrl-C. This does."""
        result: Future[_T] = Future()

        def run() -> None:
            try:
                result.set_result(join())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        for _ in range(_MEETING_BEATS):
            is_done = wait([result], self.patience / BEATS).done
            self.check()
            if is_done:
                return result.result()
        raise TreadleError(
            f"the ranks have not connected; check the network, or raise {PATIENCE_VARIABLE}"
        )

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around work that all ranks do together. If one of them breaks off, all must."""
        self.check()
        self._caller = threading.get_ident()
        try:
            yield
        except Exception as error:
            if not self.failure:
                time.sleep(self.patience / BEATS)  # a lost worker may be the cause
            self._end(f"rank 0 failed ({error!r:.300}); load the model again")
            raise TreadleError(self.failure or "") from error
        finally:
            self._caller = None
        self.check()

    def close(self) -> None:
        self._end("the model is closed; load it again", is_planned=True)

    def _listen(self, rank: int) -> None:
        try:
            while not self.failure:
                match self._channels[rank].receive():
                    case ["answer"], data:
                        self._answers[rank].put(data)
                    case ["beat", stillness], _:
                        self._stillness[rank] = stillness
                    case ["error", message], _:
                        self._end(f"rank {rank} failed: {message}")
        except (OSError, ValueError):
            self._end(f"rank {rank} has died, perhaps for lack of memory; load the model again")

    def _watch(self) -> None:
        """It counts beats and reads no clock, so time spent suspended is not taken for a hang."""
        motion = Motion()
        while not self.failure:
            for rank, channel in self._channels.copy().items():
                channel.silence += 1
                if channel.silence > BEATS:
                    self._give_up(f"rank {rank} has not been heard from")
            if min(motion.stillness(self._caller), *self._stillness.values()) > BEATS:
                self._give_up("no rank has got any further")
            time.sleep(self.patience / BEATS)

    def _give_up(self, cause: str) -> None:
        remedy = f"load the model again, or raise {PATIENCE_VARIABLE}"
        self._end(f"{cause} for {self.patience:.0f} s; {remedy}")

    def _end(self, message: str, is_planned: bool = False) -> None:
        with self._ending:
            if self.failure:
                return
            self.failure = message
            for process in self.processes:  # they hold nothing that is worth saving
                process.kill()
                process.wait()
            for channel in self._channels.values():
                if is_planned:  # torchrun's processes then end without an error
                    with suppress(OSError):
                        channel.send("close", False)
                channel.close()
            self.on_end()
            for answers in self._answers.values():
                answers.put(b"")


_LOOPBACK = "127.0.0.1"
_GREETING_BYTES = 200
_STARTING_SECONDS = 20  # at the least, however short the patience


class Invitation(NamedTuple):
    host: str
    port: int
    secret: str


def start_workers(crew: WorkerPool, model: Path, options: LoadOptions) -> None:
    fields = vars(options) | {"lora": adapters_of(options.lora), "gpu_split": None}
    with socket.create_server((_LOOPBACK, 0)) as listener:
        invitation = Invitation(_LOOPBACK, listener.getsockname()[1], secrets.token_hex())
        for rank in crew.workers:
            process = start_module(
                "treadle.parallel.worker", child_environment(), subprocess.DEVNULL
            )
            crew.processes.append(process)
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin as pipe:
                pipe.write(encoded([invitation, rank, model, fields]))
        _admit(crew, listener, invitation.secret)


def invite_workers(crew: WorkerPool) -> None:
    if torchrun.is_posted("invitation"):
        raise TreadleError(
            "the processes of torchrun work for one model, and end with it; start it again for "
            "the next"
        )
    with socket.create_server(("", 0)) as listener:
        port = listener.getsockname()[1]
        invitation = Invitation(torchrun.leader_host(), port, secrets.token_hex())
        torchrun.post("invitation", invitation)
        _admit(crew, listener, invitation.secret)


def _admit(crew: WorkerPool, listener: socket.socket, secret: str) -> None:
    listener.settimeout(beat := crew.patience / BEATS)
    time_left = max(crew.patience, _STARTING_SECONDS)
    while crew.missing:
        ended = [n for n, process in enumerate(crew.processes, 1) if process.poll() is not None]
        crew.check()
        if lost := [n for n in crew.missing if n in ended or time_left <= 0]:
            raise TreadleError(f"rank {lost[0]} did not start; see what it printed")
        try:
            _greet(crew, listener.accept()[0], secret)
        except TimeoutError:
            time_left -= beat


def _greet(crew: WorkerPool, connection: socket.socket, secret: str) -> None:
    connection.settimeout(crew.patience / BEATS)
    channel = Channel(connection)
    with suppress(OSError, ValueError, TypeError):
        (given, rank), _ = channel.receive(_GREETING_BYTES)
        if secrets.compare_digest(given, secret) and rank in crew.missing:
            connection.settimeout(None)
            return crew.add(rank, channel)
    channel.close()
