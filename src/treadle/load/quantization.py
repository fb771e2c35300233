"""Rounding a matrix to treadle's own format, without calibration."""

import numpy as np

from treadle.weights import FloatCoding, GroupCoding, Grouped, StoredMatrix, Wrapped
from treadle.weights.rounding import (
    behind_rotation,
    group_for,
    levels_of,
    reach_factors,
    rotated_coding,
    signs,
)
from treadle.weights.wrapped import Floats


def quantized(matrix: StoredMatrix, bits: int) -> StoredMatrix:
    """The matrix at `bits` a code. One that is already coded, or fits no groups, is unchanged."""
    group = group_for(matrix.shape[1])
    if isinstance(matrix, Wrapped) or not isinstance(matrix.coding, FloatCoding) or not group:
        return matrix
    coding = rotated_coding(bits, group)

    def read(start: int, stop: int) -> Grouped:
        return rounded(matrix.read(start, stop).dequantize(), coding)

    part = StoredMatrix(matrix.shape, coding, read, matrix.spans)
    return behind_rotation(part, signs(matrix.shape[1]))


def rounded(weights: Floats, coding: GroupCoding) -> Grouped:
    """For inputs that are scaled by `signs`. A row's result does not depend on the other rows."""
    from treadle.backends.cpu.isa import chosen_isa  # a GPU's run may need no LLVM otherwise
    from treadle.backends.cpu.jit import Spec
    from treadle.backends.cpu.thread_pool import single_call

    (rows, width), group = weights.shape, coding.group
    # Wide codes gain little from a choice of scales.
    reaches = np.array([0, -0.6, 0.6] if coding.table else [0], np.float32)
    codes, scales = np.empty((rows, width), np.uint8), np.empty((rows, width // group, 1), "f4")
    single_call(Spec("rounding.plainly", (group, levels_of(coding), coding.zero)), chosen_isa())(
        codes,
        weights=np.ascontiguousarray(weights, np.float32),
        groups=scales.size,
        flips=signs(width),
        width=width,
        factors=reach_factors(coding, reaches),
        trial_count=len(reaches),
        codes=codes,
        scales=scales,
    )
    return Grouped(coding, codes, scales.astype(np.float16))
