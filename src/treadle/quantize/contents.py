"""What a converted folder will hold, and how large that is."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.errors import TreadleError
from treadle.formats.quant.safetensors_formats import VERSION, VERSION_KEY
from treadle.graph import ops
from treadle.load.description import ModelDescription
from treadle.quantize.bit_allocation import Option, allot
from treadle.quantize.layers import Family, Unit, names_of
from treadle.quantize.output import as_json, plain_coding, plain_tensor, small_files
from treadle.quantize.targets import Target, grouped_bytes, grouped_table
from treadle.quantize.work import Arrays
from treadle.weights.rounding import WIDTHS, group_for

Allotment = Mapping[Unit, Option]

_LEAST_HEAD_BITS = 4  # unless asked for: the embeddings follow the head, and are not measured
_ENTRY_BYTES = 190  # the most for a tensor in a header and the index, besides its name in each
_MOST_TENSORS = 4  # for a quantized matrix
_SPARE_BYTES = 1000


class Contents:
    def __init__(
        self,
        model: ModelDescription,
        target: Target,
        families: Sequence[Family],
        head_bits: int | None,
    ) -> None:
        checkpoint = model.checkpoint
        self.families = [family for family in families if target.takes(family)]
        heads = [family for family in self.families if family.is_head]
        if not heads or len(self.families) == 1:
            raise TreadleError("the model's width is no multiple of 32; run it as it is")
        self._checkpoint, self._target, self._head = checkpoint, target, heads[0].units[0]
        self._head_widths = [head_bits] if head_bits else range(_LEAST_HEAD_BITS, WIDTHS.stop)
        self._splits_tie = heads[0].is_tied and not target.codes_tables
        self.files = small_files(checkpoint)

        weights, users = checkpoint.weights, ops.matrix_users(model.graph)
        products = [op for family in self.families for op in family.products]
        tables = {op.table for op in users if isinstance(op, ops.Embed)}
        coded = {op.matrix for op in products} - (tables if self._splits_tie else set())
        names = {name for matrix in coded for name in names_of(matrix, weights)}
        rest = {name: matrix for name, matrix in weights.taken.items() if name not in names}
        self._tables = {
            name: matrix
            for name, matrix in rest.items()
            if target.codes_tables and matrix in tables and group_for(matrix.shape[1])
        }
        self._plain = {name: matrix for name, matrix in rest.items() if name not in self._tables}
        self._layer_weights = sum(op.matrix.size for op in products if op not in self._head)

        stacks = [name for op in products for name in target.names(op)]
        entries = [*self._plain, *[*stacks, *self._tables] * _MOST_TENSORS]
        self._fixed_bytes = (
            sum(m.size * plain_coding(m).bits // 8 for m in self._plain.values())
            + sum(map(len, [*self.files.values(), as_json(checkpoint.config)]))
            + sum(_ENTRY_BYTES + 2 * len(name) for name in entries)
            + _SPARE_BYTES
        )

    def allot(
        self, sensitivities: Mapping[Unit, float], bits: float | None, size: int | None
    ) -> Allotment:
        """To `bits` a weight in the layers, or to `size` bytes in all."""
        options = {
            unit: [
                Option(width, self._bytes(unit, width), sensitivities[unit] * error)
                for width, error in self._target.errors.items()
                if unit != self._head or width in self._head_widths
            ]
            for family in self.families
            for unit in family.units
        }
        if bits:
            return allot(options, bits * self._layer_weights / 8, guest=self._head)
        assert size
        chosen = allot(options, size - self._fixed_bytes)
        if (least := self.most_bytes(chosen)) > size:
            raise TreadleError(
                f"the model takes {least:,} bytes at the least; raise --size to that"
            )
        return chosen

    def most_bytes(self, chosen: Allotment) -> int:
        return self._fixed_bytes + sum(option.nbytes for option in chosen.values())

    def rates(self, chosen: Allotment) -> dict[str, Any]:
        layers = sum(option.nbytes for unit, option in chosen.items() if unit != self._head)
        bits = round(8 * layers / self._layer_weights, 4)
        return {"bits": bits, "head_bits": chosen[self._head].bits}

    def uncalibrated(self, chosen: Allotment) -> Iterator[Arrays]:
        """All tensors but those of the families."""
        for name, table in self._tables.items():
            yield grouped_table(name, table, chosen[self._head].bits)
        for name, matrix in self._plain.items():
            yield {name: plain_tensor(matrix)}

    def config(self, chosen: Allotment) -> bytes:
        settings = {"quant_method": self._target.name, VERSION_KEY: VERSION, **self.rates(chosen)}
        settings |= self._target.settings
        untied = {"tie_word_embeddings": False} if self._splits_tie else {}
        return as_json(self._checkpoint.config | untied | {"quantization_config": settings})

    def _bytes(self, unit: Unit, bits: int) -> int:
        tables = self._tables.values() if unit == self._head else ()
        own = sum(self._target.nbytes(op, bits) for op in unit)
        return own + sum(grouped_bytes(table, bits) for table in tables)
