"""Recognizing a step that was launched ahead, when the engine comes to ask for it."""

from collections.abc import Sequence
from typing import Any

from treadle.backends.batch import ScheduledChunk, sampled_by
from treadle.backends.kv_cache import PAGE


class LaunchedStep:
    """The chunks of a decode step whose forward pass is under way.

    It stands only until another step runs, or a page or a state that it used is written.
    """

    def __init__(self, chunks: Sequence[ScheduledChunk], sampled: Sequence[int]) -> None:
        """`sampled` has the tokens of the step before, which the chunks name by `sampled_by`."""
        self._rows = {
            _identity(chunk, sampled[sampled_by(chunk.tokens[0])]): row
            for row, chunk in enumerate(chunks)
        }

    def rows_of(self, batch: Sequence[ScheduledChunk]) -> list[int]:
        """Each chunk's row in it, or nothing unless each has one of its own."""
        rows = [
            self._rows.get(_identity(chunk, chunk.tokens[0]), -1)
            for chunk in batch
            if len(chunk.tokens) == chunk.outputs == 1 and chunk.input_rows is None
        ]
        return rows if len({*rows} - {-1}) == len(batch) else []

    def ends_in(self, kind: int, page: int) -> bool:
        """Whether this is one of the pages by which it knows a chunk."""
        return any(page in identity[kind] for identity in self._rows)


def _identity(chunk: ScheduledChunk, token: int) -> tuple[Any, ...]:
    """All that the result of a chunk with one token depends on: pages of each kind, and numbers.

    The pages of its slot and of the one before stand for all, as sequences that share a page have
    the same tokens up to it.
    """
    start, positions = chunk.start, chunk.rope_positions
    latest = slice((start - 1) // PAGE, start // PAGE + 1)
    pages = [tuple(own[latest]) for own in chunk.pages]
    position = start if positions is None else positions[0]
    return *pages, token, start, position, chunk.adapter, chunk.state, chunk.next_state
