"""The description of a step's batch, in one block of GPU memory whose address never changes."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.backends.base import Resources
from treadle.backends.batch import ChunkRows, FlatBatch, PageTables, ScheduledChunk
from treadle.backends.cuda.device import Device
from treadle.backends.cuda.kernels.attention import TASK_CELLS
from treadle.backends.cuda.kernels.sampling import DRAW_CELLS
from treadle.backends.kv_cache import PAGE, pages_for
from treadle.backends.sampler import SampleSpec

LAST_DRAWN = -1  # as a token: the one that this row drew in the step before


class Shape(NamedTuple):
    """All that a step's launches depend on."""

    rows: int
    outputs: int
    single_tasks: int
    chunk_tasks: int
    runs: int


class Mailbox:
    """Pinned memory for one step's trip to the GPU and back."""

    def __init__(self, device: Device, cells: int, outputs: int) -> None:
        self.description = device.pinned(cells, dtype=torch.int32)
        self._drawn = device.pinned(outputs, dtype=torch.int32)
        self._arrival: Any = torch.cuda.Event() if device.is_gpu else None  # type: ignore[no-untyped-call]

    def send_back(self, drawn: torch.Tensor) -> None:
        self._drawn.copy_(drawn, non_blocking=True)
        if self._arrival:
            self._arrival.record()

    def collect(self, count: int) -> list[int]:
        """Wait for the step to end, and give the tokens that it drew."""
        if self._arrival:
            self._arrival.synchronize()
        return self._drawn[:count].tolist()


class Batch:
    def __init__(
        self, resources: Resources, device: Device, task_tokens: int, windows: Mapping[int, int]
    ) -> None:
        """`windows` has the window of each kind of page that is in use."""
        self.max_rows, self.max_outputs = resources.rows, resources.outputs
        self._task_tokens, self._windows = task_tokens, windows
        sizes = {
            "tokens": self.max_rows,
            "positions": self.max_rows,
            "adapters": self.max_rows,
            "row_runs": self.max_rows,
            "runs": self.max_outputs * len(ChunkRows._fields),
            "output_rows": self.max_outputs,
            "samples": self.max_outputs * DRAW_CELLS.value,
        }
        # The longest tables come last, so that their unused part is not copied.
        for kind, window in sorted(windows.items(), reverse=True):
            tokens = (
                min(resources.length, window + self.max_rows + PAGE) if window else resources.length
            )
            sizes |= {
                f"row_pages {kind}": self.max_rows,
                f"single_tasks {kind}": self.max_outputs * TASK_CELLS.value,
                f"chunk_tasks {kind}": (self.max_rows // task_tokens + self.max_outputs)
                * TASK_CELLS.value,
                f"pages {kind}": self.max_outputs * pages_for(tokens),
            }
        # Triton compiles a kernel anew for a pointer that is not aligned.
        *starts, cells = accumulate((size + -size % 4 for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts, strict=True))
        self._memory = device.zeros(cells, dtype=torch.int32)
        self.parts = {name: self._memory[start:] for name, start in self._starts.items()}
        self.parts["samples"] = self.parts["samples"].view(torch.float32)
        self.drawn = device.zeros(self.max_outputs, dtype=torch.int32)
        self.segments: Sequence[ScheduledChunk] = ()
        self.fillers = 0  # segments at the end that only fill up a bucket
        # One step may still be running while the next is described.
        self._mailboxes = cycle([Mailbox(device, cells, self.max_outputs) for _ in range(2)])

    def describe(
        self, batch: Sequence[ScheduledChunk], samples: Sequence[SampleSpec]
    ) -> tuple[Shape, Mailbox]:
        rows = FlatBatch.of(batch)
        settings = np.array([sample[: DRAW_CELLS.value] for sample in samples], np.float32)
        values = rows._asdict() | {"samples": settings.view(np.int32)}
        singles: list[tuple[int, ...]] = []
        chunks: list[tuple[int, ...]] = []
        for kind, window in self._windows.items():
            tables = PageTables.of(batch, kind, window)
            singles, chunks = self._tasks(batch, rows.runs, tables.starts)
            own = tables._asdict() | {"single_tasks": singles, "chunk_tasks": chunks}
            values |= {f"{name} {kind}": part for name, part in own.items()}

        mailbox = next(self._mailboxes)
        mailbox.collect(0)
        staged = mailbox.description.numpy()
        for name, start in self._starts.items():
            part = np.ravel(values[name])
            staged[start : (end := start + len(part))] = part
        self._memory[:end].copy_(mailbox.description[:end], non_blocking=True)
        self.segments = batch
        counts = len(rows.tokens), len(rows.output_rows), len(singles), len(chunks), len(batch)
        return Shape(*counts), mailbox

    def _tasks(
        self,
        batch: Sequence[ScheduledChunk],
        runs: Sequence[ChunkRows],
        table_starts: Sequence[int],
    ) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
        """Those of single tokens, and those of chunks."""
        tasks: tuple[list[tuple[int, ...]], list[tuple[int, ...]]] = [], []
        for segment, (row, end, *_), pages_at in zip(batch, runs, table_starts, strict=True):
            # The latest tokens attend to the most, so they start first.
            for first in reversed(range(0, end - row, self._task_tokens)):
                size = min(self._task_tokens, end - row - first)
                tasks[end - row > 1].append((row + first, size, segment.start + first, pages_at))
        return tasks
