"""Matrices of small integer codes, scaled in groups along each row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class GroupCoding:
    """weight = scale * (code - zero) + offset, with a scale and offset for each group.

    A block stores one float16 scale (and offset). If it spans several groups, the coding has two
    levels: each group multiplies the block's numbers by its own `factor - factor_zero`.
    """

    bits: int
    zero: int = 0
    has_offsets: bool = False
    group: int = 32
    block: int = 32
    factor_bits: int = 0
    factor_zero: int = 0

    @property
    def terms(self) -> int:
        """How many numbers describe a group: a scale, and perhaps an offset."""
        return 1 + self.has_offsets

    @property
    def bits_per_weight(self) -> float:
        return self.bits + self.terms * (16 / self.block + self.factor_bits / self.group)


@dataclass(frozen=True)
class Grouped:
    """One byte a code: a back end packs these tightly, a slab of rows at a time."""

    coding: GroupCoding
    codes: NDArray[np.uint8]  # [out, in]
    scales: NDArray[np.float16]  # [out, blocks, terms]
    factors: NDArray[np.uint8] | None = None  # [out, blocks, terms, groups in a block]

    def dequantize(self) -> NDArray[np.float32]:
        coding = self.coding
        terms = self.scales.astype(np.float32)[..., None]
        if self.factors is not None:
            terms = terms * (self.factors.astype(np.float32) - coding.factor_zero)
        codes = self.codes.reshape(*terms.shape[:2], -1, coding.group).astype(np.float32)
        values = terms[:, :, 0, :, None] * (codes - coding.zero)
        if coding.has_offsets:
            values += terms[:, :, 1, :, None]
        return values.reshape(self.codes.shape)
