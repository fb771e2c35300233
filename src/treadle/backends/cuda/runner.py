"""Running steps, and the step ahead."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.base import UNUSED_SPEC, Outcome, Resources, SampleSpec
from treadle.backends.batch import ScheduledChunk, sampled_by
from treadle.backends.communicator import Communicator
from treadle.backends.cuda import packing
from treadle.backends.cuda.buckets import StepShape, shape_of
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels.common import HALF_UNIT
from treadle.backends.cuda.kv_cache import layer_halves
from treadle.backends.cuda.launched_step import LaunchedStep
from treadle.backends.cuda.launcher import Launcher, Stage
from treadle.backends.cuda.program import CudaProgram
from treadle.backends.cuda.warmup import warm_up
from treadle.backends.draft_head import head_resources
from treadle.backends.kv_cache import page_layout, state_layout
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.weights.stored import whole_of


def packed_matrices(*graphs: Op) -> list[packing.CudaMatrix]:
    """The matrices that take memory."""
    return list(
        dict.fromkeys(_whole(packing.CudaMatrix.of(op)) for op in ops.matrix_users(*graphs))
    )


def _whole(matrix: packing.CudaMatrix) -> packing.CudaMatrix:
    return replace(matrix, stored=whole_of(matrix.stored))


class CudaRunner:
    """The model runner: it owns the weights, the KV cache and the states, and runs steps."""

    def __init__(
        self,
        graph: Op,
        device: CudaDevice,
        resources: Resources,
        communicator: Communicator | None = None,
        heads: Sequence[Op] = (),
    ) -> None:
        """`graph`, and a draft head's `heads`, have been through the passes."""
        weights = {matrix: matrix.allocate(device) for matrix in packed_matrices(graph, *heads)}
        packing.load(list(weights.items()), device, resources.threads)
        used = map(packing.CudaMatrix.of, ops.matrix_users(graph, *heads))
        weights = {matrix: weights[_whole(matrix)] for matrix in used}
        # A spare page and a spare state take the writes of the warm-up.
        shapes = zip(resources.pages, page_layout(graph, layer_halves)[1], strict=True)
        self.caches = [
            torch.empty(pages + 1, halves, dtype=torch.half, device=device.place)
            for pages, halves in shapes
        ]
        self.states = device.zeros(resources.states + 1, state_layout(graph)[1])
        memory, few = (weights, self.caches, self.states), head_resources(resources)
        model = CudaProgram(graph, device, resources, *memory, communicator)
        programs = [CudaProgram(head, device, few, *memory, model=model) for head in heads]
        # All-gathers take memory, and graphs run one at a time.
        pool = device.graph_pool() if resources.graphs and resources.flash else None
        self._model, *self._heads = (
            Launcher(program, device, pool, bool(communicator)) for program in (model, *programs)
        )
        self._device, self._vocabulary = device, _vocabulary(graph, *heads)
        self._ahead: LaunchedStep | None = None

    def warmup(self) -> None:
        self.drop_step_ahead()
        with self._device.selected():
            warm_up(self._device, self._model, self._heads, self._vocabulary)

    def rehearse(self, batch: Sequence[ScheduledChunk], samples: bool) -> None:
        """In a dry run, go through the launches that a batch would take."""
        for stage in self._model.stages(shape_of(batch, self._model.program.resources), samples):
            self._model.rehearse(stage)

    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        """Run a step, and give its logits."""
        shape = shape_of(batch, self._model.program.resources)
        if not self._model.is_ready(Stage(shape, forward=True, sampling=True)):
            return self._step(self._model, batch)
        self.sample(batch, [])  # which spares capturing a second CUDA graph
        return _result(self._model.program)

    def step_head(self, graph: int, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        return self._step(self._heads[graph], batch)

    def last_columns(self, outputs: int, count: int) -> NDArray[np.float32]:
        columns: NDArray[np.float32] = self._model.program.result[:outputs, -count:].cpu().numpy()
        return columns

    def sample(
        self,
        batch: Sequence[ScheduledChunk],
        specs: Sequence[SampleSpec | None],
        following: Sequence[ScheduledChunk] = (),
    ) -> list[Outcome]:
        """Run a step, and give each output's token, or its logits if it has no spec.

        The forward pass of the `following` step is launched before they are read. If that step, or
        some of its chunks, are then asked for, only their sampling is left to do.
        """
        model, sampler = self._model, self._model.program.sampler
        assert sampler
        with self._device.selected():
            rows, self._ahead = self._ahead.rows_of(batch) if self._ahead else [], None
            if rows:
                placed = dict(zip(rows, specs, strict=True))
                specs = [placed.get(row, UNUSED_SPEC) for row in range(max(rows) + 1)]
                stages = model.stages(model.program.batch.shape)[1:]
            else:
                rows, stages = list(range(len(specs))), model.stages(self._upload(model, batch))
            sampler.upload(specs, model.program.batch.shape.outputs)
            for stage in stages:
                model.run(stage)
            sampler.send_back()
            # A row whose logits go to the host has no token on the GPU.
            if following := _redirected(following, rows) if all(specs) else ():
                self._forward(model, following)
            sampled = sampler.collect()
        self._ahead = LaunchedStep(following, sampler.tokens()) if following else None
        return [sampled[row] for row in rows]

    @property
    def is_ahead(self) -> bool:
        return self._ahead is not None

    def drop_step_ahead(self, on_page: tuple[int, int] | None = None) -> None:
        """Call this on writing to the KV cache or a state; if to one page, name it by kind."""
        if self._ahead and (not on_page or self._ahead.ends_in(*on_page)):
            self._ahead = None

    def _upload(self, launcher: Launcher, batch: Sequence[ScheduledChunk]) -> StepShape:
        """Queue the copy of a batch, and give its shape."""
        self._ahead, shape = None, shape_of(batch, launcher.program.resources)
        launcher.program.batch.upload(batch, shape)
        return shape

    def _forward(self, launcher: Launcher, batch: Sequence[ScheduledChunk]) -> None:
        launcher.run(*launcher.stages(self._upload(launcher, batch), samples=False))

    def _step(self, launcher: Launcher, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        with self._device.selected():
            self._forward(launcher, batch)
        return _result(launcher.program)


def _result(program: CudaProgram) -> NDArray[np.float32]:
    result: NDArray[Any] = program.result[: program.batch.counts.outputs].cpu().numpy()
    return result.astype("f4") * HALF_UNIT.value if result.dtype == np.float16 else result


def _redirected(following: Sequence[ScheduledChunk], rows: list[int]) -> Sequence[ScheduledChunk]:
    """The chunks of a step ahead, given the row in which each output before it is sampled."""
    if rows == list(range(len(rows))):
        return following
    sources = (rows[sampled_by(chunk.tokens[0])] for chunk in following)
    pairs = zip(following, sources, strict=True)
    return [chunk._replace(tokens=[sampled_by(row)]) for chunk, row in pairs]


def _vocabulary(*graphs: Op) -> int:
    """How many token ids, from 0 on, all embeddings have."""
    embeddings = [op for op in ops.matrix_users(*graphs) if isinstance(op, ops.Embed)]
    return min((op.table.shape[0] for op in embeddings if op.by == "tokens"), default=1)
