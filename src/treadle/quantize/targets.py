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
from treadle.quantize.blocks import LinearSet, names_of, slabs
from treadle.quantize.grouped import Encoder, input_scales
from treadle.quantize.hessians import Hessians
from treadle.quantize.output import Arrays
from treadle.quantize.trellis import encode_trellis
from treadle.util import machine
from treadle.weights import StoredMatrix, Weights
from treadle.weights.rounding import WIDTHS, group_for, rotated_coding, signs

_TIED_HEADS = {"model.embed_tokens.weight": "lm_head.weight", "emb.weight": "head.weight"}


class Target(ABC):
    """A format that `convert` writes. To add one, subclass this and name it in `TARGETS`."""

    name: ClassVar[str]
    # By the bits of a code, the variance of its error, relative to that of the weights.
    errors: ClassVar[Mapping[int, float]]
    codes_tables: ClassVar[bool]  # otherwise embeddings stay floats, and a tied head is a copy
    settings: ClassVar[Mapping[str, str]] = {}  # for the config, besides the rates

    def __init__(self, weights: Weights, options: LoadOptions) -> None:
        self.weights, self.options = weights, options

    def takes(self, linears: LinearSet) -> bool:
        """Whether the format can quantize these linears."""
        return True

    def names(self, op: Linear) -> list[str]:
        """The names of the matrices that a linear's rows are stored as, in equal shares."""
        return names_of(op.matrix, self.weights)

    @abstractmethod
    def nbytes(self, op: Linear, bits: int) -> int: ...

    @abstractmethod
    def encode(self, linears: LinearSet, hessians: Hessians, bits: Mapping[Linear, int]) -> Arrays:
        """The tensors of these linears, quantized to these bits."""


class GroupedTarget(Target):
    """The grouped format, treadle's own."""

    name, codes_tables = "grouped", True
    errors = {2: 0.11, 3: 0.032, 4: 0.008, 5: 0.0022, 6: 5.4e-4, 7: 1.35e-4, 8: 3.4e-5}  # noqa: RUF012

    def nbytes(self, op: Linear, bits: int) -> int:
        return grouped_bytes(op.matrix, bits, len(self.names(op)))

    def encode(self, linears: LinearSet, hessians: Hessians, bits: Mapping[Linear, int]) -> Arrays:
        scales, experts = input_scales(linears, hessians), len(hessians.counts)
        records: dict[Linear, list[Any]] = {op: [] for op in linears.ops}
        threads = self.options.threads or machine.usable_cores()
        for expert in range(experts):
            encoder = Encoder(linears, hessians, expert, scales)
            for op, own in records.items():
                coding = rotated_coding(bits[op], group_for(linears.width))
                rows = op.matrix.shape[0] // experts
                for slab in slabs(op.matrix, expert * rows, (expert + 1) * rows):
                    own.append(records_of(encoder.encode(slab, coding, threads)))
        tensors: Arrays = {}
        for op, own in records.items():
            names = self.names(op)
            for name, part in zip(names, np.split(np.concatenate(own), len(names)), strict=True):
                tensors |= {name + GROUPS: part, name + INPUT_SCALES: scales.astype(np.float16)}
        return tensors


class TrellisTarget(Target):
    """ExLlamaV3's trellis format, EXL3."""

    name, codes_tables = "exl3", False
    errors = {bits: 1.2 / 4**bits for bits in WIDTHS}  # noqa: RUF012
    # The version is that of an ExLlamaV3 which writes this layout.
    settings = {"version": "1.4.1", "codebook": "mul1", "out_scales": "always"}  # noqa: RUF012

    def takes(self, linears: LinearSet) -> bool:
        return linears.ops[0].blocks == 1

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

    def encode(self, linears: LinearSet, hessians: Hessians, bits: Mapping[Linear, int]) -> Arrays:
        tensors: Arrays = {}
        device, threads = self.options.device, self.options.threads
        for op in linears.ops:
            names = self.names(op)
            rows = op.matrix.shape[0] // len(names)
            for index, name in enumerate(names):
                hessian = hessians.damped(index * len(hessians.counts) // len(names))
                weights = op.matrix.read(index * rows, (index + 1) * rows).dequantize()
                layer = encode_trellis(weights, hessian, bits[op], device, threads).tensors
                tensors |= {name.removesuffix(".weight") + end: t for end, t in layer.items()}
        return tensors


def grouped_bytes(matrix: StoredMatrix, bits: int, tensors: int = 1) -> int:
    coding = rotated_coding(bits, group_for(matrix.shape[1]))
    return round(matrix.size * coding.bits_per_weight / 8) + 2 * matrix.shape[1] * tensors


def grouped_table(name: str, table: StoredMatrix, bits: int) -> Arrays:
    """The tensors of an embedding table, rounded plainly: it has no inputs to calibrate on."""
    coding, flips = rotated_coding(bits, group_for(table.shape[1])), signs(table.shape[1])
    parts = (rounded(slab, coding) for slab in slabs(table))
    records = np.concatenate([records_of(part) for part in parts])
    return {name + GROUPS: records, name + INPUT_SCALES: flips.astype(np.float16)}


TARGETS: dict[str, type[Target]] = {
    target.name: target for target in (GroupedTarget, TrellisTarget)
}
