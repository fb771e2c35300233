"""Several ranks as one back end. Rank 0 is in this process."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend, Resources, ScheduledChunk
from treadle.backends.base import Outcomes, SampleSpec
from treadle.errors import TreadleError
from treadle.graph.ops import Op
from treadle.graph.passes import map_matrices
from treadle.load import torchrun
from treadle.load.description import ModelDescription
from treadle.load.placement import DeviceMap
from treadle.parallel.communicators import CommunicatorSpec, choose_communicator, connect
from treadle.parallel.worker import ANOTHER_MODEL, execute, fingerprints, load_shard
from treadle.parallel.worker_pool import WorkerPool
from treadle.weights import Matrix, StoredMatrix

_SHARED_MEMORY = "/dev/shm"
_WARMUP_TIMEOUTS = 15  # all ranks may wait for the compiler at once


class ParallelBackend(Backend):
    """The back end that the engine sees when a model is on several devices.

    It runs rank 0's shard, and repeats each call to the workers. All ranks number their pages and
    states alike. The content of one is the bytes of each rank's part, in the order of the ranks.
    """

    def __init__(
        self, model: ModelDescription, device_map: DeviceMap, resources: Resources
    ) -> None:
        super().__init__(model.graph, resources)
        self._footprints = [share.footprint for share in device_map.shares]
        self._pool, self._until_closed = WorkerPool(len(device_map.shares)), ExitStack()
        try:
            with ExitStack() as until_loaded:
                self._load(model, device_map, self._start_workers(model, device_map, until_loaded))
        except BaseException:
            self.close()
            raise

    def _start_workers(
        self, model: ModelDescription, device_map: DeviceMap, until_loaded: ExitStack
    ) -> CommunicatorSpec:
        devices = [share.device for share in device_map.shares]
        is_local = not torchrun.is_in_use(model.options)
        kind = choose_communicator(devices, bool(model.options.tensor_parallel), is_local)
        if not is_local:
            self._pool.adopt_torchrun()
            return CommunicatorSpec(kind, len(devices), None)
        if not model.path:
            raise TreadleError(
                "other processes cannot open this model; name a file, or use one device"
            )
        self._pool.spawn(model.path, model.options)
        parent = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
        folder = TemporaryDirectory(prefix="treadle-", dir=parent, ignore_cleanup_errors=True)
        # Under NCCL, torch goes on polling its store in the folder.
        lifetime = self._until_closed if kind == "nccl" else until_loaded
        return CommunicatorSpec(kind, len(devices), lifetime.enter_context(folder))

    def _load(self, model: ModelDescription, device_map: DeviceMap, spec: CommunicatorSpec) -> None:
        """Check that all ranks have the same model, connect them, and load each one's shard."""
        pool, (own, *others) = self._pool, device_map.shares
        expected, resources = fingerprints(model), asdict(self.resources)
        gpus = [share.device.backend.is_gpu for share in device_map.shares]
        for rank, share in enumerate(others, 1):
            pool.send(rank, expected, device_map.placement, gpus, share.device, resources, spec)
        if spec.kind != "memory":
            torchrun.distributed()  # the import may take longer than the others would wait
        for rank, digest in enumerate(pool.results(), 1):  # None if it has the very same files
            if digest and digest != model.identity.digest(own.device.threads):
                raise TreadleError(f"rank {rank} {ANOTHER_MODEL}")
        pool.broadcast("connect")
        communicator = pool.wait_for_connection(lambda: connect(spec, 0, own.device, own.graph))
        pool.on_stop = communicator.abort
        self._until_closed.callback(communicator.close)
        graph = _checked_reads(own.graph, pool.check)
        self._shard = load_shard(own.device, graph, self.resources, communicator)
        self._until_closed.callback(self._shard.close)
        self.has_sampler = self._shard.has_sampler
        pool.results()

    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        with self._pool.collective():
            self._pool.broadcast("step", batch)
            return self._shard.step(batch)

    def sample(
        self, batch: Sequence[ScheduledChunk], specs: Sequence[SampleSpec | None]
    ) -> Outcomes:
        with self._pool.collective():
            self._pool.broadcast("step", batch)  # only rank 0 gets the logits
            return self._shard.sample(batch, specs)

    def warmup(self) -> None:
        self._call_each([["warmup"]] * len(self._footprints), _WARMUP_TIMEOUTS)

    def copy_page(self, kind: int, source: int, target: int) -> None:
        self._pool.broadcast("copy_page", kind, source, target)
        self._shard.copy_page(kind, source, target)

    def read_pages(self, kind: int, pages: Sequence[int]) -> NDArray[Any]:
        return self._gather("read_pages", kind, pages)

    def write_pages(self, kind: int, pages: Sequence[int], content: NDArray[Any]) -> None:
        self._scatter(content, self._page_bytes(kind), "write_pages", kind, pages)

    def random_page(self, kind: int, rng: np.random.Generator) -> NDArray[Any]:
        return self._gather("random_page", kind, int(rng.integers(2**32)))

    def erase(self, kind: int, page: NDArray[Any], kept: int) -> None:
        page[:] = np.hstack(self._scatter(page, self._page_bytes(kind), "erase", kind, kept))

    def read_state(self, slot: int) -> NDArray[np.float32]:
        return self._gather("read_state", slot).view(np.float32)

    def write_state(self, slot: int, content: NDArray[np.float32]) -> None:
        sizes = [footprint.state for footprint in self._footprints]
        self._scatter(content.view(np.uint8), sizes, "write_state", slot)

    @property
    def is_intact(self) -> bool:
        return not self._pool.failure

    def close(self) -> None:
        self._pool.close()
        self._until_closed.close()
        vars(self).pop("_shard", None)  # a failed load may have none

    def _page_bytes(self, kind: int) -> list[int]:
        return [footprint.pages[kind] for footprint in self._footprints]

    def _gather(self, *call: Any) -> NDArray[np.uint8]:
        """Make one call on all ranks, and set their results side by side."""
        return np.hstack(self._call_each([call] * len(self._footprints)))

    def _scatter(self, content: NDArray[np.uint8], sizes: list[int], *call: Any) -> list[Any]:
        """Make one call on all ranks, each with its own columns of `content` as a last argument."""
        return self._call_each([(*call, own) for own in np.hsplit(content, np.cumsum(sizes)[:-1])])

    def _call_each(self, calls: Sequence[Sequence[Any]], timeouts: int = 1) -> list[Any]:
        with self._pool.collective(timeouts):
            for rank, call in enumerate(calls[1:], 1):
                self._pool.send(rank, *call)
            return [execute(self._shard, calls[0]), *self._pool.results()]


def _checked_reads(graph: Op, check: Callable[[], None]) -> Op:
    """The graph, with `check` called before each read of its weights.

    Loading may take minutes, and is to stop as soon as another rank has failed.
    """

    def checked(matrix: StoredMatrix) -> StoredMatrix:
        def read(start: int, stop: int) -> Matrix:
            check()
            return matrix.read(start, stop)

        return replace(matrix, read=read)

    return map_matrices(graph, checked)
