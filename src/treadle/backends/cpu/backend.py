"""The CPU back end."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import DeviceBackend, Footprint, Resources
from treadle.backends.batch import ScheduledChunk
from treadle.backends.buffers import buffer_sorts, op_by_op
from treadle.backends.communicator import Communicator
from treadle.backends.cpu import packing
from treadle.backends.cpu.attention import head_layout, layer_words
from treadle.backends.cpu.bandwidth import read_bandwidth
from treadle.backends.cpu.batch import CpuBatch
from treadle.backends.cpu.isa import Isa, chosen_isa, host_machine, host_processor
from treadle.backends.cpu.layouts import SHORT_LIMIT, HeadLayout
from treadle.backends.cpu.memory import allocate
from treadle.backends.cpu.program import CpuProgram, packed_matrix
from treadle.backends.cpu.thread_pool import Step, ThreadPool
from treadle.backends.draft_head import DRAFT_ROWS, head_resources, head_shares
from treadle.backends.kv_cache import PAGE, kind_of, page_layout, state_layout
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.passes import optimize_all
from treadle.graph.spaces import spaces
from treadle.weights.stored import whole_of

# A batch can be given up only between calls of the thread pool, so a large one takes several.
_ROW_STEPS_PER_CALL = 4096


class _Loaded(NamedTuple):
    """A graph's program, its batch, and where its steps start in the thread pool's table."""

    program: CpuProgram
    batch: CpuBatch
    first_step: int

    @property
    def result(self) -> NDArray[np.float32]:
        """That of its last step."""
        return self.program.result[: self.batch.outputs.rows.item()]


class CpuBackend(DeviceBackend):
    """Runs a model with compiled kernels. Its results are the same to the bit in any batch."""

    page_format = "cpu-1"

    def __init__(
        self,
        logits: Op,
        resources: Resources,
        communicator: Communicator | None = None,
        heads: Sequence[Op] = (),
    ) -> None:
        super().__init__(logits, resources)
        graph, *heads = optimize_all(logits, *heads)
        isa = chosen_isa()
        matrices = _matrices([graph, *heads], isa)
        edges = list(accumulate((matrix.words for matrix in matrices), initial=0))
        memory = np.split(allocate(edges[-1], np.uint32, huge=True), edges[1:])[:-1]
        weights = dict(zip(matrices, memory, strict=True))
        self._layers = ops.attention_layers(graph)
        self._shares, sizes = page_layout(graph, layer_words)
        shapes = zip(resources.pages, sizes, strict=True)
        self.caches = [allocate(shape, np.int32, huge=True) for shape in shapes]
        self.states = allocate((resources.states, state_layout(graph)[1]), np.float32, huge=True)
        steps: list[Step] = []

        def load(graph: Op, resources: Resources, shares: dict[Op, slice]) -> _Loaded:
            batch = CpuBatch(resources)
            used = (packed_matrix(op, isa) for op in ops.matrix_users(graph))
            own = {matrix: weights[_whole(matrix)][: matrix.words] for matrix in used}
            program = CpuProgram(
                graph, isa, batch, own, self.caches, self.states, communicator, shares
            )
            steps.extend(program.steps)
            return _Loaded(program, batch, len(steps) - len(program.steps))

        self._model, few = load(graph, resources, self._shares), head_resources(resources)
        self._drafting = [load(head, few, head_shares(head, self._shares)) for head in heads]
        scratch_words = max(each.program.scratch_words for each in (self._model, *self._drafting))
        self._pool = ThreadPool(steps, isa, resources.threads, scratch_words)
        try:
            packing.load(list(weights.items()), isa, resources.threads)
        except BaseException:
            self.close()
            raise

    @staticmethod
    def footprint(
        logits: Op, rows: int, outputs: int, length: int, heads: Sequence[Op] = ()
    ) -> Footprint:
        graph, *_ = graphs = optimize_all(logits, *heads)
        weights = sum(matrix.words for matrix in _matrices(graphs, chosen_isa()))
        working = _working_bytes(graph, rows, outputs)
        working += sum(_working_bytes(head, DRAFT_ROWS, DRAFT_ROWS) for head in graphs[1:])
        pages = [4 * words for words in page_layout(graph, layer_words)[1]]
        return Footprint(4 * weights, pages, 4 * state_layout(graph)[1], working)

    @staticmethod
    def facts() -> dict[str, Any]:
        return {"processor": f"{host_machine()} {host_processor()}", "kernels": chosen_isa().name}

    @classmethod
    def read_bandwidth(cls, threads: int) -> float:
        return read_bandwidth(threads, min(1 << 30, cls.free_memory() // 2))

    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        return self._run(self._model, batch, self.check_in)

    def step_in_pieces(
        self, batch: Sequence[ScheduledChunk]
    ) -> Generator[None, None, NDArray[np.float32]]:
        yield from self._pieces(self._model, batch)
        return self._model.result

    def step_head(self, graph: int, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        return self._run(self._drafting[graph], batch, lambda: None)

    def last_columns(self, outputs: int, count: int) -> NDArray[np.float32]:
        return self._model.program.result[:outputs, -count:]

    def _run(
        self, loaded: _Loaded, chunks: Sequence[ScheduledChunk], check_in: Callable[[], None]
    ) -> NDArray[np.float32]:
        for _ in self._pieces(loaded, chunks):
            check_in()
        return loaded.result

    def _pieces(self, loaded: _Loaded, chunks: Sequence[ScheduledChunk]) -> Iterator[None]:
        """Run a step, and yield before each call of the thread pool."""
        program, batch, offset = loaded
        batch.describe(chunks)
        stride = max(1, _ROW_STEPS_PER_CALL // batch.every_token.rows.item())
        start = 0
        for end, pause in [*program.pauses, (len(program.steps), lambda: None)]:
            for first in range(start, end, stride):
                yield
                self._pool.run(offset + first, offset + min(first + stride, end))
            pause()
            start = end

    def random_page(self, kind: int, rng: "np.random.Generator") -> NDArray[np.int32]:
        page = np.zeros(self.caches[kind].shape[1], np.int32)
        for layout, heads in self._heads(kind, page):
            limit = int(SHORT_LIMIT / layout.keys.size**0.5)
            heads[:] = rng.integers(-limit, limit, (len(heads), 2 * layout.words), "i2").view("i4")
            heads.view(np.float32)[:, layout.key_scales_at : layout.values_at] = 1 / limit
        return page

    def erase(self, kind: int, page: NDArray[Any], kept: int) -> None:
        for layout, heads in self._heads(kind, page):
            heads[:, : layout.values_at].reshape(len(heads), -1, PAGE)[..., kept:] = 0
            # The low halves of words hold the even tokens, and the high halves the odd ones.
            kept_bits = np.array([(kept + 1) // 2, kept // 2]) * layout.values.bits
            starts = np.arange(0, PAGE // 2 * layout.values.bits, 16)[:, None, None]
            masks = ((1 << np.clip(kept_bits - starts, 0, 16)) - 1).astype(np.uint16)
            halves = heads[:, layout.values_at :].view(np.uint16)
            halves.reshape(len(heads), len(masks), -1, 2)[:] &= masks

    def _heads(self, kind: int, page: NDArray[Any]) -> Iterator[tuple[HeadLayout, NDArray[Any]]]:
        """For each layer with this kind of page, its layout and a row of the page for each head."""
        for layer in self._layers:
            if kind_of(layer) == kind:
                yield (head_layout(layer), page[self._shares[layer]].reshape(layer.kv_heads, -1))

    def close(self) -> None:
        self._pool.close()


def _matrices(graphs: Sequence[Op], isa: Isa) -> list[packing.CpuMatrix]:
    """The matrices that take memory."""
    return list(dict.fromkeys(_whole(packed_matrix(op, isa)) for op in ops.matrix_users(*graphs)))


def _whole(matrix: packing.CpuMatrix) -> packing.CpuMatrix:
    return replace(matrix, stored=whole_of(matrix.stored))


def _working_bytes(graph: Op, rows: int, outputs: int) -> int:
    space = spaces(graph)
    sorts = buffer_sorts(op_by_op(graph), lambda op: (op.width, space[op].rows(rows, outputs)))
    # Half as much again for what lives only within an op.
    return 6 * sum(width * height for width, height in sorts)
