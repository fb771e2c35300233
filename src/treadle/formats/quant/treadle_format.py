"""treadle's own format, which docs/quantizing.md specifies."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.formats.quant.bit_packing import joined, stream, stream_blocks
from treadle.formats.quant.layer_reader import Layer, LayerReader
from treadle.weights import Grouped, StoredMatrix
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.rounding import WIDTHS, behind_rotation, group_for, rotated_coding
from treadle.weights.spans import Bytes
from treadle.weights.wrapped import stack_experts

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


_MEMBER = re.compile(r"(?P<stack>.+)\.expert\.(?P<number>\d{1,4})\.weight")


def member_names(stack: str, count: int) -> list[str]:
    return [f"{stack}.expert.{number}.weight" for number in range(count)]


def restacked(tensors: Mapping[str, StoredMatrix]) -> dict[str, StoredMatrix]:
    found: dict[str, StoredMatrix] = {}
    members: dict[str, dict[int, StoredMatrix]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if member := _MEMBER.fullmatch(name):
            members[member["stack"]][int(member["number"])] = tensor
        else:
            found[name] = tensor
    for name, by_number in members.items():
        experts = [by_number[number] for number in sorted(by_number)]
        whole = stack_experts(experts)
        found[name] = _Padded(whole.shape, whole.coding, whole.read, whole.spans, experts)
    return found


@dataclass(frozen=True, eq=False)
class _Padded(StoredMatrix):
    """Each expert has padding of its own."""

    experts: Sequence[StoredMatrix] = ()

    def as_shape(self, rows: int, columns: int) -> Any:
        each, left_over = divmod(rows, len(self.experts))
        fitted = [m for expert in self.experts if (m := expert.as_shape(each, columns))]
        return stack_experts(fitted) if len(fitted) == len(self.experts) and not left_over else None
