"""A process that runs one rank. The leader starts it as this module, or torchrun as the program."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Resources, ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.errors import TreadleError
from treadle.graph.ops import Op
from treadle.load import torchrun
from treadle.load.description import ModelDescription, ModelSource
from treadle.load.devices import Device, own_device
from treadle.load.parts import Parts
from treadle.options import LoadOptions
from treadle.parallel.channel import BEATS, Channel, Motion, patience
from treadle.parallel.communicators import Rendezvous, join
from treadle.parallel.worker_pool import Invitation
from treadle.util import address_space

_REMEDY = "give all the same files and flags"


def summary(model: ModelDescription) -> list[str]:
    """What rank 0 tells the others: the settings of its graph, and which files it has open."""
    stamps = sorted({span.file.stamp for span in model.checkpoint.stored})
    return [json.dumps([model.settings, model.adapter_prints]), json.dumps(stamps)]


def proof(model: ModelDescription, leaders_summary: list[str], threads: int) -> bytes:
    """A worker's answer: the digest of its weights, or nothing if it has rank 0's very files."""
    (settings, files), (leaders_settings, leaders_files) = summary(model), leaders_summary
    if settings != leaders_settings:
        raise TreadleError(f"it has another model than rank 0; {_REMEDY}")
    return b"" if files == leaders_files else model.identity.digest(threads).encode()


def check_proofs(model: ModelDescription, proofs: list[bytes], threads: int) -> None:
    for rank, digest in enumerate(proofs, 1):
        if digest and digest != model.identity.digest(threads).encode():
            raise TreadleError(f"rank {rank} has another model than rank 0; {_REMEDY}")


class Rank:
    """Its methods take and give pages and states as bytes."""

    def __init__(
        self, device: Device, graph: Op, resources: Resources, communicator: Communicator
    ) -> None:
        own = replace(resources, threads=device.threads, gpu=device.gpu)
        self.backend = device.backend(graph, own, communicator)

    def do(self, task: str, arguments: Sequence[Any], data: bytes) -> bytes:
        backend, call = self.backend, cast(Any, [task, *arguments])
        match call:
            case "step", batch:
                backend.step([ScheduledChunk(*fields) for fields in batch])
            case "copy_page", kind, source, target:
                backend.copy_page(kind, source, target)
            case "read_pages", kind, pages:
                return backend.read_pages(kind, pages).tobytes()
            case "write_pages", kind, pages, count:
                backend.write_pages(kind, pages, self._pages(kind, data, count))
            case "random_page", kind, seed:
                return backend.random_page(kind, np.random.default_rng(seed)).tobytes()
            case "erase", kind, kept:
                backend.erase(kind, page := self._pages(kind, data, 1)[0], kept)
                return bytes(page)
            case "read_state", slot:
                return backend.read_state(slot).tobytes()
            case "write_state", slot:
                backend.write_state(slot, np.frombuffer(data, np.float32).copy())
            case _:
                raise TreadleError(f"a rank cannot {task}; install one version on all hosts")
        return b""

    def _pages(self, kind: int, data: bytes, count: int) -> NDArray[Any]:
        like = self.backend.read_pages(kind, [])
        return np.frombuffer(data, like.dtype).reshape(count, like.shape[1]).copy()


def follow_torchrun(model: ModelSource | None, options: LoadOptions) -> NoReturn:
    """Work for rank 0, which runs the program, and end with it."""
    rank = torchrun.rank()
    try:
        description, device = ModelDescription(model, options), own_device(options)
    except Exception as error:
        torchrun.post(f"device {rank}", _message(error))  # or rank 0 would wait for it
        raise
    torchrun.post(f"device {rank}", device)
    _work(_connect(Invitation(*torchrun.wait_for("invitation")), rank), rank, lambda: description)


def _connect(invitation: Invitation, rank: int) -> Channel:
    channel = Channel(socket.create_connection((invitation.host, invitation.port)))
    channel.send(invitation.secret, rank)
    threading.Thread(target=_beat, args=[channel, threading.get_ident()], daemon=True).start()
    return channel


def _beat(channel: Channel, thread: int) -> None:
    """Without a leader, that thread may be waiting in an exchange for ever."""
    motion = Motion()
    with suppress(OSError):
        while True:
            channel.send("beat", motion.stillness(thread))
            time.sleep(patience() / BEATS)
    os._exit(1)


def _work(channel: Channel, number: int, describe: Callable[[], ModelDescription]) -> NoReturn:
    try:
        rank = _load(channel, number, describe())
        while True:
            (task, is_answered, *arguments), data = channel.receive()
            if task == "close":
                os._exit(0)  # at once: libraries would wait for ranks that have gone
            answer = rank.do(task, arguments, data)
            if is_answered:
                channel.send("answer", data=answer)
    except BaseException as error:
        message = _message(error)
        with suppress(OSError):
            channel.send("error", message)
        if sys.stderr:
            print(f"treadle: rank {number} stops: {message}", file=sys.stderr, flush=True)
        os._exit(1)


def _message(error: BaseException) -> str:
    return str(error) if isinstance(error, TreadleError) else repr(error)


def _load(channel: Channel, number: int, description: ModelDescription) -> Rank:
    (summary, placement, device, resources, meeting), _ = channel.receive()
    device, meeting = Device(*device), Rendezvous(*meeting)
    digest = proof(description, summary, device.threads)
    graph = Parts(description.graph).sharding(placement).graph(number)
    # All that may fail or take long comes first, so that no rank is left waiting in the link.
    device.backend.free_memory(device.gpu)
    if meeting.communicator != "memory":
        torchrun.distributed()
    channel.send("answer", data=digest)
    channel.receive()
    rank = Rank(device, graph, Resources(**resources), join(meeting, number, device, graph))
    description.sources.check()
    channel.send("answer")
    return rank


def main() -> None:
    address_space.limit_arenas()
    sys.stderr = None  # errors go to the leader, which has the only progress bar
    invitation, rank, model, options = json.load(sys.stdin)
    channel = _connect(Invitation(*invitation), rank)
    _work(channel, rank, lambda: ModelDescription(model, LoadOptions(**options)))


if __name__ == "__main__":
    main()
