"""treadle's own way to store a matrix, and rounding to it without calibration.

Inputs are scaled, and rotated in groups. That leaves weights and activations bell-shaped, so a wide
group of either can share one scale.
"""

import hashlib
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from treadle.weights.dense import FloatCoding
from treadle.weights.grouped import GroupCoding, Grouped
from treadle.weights.stored import StoredMatrix
from treadle.weights.wrapped import Floats, Wrapped, rotated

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
    """0 if no group divides it."""
    return next((group for group in GROUPS if width % group == 0), 0)


def rotated_coding(bits: int, group: int) -> GroupCoding:
    coding = replace(symmetric_coding(bits), group=group, block=group, is_rotated=True)
    if bits not in _LEVELS:
        return coding
    table = tuple(level + _TABLE_ZERO for level in _LEVELS[bits]) * (16 >> bits)
    return replace(coding, zero=_TABLE_ZERO, table=table)


def behind_rotation(part: StoredMatrix, input_scales: Floats) -> Wrapped:
    rotation = group_for(part.shape[1])
    return Wrapped(part.shape, input_scales=input_scales, input_rotation=rotation, parts=[part])


def signs(width: int) -> Floats:
    """Without them, a rotation would gather inputs that are all alike into one outlier."""
    noise = np.frombuffer(hashlib.shake_128(b"treadle").digest(width), np.uint8)
    return np.where(noise & 1, np.float32(-1), np.float32(1))


def quantized(matrix: StoredMatrix, bits: int) -> StoredMatrix:
    """The matrix at `bits` a code. One that is already coded, or fits no groups, is unchanged."""
    group = group_for(matrix.shape[1])
    if isinstance(matrix, Wrapped) or not isinstance(matrix.coding, FloatCoding) or not group:
        return matrix
    coding, flips = rotated_coding(bits, group), signs(matrix.shape[1])

    def read(start: int, stop: int) -> Grouped:
        return rounded(rotated(matrix.read(start, stop).dequantize() * flips, group), coding)

    return behind_rotation(StoredMatrix(matrix.shape, coding, read, matrix.spans), flips)


def rounded(values: Floats, coding: GroupCoding) -> Grouped:
    groups = values.reshape(-1, coding.group)

    def trial(reach: float) -> tuple[Floats, Floats, Floats]:
        """Levels, the scales that fit them best, and how much of the squares those explain."""
        steps = groups * reciprocal(trial_scales(groups, coding, reach))[:, None]
        levels = nearest_levels(steps, coding)
        overlaps = np.vecdot(groups, levels)
        scales = overlaps / np.vecdot(levels, levels).clip(1)
        return levels, scales, scales * overlaps

    best = levels, scales, explained = trial(0)
    for other in map(trial, (-0.6, 0.6) if coding.table else ()):  # wide codes gain little
        is_better = other[2] > explained
        for ours, theirs in zip(best, other, strict=True):
            ours[is_better] = theirs[is_better]
    return from_levels(levels.reshape(values.shape), scales, coding)


def trial_scales(groups: Floats, coding: GroupCoding, reach: float | Floats) -> Floats:
    """One for each row. The best is usually found with a reach between -1 and 1."""
    if coding.table:
        sizes = np.sqrt(np.einsum("ij,ij->i", groups, groups) / coding.group)
        return np.asarray(sizes * ((1 + 0.12 * reach) / _SPREAD))
    low, high = groups.min(1), groups.max(1)
    # There is one more code below zero than above it: the largest weight gets that one.
    return np.asarray(np.where(high > -low, high, low) / (reach - coding.zero))


def reciprocal(scales: Floats) -> Floats:
    return np.reciprocal(np.where(scales == 0, np.float32(1), scales))


def nearest_levels(steps: Floats, coding: GroupCoding) -> Floats:
    """Levels count from the coding's zero."""
    if not coding.table:
        return np.rint(np.minimum(np.maximum(steps, -coding.zero), coding.zero - 1))
    halves = (2 * steps + 2 * _TABLE_ZERO).astype(np.intp)
    return _nearest_by_halves(coding.bits).take(halves, mode="clip")


def from_levels(levels: Floats, scales: Floats, coding: GroupCoding) -> Grouped:
    codes: NDArray[np.uint8] = (levels + coding.zero).astype(np.uint8, order="C")
    if coding.table:
        inverse = np.searchsorted(coding.table[: 1 << coding.bits], np.arange(256))
        codes = inverse.astype(np.uint8).take(codes)
    return Grouped(coding, codes, scales.astype(np.float16).reshape(len(codes), -1, 1))


@cache
def _nearest_by_halves(bits: int) -> Floats:
    """Levels are whole numbers, so the nearest changes only at multiples of a half."""
    levels = np.array(_LEVELS[bits], np.float32)
    middles = np.arange(-_TABLE_ZERO, _TABLE_ZERO, 0.5) + 0.25
    return np.asarray(levels[np.abs(middles[:, None] - levels).argmin(1)])
