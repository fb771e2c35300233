"""The images among a sequence's tokens, and what they change in its chunks."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from treadle.backends.batch import ScheduledChunk
from treadle.backends.image_encoder import ImageEncoder
from treadle.backends.sampler import Floats
from treadle.text.placeholders import ImageRun, PromptImage, vocabulary_ids


class ImageSpans:
    """A sequence's runs of placeholders, by their slots.

    Under M-RoPE an image takes fewer positions than tokens, so all later tokens' positions lag
    their slots. Where a run is bidirectional, its tokens all see one another.
    """

    def __init__(
        self, runs: Sequence[ImageRun], encoder: ImageEncoder, rows: Mapping[int, Floats]
    ) -> None:
        """`rows` has, by their keys, the images that are encoded at any time."""
        self._runs, self._encoder, self._rows = runs, encoder, rows
        self._starts, self._ends = [run.start for run in runs], [run.end for run in runs]
        self.end = runs[-1].end
        layouts = (run.token.image.layout for run in runs)
        self._lags = [0, *accumulate(each.tokens - each.positions for each in layouts)]

    def between(self, start: int, end: int) -> list[PromptImage]:
        """The images that have a token in these slots."""
        return list(dict.fromkeys(run.token.image for run in self._overlapping(start, end)))

    def uncut(self, slot: int) -> range:
        """The slots that must run together if a chunk would end here; none, where it may."""
        if self._encoder.is_bidirectional:
            for run in self._overlapping(slot, slot):
                return range(run.start, run.end)
        return range(slot, slot)

    def position(self, slot: int) -> int:
        """The RoPE position of a text token."""
        return slot - self._lags[bisect_right(self._ends, slot)]

    def applied(self, chunk: ScheduledChunk) -> ScheduledChunk:
        """The chunk as a back end takes it: with rows and positions, and with no placeholder."""
        slots = range(chunk.start, chunk.start + len(chunk.tokens))
        positions = list(map(self.position, slots)) if self._lags[-1] else None
        if not (runs := self._overlapping(slots.start, slots.stop)):
            return chunk._replace(rope_positions=positions)
        encoder, ends = self._encoder, [slot + 1 for slot in slots]
        rows = np.zeros((len(slots), encoder.width), np.float32)
        offsets = np.zeros((len(slots), 2), np.int64) if positions else None
        for start, end, token in runs:
            first, last = max(start, slots.start), min(end, slots.stop)
            here, count = slice(first - slots.start, last - slots.start), last - first
            own = slice(token.rows.start + first - start, token.rows.start + last - start)
            rows[here], ends[here] = self._rows[token.image.key][own], [end] * count
            if positions and offsets is not None and token.image.layout.offsets is not None:
                positions[here] = [self.position(start)] * count
                offsets[here] = token.image.layout.offsets[own]
        return chunk._replace(
            tokens=vocabulary_ids(chunk.tokens),
            input_rows=rows,
            rope_positions=positions,
            rope_offsets=offsets,
            visible_ends=ends if encoder.is_bidirectional else None,
        )

    def _overlapping(self, start: int, end: int) -> Sequence[ImageRun]:
        return self._runs[bisect_right(self._ends, start) : bisect_left(self._starts, end)]
