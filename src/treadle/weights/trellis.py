"""Trellis-coded matrices, as in QTIP and EXL3.

A tile of 16 by 16 weights is stored as a ring: a string of bits whose end joins its start. Each
weight has a position on the ring, its state is the 16 bits that end there, and a codebook hashes
that state to the weight.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

TILE = 16  # a ring holds a square of this many inputs and outputs
RING = TILE * TILE
# A state times the first of these, plus the second, is its hash.
HASHES = {"3inst": (89226354, 64248484), "mcg": (0xCBAC1FED, 0), "mul1": (0x83DCD12D, 0)}
# mul1 takes the sum of a hash's bytes along this line. The others mask and flip its bits, and add
# its two halves as float16.
MUL1_SLOPE, MUL1_START = 1774 / 2**18, -3.453125
FOLD_MASK, FOLD_FLIP = 0x8FFF8FFF, 0x3B603B60


@cache
def codebook(name: str) -> NDArray[np.float16]:
    """The weight of each state."""
    multiplier, addend = map(np.uint32, HASHES[name])
    hashes = np.arange(1 << 16, dtype=np.uint32) * multiplier + addend
    if name == "mul1":
        values = hashes.view(np.uint8).reshape(-1, 4).sum(1) * MUL1_SLOPE + MUL1_START
    else:
        values = (hashes & FOLD_MASK ^ FOLD_FLIP).view(np.float16).reshape(-1, 2).sum(1, float)
    return np.asarray(values, np.float16)


@dataclass(frozen=True)
class TrellisCoding:
    """A trellis quantization: its rate and its codebook."""

    pair_bits: int  # of two positions; if that is odd, the second has one more than the first
    codebook: str

    @property
    def bits_per_weight(self) -> float:
        return self.pair_bits / 2

    @property
    def multiplier(self) -> int:
        return HASHES[self.codebook][0]

    @property
    def addend(self) -> int:
        return HASHES[self.codebook][1]


@dataclass(frozen=True)
class Trellis:
    """Rows under a `TrellisCoding`, which are read in whole tiles.

    A ring is its words in order, each from its top bit. With p0 to p7 the binary digits of a
    position, its weight belongs to the tile's input p0 + 2 p3 + 4 p4 + 8 p1 and output p5 + 2 p6 +
    4 p7 + 8 p2.
    """

    coding: TrellisCoding
    words: NDArray[np.uint32]  # [out / 16, in / 16, 4 * pair_bits]

    def states(self) -> NDArray[np.uint16]:
        last_bits = np.arange(1, RING + 1) * self.coding.pair_bits // 2 - 1
        words, at = self.words.astype(np.uint64), last_bits // 32
        windows = words[..., at - 1] << 32 | words[..., at]
        return np.asarray(windows >> (31 - last_bits % 32).astype(np.uint64), np.uint16)

    def dequantize(self) -> NDArray[np.float32]:
        down, across, _ = self.words.shape
        values = codebook(self.coding.codebook)[self.states()].reshape(down, across, 8, 4, 2, 2, 2)
        by_output = values.transpose(0, 4, 2, 1, 5, 3, 6).reshape(down * TILE, across * TILE)
        return by_output.astype(np.float32)


@dataclass(frozen=True)
class RowTrellisCoding:
    bits: int

    @property
    def bits_per_weight(self) -> float:
        return self.bits + 16 / RING


@dataclass(frozen=True)
class RowTrellis:
    """A trellis-coded embedding table: each ring is a stretch of one row, under mul1.

    A record is a float16 scale, and then each position's fresh bits, from the lowest bit up.
    """

    coding: RowTrellisCoding
    records: NDArray[np.uint16]  # [out, rings, 1 + 16 * bits]

    def dequantize(self) -> NDArray[np.float32]:
        bits, records = self.coding.bits, self.records
        stream = np.unpackbits(records[..., 1:].view(np.uint8), axis=-1, bitorder="little")
        fresh = stream.reshape(*records.shape[:2], RING, bits) @ (1 << np.arange(bits))
        states = sum(np.roll(fresh, n, -1) << n * bits for n in range(-(-16 // bits))) & 0xFFFF
        values = codebook("mul1")[states].astype(np.float32) * records[..., :1].view(np.float16)
        return np.asarray(values).reshape(len(records), -1)
