"""Repacking stored blocks with one compiled kernel, several times as fast as NumPy does it.

Unpacking a block and packing it into a panel only moves and flips bits. Doing so to a few
patterns shows where each bit goes, so neither the formats nor the layout are written twice.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.isa import Isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.layouts import GroupedPanels
from treadle.backends.cpu.thread_pool import single_call
from treadle.weights.spans import Bytes

Words = NDArray[np.uint32]


class BitMoves:
    def __init__(
        self,
        pack: Callable[[Bytes, Words], None],
        block_bytes: int,
        layout: GroupedPanels,
        isa: Isa,
    ) -> None:
        """`pack` fills panels from `[rows, blocks, block_bytes]`."""
        # Pattern n has binary digit n - 1 of each bit's number, counted from 1. Pattern 0 is blank.
        numbers = np.arange(1, 8 * block_bytes + 1)
        digits = np.arange(len(numbers).bit_length())[:, None]
        patterns = np.packbits(np.vstack([0 * numbers, numbers >> digits & 1]), -1, "little")
        panels = np.zeros((len(patterns), layout.block_words), np.uint32)
        pack(patterns.repeat(layout.lanes, 0)[:, None], panels)

        fields, moves = [], []
        for at, size in layout.fields():
            bits = np.unpackbits(panels.view(np.uint8)[:, at : at + size], -1, bitorder="little")
            sources = ((bits[1:] ^ bits[0]).astype(int) << digits).sum(0) - 1
            masks = _masks(sources.tolist(), block_bytes)
            flips = int(bits[0] @ (1 << np.arange(8 * size)))
            fields.append((at, size, flips, len(masks)))
            moves += [(word, max(-up, 0), max(up, 0), mask) for (word, up), mask in masks.items()]
        self._fields, self._moves = np.array(fields, np.uint32), np.array(moves, np.uint32)
        self._layout, self._call = layout, single_call(Spec("repack.move_bits"), isa)

    def __call__(self, data: Bytes, target: Words) -> None:
        """Both must be contiguous, and the rows whole panels."""
        _, blocks, block_bytes = data.shape
        self._call(
            np.empty(blocks * -(-block_bytes // 4) * self._layout.lanes, np.int32),
            source=data,
            panels=len(target),
            blocks=blocks,
            block_bytes=block_bytes,
            fields=self._fields,
            field_count=len(self._fields),
            moves=self._moves,
            target=target,
            target_block_bytes=4 * self._layout.block_words,
        )


def _masks(sources: list[int], block_bytes: int) -> dict[tuple[int, int], int]:
    """A field's bits, by the word that they come from and how far up they move."""
    masks: dict[tuple[int, int], int] = defaultdict(int)
    for place, source in enumerate(sources):
        if source >= 0:
            word = source // 32
            first_bit = 8 * min(4 * word, block_bytes - 4)  # the last word stays within the block
            masks[word, place - (source - first_bit)] |= 1 << place
    return masks
