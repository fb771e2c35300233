"""Running steps: by direct launches for prefill, and as replayed CUDA graphs for decode."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from triton import next_power_of_2

from treadle.backends.base import UNUSED_SPEC, Resources, SampleSpec
from treadle.backends.batch import ScheduledChunk
from treadle.backends.communicator import Communicator
from treadle.backends.cuda import packing
from treadle.backends.cuda.batch import LAST_SAMPLED, StagingBuffer, StepShape
from treadle.backends.cuda.device import CudaDevice, Launches
from treadle.backends.cuda.kernels.common import HALF_UNIT
from treadle.backends.cuda.kv_cache import layer_halves
from treadle.backends.cuda.lowering import Launch
from treadle.backends.cuda.program import CudaProgram
from treadle.backends.draft_head import head_resources
from treadle.backends.kv_cache import BLANK_STATE, PAGE, page_layout, state_layout
from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.weights.stored import whole_of

_MOST_DRAFT_ROWS, _MOST_GRAPHS = 16, 64
_CALM_STEPS = 4  # after drafts, before running ahead; more drafts would waste that step
_LONG_STEP = 512  # rows of prefill


class _StepAhead(NamedTuple):
    """A step that was launched before anyone asked for it."""

    request: list[Any]
    staging: StagingBuffer


def packed_matrices(*graphs: Op) -> list[packing.CudaMatrix]:
    """The matrices that take memory."""
    return list(
        dict.fromkeys(_whole(packing.CudaMatrix.of(op)) for op in ops.matrix_users(*graphs))
    )


def _whole(matrix: packing.CudaMatrix) -> packing.CudaMatrix:
    return replace(matrix, stored=whole_of(matrix.stored))


class CudaRunner:
    """The model runner: it owns the weights, the KV cache and the states, and launches steps.

    A decode batch is padded to a power of two, so that few CUDA graphs serve all batch sizes.
    """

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
        # A spare page and a spare state take the writes of the chunks that pad a batch.
        shapes = zip(resources.pages, page_layout(graph, layer_halves)[1], strict=True)
        self._caches = [
            torch.empty(pages + 1, halves, dtype=torch.half, device=device.place)
            for pages, halves in shapes
        ]
        self.states = device.zeros(resources.states + 1, state_layout(graph)[1])
        spare_pages = [[pages] for pages in resources.pages]
        self._padding_chunk = ScheduledChunk([0], 0, spare_pages, 1, BLANK_STATE, resources.states)
        memory, few = (weights, self._caches, self.states), head_resources(resources)
        self._program = CudaProgram(graph, device, resources, *memory, communicator)
        self._heads = [
            CudaProgram(head, device, few, *memory, model=self._program) for head in heads
        ]
        self._captures = resources.graphs and resources.flash and device.is_gpu
        self._graphs: dict[tuple[CudaProgram, StepShape, tuple[int, ...]], list[Launches]] = {}
        self._pool = device.graph_pool()  # all-gathers take memory, and graphs run one at a time
        self._device, self._resources, self._has_peers = device, resources, bool(communicator)
        # A step ahead would have nowhere to write a recurrent state, and other ranks no tokens.
        # It would also overwrite the features that a draft head reads.
        self._runs_ahead = resources.graphs and not (self.states.numel() or communicator or heads)
        self._ahead: _StepAhead | None = None
        self._since_drafts = _CALM_STEPS

    @property
    def caches(self) -> list[torch.Tensor]:
        """The KV cache of each kind. Any step ahead is dropped, as the caller may change it."""
        self._ahead = None
        return self._caches

    def step(self, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        """Run a step, and give its logits."""
        return self._step(self._program, batch)

    def step_head(self, graph: int, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        return self._step(self._heads[graph], batch)

    def last_columns(self, outputs: int, count: int) -> NDArray[np.float32]:
        columns: NDArray[np.float32] = self._program.result[:outputs, -count:].cpu().numpy()
        return columns

    def _step(self, program: CudaProgram, batch: Sequence[ScheduledChunk]) -> NDArray[np.float32]:
        outputs = sum(chunk.outputs for chunk in batch)
        self._launch(batch, [UNUSED_SPEC] * outputs, program).collect(0)
        result: NDArray[Any] = program.result[:outputs].cpu().numpy()
        return result.astype("f4") * HALF_UNIT.value if result.dtype == np.float16 else result

    def sample(self, batch: Sequence[ScheduledChunk], specs: Sequence[SampleSpec]) -> list[int]:
        """Run a step, and give its sampled tokens.

        If decode may go on, its next step is launched before this one's tokens are read. When that
        guess is wrong, the step ahead has only written past the end of its sequences.
        """
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.request == _request(batch, specs):
            staging = ahead.staging
        else:
            staging = self._launch(batch, specs, self._program)
        goes_on = _is_decode(batch) and all(spec.next_uniform is not None for spec in specs)
        self._since_drafts = 0 if len(specs) > len(batch) else self._since_drafts + 1
        is_calm = self._since_drafts >= _CALM_STEPS
        if not (self._runs_ahead and goes_on and is_calm and all(map(self._has_room, batch))):
            return staging.collect(len(specs))

        next_specs = [spec._replace(uniform=spec.next_uniform or 0.0) for spec in specs]
        next_staging = self._launch(
            [_after(chunk, LAST_SAMPLED) for chunk in batch], next_specs, self._program
        )
        tokens = staging.collect(len(specs))
        self._ahead = _StepAhead(_request(map(_after, batch, tokens), next_specs), next_staging)
        return tokens

    def _has_room(self, chunk: ScheduledChunk) -> bool:
        """Whether the next token would be in the same page, and within the cos/sin cache."""
        return (chunk.start + 1) % PAGE > 0 and _positions(chunk)[0] + 1 < self._resources.length

    def _launch(
        self, batch: Sequence[ScheduledChunk], specs: Sequence[SampleSpec], program: CudaProgram
    ) -> StagingBuffer:
        self._ahead, is_decode = None, _is_decode(batch)
        padded = min(next_power_of_2(len(batch)), program.resources.outputs)
        program.batch.padding = padding = padded - len(batch) if is_decode else 0
        batch = [*batch] + [self._padding_chunk] * padding
        with self._device.selected():
            shape, staging = program.batch.upload(batch, [*specs] + [UNUSED_SPEC] * padding)
            # NCCL wants all ranks to capture and replay alike, and their shapes may differ.
            lengths = sorted(len(chunk.tokens) for chunk in batch) if self._has_peers else ()
            if (key := (program, shape, tuple(lengths))) in self._graphs:
                for run in self._graphs[key]:
                    run()
            else:
                self._run(program.launches, shape)
                verifies_drafts = shape.rows == shape.outputs <= _MOST_DRAFT_ROWS
                recurs = is_decode or (verifies_drafts and len(self._graphs) < _MOST_GRAPHS)
                if recurs and self._captures:  # after a run, so that nothing is left to autotune
                    self._graphs[key] = self._capture(program, shape)
            staging.send_back(program.batch.sampled)
        return staging

    def _capture(self, program: CudaProgram, shape: StepShape) -> list[Launches]:
        """A CUDA graph for each stretch of launches between all-gathers through the host."""
        runs: list[Launches] = []
        for waits, launches in groupby(program.launches, program.uncapturable.__contains__):
            run = partial(self._run, list(launches), shape)
            runs.append(run if waits else self._device.capture(run, self._pool).replay)
        return runs

    def _run(self, launches: Sequence[Launch], shape: StepShape) -> None:
        # Among ranks, one wait for a whole long step would look like a hang.
        keeps_pace = self._has_peers and shape.rows - shape.outputs >= _LONG_STEP
        for launch in launches:
            launch(shape)
            if keeps_pace:
                self._device.wait()


def _is_decode(batch: Sequence[ScheduledChunk]) -> bool:
    return all(len(chunk.tokens) == chunk.outputs == 1 for chunk in batch)


def _positions(chunk: ScheduledChunk) -> Sequence[int]:
    slots = range(chunk.start, chunk.start + len(chunk.tokens))
    return slots if chunk.rope_positions is None else chunk.rope_positions


def _after(chunk: ScheduledChunk, token: int) -> ScheduledChunk:
    """The decode step that is expected to follow this one: one slot and one position further."""
    following = ScheduledChunk([token], chunk.start + 1, chunk.pages, 1, adapter=chunk.adapter)
    return following._replace(rope_positions=[_positions(chunk)[0] + 1])


def _request(batch: Iterable[ScheduledChunk], specs: Sequence[SampleSpec]) -> list[Any]:
    """A copy of all that a step ahead must share with the step that is then asked for."""
    request: list[Any] = [spec._replace(next_uniform=None) for spec in specs]
    for chunk in batch:
        # A page that the window has passed changes nothing, but is rare enough to count.
        request += list(chunk.tokens), list(_positions(chunk)), list(map(list, chunk.pages))
        request += chunk.start, chunk.outputs, chunk.adapter, chunk.input_rows is None
    return request
