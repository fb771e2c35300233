"""A process that runs one rank. The leader starts it as this module, or torchrun as the program."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from treadle.backends import Resources
from treadle.errors import TreadleError
from treadle.load import torchrun
from treadle.load.description import ModelDescription, ModelSource
from treadle.load.devices import Device, own_device
from treadle.load.parts import Parts
from treadle.options import LoadOptions
from treadle.parallel import agreeing
from treadle.parallel.channel import BEATS, Channel, Motion, patience
from treadle.parallel.communicators import Rendezvous, join
from treadle.parallel.rank import Rank
from treadle.parallel.rendezvous import Invitation
from treadle.util import address_space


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
    proof = agreeing.proof(description, summary, device.threads)
    graph = Parts(description.graph).sharding(placement).graph(number)
    # All that may fail or take long comes first, so that no rank is left waiting in the link.
    device.backend.free_memory(device.gpu)
    if meeting.communicator != "memory":
        torchrun.distributed()
    channel.send("answer", data=proof)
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
