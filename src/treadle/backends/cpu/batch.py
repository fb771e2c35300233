"""The description of a step's ragged batch, in fixed memory that kernels read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import PAGE, Resources, Rows, Run, Segment, pages_for
from treadle.backends.cpu.layouts import ROWS_PER_ITEM, SPAN, Task
from treadle.backends.cpu.memory import allocate
from treadle.graph.ops import Rope

FEW_ROWS = 32  # up to here, a product unpacks weights in registers each time it needs them
_BLOCK_ROWS = 256  # more would save little unpacking, and leave fewer items to share out
_TASK_TOKENS = 48
_SPARE_SLOTS = 512  # partial results beyond one a token, for splitting long contexts


def _fill(memory: NDArray[np.int64], values: Sequence[Any]) -> None:
    memory[: len(values)] = values


class RowCounts:
    """How many rows there are, and how many items that makes for each sort of kernel."""

    def __init__(self) -> None:
        self._cells = np.zeros((6, 1), np.int64)
        self.rows, self.row_items, self.pages, self.one, self.few, self.many = self._cells

    def set(self, rows: int) -> None:
        if rows != self.rows[0]:
            self._cells[:, 0] = (
                rows,
                -(-rows // ROWS_PER_ITEM),
                -(-rows // PAGE),
                rows == 1,
                1 < rows <= FEW_ROWS,
                -(-rows // _BLOCK_ROWS) if rows > FEW_ROWS else 0,
            )


class TaskList:
    def __init__(self, capacity: int) -> None:
        self.count = np.zeros(1, np.int64)
        self.table = allocate((capacity, len(Task._fields)), np.int64)

    def set(self, tasks: list[Task]) -> None:
        self.count[0] = len(tasks)
        if tasks:
            self.table[: len(tasks)] = tasks


class TurnTable:
    """RoPE's cosines and sines by position, worked out as positions are reached."""

    def __init__(self, rope: Rope, positions: int) -> None:
        self._rope, self._filled = rope, 0
        # A spare span, as both the filling and the kernels' vectors run over.
        self.values = allocate((positions + 2 * SPAN, 2, len(rope.frequencies)), np.float32)

    def reach(self, end: int) -> None:
        while self._filled < end:
            positions = np.arange(self._filled, self._filled + SPAN)
            self.values[positions] = self._rope.turns(positions)
            self._filled += SPAN


class Batch:
    def __init__(self, resources: Resources) -> None:
        rows, self._resources = resources.rows, resources
        self.every_token, self.outputs = RowCounts(), RowCounts()
        self.tokens, self.positions, self.row_pages, self.row_runs, self.output_rows = allocate(
            (5, rows), np.int64
        )
        self.runs = allocate((resources.outputs, len(Run._fields)), np.int64)
        self.run_count = np.zeros(1, np.int64)
        self.page_tables = allocate(resources.outputs * pages_for(resources.length), np.int64)
        self.max_slots = rows + _SPARE_SLOTS
        self.slots = allocate(rows + 1, np.int64)  # where each row's partial results start
        self.single_tasks, self.chunk_tasks = TaskList(self.max_slots), TaskList(rows)
        self._turn_tables: dict[Rope, TurnTable] = {}

    def turns(self, rope: Rope) -> NDArray[np.float32]:
        if rope not in self._turn_tables:
            self._turn_tables[rope] = TurnTable(rope, self._resources.length)
        return self._turn_tables[rope].values

    def describe(self, batch: Sequence[Segment]) -> None:
        rows = Rows.of(batch)
        _fill(self.tokens, rows.tokens)
        _fill(self.output_rows, rows.output_rows)
        _fill(self.row_runs, rows.row_runs)
        _fill(self.runs, rows.runs)
        self.run_count[0] = len(batch)
        self.every_token.set(len(rows.tokens))
        self.outputs.set(len(rows.output_rows))
        if rows.page_tables:
            self._describe_attention(batch, rows)

    def _describe_attention(self, batch: Sequence[Segment], rows: Rows) -> None:
        slots = [0]
        singles: list[Task] = []
        chunks: list[Task] = []
        for segment, (row, *_), place in zip(batch, rows.runs, rows.first_pages, strict=True):
            count, start, slot = len(segment.tokens), segment.start, slots[-1]
            spans = start // SPAN + 1
            if count > 1:
                for first in range(0, count, _TASK_TOKENS):
                    size = min(_TASK_TOKENS, count - first)
                    spans = (start + first + size - 1) // SPAN + 1
                    chunks.append(
                        Task(row + first, size, start + first, place, 0, spans, slot + first)
                    )
                slots += range(slot + 1, slot + count + 1)
            elif slot - row + spans <= _SPARE_SLOTS:  # a lone token has too few heads to share out
                singles += (Task(row, 1, start, place, n, n + 1, slot + n) for n in range(spans))
                slots.append(slot + spans)
            else:
                singles.append(Task(row, 1, start, place, 0, spans, slot))
                slots.append(slot + 1)

        _fill(self.positions, rows.positions)
        _fill(self.row_pages, rows.row_pages)
        _fill(self.page_tables, rows.page_tables)
        _fill(self.slots, slots)
        self.single_tasks.set(singles)
        self.chunk_tasks.set(chunks)
        for table in self._turn_tables.values():
            table.reach(max(rows.positions) + 1)
