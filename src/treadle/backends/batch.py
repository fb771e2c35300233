"""A step's batch: each sequence's scheduled chunk, and the same laid flat for kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.kv_cache import BLANK_STATE, PAGE, first_seen, pages_for


class ScheduledChunk(NamedTuple):
    """One sequence's share of a step: a chunk of its prompt, or the token that it last drew."""

    tokens: Sequence[int]
    start: int  # the position of the first token
    pages: Sequence[Sequence[int]]  # for each kind, the sequence's through the last token
    outputs: int  # how many of the last tokens want logits
    # The slots of its recurrent state. A step only reads the one, so it can be repeated or dropped.
    state: int = BLANK_STATE
    next_state: int = BLANK_STATE
    adapter: int = 0  # the number of its LoRA adapter; 0 is none
    # For each token. Unless they are given, both follow from its place in the KV cache.
    rope_positions: Sequence[int] | None = None
    visible_ends: Sequence[int] | None = None  # one past the last place that it attends to
    input_rows: NDArray[np.float32] | None = None  # for `ops.InputRows`, which is otherwise zero


class ChunkRows(NamedTuple):
    """A segment, as the kernels with a state see it."""

    first_row: int
    end_row: int
    state: int
    next_state: int


class FlatBatch(NamedTuple):
    """A batch laid flat, as kernels want it."""

    tokens: list[int]
    positions: list[int]
    adapters: list[int]
    output_rows: list[int]
    row_runs: list[int]  # each row's index in `runs`
    runs: list[ChunkRows]

    @classmethod
    def of(cls, batch: Sequence[ScheduledChunk]) -> "FlatBatch":
        rows = cls([], [], [], [], [], [])
        for tokens, start, _, outputs, *states, adapter, _, _, _ in batch:
            first, end = len(rows.tokens), len(rows.tokens) + len(tokens)
            rows.row_runs.extend([len(rows.runs)] * len(tokens))
            rows.runs.append(ChunkRows(first, end, *states))
            rows.tokens.extend(tokens)
            rows.positions.extend(range(start, start + len(tokens)))
            rows.adapters.extend([adapter] * len(tokens))
            rows.output_rows.extend(range(end - outputs, end))
        return rows


class PageTables(NamedTuple):
    """A batch's pages of one kind."""

    row_pages: list[int]  # the page that each row's key and value go to
    pages: list[int]
    starts: list[int]  # where each segment's table would start, had the window passed none of it

    @classmethod
    def of(cls, batch: Sequence[ScheduledChunk], kind: int, window: int) -> "PageTables":
        tables = cls([], [], [])
        for tokens, start, by_kind, *_ in batch:
            pages, passed = by_kind[kind], first_seen(start, window) // PAGE
            tables.row_pages.extend(pages[n // PAGE] for n in range(start, start + len(tokens)))
            tables.starts.append(len(tables.pages) - passed)
            tables.pages.extend(pages[passed : pages_for(start + len(tokens))])
        return tables
