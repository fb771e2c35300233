"""A worker: a process that loads one rank's shard of the model, and executes the leader's calls.

The leader starts it as this module, or torchrun starts it as a copy of the program. The leader runs
its own shard with the same functions, `load_shard` and `execute`.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend, Resources, ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.errors import TreadleError
from treadle.graph.ops import Op
from treadle.load import torchrun
from treadle.load.description import ModelDescription, ModelSource
from treadle.load.devices import Device, own_device
from treadle.load.multi_device import Parts
from treadle.options import LoadOptions
from treadle.parallel.channel import (
    HEARTBEATS_PER_TIMEOUT,
    Channel,
    Rendezvous,
    StallDetector,
    timeout_seconds,
)
from treadle.parallel.communicators import CommunicatorSpec, connect
from treadle.util import address_space

ANOTHER_MODEL = "has another model than rank 0; give all the same files and flags"
_UNANSWERED = "step", "copy_page"  # the leader does not wait for these calls


def fingerprints(model: ModelDescription) -> tuple[str, str]:
    """What ranks compare to know that they have one model: its settings, and its files' stamps."""
    stamps = sorted({span.file.stamp for span in model.checkpoint.stored})
    images = model.tower and model.tower.vision.inputs.width  # a host may lack the tower's file
    return json.dumps([model.settings, model.adapter_prints, images]), json.dumps(stamps)


def load_shard(
    device: Device, graph: Op, resources: Resources, communicator: Communicator
) -> Backend:
    """Load one rank's graph onto its device."""
    own = replace(resources, threads=device.threads, gpu=device.gpu)
    return device.backend(graph, own, communicator)


def execute(backend: Backend, call: Sequence[Any]) -> NDArray[np.uint8] | None:
    """Run one call, a method's name and its arguments, on a rank's back end.

    Pages and states come and go as bytes, since each kind of device has its own type for them.
    """

    def as_pages(kind: int, content: NDArray[np.uint8]) -> NDArray[Any]:
        return content.copy().view(backend.read_pages(kind, []).dtype)

    match call:
        case "step", batch:
            backend.step([ScheduledChunk(*fields) for fields in batch])
        case ["warmup"]:
            backend.warmup()
        case "copy_page", kind, source, target:
            backend.copy_page(kind, source, target)
        case "read_pages", kind, pages:
            return backend.read_pages(kind, pages).view(np.uint8)
        case "write_pages", kind, pages, content:
            backend.write_pages(kind, pages, as_pages(kind, content))
        case "random_page", kind, seed:
            return backend.random_page(kind, np.random.default_rng(seed)).view(np.uint8)
        case "erase", kind, kept, content:
            page = as_pages(kind, content)
            backend.erase(kind, page, kept)
            return page.view(np.uint8)
        case "read_state", slot:
            return backend.read_state(slot).view(np.uint8)
        case "write_state", slot, content:
            backend.write_state(slot, content.copy().view(np.float32))
        case _:
            raise TreadleError(f"a rank cannot {call[0]}; install one version on all hosts")
    return None


def follow_torchrun(model: ModelSource | None, options: LoadOptions) -> NoReturn:
    """Become a worker of rank 0, which runs the program, and end with it."""
    rank = torchrun.rank()
    try:
        description, device = ModelDescription(model, options), own_device(options)
    except Exception as error:
        torchrun.post(f"device {rank}", _error_text(error))  # or rank 0 would wait for it
        raise
    torchrun.post(f"device {rank}", device)
    _serve(Rendezvous(*torchrun.wait_for("rendezvous")), rank, lambda: description)


def _serve(rendezvous: Rendezvous, rank: int, describe: Callable[[], ModelDescription]) -> NoReturn:
    """A worker's life: register with the leader, load, and execute calls until it says to close."""
    channel = Channel(socket.create_connection((rendezvous.host, rendezvous.port)))
    channel.send(rendezvous.secret, rank)
    threading.Thread(target=_heartbeat, args=[channel, threading.get_ident()], daemon=True).start()
    try:
        backend = _load(channel, rank, describe())
        while (call := channel.receive()) != ["close"]:
            result = execute(backend, call)
            if call[0] not in _UNANSWERED:
                channel.send("result", result)
        os._exit(0)  # at once: libraries would wait for ranks that have gone
    except BaseException as error:
        with suppress(OSError):
            channel.send("error", _error_text(error))
        if sys.stderr:
            print(f"treadle: rank {rank} stops: {_error_text(error)}", file=sys.stderr, flush=True)
        os._exit(1)


def _heartbeat(channel: Channel, thread: int) -> None:
    """Tell the leader, for as long as there is one, how long the working thread has been stalled.

    Then end the process, since that thread may be waiting in an all-gather for ever.
    """
    stalls = StallDetector()
    with suppress(OSError):
        while True:
            channel.send("heartbeat", stalls.poll(thread))
            time.sleep(timeout_seconds() / HEARTBEATS_PER_TIMEOUT)
    os._exit(1)


def _error_text(error: BaseException) -> str:
    return str(error) if isinstance(error, TreadleError) else repr(error)


def _load(channel: Channel, rank: int, model: ModelDescription) -> Backend:
    """The worker's side of `ParallelBackend._load`."""
    (leaders_settings, leaders_files), placement, gpus, device, resources, spec = channel.receive()
    device, spec = Device(*device), CommunicatorSpec(*spec)
    settings, files = fingerprints(model)
    if settings != leaders_settings:
        raise TreadleError(f"it {ANOTHER_MODEL}")
    # Only a separate copy of the weights needs hashing.
    digest = None if files == leaders_files else model.identity.digest(device.threads)
    graph = Parts(model.model).sharding(placement, gpus).graph(rank)
    # All that may fail or take long comes first, so that no rank is left waiting in `connect`.
    device.backend.free_memory(device.gpu)
    if spec.kind != "memory":
        torchrun.distributed()
    channel.send("result", digest)
    channel.receive()  # all ranks are ready to connect
    backend = load_shard(device, graph, Resources(**resources), connect(spec, rank, device, graph))
    model.sources.check()
    channel.send("result", None)
    return backend


def main() -> None:
    """Run a worker that `WorkerPool.spawn` has started."""
    address_space.limit_arenas()
    sys.stderr = None  # errors go to the leader, which has the only progress bar
    rendezvous, rank, model, options = json.load(sys.stdin)
    _serve(Rendezvous(*rendezvous), rank, lambda: ModelDescription(model, LoadOptions(**options)))


if __name__ == "__main__":
    main()
