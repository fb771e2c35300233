"""The grouped format, treadle's own quantization: its codings, levels and rotation.

Inputs are scaled, and rotated in groups by a Hadamard matrix. That leaves weights and activations
bell-shaped, so a wide group of either can share one scale.
"""

import hashlib
from dataclasses import replace

import numpy as np

from treadle.weights.grouped import GroupCoding
from treadle.weights.stored import StoredMatrix
from treadle.weights.wrapped import Floats, Wrapped

# The bits of a code in the layers, and in the embedding and head, which suffer more.
QUANTS = {"q8": (8, 8), "q4": (4, 6)}
WIDTHS = range(2, 9)
GROUPS = (128, 64, 32)
# Narrow codes stand for uneven levels, which suit a bell curve of this standard deviation.
_SPREAD, _TABLE_ZERO = 11.4, 32
_LEVELS = {
    2: (-17, -5, 5, 17),
    3: (-25, -15, -9, -3, 3, 9, 15, 25),
    4: (-30, -23, -18, -14, -10, -7, -4, -1, 2, 5, 8, 11, 15, 19, 24, 31),
}


def symmetric_coding(bits: int) -> GroupCoding:
    return GroupCoding(bits, zero=1 << bits - 1)


def group_for(width: int) -> int:
    """The largest group size that divides a width, or 0 if none does."""
    return next((group for group in GROUPS if width % group == 0), 0)


def rotated_coding(bits: int, group: int) -> GroupCoding:
    """The grouped format's coding for codes of so many bits."""
    coding = replace(symmetric_coding(bits), group=group, block=group, is_rotated=True)
    if bits not in _LEVELS:
        return coding
    table = tuple(level + _TABLE_ZERO for level in _LEVELS[bits]) * (16 >> bits)
    return replace(coding, zero=_TABLE_ZERO, table=table)


def levels_of(coding: GroupCoding) -> tuple[int, ...]:
    """The levels of a coding's table, counted from its zero."""
    return tuple(level - coding.zero for level in coding.table[: 1 << coding.bits])


def reach_factors(coding: GroupCoding, reaches: Floats) -> Floats:
    """The factors from a group's size to scales to try. The best reach is usually from -1 to 1.

    Under a table, the size is the root mean square. Otherwise it is the largest weight with its
    sign, which is to get the one code that has no counterpart above zero.
    """
    factors = (1 + 0.12 * reaches) / _SPREAD if coding.table else 1 / (reaches - coding.zero)
    return np.asarray(factors, np.float32)


def behind_rotation(part: StoredMatrix, input_scales: Floats) -> Wrapped:
    """The matrix for codes that were made for scaled and rotated inputs."""
    rotation = group_for(part.shape[1])
    return Wrapped(part.shape, input_scales=input_scales, input_rotation=rotation, parts=[part])


def signs(width: int) -> Floats:
    """Fixed random signs, which keep a rotation from gathering like inputs into one outlier."""
    noise = np.frombuffer(hashlib.shake_128(b"treadle").digest(width), np.uint8)
    return np.where(noise & 1, np.float32(-1), np.float32(1))
