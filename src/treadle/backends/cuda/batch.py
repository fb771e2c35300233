"""A step's batch, in one piece of GPU memory whose address never changes."""

from collections.abc import Sequence
from itertools import accumulate, chain, cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.backends.base import Resources
from treadle.backends.batch import ChunkRows, FlatBatch, ScheduledChunk
from treadle.backends.cuda.attention_tasks import AttentionPlanner
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.kv_cache import BLANK_STATE
from treadle.backends.packing import round_up
from treadle.graph.ops import Attention, Rope

_FOR_EACH_ROW = (
    "tokens",
    "positions",
    "slots",
    "visible_ends",
    "adapters",
    "row_chunks",
    "snapshots",
)


class Counts(NamedTuple):
    """How much of a step is not padding."""

    rows: int
    outputs: int
    chunks: int


class _StagingBuffer:
    """Pinned memory from which one step's batch goes to the GPU."""

    def __init__(self, device: CudaDevice, cells: int) -> None:
        self._pinned, self._copied = device.pinned(cells, dtype=torch.int32), device.event()
        self._cells = self._pinned.numpy()

    def send(self, arrays: dict[int, Any], memory: torch.Tensor) -> None:
        """Queue a copy that puts each array at its start. The starts rise."""
        self._copied.synchronize()
        for start, array in arrays.items():
            end = start + len(array)
            self._cells[start:end] = array
        memory[:end].copy_(self._pinned[:end], non_blocking=True)
        self._copied.record()


class DeviceBatch:
    """The current step's batch as kernels read it, so that a replayed CUDA graph sees each new one.

    `arrays` has views by name: the fields of `FlatBatch`, the `counts`, and attention's arrays.
    The rows that pad a batch to its shape belong to an empty chunk, and their activations may be
    anything. A copy of the batch precedes each step, so no kernel overlaps the step before.
    """

    def __init__(
        self,
        resources: Resources,
        device: CudaDevice,
        attention: AttentionPlanner,
        input_width: int,
    ) -> None:
        rows, outputs = resources.rows, resources.outputs
        self._device, self._resources, self.attention = device, resources, attention
        sizes = dict.fromkeys(_FOR_EACH_ROW, rows) | {
            "causal_ends": rows,
            "chunk_rows": (outputs + 1) * len(ChunkRows._fields),
            "output_rows": outputs,
            "counts": len(Counts._fields),
            **attention.sizes,
        }
        # Triton compiles a kernel anew for a pointer that is not aligned.
        *starts, cells = accumulate((round_up(size, 4) for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self._memory = device.zeros(cells, dtype=torch.int32)
        self.arrays = {name: self._memory[start:] for name, start in self._starts.items()}
        self.input_rows = device.zeros(rows, input_width)  # for `ops.InputRows`
        self._rows_given = 0  # those past it are zero
        self._has_causal_layers = False
        # For each RoPE with axes, its cos/sin cache, in which each row has a place past the length.
        self.cos_sin_caches: dict[Rope, torch.Tensor] = {}
        self.sampled = device.zeros(outputs, dtype=torch.int32)
        self.chunks: Sequence[ScheduledChunk] = ()
        self.shape, self.counts = StepShape(0, 0, is_decode=False), Counts(0, 0, 0)
        # One step may still be waiting for its copy while the next is written.
        self._staging = cycle([_StagingBuffer(device, cells) for _ in range(2)])

    def ends_for(self, layer: Attention) -> torch.Tensor:
        """Each row's visible end in this layer."""
        self._has_causal_layers |= layer.is_causal
        return self.arrays["causal_ends" if layer.is_causal else "visible_ends"]

    def upload(self, chunks: Sequence[ScheduledChunk], shape: StepShape) -> None:
        """Queue the copy of a batch to the GPU, padded to a shape."""
        self.chunks, self.shape, flat = chunks, shape, FlatBatch.of(chunks)
        self.counts = Counts(len(flat.tokens), len(flat.output_rows), len(chunks))
        if self.cos_sin_caches:
            self._upload_angles(flat)
        arrays = self._padded(flat, shape)
        slots = arrays["slots"] if self._has_causal_layers else ()
        arrays["causal_ends"] = [slot + 1 for slot in slots]
        arrays |= self.attention.arrays(chunks, shape)
        placed = {start: arrays[name] for name, start in self._starts.items()}
        next(self._staging).send(placed, self._memory)
        if self.input_rows.numel():
            self._upload_input_rows(flat)

    def _padded(self, flat: FlatBatch, shape: StepShape) -> dict[str, Any]:
        rows, outputs, chunks = self.counts
        fillers = {"visible_ends": 1, "row_chunks": chunks}
        empty = ChunkRows(0, 0, BLANK_STATE, self._resources.states)
        return {
            name: getattr(flat, name) + [fillers.get(name, 0)] * (shape.rows - rows)
            for name in _FOR_EACH_ROW
        } | {
            "chunk_rows": [*chain(*flat.chunk_rows), *empty * (shape.chunks + 1 - chunks)],
            "output_rows": flat.output_rows + [0] * (shape.outputs - outputs),
            "counts": self.counts,
        }

    def _upload_angles(self, flat: FlatBatch) -> None:
        """Give rows with M-RoPE offsets angles of their own, and point their positions there."""
        for chunk, (first, end, *_) in zip(self.chunks, flat.chunk_rows, strict=True):
            if chunk.rope_offsets is not None:
                positions = np.array(flat.positions[first:end])
                places = range(self._resources.length + first, self._resources.length + end)
                for rope, table in self.cos_sin_caches.items():
                    angles = rope.cos_sin(positions, chunk.rope_offsets)
                    table[places.start : places.stop] = self._device.upload(angles)
                flat.positions[first:end] = places

    def _upload_input_rows(self, flat: FlatBatch) -> None:
        if self._rows_given:
            self.input_rows[: self._rows_given].zero_()
            self._rows_given = 0
        for chunk, (first, end, *_) in zip(self.chunks, flat.chunk_rows, strict=True):
            if chunk.input_rows is not None:
                self.input_rows[first:end] = self._device.upload(chunk.input_rows)
                self._rows_given = end
