"""treadle's own format, which docs/quantizing.md specifies."""

from treadle.formats.quant.bit_streams import stream
from treadle.formats.quant.layer import Layer, LayerReader
from treadle.formats.quant.stream_blocks import joined, stream_blocks
from treadle.weights import Grouped, StoredMatrix
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.rounding import WIDTHS, behind_rotation, group_for, rotated_coding
from treadle.weights.spans import Bytes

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
        return stream_blocks(coding, records.rows(start, stop))

    return behind_rotation(StoredMatrix((rows, len(scales)), coding, read, (records.span,)), scales)


def records_of(matrix: Grouped) -> Bytes:
    """`[out, groups, bytes]`: each group's codes, and then its scale."""
    return joined(matrix.coding, stream(matrix.codes, matrix.coding.bits), matrix.scales).data


METHODS = ["grouped"]
READERS = [LayerReader(GROUPS, "U8", read_layer, ending="")]
