"""The formats that a model can be converted to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from treadle.backends.packing import round_up
from treadle.formats.quant.exl3 import ROTATION
from treadle.formats.quant.treadle_format import GROUPS, INPUT_SCALES, member_names, records_of
from treadle.graph.ops import Linear
from treadle.load.quantization import rounded
from treadle.options import LoadOptions
from treadle.quantize.grouped import Encoder, input_scales, slabs
from treadle.quantize.hessians import Moments
from treadle.quantize.layers import Family, names_of
from treadle.quantize.trellis import encode_trellis
from treadle.quantize.work import Arrays
from treadle.util import machine
from treadle.weights import StoredMatrix, Weights
from treadle.weights.rounding import WIDTHS, group_for, rotated_coding, signs

_TIED_HEADS = {"model.embed_tokens.weight": "lm_head.weight", "emb.weight": "head.weight"}


class Target(ABC):
    name: ClassVar[str]
    # By the bits of a code, the variance of its error, relative to that of the weights.
    errors: ClassVar[Mapping[int, float]]
    codes_tables: ClassVar[bool]  # otherwise embeddings stay floats, and a tied head is a copy
    settings: ClassVar[Mapping[str, str]] = {}  # for the config, besides the rates

    def __init__(self, weights: Weights, options: LoadOptions) -> None:
        self.weights, self.options = weights, options

    def takes(self, family: Family) -> bool:
        return True

    def names(self, op: Linear) -> list[str]:
        """Of the matrices that its rows are stored as, in equal shares."""
        return names_of(op.matrix, self.weights)

    @abstractmethod
    def nbytes(self, op: Linear, bits: int) -> int: ...

    @abstractmethod
    def encode(self, family: Family, moments: Moments, bits: Mapping[Linear, int]) -> Arrays:
        """The tensors of the family's products."""


class GroupedTarget(Target):
    name, codes_tables = "grouped", True
    errors = {2: 0.11, 3: 0.032, 4: 0.008, 5: 0.0022, 6: 5.4e-4, 7: 1.35e-4, 8: 3.4e-5}  # noqa: RUF012

    def nbytes(self, op: Linear, bits: int) -> int:
        return grouped_bytes(op.matrix, bits, len(self.names(op)))

    def encode(self, family: Family, moments: Moments, bits: Mapping[Linear, int]) -> Arrays:
        scales, owners = input_scales(family, moments), len(moments.counts)
        records: dict[Linear, list[Any]] = {op: [] for op in family.products}
        threads = self.options.threads or machine.usable_cores()
        for owner in range(owners):
            encoder = Encoder.of(family, moments, owner, scales)
            for op, own in records.items():
                coding = rotated_coding(bits[op], group_for(family.width))
                rows = op.matrix.shape[0] // owners
                for slab in slabs(op.matrix, owner * rows, (owner + 1) * rows):
                    own.append(records_of(encoder.encode(slab, coding, threads)))
        tensors: Arrays = {}
        for op, own in records.items():
            names = self.names(op)
            for name, part in zip(names, np.split(np.concatenate(own), len(names)), strict=True):
                tensors |= {name + GROUPS: part, name + INPUT_SCALES: scales.astype(np.float16)}
        return tensors


class TrellisTarget(Target):
    name, codes_tables = "exl3", False
    errors = {bits: 1.2 / 4**bits for bits in WIDTHS}  # noqa: RUF012
    # The version is that of an ExLlamaV3 which writes this layout.
    settings = {"version": "1.4.1", "codebook": "mul1", "out_scales": "always"}  # noqa: RUF012

    def takes(self, family: Family) -> bool:
        return family.products[0].blocks == 1

    def names(self, op: Linear) -> list[str]:
        """A tied head gets a name of its own, and so does each expert in a stack."""
        name, *others = names = super().names(op)
        if name in _TIED_HEADS:
            return [_TIED_HEADS[name]]
        return member_names(name, op.experts) if op.router and not others else names

    def nbytes(self, op: Linear, bits: int) -> int:
        count = len(self.names(op))
        shape = op.matrix.shape[0] // count, op.matrix.shape[1]
        outputs, inputs = (round_up(length, ROTATION) for length in shape)
        return count * (outputs * inputs * bits // 8 + 2 * (outputs + inputs) + 4)

    def encode(self, family: Family, moments: Moments, bits: Mapping[Linear, int]) -> Arrays:
        tensors: Arrays = {}
        device, threads = self.options.device, self.options.threads
        for op in family.products:
            names = self.names(op)
            rows = op.matrix.shape[0] // len(names)
            for index, name in enumerate(names):
                hessian = moments.hessian(index * len(moments.counts) // len(names))
                weights = op.matrix.read(index * rows, (index + 1) * rows).dequantize()
                layer = encode_trellis(weights, hessian, bits[op], device, threads).tensors
                tensors |= {name.removesuffix(".weight") + end: t for end, t in layer.items()}
        return tensors


def grouped_bytes(matrix: StoredMatrix, bits: int, tensors: int = 1) -> int:
    coding = rotated_coding(bits, group_for(matrix.shape[1]))
    return round(matrix.size * coding.bits_per_weight / 8) + 2 * matrix.shape[1] * tensors


def grouped_table(name: str, table: StoredMatrix, bits: int) -> Arrays:
    """An embedding has no inputs to calibrate on."""
    coding, flips = rotated_coding(bits, group_for(table.shape[1])), signs(table.shape[1])
    parts = (rounded(slab, coding) for slab in slabs(table))
    records = np.concatenate([records_of(part) for part in parts])
    return {name + GROUPS: records, name + INPUT_SCALES: flips.astype(np.float16)}


TARGETS: dict[str, type[Target]] = {
    target.name: target for target in (GroupedTarget, TrellisTarget)
}
