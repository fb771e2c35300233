"""Starting a crew's workers, or inviting those of torchrun, and letting them in."""

import secrets
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.load import torchrun
from treadle.options import LoadOptions, adapters_of
from treadle.parallel.channel import BEATS, Channel, encoded
from treadle.parallel.worker_pool import WorkerPool
from treadle.util.machine import child_environment, start_module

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
