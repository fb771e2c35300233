"""A step's batch, in one piece of GPU memory whose address never changes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.backends.base import Resources, SampleSpec
from treadle.backends.batch import ChunkRows, FlatBatch, PageTables, ScheduledChunk
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels.attention import TASK_CELLS
from treadle.backends.cuda.kernels.sampling import SPEC_CELLS
from treadle.backends.kv_cache import PAGE, pages_for
from treadle.backends.packing import round_up

LAST_SAMPLED = -1  # as a token: the one that this row sampled in the step before
_FOR_EACH_ROW = (
    "tokens",
    "positions",
    "slots",
    "visible_ends",
    "adapters",
    "row_chunks",
    "snapshots",
)


class StepShape(NamedTuple):
    """All that a step's launches depend on. Steps of one shape can replay one CUDA graph."""

    rows: int
    outputs: int
    decode_tasks: int
    prefill_tasks: int
    chunks: int


class AttentionTask(NamedTuple):
    """Consecutive tokens of a scheduled chunk, whose queries one program of attention takes."""

    first_row: int
    tokens: int
    first_slot: int
    page_table: int  # where the sequence's starts


class StagingBuffer:
    """Pinned memory for one step's trip to the GPU and back."""

    def __init__(self, device: CudaDevice, cells: int, outputs: int) -> None:
        self.batch = device.pinned(cells, dtype=torch.int32)
        self._sampled = device.pinned(outputs, dtype=torch.int32)
        self._arrival: Any = torch.cuda.Event() if device.is_gpu else None  # type: ignore[no-untyped-call]

    def send_back(self, sampled: torch.Tensor) -> None:
        self._sampled.copy_(sampled, non_blocking=True)
        if self._arrival:
            self._arrival.record()

    def collect(self, count: int) -> list[int]:
        """Wait for the step to end, and give the tokens that it sampled."""
        if self._arrival:
            self._arrival.synchronize()
        return self._sampled[:count].tolist()


class DeviceBatch:
    """The current step's batch as kernels read it, so that a replayed CUDA graph sees each new one.

    `arrays` has views by name: the fields of `FlatBatch`, the sampling specs, and for each kind of
    page its `PageTables` and attention tasks, under names such as "pages 0".
    """

    def __init__(
        self,
        resources: Resources,
        device: CudaDevice,
        task_tokens: int,
        windows: Mapping[int, int],
        input_width: int,
    ) -> None:
        """`windows` has the sliding window of each kind of page that is in use."""
        rows, outputs = resources.rows, resources.outputs
        self._device, self._task_tokens, self._windows = device, task_tokens, windows
        sizes = dict.fromkeys(_FOR_EACH_ROW, rows) | {
            "chunk_rows": outputs * len(ChunkRows._fields),
            "output_rows": outputs,
            "specs": outputs * SPEC_CELLS.value,
        }
        # The longest tables come last, so that their unused part is not copied.
        for kind, window in sorted(windows.items(), reverse=True):
            tokens = min(resources.length, window + rows + PAGE) if window else resources.length
            sizes |= {
                f"row_pages {kind}": rows,
                f"decode_tasks {kind}": outputs * TASK_CELLS.value,
                f"prefill_tasks {kind}": (rows // task_tokens + outputs) * TASK_CELLS.value,
                f"pages {kind}": outputs * pages_for(tokens),
            }
        # Triton compiles a kernel anew for a pointer that is not aligned.
        *starts, cells = accumulate((round_up(size, 4) for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self._memory = device.zeros(cells, dtype=torch.int32)
        self.arrays = {name: self._memory[start:] for name, start in self._starts.items()}
        self.arrays["specs"] = self.arrays["specs"].view(torch.float32)
        self.input_rows = device.zeros(rows, input_width)  # for `ops.InputRows`
        self.sampled = device.zeros(outputs, dtype=torch.int32)
        self.chunks: Sequence[ScheduledChunk] = ()
        self.padding = 0  # chunks at the end that only fill up a CUDA graph's batch size
        # One step may still be running while the next is uploaded.
        self._staging = cycle([StagingBuffer(device, cells, outputs) for _ in range(2)])

    def upload(
        self, chunks: Sequence[ScheduledChunk], specs: Sequence[SampleSpec]
    ) -> tuple[StepShape, StagingBuffer]:
        """Queue the copy of a batch to the GPU. Its tokens come back through the same buffer."""
        self.chunks, flat = chunks, FlatBatch.of(chunks)
        spec_cells = np.array([spec[: SPEC_CELLS.value] for spec in specs], np.float32)
        spec_cells.view(np.uint32).reshape(-1, SPEC_CELLS.value)[:, -1] = [s.key for s in specs]
        arrays = flat._asdict() | {"specs": spec_cells.view(np.int32)}
        decodes: list[AttentionTask] = []
        prefills: list[AttentionTask] = []
        for kind, window in self._windows.items():
            tables, decodes, prefills = PageTables.of(chunks, kind, window), [], []
            for chunk, rows, table in zip(chunks, flat.chunk_rows, tables.starts, strict=True):
                tasks = decodes if len(chunk.tokens) == 1 else prefills
                tasks.extend(self._tasks(chunk, rows.first_row, table))
            own = tables._asdict() | {"decode_tasks": decodes, "prefill_tasks": prefills}
            arrays |= {f"{name} {kind}": array for name, array in own.items()}

        staging = next(self._staging)
        staging.collect(0)
        staged = staging.batch.numpy()
        for name, start in self._starts.items():
            array = np.ravel(arrays[name])
            end = start + len(array)
            staged[start:end] = array
        self._memory[:end].copy_(staging.batch[:end], non_blocking=True)
        if self.input_rows.numel():
            self.input_rows[: len(flat.tokens)] = 0
            for chunk, (first, end, *_) in zip(chunks, flat.chunk_rows, strict=True):
                if chunk.input_rows is not None:
                    self.input_rows[first:end] = self._device.upload(chunk.input_rows)
        tokens, outputs = len(flat.tokens), len(flat.output_rows)
        return StepShape(tokens, outputs, len(decodes), len(prefills), len(chunks)), staging

    def _tasks(self, chunk: ScheduledChunk, row: int, table: int) -> Iterator[AttentionTask]:
        """A chunk's attention tasks. The latest tokens attend to the most, so they come first."""
        for first in reversed(range(0, len(chunk.tokens), self._task_tokens)):
            tokens = min(self._task_tokens, len(chunk.tokens) - first)
            yield AttentionTask(row + first, tokens, chunk.start + first, table)
