"""The leader's side of its workers: starting them, calling them, and noticing when one is lost."""

import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.machine import child_environment
from treadle.options import LoadOptions, adapters_of
from treadle.parallel import torchrun
from treadle.parallel.channel import BEATS, PATIENCE_VARIABLE, Channel, Motion, patience

LOOPBACK = "127.0.0.1"
_GREETING_BYTES = 200


class Invitation(NamedTuple):
    host: str
    port: int
    secret: str


class Crew:
    def __init__(self, ranks: int) -> None:
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._ranks, self._patience = range(1, ranks), patience()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._channels: dict[int, Channel] = {}
        self._answers: dict[int, SimpleQueue[bytes]] = {n: SimpleQueue() for n in self._ranks}
        self._caller: int | None = None  # the thread that is in a watched call
        self._motion, self._stillness = Motion(), [0] * ranks
        self._ending = threading.Lock()

    def start(self, model: Path, options: LoadOptions) -> None:
        """Processes of its own, which reach it on loopback."""
        with socket.create_server((LOOPBACK, 0)) as listener:
            invitation = Invitation(LOOPBACK, listener.getsockname()[1], secrets.token_hex())
            fields = vars(options) | {"lora": adapters_of(options.lora), "gpu_split": None}
            for rank in self._ranks:
                self._processes[rank] = process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "treadle.parallel.worker"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    env=child_environment(),
                    start_new_session=True,  # Ctrl-C is the leader's to handle
                )
                assert process.stdin
                with suppress(BrokenPipeError), process.stdin as pipe:
                    pipe.write(
                        json.dumps([invitation, rank, model, fields], default=_plain).encode()
                    )
            self._admit(listener, invitation)

    def invite(self) -> None:
        """The processes that torchrun started."""
        with socket.create_server(("", 0)) as listener:
            port = listener.getsockname()[1]
            invitation = Invitation(torchrun.leader_host(), port, secrets.token_hex())
            torchrun.post("invitation", invitation)
            self._admit(listener, invitation)

    def tell(self, rank: int, *message: Any, data: bytes = b"") -> None:
        self.check()
        try:
            self._channels[rank].send(*message, data=data)
        except OSError:
            self._answers[rank].get()  # its listener finds out why
        self.check()

    def answers(self) -> list[bytes]:
        self.check()
        answers = [self._answers[rank].get() for rank in self._ranks]
        self.check()
        return answers

    def check(self) -> None:
        if self.failure:
            raise TreadleError(self.failure)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around work that all ranks do together. If one of them breaks off, all must."""
        self.check()
        self._caller = threading.get_ident()
        try:
            yield
        except Exception as error:
            if not self.failure:
                time.sleep(self._patience / BEATS)  # a lost worker may be the cause
            self._fail(f"rank 0 failed ({error!r:.300}); load the model again")
            raise TreadleError(self.failure or "") from error
        finally:
            self._caller = None
        self.check()

    def close(self) -> None:
        self._end("the model is closed; load it again", says_goodbye=True)

    def _admit(self, listener: socket.socket, invitation: Invitation) -> None:
        listener.settimeout(self._patience / BEATS)
        deadline = time.monotonic() + max(self._patience, 20)
        while missing := [rank for rank in self._ranks if rank not in self._channels]:
            has_ended = any(process.poll() is not None for process in self._processes.values())
            if has_ended or time.monotonic() > deadline:
                self._fail(f"rank {missing[0]} did not start; see what it printed")
            self.check()
            with suppress(TimeoutError):
                self._greet(listener.accept()[0], invitation, missing)

    def _greet(
        self, connection: socket.socket, invitation: Invitation, missing: Sequence[int]
    ) -> None:
        connection.settimeout(self._patience / BEATS)
        channel = Channel(connection)
        with suppress(OSError, ValueError, TypeError):
            (secret, rank), _ = channel.receive(_GREETING_BYTES)
            if secrets.compare_digest(secret, invitation.secret) and rank in missing:
                connection.settimeout(self._patience)
                self._channels[rank] = channel
                return threading.Thread(target=self._listen, args=[rank], daemon=True).start()
        channel.close()

    def _listen(self, rank: int) -> None:
        too_long = f"for {self._patience:.0f} s; load the model again, or raise {PATIENCE_VARIABLE}"
        try:
            while not self.failure:
                match self._channels[rank].receive():
                    case ["answer"], data:
                        self._answers[rank].put(data)
                    case ["error", message], _:
                        self._fail(f"rank {rank} failed: {message}")
                    case ["beat", stillness], _ if self._has_stalled(rank, stillness):
                        self._fail(f"no rank has got any further {too_long}")
        except TimeoutError:
            self._fail(f"rank {rank} has not been heard from {too_long}")
        except (OSError, ValueError):
            self._fail(f"rank {rank} has died, perhaps for lack of memory; load the model again")

    def _has_stalled(self, rank: int, stillness: int) -> bool:
        self._stillness[rank] = stillness
        if rank == 1:
            self._stillness[0] = self._motion.stillness(self._caller)
        return min(self._stillness) >= BEATS

    def _fail(self, message: str) -> None:
        self._end(message, says_goodbye=False)

    def _end(self, message: str, says_goodbye: bool) -> None:
        with self._ending:
            if self.failure:
                return
            self.failure = message
            for rank, channel in self._channels.items():
                if says_goodbye and rank not in self._processes:
                    with suppress(OSError):
                        channel.send("close", False)
            for process in self._processes.values():  # they hold nothing that is worth saving
                process.kill()
                process.wait()
            for channel in self._channels.values():
                channel.close()
            if not says_goodbye:
                self.on_failure()
            for answers in self._answers.values():
                answers.put(b"")


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.item()
