"""A step's batch: each sequence's scheduled chunk, and the same laid flat for kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.kv_cache import BLANK_STATE, PAGE, first_seen, pages_for


class ScheduledChunk(NamedTuple):
    """One sequence's share of a step: a chunk of its prompt, or the token that it last sampled.

    A token has three numbers. Its slot is its place in the sequence's KV cache, from which a
    sliding window counts back. Its position is what RoPE and learned position embeddings see. Its
    visible end is one past the last slot that it attends to.
    """

    tokens: Sequence[int]
    start: int  # the slot of the first token
    pages: Sequence[Sequence[int]]  # for each kind, the sequence's through the last token
    outputs: int  # how many of the last tokens want logits
    # The recurrent states that it reads and writes. A step can thus be repeated or dropped.
    state: int = BLANK_STATE
    next_state: int = BLANK_STATE
    adapter: int = 0  # the number of its LoRA adapter; 0 is none
    rope_positions: Sequence[int] | None = None  # below the model's length; by default, the slots
    # From slot + 1, which is causal and the default, up to the chunk's end. They never decrease.
    visible_ends: Sequence[int] | None = None
    input_rows: NDArray[np.float32] | None = None  # for `ops.InputRows`, which is otherwise zero
    # More states to write: one after each token but the last, for when the next is a wrong draft.
    snapshots: Sequence[int] = ()
    rope_offsets: NDArray[np.intp] | None = None  # of M-RoPE; only a chunk with input rows has any

    @classmethod
    def of_rows(cls, rows: NDArray[np.float32]) -> "ScheduledChunk":
        """For a graph that reads only `ops.InputRows`, and keeps nothing between steps."""
        return cls([0] * len(rows), 0, ((), ()), len(rows), input_rows=rows)


def sampled_by(output: int) -> int:
    """In a step ahead, the token that this output of the step before will have sampled.

    It is negative, and the function is its own inverse.
    """
    return -1 - output


class ChunkRows(NamedTuple):
    """A scheduled chunk's rows in a flat batch, and its recurrent states."""

    first_row: int
    end_row: int
    state: int
    next_state: int


class FlatBatch(NamedTuple):
    """A batch laid flat, with a row for each token, as kernels want it."""

    tokens: list[int]
    positions: list[int]  # for RoPE
    slots: list[int]  # in the sequence's KV cache
    visible_ends: list[int]
    adapters: list[int]
    output_rows: list[int]  # those whose logits are wanted
    row_chunks: list[int]  # each row's index in `chunk_rows`
    chunk_rows: list[ChunkRows]
    snapshots: list[int]  # the state to write after each row, unless it is the blank one

    @classmethod
    def of(cls, batch: Sequence[ScheduledChunk]) -> "FlatBatch":
        if all(len(chunk.tokens) == 1 for chunk in batch):
            return cls._of_single_tokens(batch)
        flat = cls(*([] for _ in cls._fields))
        for chunk in batch:
            first, count = len(flat.tokens), len(chunk.tokens)
            slots = range(chunk.start, chunk.start + count)
            causal_ends = range(slots.start + 1, slots.stop + 1)
            flat.tokens.extend(chunk.tokens)
            flat.positions.extend(slots if chunk.rope_positions is None else chunk.rope_positions)
            flat.slots.extend(slots)
            flat.visible_ends.extend(
                causal_ends if chunk.visible_ends is None else chunk.visible_ends
            )
            flat.adapters.extend([chunk.adapter] * count)
            flat.output_rows.extend(range(first + count - chunk.outputs, first + count))
            flat.row_chunks.extend([len(flat.chunk_rows)] * count)
            flat.chunk_rows.append(ChunkRows(first, first + count, chunk.state, chunk.next_state))
            flat.snapshots.extend(chunk.snapshots)
            flat.snapshots.extend([BLANK_STATE] * (count - len(chunk.snapshots)))
        return flat

    @classmethod
    def _of_single_tokens(cls, batch: Sequence[ScheduledChunk]) -> "FlatBatch":
        """The same in a quarter of the time, which counts in decode on a GPU."""
        return cls(
            tokens=[own.tokens[0] for own in batch],
            positions=[
                own.start if own.rope_positions is None else own.rope_positions[0] for own in batch
            ],
            slots=[own.start for own in batch],
            visible_ends=[own.start + 1 for own in batch],
            adapters=[own.adapter for own in batch],
            output_rows=[row for row, own in enumerate(batch) if own.outputs],
            row_chunks=list(range(len(batch))),
            chunk_rows=[
                ChunkRows(n, n + 1, own.state, own.next_state) for n, own in enumerate(batch)
            ],
            snapshots=[BLANK_STATE] * len(batch),
        )


class PageTables(NamedTuple):
    """A batch's pages of one kind, which vLLM calls block tables."""

    row_pages: list[int]  # the page that each row's key and value go to
    pages: list[int]
    starts: list[int]  # where each chunk's table would start, had the window passed none of it

    @classmethod
    def of(cls, batch: Sequence[ScheduledChunk], kind: int, window: int) -> "PageTables":
        tables = cls([], [], [])
        for chunk in batch:
            pages, end = chunk.pages[kind], chunk.start + len(chunk.tokens)
            passed = first_seen(chunk.start, window) // PAGE
            tables.row_pages.extend([pages[slot // PAGE] for slot in range(chunk.start, end)])
            tables.starts.append(len(tables.pages) - passed)
            tables.pages.extend(pages[passed : pages_for(end)])
        return tables
