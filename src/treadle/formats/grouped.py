"""treadle's own format, which docs/quantizing.md specifies."""

from collections.abc import Callable
from functools import cache

import numpy as np

from treadle.formats.bit_streams import fields, stream
from treadle.formats.layer import Layer, LayerReader
from treadle.spans import Bytes
from treadle.weights import GroupCoding, Grouped, StoredMatrix
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.rounding import WIDTHS, behind_rotation, group_for, rotated_coding

# What follows the name that the float tensor would have.
GROUPS, INPUT_SCALES = "_groups", "_input_scales"


def read_layer(layer: Layer) -> StoredMatrix:
    records = layer.take(GROUPS, ["U8"], None, None, None)
    scales = layer.floats(INPUT_SCALES, None)
    (rows, groups, size), group = records.shape, group_for(len(scales))
    if groups * group != len(scales) or (bits := 8 * (size - 2) / group) not in WIDTHS:
        raise records.invalid()
    coding = rotated_coding(int(bits), group)

    def read(start: int, stop: int) -> GroupedBlocks:
        return GroupedBlocks(coding, records.rows(start, stop), _unpacker(coding))

    return behind_rotation(StoredMatrix((rows, len(scales)), coding, read, (records.span,)), scales)


def records_of(matrix: Grouped) -> Bytes:
    """`[out, groups, bytes]`: each group's codes, and then its scale."""
    assert matrix.scales is not None
    codes = stream(matrix.codes, matrix.coding.bits).reshape(*matrix.scales.shape[:2], -1)
    return np.concatenate([codes, np.ascontiguousarray(matrix.scales).view(np.uint8)], 2)


@cache
def _unpacker(coding: GroupCoding) -> Callable[[Bytes], Grouped]:
    def unpack(records: Bytes) -> Grouped:
        codes = fields(records[..., :-2].reshape(len(records), -1), coding.bits)
        return Grouped(coding, codes, records[..., -2:].copy().view(np.float16))

    return unpack


METHODS = ["grouped"]
READERS = [LayerReader(GROUPS, "U8", read_layer, ending="")]
