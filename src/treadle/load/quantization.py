"""Quantizing while loading (--quant): rounding to the grouped format, without calibration."""

from collections.abc import Collection

import numpy as np

from treadle.graph.model import Model
from treadle.graph.ops import Embed, Linear, in_order
from treadle.graph.passes import changing_matrices
from treadle.weights import GroupCoding, Grouped, StoredMatrix, rounding
from treadle.weights.dense import F8, F16, F32, Dense
from treadle.weights.rounding import group_for, levels_of, signs
from treadle.weights.stored import sliceable, submatrix
from treadle.weights.wrapped import Floats


def quantized_model(
    model: Model, layer_bits: int, head_bits: int, kept: Collection[StoredMatrix] = ()
) -> Model:
    """The model with its float matrices quantized, but those `kept`. Tables get the head's bits."""
    bits: dict[StoredMatrix, int] = {}
    keeps_floats = set(kept)
    for op in in_order(*model.outputs.values()):
        if isinstance(op, Embed) and op.by == "adapters":  # masks must stay exact
            keeps_floats.add(op.table)
        elif isinstance(op, Linear) and op.keeps_floats:
            keeps_floats.add(op.matrix)
        elif isinstance(op, Linear) and op is not model.head:
            # A dense matmul with fewer outputs than inputs suffers most, so it gets a bit more.
            narrows = op.width < op.x.width and not op.router
            bits[op.matrix] = min(8, layer_bits + 1) if narrows else layer_bits

    def change(matrix: StoredMatrix) -> StoredMatrix:
        return matrix if matrix in keeps_floats else quantized(matrix, bits.get(matrix, head_bits))

    return model.rewrite(changing_matrices(change))


def halved_model(model: Model) -> Model:
    """The model with its float32 matrices as float16, which x86 multiplies twice as fast."""

    def change(matrix: StoredMatrix) -> StoredMatrix:
        def read(start: int, stop: int) -> Dense:
            return Dense.rounded(matrix.read(start, stop).dequantize(), F16)

        is_single = matrix.float_coding == F32
        return StoredMatrix(matrix.shape, F16, read, matrix.spans) if is_single else matrix

    return model.rewrite(changing_matrices(change))


def quantized(matrix: StoredMatrix, bits: int) -> StoredMatrix:
    """The matrix at `bits` a code. One that is already coded, or fits no groups, is unchanged."""
    group = group_for(matrix.shape[1])
    if not group or not (matrix.float_coding or matrix.coding == F8):
        return matrix
    coding = rounding.rotated_coding(bits, group)

    def part(rows: range, columns: range) -> StoredMatrix:
        floats = submatrix(matrix, rows, columns)

        def read(start: int, stop: int) -> Grouped:
            return rounded(floats.read(start, stop).dequantize(), coding, columns.start)

        return StoredMatrix(floats.shape, coding, read, floats.spans)

    codes = sliceable(part, matrix.shape, (1, group))
    return rounding.behind_rotation(codes, signs(matrix.shape[1]))


def rounded(weights: Floats, coding: GroupCoding, first: int = 0) -> Grouped:
    """Rows rounded to nearest, for inputs scaled by `signs`. Each is independent of the others.

    They may be only the columns from the `first` on.
    """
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
        flips=signs(first + width)[first:],
        width=width,
        factors=rounding.reach_factors(coding, reaches),
        trial_count=len(reaches),
        codes=codes,
        scales=scales,
    )
    return Grouped(coding, codes, scales.astype(np.float16))
