"""Planning a step's attention: its tasks, and how their keys are split to fill the GPU."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Resources
from treadle.backends.batch import PageTables, ScheduledChunk
from treadle.backends.cuda.attention_tiling import Phase, tilings_for
from treadle.backends.cuda.buckets import StepShape, shape_of
from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels.splits import Split
from treadle.backends.kv_cache import NO_PAGE, PAGE, first_seen, kind_of, pages_for
from treadle.graph import ops

_FEW_ROWS, _MOST_DRAFT_ROWS = 16, 64
_MOST_SPLITS = 64  # of a task, as one program merges them all
# In a split. For one token, merging takes less time than a second tile of keys does.
_LEAST_PAGES = {Phase.DECODE: 1, Phase.DRAFTS: 2, Phase.PREFILL: 8}
_CELLS = len(Split._fields)


class _Capacity(NamedTuple):
    """What all the layers with one kind of page can take in a phase."""

    tokens: int  # in a task
    heads: int  # programs for each split
    splits: int  # whose programs the GPU runs at once


def _capacity(layers: Iterable[ops.Attention], device: CudaDevice, phase: Phase) -> _Capacity:
    tilings = {op: tilings_for(op, device, phase)[0] for op in layers}
    heads = max(op.kv_heads * op.group // tiling.members for op, tiling in tilings.items())
    programs = device.multiprocessors * min(tiling.resident for tiling in tilings.values())
    tokens = min(tiling.tokens for tiling in tilings.values())
    return _Capacity(tokens, heads, max(1, programs // heads))


def phases_for(shape: StepShape) -> tuple[Phase, ...]:
    """The launches of a step. One with few rows, or that wants all their logits, checks drafts."""
    if shape.is_decode:
        return (Phase.DECODE,)
    if shape.rows <= _FEW_ROWS or shape.rows == shape.outputs <= _MOST_DRAFT_ROWS:
        return (Phase.DRAFTS,)
    return Phase.DECODE, Phase.PREFILL


class AttentionPlanner:
    """Makes the arrays that tell the programs of attention what to do in each step.

    A task is some consecutive tokens of a chunk, whose queries fill a tile. Each task's keys are
    split in proportion to their number, so that long and short sequences end together. The number
    of splits has a bound that depends only on a step's shape, and empty ones fill the list up to
    that. So a CUDA graph serves sequences of any length.
    """

    def __init__(
        self, layers: Sequence[ops.Attention], device: CudaDevice, resources: Resources
    ) -> None:
        rows, chunks = resources.rows, resources.outputs
        largest = StepShape(rows, chunks, is_decode=False)
        self._windows = {kind_of(op): op.window for op in layers}
        self.capacities = {
            (kind, phase): _capacity((op for op in layers if kind_of(op) == kind), device, phase)
            for kind in self._windows
            for phase in Phase
        }
        # The most cells of each array. The longest come last, so that their rest is not copied.
        self.sizes: dict[str, int] = {}
        for kind, window in sorted(self._windows.items(), reverse=True):
            tokens = min(resources.length, window + rows + PAGE) if window else resources.length
            most = max(self.most_splits(kind, phase, largest) for phase in Phase)
            self.sizes |= {
                f"row_pages {kind}": rows,
                f"splits {kind}": most * _CELLS,
                f"prefill_splits {kind}": most * _CELLS,
                f"pages {kind}": chunks * pages_for(tokens),
            }

    def most_splits(self, kind: int, phase: Phase, shape: StepShape) -> int:
        """The length of a list of splits."""
        tokens, _, at_once = self.capacities[kind, phase]
        further = 0 if phase == Phase.DECODE else max(0, shape.rows - shape.chunks) // tokens
        return shape.chunks + further + at_once - 1

    def arrays(self, batch: Sequence[ScheduledChunk], shape: StepShape) -> dict[str, Any]:
        """The arrays that `sizes` names."""
        arrays: dict[str, Any] = {name: [] for name in self.sizes}
        for kind, window in self._windows.items():
            tables = PageTables.of(batch, kind, window)
            arrays[f"pages {kind}"] = tables.pages
            arrays[f"row_pages {kind}"] = tables.row_pages
            tables.row_pages.extend([NO_PAGE] * (shape.rows - len(tables.row_pages)))
            for phase in phases_for(shape):
                splits = self._splits(batch, tables.starts, kind, phase)
                cells = np.zeros(self.most_splits(kind, phase, shape) * _CELLS, np.int32)
                cells[: len(splits) * _CELLS] = [cell for split in splits for cell in split]
                arrays[list_name(kind, phase)] = cells
        return arrays

    def _splits(
        self, batch: Sequence[ScheduledChunk], tables: Sequence[int], kind: int, phase: Phase
    ) -> list[Split]:
        """The splits of this phase's tasks, with the longest first."""
        most_tokens, _, at_once = self.capacities[kind, phase]
        window, row, tasks = self._windows[kind], 0, []
        for chunk, table in zip(batch, tables, strict=True):
            count, start = len(chunk.tokens), chunk.start
            if phase == Phase.DRAFTS or (count == 1) == (phase == Phase.DECODE):
                for first in range(0, count, most_tokens):
                    tokens, slot = min(most_tokens, count - first), start + first
                    begin = first_seen(slot, window)
                    whole = Split(row + first, tokens, slot, start, table, begin, start + count)
                    tasks.append((pages_for(slot + tokens) - begin // PAGE, whole))
            row += count

        shares, partial, splits = _shares([pages for pages, _ in tasks], at_once), 0, []
        for (pages, task), share in zip(tasks, shares, strict=True):
            if share < 2 or pages < 2:
                splits.append((pages, task))
            else:
                parts = _divided(task, share, _LEAST_PAGES[phase], partial)
                splits += [(pages // len(parts), part) for part in parts]
                partial += len(parts)
        splits.sort(key=lambda sized: -sized[0])
        return [split for _, split in splits]


def _shares(sizes: Sequence[int], whole: int) -> list[int]:
    """Parts of the whole in proportion to the sizes, rounded up as far as it has room for."""
    unit = sum(sizes) / whole
    for rounding in 0.5, 0.1:
        if sum(shares := [int(size / unit + rounding) for size in sizes]) <= whole:
            return shares
    return [int(size / unit) for size in sizes]


def _divided(task: Split, most: int, least_pages: int, partial: int) -> list[Split]:
    """A task's splits. The last has all the slots that the step writes."""
    first = task.begin // PAGE
    pages = task.chunk_start // PAGE + 1 - first
    count = max(1, min(most, _MOST_SPLITS, pages // least_pages))
    edges = [task.begin, *((first + pages * n // count) * PAGE for n in range(1, count)), task.end]
    return [Split(*task[:5], edges[n], edges[n + 1], n, count, partial) for n in range(count)]


def list_name(kind: int, phase: Phase) -> str:
    """The array of a launch's splits."""
    return f"prefill_splits {kind}" if phase == Phase.PREFILL else f"splits {kind}"


def busy_programs(op: ops.Attention, device: CudaDevice, chunks: Sequence[tuple[int, int]]) -> int:
    """How many of a layer's programs have work, for chunks given as (cached, new) tokens."""
    batch = [
        ScheduledChunk([0] * new, cached, [range(pages_for(cached + new))] * 2, 1)
        for cached, new in chunks
    ]
    resources = Resources([0, 0], 0, sum(new for _, new in chunks), len(batch), 1)
    planner, shape = AttentionPlanner([op], device, resources), shape_of(batch, resources)
    arrays, kind, busy = planner.arrays(batch, shape), kind_of(op), 0
    for phase in phases_for(shape):
        splits: NDArray[np.int32] = arrays[list_name(kind, phase)].reshape(-1, _CELLS)
        busy += int(splits.any(axis=1).sum()) * planner.capacities[kind, phase].heads
    return busy
