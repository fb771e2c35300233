"""The folders that `treadle convert` writes, which docs/quantizing.md specifies.

Their layers are in the grouped format, which is read here, or in EXL3. A stack of experts may be
stored expert by expert, as EXL3 needs.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.formats.quant.bit_packing import join_blocks, pack_bits, stream_blocks
from treadle.formats.quant.layer_reader import LayerReader
from treadle.weights import Grouped, StoredMatrix
from treadle.weights.grouped import GroupedBlocks
from treadle.weights.rounding import WIDTHS, behind_rotation, group_for, rotated_coding
from treadle.weights.spans import Bytes
from treadle.weights.stored import divided, sliceable
from treadle.weights.wrapped import stack_experts

# What follows the name that the float tensor would have.
GROUPS, INPUT_SCALES = "_groups", "_input_scales"
DRAFT_HEAD = "draft_head"  # the setting with a draft head's config, and its tensors' first name
_MEMBER = re.compile(r"(?P<stack>.+)\.expert\.(?P<number>\d{1,4})\.weight")


def read_layer(layer: LayerReader) -> StoredMatrix:
    """A layer in the grouped format."""
    records = layer.take(GROUPS, ["U8"], None, None, None)
    scales = layer.floats(INPUT_SCALES, None)
    (rows, groups, size), group = records.shape, group_for(len(scales))
    bits = 8 * (size - 2) / group  # the last two bytes are the scale
    if groups * group != len(scales) or bits not in WIDTHS:
        raise records.invalid()
    coding = rotated_coding(int(bits), group)

    def part(outputs: range, inputs: range) -> StoredMatrix:
        first, own = outputs.start, divided(inputs, group)

        def read(start: int, stop: int) -> GroupedBlocks:
            return stream_blocks(coding, records.rows(first + start, first + stop, own))

        return StoredMatrix((len(outputs), len(inputs)), coding, read, (records.span,))

    return behind_rotation(sliceable(part, (rows, len(scales)), (1, group)), scales)


def records_of(matrix: Grouped) -> Bytes:
    """A matrix as it is stored, `[out, groups, bytes]`: each group's codes, and then its scale."""
    return join_blocks(
        matrix.coding, pack_bits(matrix.codes, matrix.coding.bits), matrix.scales
    ).data


def member_names(stack: str, count: int) -> list[str]:
    """The names under which a stack's experts are stored one by one."""
    return [f"{stack}.expert.{number}.weight" for number in range(count)]


def restacked(tensors: Mapping[str, StoredMatrix]) -> dict[str, StoredMatrix]:
    """The tensors, with the experts that were stored one by one as stacks again."""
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
        found[name] = _PaddedStack(whole.shape, whole.coding, whole.read, whole.spans, experts)
    return found


@dataclass(frozen=True, eq=False)
class _PaddedStack(StoredMatrix):
    """A stack of experts, each of which has padding of its own."""

    experts: Sequence[StoredMatrix] = ()

    def as_shape(self, rows: int, columns: int) -> Any:
        each, left_over = divmod(rows, len(self.experts))
        fitted = [m for expert in self.experts if (m := expert.as_shape(each, columns))]
        return stack_experts(fitted) if len(fitted) == len(self.experts) and not left_over else None
