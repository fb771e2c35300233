"""What each rank does for the leader, in terms that a message can carry."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Resources, ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.errors import TreadleError
from treadle.graph.ops import Op
from treadle.load.devices import Device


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
