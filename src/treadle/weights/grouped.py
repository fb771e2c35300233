"""Matrices of small integer codes, scaled in groups along each row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class GroupCoding:
    """A group-wise quantization: weight = unit * scale * (level - zero) + offset.

    A code is a level, or indexes `table`. A group is the run of a row's weights with one scale,
    and a block is the one or more groups that are stored together.

    The rule says where a group's scale and offset come from:

    - "halves": a block stores them as float16. If it spans several groups, the coding has two
      levels: each group multiplies the block's numbers by its own `factor - factor_zero`.
    - "zero point": a float16 scale, and a byte; the offset is `-scale * byte`.
    - "square": the scale is `(byte + 1) ** 2`, for a byte below 16.
    - "power": the scale is `2 ** (byte - 127)`.
    """

    bits: int
    zero: int = 0
    has_offsets: bool = False
    group: int = 32
    block: int = 32
    factor_bits: int = 0
    factor_zero: int = 0
    rule: Literal["halves", "zero point", "square", "power"] = "halves"
    table: tuple[int, ...] = ()  # 16 levels from 0 to 255
    unit: float = 1.0  # a power of two
    is_rotated: bool = False  # so a group's inputs have no outliers, and can share a scale too

    @property
    def terms(self) -> int:
        """How many numbers describe a group: a scale, and perhaps an offset."""
        return 2 if self.has_offsets else 1

    @property
    def halves(self) -> int:
        """How many float16 a block stores."""
        return {"halves": self.terms, "zero point": 1}.get(self.rule, 0)

    @property
    def has_byte(self) -> bool:
        return self.rule != "halves"

    @property
    def level_bits(self) -> int:
        return max(self.table).bit_length() if self.table else self.bits

    @property
    def bits_per_weight(self) -> float:
        per_group = self.terms * self.factor_bits + (8 if self.has_byte else 0)
        return self.bits + 16 * self.halves / self.block + per_group / self.group


@dataclass(frozen=True)
class Grouped:
    """Rows under a `GroupCoding`, with one byte a code. A back end packs them tightly."""

    coding: GroupCoding
    codes: NDArray[np.uint8]  # [out, in]
    scales: NDArray[np.float16] | None  # [out, blocks, halves]
    # [out, blocks, terms, groups in a block], or a rule's bytes as [out, blocks, 1, 1]
    factors: NDArray[np.uint8] | None = None

    def dequantize(self) -> NDArray[np.float32]:
        coding, terms = self.coding, self._terms()
        levels = np.array(coding.table)[self.codes] if coding.table else self.codes
        steps = levels.reshape(*terms.shape[:2], -1, coding.group).astype(np.float32) - coding.zero
        values = terms[:, :, 0, :, None] * np.float32(coding.unit) * steps
        if coding.has_offsets:
            values += terms[:, :, 1, :, None]
        return values.reshape(self.codes.shape)

    def _terms(self) -> NDArray[np.float32]:
        one = np.ones((), np.float32)
        scales = one if self.scales is None else self.scales.astype(np.float32)[..., None]
        factors = one if self.factors is None else self.factors.astype(np.float32)
        match self.coding.rule:
            case "zero point":
                return np.concatenate([scales, -scales * factors], 2)
            case "square":
                return np.square(factors + 1)
            case "power":
                return np.asarray(np.ldexp(one, factors.astype(np.int32) - 127))
        return scales * (factors - self.coding.factor_zero)


@dataclass(frozen=True)
class GroupedBlocks:
    """A grouped matrix still in its file's blocks, which `unpack` only moves and flips bits of."""

    coding: GroupCoding
    data: NDArray[np.uint8]  # [out, blocks, bytes]
    unpack: Callable[[NDArray[np.uint8]], Grouped]

    def dequantize(self) -> NDArray[np.float32]:
        return self.unpack(self.data).dequantize()
