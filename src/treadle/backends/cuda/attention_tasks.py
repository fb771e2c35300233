"""Planning a step's attention: its page tables, and the tasks that programs take."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from treadle.backends.base import Resources
from treadle.backends.batch import FlatBatch, PageTables, ScheduledChunk
from treadle.backends.cuda.buckets import StepShape
from treadle.backends.kv_cache import PAGE, pages_for


class AttentionTask(NamedTuple):
    """Consecutive tokens of a scheduled chunk, whose queries one program of attention takes."""

    first_row: int
    tokens: int
    first_slot: int
    page_table: int  # where the sequence's starts


_NO_TASK = AttentionTask(0, 0, 0, 0)


class AttentionPlanner:
    """Makes the arrays of a `DeviceBatch` that each kind of page has, such as "pages 0"."""

    def __init__(self, resources: Resources, task_tokens: int, windows: Mapping[int, int]) -> None:
        """`windows` has the sliding window of each kind of page that is in use."""
        self._task_tokens, self._windows, self._spare_pages = task_tokens, windows, resources.pages
        rows, outputs = resources.rows, resources.outputs
        decodes, prefills = self.task_counts(StepShape(rows, outputs, is_decode=False))
        self.sizes: dict[str, int] = {}  # the most cells of each array
        # The longest tables come last, so that their unused part is not copied.
        for kind, window in sorted(windows.items(), reverse=True):
            tokens = min(resources.length, window + rows + PAGE) if window else resources.length
            self.sizes |= {
                f"row_pages {kind}": rows,
                f"decode_tasks {kind}": decodes * len(_NO_TASK),
                f"prefill_tasks {kind}": prefills * len(_NO_TASK),
                f"pages {kind}": outputs * pages_for(tokens),
            }

    def task_counts(self, shape: StepShape) -> tuple[int, int]:
        """The most decode tasks and prefill tasks of a step."""
        prefills = shape.rows // self._task_tokens + min(shape.chunks, shape.rows // 2)
        return shape.chunks, 0 if shape.is_decode else prefills

    def arrays(
        self, batch: Sequence[ScheduledChunk], rows: int, chunks: int, longest: int
    ) -> dict[str, Any]:
        shape, flat = StepShape(rows, chunks, longest == 1), FlatBatch.of(batch)
        arrays, (most_decodes, most_prefills) = {}, self.task_counts(shape)
        for kind, window in self._windows.items():
            tables = PageTables.of(batch, kind, window)
            decodes: list[AttentionTask] = []
            prefills: list[AttentionTask] = []
            for chunk, own, table in zip(batch, flat.chunk_rows, tables.starts, strict=True):
                tasks = decodes if len(chunk.tokens) == 1 else prefills
                tasks.extend(self._tasks(chunk, own.first_row, table))
            padding = [self._spare_pages[kind]] * (shape.rows - len(flat.tokens))
            arrays |= {
                f"row_pages {kind}": tables.row_pages + padding,
                f"decode_tasks {kind}": _cells(decodes, most_decodes),
                f"prefill_tasks {kind}": _cells(prefills, most_prefills),
                f"pages {kind}": tables.pages,
            }
        return arrays

    def _tasks(self, chunk: ScheduledChunk, row: int, table: int) -> Iterator[AttentionTask]:
        """A chunk's attention tasks. The latest tokens attend to the most, so they come first."""
        for first in reversed(range(0, len(chunk.tokens), self._task_tokens)):
            tokens = min(self._task_tokens, len(chunk.tokens) - first)
            yield AttentionTask(row + first, tokens, chunk.start + first, table)


def _cells(tasks: list[AttentionTask], count: int) -> list[int]:
    return [*chain(*tasks), *_NO_TASK * (count - len(tasks))]
