"""The description of a step's ragged batch, in fixed memory that kernels read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Resources
from treadle.backends.batch import ChunkRows, FlatBatch, PageTables, ScheduledChunk
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import (
    ENCODER_QUERIES,
    JOB_CELLS,
    ROWS_PER_ITEM,
    SPAN,
    EncoderTask,
    Task,
)
from treadle.backends.cpu.memory import allocate
from treadle.backends.cpu.thread_pool import Argument, Step
from treadle.backends.kv_cache import PAGE, first_seen, kind_of, pages_for
from treadle.graph.ops import Attention, Rope
from treadle.graph.spaces import RowSpace

_JOB_ROWS = 96  # the sums of more would not stay in the first-level cache
_TASK_TOKENS = 48
_SPLIT_TOKENS = 16  # up to here, a chunk has too few heads to share out, so its spans are tasks
_SPARE_PARTIALS = 2048  # partial results beyond one a token, for splitting long sequences


def _fill(memory: NDArray[np.int64], values: Sequence[Any]) -> None:
    memory[: len(values)] = values


class RowCounts:
    """How many rows there are, and how many items or jobs that makes for each sort of kernel."""

    def __init__(self, capacity: int, per_token: int = 1, experts: int = 0) -> None:
        self._per_token, self._experts = per_token, experts
        self._cells = np.zeros((6, 1), np.int64)
        self.rows, self.row_items, self.row_groups, self.any = self._cells[:4]
        self.one, self.several = self._cells[4:]  # jobs of the two matmul kernels
        self.jobs = np.zeros((capacity // _JOB_ROWS + 1, JOB_CELLS), np.int64)  # with no experts

    def set(self, tokens: int) -> None:
        if (rows := tokens * self._per_token) == self.rows[0]:
            return
        if self._experts:  # how many have any rows is not known yet, so some jobs will be empty
            jobs = min(rows, self._experts)
        else:
            jobs = -(-rows // _JOB_ROWS)
            edges = rows * np.arange(jobs + 1) // max(jobs, 1)
            self.jobs[:jobs, 1], self.jobs[:jobs, 2] = edges[:-1], np.diff(edges)
        self._cells[:, 0] = rows, -(-rows // ROWS_PER_ITEM), -(-rows // PAGE), min(rows, 1), 0, 0
        kernel_jobs = self.one if tokens == 1 else self.several
        kernel_jobs[0] = jobs

    def each_row(self, spec: Spec, arguments: Mapping[str, Argument]) -> Step:
        """The step of a kernel that works row by row."""
        return Step(spec, self.row_items, 1, {"rows": self.rows, **arguments})


class TaskList:
    """A table of attention's tasks, and the cell that counts them."""

    def __init__(self, capacity: int, fields: Sequence[str] = Task._fields) -> None:
        self.count = np.zeros(1, np.int64)
        self.table = allocate((capacity, len(fields)), np.int64)

    def set(self, tasks: Sequence[tuple[int, ...]]) -> None:
        self.count[0] = len(tasks)
        if tasks:
            self.table[: len(tasks)] = tasks


class CosSinCache:
    """RoPE's cosines and sines by position, worked out as positions are reached.

    After those, each of a step's rows has a place for angles of its own, as M-RoPE needs.
    """

    def __init__(self, rope: Rope, resources: Resources) -> None:
        self._rope, self._filled = rope, 0
        # Two spare spans, as both the filling and the kernels' vectors run over.
        self._first_own = resources.length + SPAN
        count = self._first_own + resources.rows + SPAN
        self.values = allocate((count, 2, len(rope.frequencies)), np.float32)

    def reach(self, end: int) -> None:
        while self._filled < end:
            positions = np.arange(self._filled, self._filled + SPAN)
            self.values[positions] = self._rope.cos_sin(positions)
            self._filled += SPAN

    def place(self, row: int, positions: Sequence[int], offsets: NDArray[np.intp]) -> range:
        """Work out the angles of the rows from this one on, and give their places."""
        start = self._first_own + row
        self.values[start : start + len(offsets)] = self._rope.cos_sin(np.array(positions), offsets)
        return range(start, start + len(offsets))


class AttentionWork:
    """The tasks of the layers that have one kind of page, and see equally far ahead."""

    def __init__(self, resources: Resources, layer: Attention) -> None:
        rows, self._kind, self._window = resources.rows, kind_of(layer), layer.window
        self._is_causal = layer.is_causal
        self.row_pages, self.visible_ends = allocate((2, rows), np.int64)
        self.page_tables = allocate(resources.outputs * pages_for(resources.length), np.int64)
        self.max_partials = rows + _SPARE_PARTIALS
        self.partial_starts = allocate(rows + 1, np.int64)  # where each row's partial results are
        self.single_tasks = TaskList(self.max_partials)
        self.chunk_tasks = TaskList(self.max_partials)

    def describe(self, batch: Sequence[ScheduledChunk], flat: FlatBatch) -> None:
        if self._is_causal:
            flat = flat._replace(visible_ends=[slot + 1 for slot in flat.slots])
        tables = PageTables.of(batch, self._kind, self._window)
        starts = [0]
        singles: list[Task] = []
        chunks: list[Task] = []
        for (first, end, *_), pages_at in zip(flat.chunk_rows, tables.starts, strict=True):
            count, slot, spans = end - first, flat.slots[first], self._spans(flat, first, end)
            tasks = chunks if count > 1 else singles
            has_room = starts[-1] - first + count * len(spans) <= _SPARE_PARTIALS
            if count <= _SPLIT_TOKENS and has_room:
                tasks += (Task(first, count, slot, pages_at, n, n + 1, True) for n in spans)
                for row in range(first, end):
                    starts.append(starts[-1] + len(self._spans(flat, row, row + 1)))
                continue
            for row in range(first, end, _TASK_TOKENS):
                size, slot = min(_TASK_TOKENS, end - row), flat.slots[row]
                spans = self._spans(flat, row, row + size)
                tasks.append(Task(row, size, slot, pages_at, spans.start, spans.stop, False))
            starts += range(starts[-1] + 1, starts[-1] + count + 1)

        _fill(self.visible_ends, flat.visible_ends)
        _fill(self.row_pages, tables.row_pages)
        _fill(self.page_tables, tables.pages)
        _fill(self.partial_starts, starts)
        self.single_tasks.set(singles)
        self.chunk_tasks.set(chunks)

    def _spans(self, flat: FlatBatch, first_row: int, end_row: int) -> range:
        """The spans that any of these rows of one chunk attends to."""
        first, end = first_seen(flat.slots[first_row], self._window), flat.visible_ends[end_row - 1]
        return range(first // SPAN, -(-end // SPAN))


def _encoder_tasks(flat: FlatBatch) -> list[EncoderTask]:
    return [
        EncoderTask(row, min(ENCODER_QUERIES, end - row), first, end)
        for first, end, *_ in flat.chunk_rows
        for row in range(first, end, ENCODER_QUERIES)
    ]


class CpuBatch:
    """The batch as kernels read it: the fields of `FlatBatch`, and the work that they make."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._counts: dict[tuple[bool, int, int], RowCounts] = {}
        self.every_token = self.counts(RowSpace())
        self.outputs = self.counts(RowSpace(outputs_only=True))
        by_row = allocate((6, resources.rows), np.int64)
        self.tokens, self.positions, self.slots = by_row[:3]
        self.adapters, self.row_chunks, self.output_rows = by_row[3:]
        self.chunk_rows = allocate((resources.outputs, len(ChunkRows._fields)), np.int64)
        self.snapshots = allocate(resources.rows, np.int64)
        self.chunk_count = np.zeros(1, np.int64)
        self.input_rows: NDArray[np.float32] | None = None  # set by a graph that reads them
        self.encoder_tasks: TaskList | None = None  # likewise
        self._attention: dict[tuple[int, bool], AttentionWork] = {}
        self._cos_sin_caches: dict[Rope, CosSinCache] = {}

    def counts(self, space: RowSpace) -> RowCounts:
        key = space.outputs_only, space.per_token, space.router.experts if space.router else 0
        return self._counts.setdefault(key, RowCounts(self.resources.rows, *key[1:]))

    def attention(self, layer: Attention) -> AttentionWork:
        if (key := (kind_of(layer), layer.is_causal)) not in self._attention:
            self._attention[key] = AttentionWork(self.resources, layer)
        return self._attention[key]

    def cos_sin(self, rope: Rope) -> NDArray[np.float32]:
        if rope not in self._cos_sin_caches:
            self._cos_sin_caches[rope] = CosSinCache(rope, self.resources)
        return self._cos_sin_caches[rope].values

    def describe(self, batch: Sequence[ScheduledChunk]) -> None:
        """Write a new batch into the memory that the steps point to."""
        flat = FlatBatch.of(batch)
        for name, values in flat._asdict().items():
            if name != "visible_ends":  # which `AttentionWork` has
                _fill(getattr(self, name), values)
        self.chunk_count[0] = len(batch)
        for (outputs_only, *_), counts in self._counts.items():
            counts.set(len(flat.output_rows if outputs_only else flat.tokens))
        for work in self._attention.values():
            work.describe(batch, flat)
        if self.encoder_tasks:
            self.encoder_tasks.set(_encoder_tasks(flat))
        for table in self._cos_sin_caches.values():
            table.reach(max(flat.positions) + 1)
        if self.input_rows is not None:
            for chunk, (first, end, *_) in zip(batch, flat.chunk_rows, strict=True):
                self.input_rows[first:end] = 0 if chunk.input_rows is None else chunk.input_rows
                if (offsets := chunk.rope_offsets) is not None:
                    for table in self._cos_sin_caches.values():
                        places = table.place(first, flat.positions[first:end], offsets)
                        self.positions[first:end] = places
