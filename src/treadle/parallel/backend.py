"""Several ranks as one back end. The first is in this process."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends import Backend, Resources, ScheduledChunk
from treadle.backends.sampler import SampleSpec
from treadle.errors import TreadleError
from treadle.graph.ops import Op
from treadle.graph.passes import map_matrices
from treadle.load import torchrun
from treadle.load.description import ModelDescription
from treadle.load.placement import Layout
from treadle.parallel import worker
from treadle.parallel.communicators import Rendezvous, join, link_for
from treadle.parallel.worker import Rank
from treadle.parallel.worker_pool import WorkerPool, invite_workers, start_workers
from treadle.weights import Matrix, StoredMatrix

_SHARED_MEMORY = "/dev/shm"


class ParallelBackend(Backend):
    """A page or a state is each rank's own, one after the other."""

    def __init__(self, model: ModelDescription, layout: Layout, resources: Resources) -> None:
        super().__init__(model.graph, resources)
        self._footprints = [share.footprint for share in layout.shares]
        self._crew, self._held = WorkerPool(len(layout.shares)), ExitStack()
        try:
            with ExitStack() as while_loading:
                self._load(model, layout, self._gather(model, layout, while_loading))
        except BaseException:
            self.close()
            raise

    def _gather(
        self, model: ModelDescription, layout: Layout, while_loading: ExitStack
    ) -> Rendezvous:
        devices = [share.device for share in layout.shares]
        is_local = not torchrun.is_in_use(model.options)
        communicator = link_for(devices, bool(model.options.tensor_parallel), is_local)
        if not is_local:
            invite_workers(self._crew)
            return Rendezvous(communicator, len(devices), None)
        if not model.path:
            raise TreadleError(
                "other processes cannot open this model; name a file, or use one device"
            )
        start_workers(self._crew, model.path, model.options)
        place = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
        folder = TemporaryDirectory(prefix="treadle-", dir=place, ignore_cleanup_errors=True)
        keeper = (
            self._held if communicator == "nccl" else while_loading
        )  # torch goes on polling its store
        return Rendezvous(communicator, len(devices), keeper.enter_context(folder))

    def _load(self, model: ModelDescription, layout: Layout, meeting: Rendezvous) -> None:
        crew, (own, *others) = self._crew, layout.shares
        summary, resources = worker.summary(model), asdict(self.resources)
        for rank, share in enumerate(others, 1):
            crew.tell(rank, summary, layout.placement, share.device, resources, meeting)
        if meeting.communicator != "memory":
            torchrun.distributed()  # the import may take longer than the others would wait
        worker.check_proofs(model, crew.answers(), own.device.threads)
        crew.tell_all("join")
        communicator = crew.meet(lambda: join(meeting, 0, own.device, own.graph))
        crew.on_end = communicator.abort
        self._held.callback(communicator.close)
        self._own = Rank(own.device, _checking(own.graph, crew.check), self.resources, communicator)
        self._held.callback(self._own.backend.close)
        crew.answers()

    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        with self._crew.watching():
            self._announce("step", batch)
            return self._own.backend.step(batch)

    def sample(self, batch: Sequence[ScheduledChunk], samples: Sequence[SampleSpec]) -> list[int]:
        with self._crew.watching():
            self._announce("step", batch)
            return self._own.backend.sample(batch, samples)

    def copy_page(self, kind: int, source: int, target: int) -> None:
        self._announce("copy_page", kind, source, target)
        self._own.backend.copy_page(kind, source, target)

    def read_pages(self, kind: int, pages: Sequence[int]) -> NDArray[Any]:
        return self._ask(self._page_sizes(kind), len(pages), "read_pages", kind, pages)

    def write_pages(self, kind: int, pages: Sequence[int], content: NDArray[Any]) -> None:
        rows = np.atleast_2d(content)
        self._ask(self._page_sizes(kind), 0, "write_pages", kind, pages, len(rows), given=rows)

    def random_page(self, kind: int, rng: np.random.Generator) -> NDArray[Any]:
        seed = int(rng.integers(2**32))
        return self._ask(self._page_sizes(kind), 1, "random_page", kind, seed).ravel()

    def erase(self, kind: int, page: NDArray[Any], kept: int) -> None:
        page[:] = self._ask(self._page_sizes(kind), 1, "erase", kind, kept, given=page[None])

    def read_state(self, slot: int) -> NDArray[np.float32]:
        return self._ask(self._state_sizes(), 1, "read_state", slot).ravel().view(np.float32)

    def write_state(self, slot: int, content: NDArray[np.float32]) -> None:
        self._ask(self._state_sizes(), 0, "write_state", slot, given=content[None].view(np.uint8))

    @property
    def is_intact(self) -> bool:
        return not self._crew.failure

    def close(self) -> None:
        self._crew.close()
        self._held.close()
        vars(self).pop("_own", None)

    def _page_sizes(self, kind: int) -> list[int]:
        return [footprint.pages[kind] for footprint in self._footprints]

    def _state_sizes(self) -> list[int]:
        return [footprint.state for footprint in self._footprints]

    def _announce(self, task: str, *arguments: Any) -> None:
        self._crew.tell_all(task, False, *arguments)

    def _ask(
        self,
        sizes: list[int],
        rows: int,
        task: str,
        *arguments: Any,
        given: NDArray[Any] | None = None,
    ) -> NDArray[np.uint8]:
        """Each rank gets its own columns of the bytes given, and answers with so many rows."""
        given = np.empty((0, sum(sizes)), np.uint8) if given is None else given
        own, *others = (each.tobytes() for each in np.hsplit(given, np.cumsum(sizes)[:-1]))
        with self._crew.watching():
            for rank, data in enumerate(others, 1):
                self._crew.tell(rank, task, True, *arguments, data=data)
            answers = self._own.do(task, arguments, own), *self._crew.answers()
        pairs = zip(answers, sizes, strict=True)
        return np.hstack(
            [np.frombuffer(data, np.uint8).reshape(rows, size) for data, size in pairs]
        )


def _checking(graph: Op, check: Callable[[], None]) -> Op:
    """Loading may take minutes, and is to stop as soon as another rank has failed."""

    def checked(matrix: StoredMatrix) -> StoredMatrix:
        def read(start: int, stop: int) -> Matrix:
            check()
            return matrix.read(start, stop)

        return replace(matrix, read=read)

    return map_matrices(graph, checked)
