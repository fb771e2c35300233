"""The description of a step's ragged batch, in fixed memory that kernels read."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Resources
from treadle.backends.batch import ChunkRows, FlatBatch, PageTables, ScheduledChunk
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import JOB_CELLS, ROWS_PER_ITEM, SPAN, Task
from treadle.backends.cpu.memory import allocate
from treadle.backends.cpu.thread_pool import Argument, Step
from treadle.backends.kv_cache import PAGE, first_seen, kind_of, pages_for
from treadle.graph.ops import Attention, Rope
from treadle.graph.spaces import RowSpace

FEW_ROWS = 32  # up to here, a product unpacks weights in registers each time it needs them
_FEW_EXPERT_ROWS = 24  # the same, on average for an expert
_BLOCK_ROWS = 256  # more would save little unpacking, and leave fewer items to share out
_TILE_MULTIPLE = 12  # of every tile's rows
_TASK_TOKENS = 48
_SPLIT_TOKENS = 16  # up to here, a segment has too few heads to share out, so its spans are tasks
_SPARE_SLOTS = 2048  # partial results beyond one a token, for splitting long contexts


def _fill(memory: NDArray[np.int64], values: Sequence[Any]) -> None:
    memory[: len(values)] = values


class RowCounts:
    """How many rows there are, and how many items or jobs that makes for each sort of kernel."""

    def __init__(self, capacity: int, chosen: int = 1, experts: int = 0) -> None:
        self._cells, self._chosen, self._experts = np.zeros((7, 1), np.int64), chosen, experts
        self.rows, self.row_items, self.pages, self.any, self.one, self.few, self.many = self._cells
        self.jobs = np.zeros((capacity // _BLOCK_ROWS + 1, JOB_CELLS), np.int64)  # with no experts

    def set(self, tokens: int) -> None:
        if (rows := tokens * self._chosen) == self.rows[0]:
            return
        if self._experts:  # how many have any rows is not known yet, so some jobs will be empty
            jobs, is_few = min(rows, self._experts), rows <= _FEW_EXPERT_ROWS * self._experts
        else:
            jobs, is_few = -(-rows // _BLOCK_ROWS), rows <= FEW_ROWS
            tiles = -(-rows // _TILE_MULTIPLE) * np.arange(jobs + 1) // max(jobs, 1)
            edges = np.minimum(tiles * _TILE_MULTIPLE, rows)
            self.jobs[:jobs, 1], self.jobs[:jobs, 2] = edges[:-1], np.diff(edges)
        sorts = tokens == 1, tokens > 1 and is_few, not is_few
        self._cells[:, 0] = (
            rows,
            -(-rows // ROWS_PER_ITEM),
            -(-rows // PAGE),
            rows > 0,
            *(jobs * n for n in sorts),
        )


def each_row(counts: RowCounts, spec: Spec, arguments: Mapping[str, Argument]) -> Step:
    """The step of a kernel that works row by row."""
    return Step(spec, counts.row_items, 1, {"rows": counts.rows, **arguments})


class TaskList:
    def __init__(self, capacity: int) -> None:
        self.count = np.zeros(1, np.int64)
        self.table = allocate((capacity, len(Task._fields)), np.int64)

    def set(self, tasks: list[Task]) -> None:
        self.count[0] = len(tasks)
        if tasks:
            self.table[: len(tasks)] = tasks


class CosSinCache:
    """RoPE's cosines and sines by position, worked out as positions are reached."""

    def __init__(self, rope: Rope, positions: int) -> None:
        self._rope, self._filled = rope, 0
        # A spare span, as both the filling and the kernels' vectors run over.
        self.values = allocate((positions + 2 * SPAN, 2, len(rope.frequencies)), np.float32)

    def reach(self, end: int) -> None:
        while self._filled < end:
            positions = np.arange(self._filled, self._filled + SPAN)
            self.values[positions] = self._rope.cos_sin(positions)
            self._filled += SPAN


class AttentionWork:
    """The tasks of the layers that have one kind of page."""

    def __init__(self, resources: Resources, kind: int, window: int) -> None:
        rows, self._kind, self._window = resources.rows, kind, window
        self.row_pages = allocate(rows, np.int64)
        self.page_tables = allocate(resources.outputs * pages_for(resources.length), np.int64)
        self.max_slots = rows + _SPARE_SLOTS
        self.slots = allocate(rows + 1, np.int64)  # where each row's partial results start
        self.single_tasks, self.chunk_tasks = TaskList(self.max_slots), TaskList(self.max_slots)

    def describe(self, batch: Sequence[ScheduledChunk], runs: Sequence[ChunkRows]) -> None:
        tables = PageTables.of(batch, self._kind, self._window)
        slots = [0]
        singles: list[Task] = []
        chunks: list[Task] = []
        for segment, (row, end, *_), place in zip(batch, runs, tables.starts, strict=True):
            count, start = end - row, segment.start
            tasks, spans = chunks if count > 1 else singles, self._spans(start, count)
            if count <= _SPLIT_TOKENS and slots[-1] - row + count * len(spans) <= _SPARE_SLOTS:
                tasks += (Task(row, count, start, place, n, n + 1, True) for n in spans)
                for position in range(start, start + count):
                    slots.append(slots[-1] + len(self._spans(position, 1)))
                continue
            for first in range(0, count, _TASK_TOKENS):
                size = min(_TASK_TOKENS, count - first)
                spans = self._spans(start + first, size)
                where = row + first, size, start + first, place
                tasks.append(Task(*where, spans.start, spans.stop, False))
            slots += range(slots[-1] + 1, slots[-1] + count + 1)

        _fill(self.row_pages, tables.row_pages)
        _fill(self.page_tables, tables.pages)
        _fill(self.slots, slots)
        self.single_tasks.set(singles)
        self.chunk_tasks.set(chunks)

    def _spans(self, position: int, count: int) -> range:
        return range(first_seen(position, self._window) // SPAN, (position + count - 1) // SPAN + 1)


class Batch:
    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._counts: dict[tuple[bool, int, int], RowCounts] = {}
        self.every_token, self.outputs = (
            self.counts(RowSpace()),
            self.counts(RowSpace(outputs_only=True)),
        )
        by_row = allocate((7, resources.rows), np.int64)
        self.tokens, self.positions, self.slots, self.visible_ends = by_row[:4]
        self.adapters, self.row_runs, self.output_rows = by_row[4:]
        self.runs = allocate((resources.outputs, len(ChunkRows._fields)), np.int64)
        self.run_count = np.zeros(1, np.int64)
        self._attention: dict[int, AttentionWork] = {}
        self._turn_tables: dict[Rope, CosSinCache] = {}

    def counts(self, space: RowSpace) -> RowCounts:
        key = space.outputs_only, space.per_token, space.router.experts if space.router else 0
        return self._counts.setdefault(key, RowCounts(self.resources.rows, *key[1:]))

    def attention(self, layer: Attention) -> AttentionWork:
        if (kind := kind_of(layer)) not in self._attention:
            self._attention[kind] = AttentionWork(self.resources, kind, layer.window)
        return self._attention[kind]

    def turns(self, rope: Rope) -> NDArray[np.float32]:
        if rope not in self._turn_tables:
            self._turn_tables[rope] = CosSinCache(rope, self.resources.length)
        return self._turn_tables[rope].values

    def describe(self, batch: Sequence[ScheduledChunk]) -> None:
        rows = FlatBatch.of(batch)
        for name, values in rows._asdict().items():
            _fill(getattr(self, name), values)
        self.run_count[0] = len(batch)
        for (outputs_only, *_), counts in self._counts.items():
            counts.set(len(rows.output_rows if outputs_only else rows.tokens))
        for work in self._attention.values():
            work.describe(batch, rows.runs)
        for table in self._turn_tables.values():
            table.reach(max(rows.positions) + 1)
