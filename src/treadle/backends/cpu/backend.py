"""The CPU back end."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Backend, Footprint, Resources, Segment, state_layout
from treadle.backends.buffers import buffer_floats
from treadle.backends.cpu import packing
from treadle.backends.cpu.batch import Batch
from treadle.backends.cpu.isa import Isa, chosen_isa, host_machine, host_processor
from treadle.backends.cpu.layouts import SHORT_LIMIT, head_layout
from treadle.backends.cpu.memory import allocate
from treadle.backends.cpu.program import Program, layer_words, packed_matrix
from treadle.backends.cpu.team import Team
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.passes import optimize

# Python sees Ctrl-C only between calls, so a large batch takes its steps in several.
_ROW_STEPS_PER_CALL = 4096


class CpuBackend(Backend):
    page_format = "cpu-1"

    def __init__(self, logits: Op, resources: Resources) -> None:
        super().__init__(logits, resources)
        graph, isa = optimize(logits), chosen_isa()
        matrices = _matrices(graph, isa)
        edges = list(accumulate(matrix.words for matrix in matrices))
        memory = np.split(allocate(edges[-1], np.uint32, huge=True), edges[:-1])
        weights = dict(zip(matrices, memory, strict=True))
        self._layers = ops.attention_layers(graph)
        self.cache = allocate((resources.pages, _page_words(graph)), np.int32, huge=True)
        self.states = allocate((resources.states, state_layout(graph)[1]), np.float32, huge=True)
        self._batch = Batch(resources)
        self._program = program = Program(graph, isa, self._batch, weights, self.cache, self.states)
        self._logits, self._steps = program.result, len(program.steps)
        self._team = Team(program.steps, isa, resources.threads, program.scratch_words)
        try:
            packing.load(list(weights.items()), isa, resources.threads)
        except BaseException:
            self.close()
            raise

    @staticmethod
    def footprint(logits: Op, rows: int, outputs: int) -> Footprint:
        graph = optimize(logits)
        weights = sum(matrix.words for matrix in _matrices(graph, chosen_isa()))
        # Half as much again for what lives only within an op.
        working = 6 * buffer_floats(graph, rows, outputs)
        return Footprint(4 * weights, 4 * _page_words(graph), 4 * state_layout(graph)[1], working)

    @staticmethod
    def facts() -> dict[str, Any]:
        return {"processor": f"{host_machine()} {host_processor()}", "kernels": chosen_isa().name}

    def step(self, batch: Sequence[Segment]) -> NDArray[np.float32]:
        self._batch.describe(batch)
        stride = max(1, _ROW_STEPS_PER_CALL // self._batch.every_token.rows.item())
        for first in range(0, self._steps, stride):
            self._team.run(first, min(first + stride, self._steps))
        return self._logits[: self._batch.outputs.rows.item()]

    def random_page(self, rng: np.random.Generator) -> NDArray[np.int32]:
        layers = [np.zeros(0, np.int32)]
        for layer in self._layers:
            layout = head_layout(layer.head_size)
            limit = int(SHORT_LIMIT / layout.size**0.5)
            heads = rng.integers(-limit, limit, (layer.kv_heads, 2 * layout.words), np.int16)
            heads.view(np.float32)[:, layout.key_scales_at : layout.values_at] = 1 / limit
            layers.append(heads.view(np.int32))
        return np.concatenate(layers, axis=None)

    def close(self) -> None:
        self._team.close()


def _matrices(graph: Op, isa: Isa) -> list[packing.PackedMatrix]:
    return list(dict.fromkeys(packed_matrix(op, isa) for op in ops.matrix_users(graph)))


def _page_words(graph: Op) -> int:
    return sum(map(layer_words, ops.attention_layers(graph)))
