"""Bit allocation, and the contents and size of the converted folder that follow from it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.formats.quant.safetensors_formats import PLAIN_VERSION, SIDE_PARTS_VERSION, VERSION_KEY
from treadle.graph import ops
from treadle.load.description import ModelDescription
from treadle.quantize.blocks import LinearSet, Unit, names_of
from treadle.quantize.output import Arrays, as_json, plain_coding, plain_tensor, small_files
from treadle.quantize.side_parts import SidePart
from treadle.quantize.targets import Target, grouped_bytes, grouped_table
from treadle.weights import StoredMatrix
from treadle.weights.rounding import WIDTHS, group_for

_LEAST_HEAD_BITS = 4  # unless asked for: the embeddings follow the head, and are not measured
_ENTRY_BYTES = 190  # the most for a tensor in a header and the index, besides its name in each
_MOST_TENSORS = 4  # for a quantized matrix
_SPARE_BYTES = 1000


class Width(NamedTuple):
    """One choice of bits for a unit, with its size and its expected loss."""

    bits: int
    nbytes: int
    loss: float


Allocation = Mapping[Unit, Width]


def allocate_bits(
    options: Mapping[Unit, Sequence[Width]], budget: float, guest: Unit | None = None
) -> dict[Unit, Width]:
    """A width for each unit: all start at their first, and bytes go where they save most loss.

    The guest's bytes are not counted. It gets those that save as much as the others' do.
    """
    chosen = {key: own[0] for key, own in options.items()}
    spare = budget - sum(option.nbytes for key, option in chosen.items() if key != guest)
    steps = [(key, old, new) for key, own in options.items() for old, new in pairwise(own)]
    steps.sort(key=lambda step: (step[2].loss - step[1].loss) / (step[2].nbytes - step[1].nbytes))
    is_short = False
    for key, old, new in steps:
        if chosen[key] != old or (key == guest and is_short):
            continue
        cost = 0 if key == guest else new.nbytes - old.nbytes
        if cost <= max(0, spare):
            chosen[key], spare = new, spare - cost
        else:
            is_short = True
    return chosen


class Contents:
    """What a converted folder will hold: quantized linears, tables, plain tensors and files."""

    def __init__(
        self,
        source: ModelDescription,
        target: Target,
        sets: list[LinearSet],
        head_bits: int | None,
        side_parts: Sequence[SidePart] = (),
    ) -> None:
        checkpoint = source.checkpoint
        self.linear_sets = [linears for linears in sets if target.takes(linears)]
        heads = [linears.head for linears in self.linear_sets if linears.head]
        if not heads or len(self.linear_sets) == 1:
            raise TreadleError("the model's width is no multiple of 32; run it as it is")
        self._target, self._head = target, heads[0]
        self._head_widths = [head_bits] if head_bits else range(_LEAST_HEAD_BITS, WIDTHS.stop)
        self._splits_tie = any(linears.is_tied for linears in sets) and not target.codes_tables
        self.files = small_files(checkpoint)

        weights, users = checkpoint.weights, ops.matrix_users(source.graph)
        coded_ops = [op for linears in self.linear_sets for op in linears.ops]
        tables = {op.table for op in users if isinstance(op, ops.Embed)}
        coded = {op.matrix for op in coded_ops} - (tables if self._splits_tie else set())
        names = {name for matrix in coded for name in names_of(matrix, weights)}
        rest = {name: matrix for name, matrix in weights.taken.items() if name not in names}
        self._tables = {
            name: matrix
            for name, matrix in rest.items()
            if target.codes_tables and matrix in tables and group_for(matrix.shape[1])
        }
        self._plain = {name: matrix for name, matrix in rest.items() if name not in self._tables}
        self._rounded: dict[str, tuple[StoredMatrix, int]] = {}  # each with its bits
        for part in side_parts:
            rounded, plain = part.tensors()
            self._rounded |= {name: (matrix, part.bits) for name, matrix in rounded.items()}
            self._plain |= plain
        self._config = checkpoint.config | {
            part.name: part.checkpoint.config for part in side_parts
        }
        self._version = SIDE_PARTS_VERSION if side_parts else PLAIN_VERSION
        self._layer_weights = sum(op.matrix.size for op in coded_ops if op not in self._head)

        stacks = [name for op in coded_ops for name in target.names(op)]
        entries = [*self._plain, *[*stacks, *self._tables, *self._rounded] * _MOST_TENSORS]
        self._fixed_bytes = (
            sum(m.size * plain_coding(m).bits // 8 for m in self._plain.values())
            + sum(grouped_bytes(matrix, bits) for matrix, bits in self._rounded.values())
            + sum(map(len, [*self.files.values(), as_json(self._config)]))
            + sum(_ENTRY_BYTES + 2 * len(name) for name in entries)
            + _SPARE_BYTES
        )

    def allocate(
        self, sensitivities: Mapping[Unit, float], bits: float | None, size: int | None
    ) -> Allocation:
        """The widths that give `bits` a weight in the layers, or `size` bytes in all."""
        options = {
            unit: [
                Width(width, self._bytes(unit, width), sensitivities[unit] * error)
                for width, error in self._target.errors.items()
                if unit != self._head or width in self._head_widths
            ]
            for linears in self.linear_sets
            for unit in linears.units
        }
        if bits:
            return allocate_bits(options, bits * self._layer_weights / 8, guest=self._head)
        assert size
        chosen = allocate_bits(options, size - self._fixed_bytes)
        if (least := self.most_bytes(chosen)) > size:
            raise TreadleError(f"the model takes at least {least:,} bytes; raise --size to that")
        return chosen

    def most_bytes(self, chosen: Allocation) -> int:
        return self._fixed_bytes + sum(option.nbytes for option in chosen.values())

    def rates(self, chosen: Allocation) -> dict[str, Any]:
        layers = sum(option.nbytes for unit, option in chosen.items() if unit != self._head)
        bits = round(8 * layers / self._layer_weights, 4)
        return {"bits": bits, "head_bits": chosen[self._head].bits}

    def uncalibrated(self, chosen: Allocation) -> Iterator[Arrays]:
        """All tensors but those of the linear sets."""
        for name, table in self._tables.items():
            yield grouped_table(name, table, chosen[self._head].bits)
        for name, (matrix, bits) in self._rounded.items():
            yield grouped_table(name, matrix, bits)
        for name, matrix in self._plain.items():
            yield {name: plain_tensor(matrix)}

    def config(self, chosen: Allocation) -> bytes:
        settings = {"quant_method": self._target.name, VERSION_KEY: self._version}
        settings |= {**self.rates(chosen), **self._target.settings}
        untied = {"tie_word_embeddings": False} if self._splits_tie else {}
        return as_json(self._config | untied | {"quantization_config": settings})

    def _bytes(self, unit: Unit, bits: int) -> int:
        tables = self._tables.values() if unit == self._head else ()
        own = sum(self._target.nbytes(op, bits) for op in unit)
        return own + sum(grouped_bytes(table, bits) for table in tables)
