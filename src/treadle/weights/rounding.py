"""Quantizing a float matrix without calibration, as it is read."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from treadle.weights.dense import FloatCoding
from treadle.weights.grouped import GroupCoding, Grouped
from treadle.weights.stored import StoredMatrix
from treadle.weights.wrapped import Wrapped

# The bits of a code in the layers, and in the embedding and head, which suffer more.
QUANTS = {"q8": (8, 8), "q4": (4, 6)}


def symmetric_coding(bits: int) -> GroupCoding:
    return GroupCoding(bits, zero=1 << bits - 1)


def quantized(matrix: StoredMatrix, bits: int) -> StoredMatrix:
    """The matrix at `bits` a code. One that is already coded, or fits no groups, is unchanged."""
    coding = symmetric_coding(bits)
    if isinstance(matrix, Wrapped):
        parts = [quantized(part, bits) for part in matrix.parts]
        return replace(matrix, parts=parts, experts=[quantized(m, bits) for m in matrix.experts])
    if not isinstance(matrix.coding, FloatCoding) or matrix.shape[1] % coding.block:
        return matrix
    return StoredMatrix(
        matrix.shape,
        coding,
        lambda start, stop: _round(matrix.read(start, stop).dequantize(), coding),
        matrix.spans,
    )


def _round(values: NDArray[np.float32], coding: GroupCoding) -> Grouped:
    # With groups as columns, every reduction runs over long vectors.
    groups = np.ascontiguousarray(values.reshape(-1, coding.group).T)
    low, high = groups.min(0), groups.max(0)
    # There is one more code below zero than above it: the largest weight gets that one.
    scales = np.where(high > -low, high, low) / -coding.zero
    steps = np.rint(groups / np.where(scales == 0, 1, scales))
    np.minimum(steps, coding.zero - 1, out=steps)
    # Given the codes, the least-squares scale loses less than the one that chose them.
    scales = np.einsum("ij,ij->j", groups, steps) / np.einsum("ij,ij->j", steps, steps).clip(1)
    codes = np.ascontiguousarray((steps + coding.zero).astype(np.uint8).T).reshape(values.shape)
    return Grouped(coding, codes, scales.astype(np.float16).reshape(len(values), -1, 1))
