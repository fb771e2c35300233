"""Matrices in the GPU's layout, packed there while they are read.

Each array is `[index, output feature, words]`, so a block of features reads one contiguous piece
for each chunk of 128 inputs:

- `codes`, by chunk: the planes of the codes, one after the other. The two halves of a word hold
  the codes of neighbouring inputs, field by field, so one mask yields two float16 at once.
  The words of 32 inputs take their pairs in turn, as the threads of a tensor core do.
  For a float matrix, the weights themselves. For a trellis, each 16 features' eight rings.
- `scales`, by chunk or larger block, and then by term: the float16. For 8-bit floats, a float32.
- `factors`, by chunk and term: the groups' factors, paired like codes; or a rule's bytes, in order
  and narrowed where they can be.

A trellis table is only looked up, and stays as it is stored.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.cuda.device import Device
from treadle.backends.cuda.kernels import weights as kernels
from treadle.backends.packing import fill_slabs, planes, round_up
from treadle.graph import ops
from treadle.weights import Coding, Dense, FloatCoding, GroupCoding, Grouped, StoredMatrix
from treadle.weights.dense import F8, F32
from treadle.weights.stored import unpacked
from treadle.weights.trellis import RING, TILE, RowTrellis, RowTrellisCoding, Trellis, TrellisCoding

CHUNK: int = kernels.CHUNK.value
FEATURE_BLOCK = 128  # the most output features in a tile
_SLAB_WEIGHTS = 1 << 22
_FLOAT_TYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.int16,
    F8.name: torch.int8,
}


def _factor_width(coding: GroupCoding) -> int:
    if coding.factor_bits == 4 or (coding.rule == "square" and coding.group < CHUNK):
        return 4
    return 8 if coding.has_byte or coding.factor_bits else 0


class Arrays(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    factors: torch.Tensor | None = None


@dataclass(frozen=True)
class PackedMatrix:
    """The rows of a gated matrix's two parts alternate."""

    stored: StoredMatrix
    parts: int = 1
    experts: int = 1

    @classmethod
    def of(cls, op: ops.Embed | ops.Linear) -> "PackedMatrix":
        return (
            cls(op.table) if isinstance(op, ops.Embed) else cls(op.matrix, 1 + op.gated, op.stacked)
        )

    @property
    def part_rows(self) -> int:
        return self.stored.shape[0] // self.parts // self.experts

    @property
    def features(self) -> int:
        """Each expert's fill whole blocks."""
        return self.experts * round_up(self.parts * self.part_rows, FEATURE_BLOCK)

    @property
    def chunks(self) -> int:
        return round_up(self.stored.shape[1], CHUNK) // CHUNK

    @property
    def kernel_coding(self) -> Coding | None:
        """Floats are told by the types of their arrays."""
        return None if isinstance(self.stored.coding, FloatCoding) else self.stored.coding

    @property
    def input_type(self) -> torch.dtype:
        return torch.float if self.stored.coding == F32 else torch.half

    @property
    def nbytes(self) -> int:
        return sum(prod(shape) * kind.itemsize for shape, kind in self._shapes().values())

    def _shapes(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        coding, chunks, features = self.stored.coding, self.chunks, self.features
        if isinstance(coding, FloatCoding):
            scales = {"scales": ((chunks, features, 1), torch.float32)} if coding == F8 else {}
            return {"codes": ((chunks, features, CHUNK), _FLOAT_TYPES[coding.name]), **scales}
        if isinstance(coding, TrellisCoding):
            return {"codes": ((chunks, features, 2 * coding.pair_bits), torch.int32)}
        if isinstance(coding, RowTrellisCoding):
            rows, rings = self.stored.shape[0], self.stored.shape[1] // RING
            return {"codes": ((rows, rings, 1 + 16 * coding.bits), torch.int16)}
        groups, stretch = CHUNK // coding.group, max(CHUNK, coding.block)
        steps = chunks * CHUNK // stretch * coding.halves
        factor_bytes = groups * _factor_width(coding) // 8
        sizes = {
            "codes": (chunks, coding.bits * CHUNK // 8),
            "scales": (steps, 2 * stretch // coding.block),
            "factors": (chunks * (coding.terms if coding.factor_bits else 1), factor_bytes),
        }
        # A feature's bytes may be less than a word.
        return {
            name: ((n, features * size // 4), torch.int32)
            for name, (n, size) in sizes.items()
            if n * size
        }

    def allocate(self, device: Device) -> Arrays:
        shapes = self._shapes().items()
        return Arrays(**{name: device.zeros(*shape, dtype=kind) for name, (shape, kind) in shapes})

    def placed(self, bias: NDArray[np.float32]) -> NDArray[np.float32]:
        """A number for each row, placed as the rows are."""
        return np.pad(bias.reshape(self.parts, -1).T.ravel(), (0, self.features - len(bias)))

    def slabs(self) -> Iterator[tuple[int, int, slice]]:
        """Ranges of stored rows, each with the features that it fills."""
        rows = round_up(_SLAB_WEIGHTS // self.stored.shape[1] + 1, TILE)
        for index in range(self.experts * self.parts):
            expert, part = divmod(index, self.parts)
            first_row, first = index * self.part_rows, expert * self.features // self.experts
            for start in range(0, self.part_rows, rows):
                stop = min(start + rows, self.part_rows)
                features = slice(
                    first + start * self.parts + part, first + stop * self.parts, self.parts
                )
                yield first_row + start, first_row + stop, features


def load(placed: Sequence[tuple[PackedMatrix, Arrays]], device: Device, threads: int) -> None:
    def fill(matrix: PackedMatrix, arrays: Arrays, start: int, stop: int, features: slice) -> None:
        match unpacked(matrix.stored.read(start, stop)):
            case Dense(values, scales):
                bits = device.upload(values.view(f"i{values.itemsize}"))
                arrays.codes[:, features] = _by_chunk(bits.view(arrays.codes.dtype), CHUNK)
                if arrays.scales is not None:
                    arrays.scales[:, features] = _by_chunk(device.upload(scales), 1)
            case Grouped() as rows:
                _pack_grouped(rows, matrix.features, arrays, features, device)
            case Trellis(_, words):
                rings = device.upload(words.view(np.int32)).reshape(len(words), matrix.chunks, -1)
                arrays.codes[:, features] = rings.swapaxes(0, 1).reshape(
                    matrix.chunks, stop - start, -1
                )
            case RowTrellis(_, records):
                arrays.codes[features] = device.upload(records.view(np.int16))

    slabs: dict[StoredMatrix, list[Any]] = defaultdict(list)
    for matrix, arrays in placed:
        slabs[matrix.stored] += [(matrix, arrays, *slab) for slab in matrix.slabs()]
    fill_slabs(fill, slabs, threads)


def _by_chunk(rows: torch.Tensor, length: int) -> torch.Tensor:
    """`[rows, ..., n]` as `[chunks * ..., rows, length]`, the last chunk filled up with zeros."""
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % length))
    return torch.unflatten(padded, -1, (-1, length)).movedim(0, -2).movedim(-3, 0).flatten(0, -3)


def _words(fields: torch.Tensor, width: int, run: int = 1) -> torch.Tensor:
    """Pack the last dimension: neighbours go to a word's two halves, and pairs to each of `run`
    words in turn, field by field."""
    pairs = torch.unflatten(fields.int(), -1, (-1, 16 // width, run, 2))
    places = torch.arange(0, 16, width, device=fields.device, dtype=torch.int32)[:, None, None]
    halves = (pairs << places).sum(-3, dtype=torch.int32).flatten(-3, -2)
    return halves[..., 0] | halves[..., 1] << 16


def _pack_grouped(
    matrix: Grouped, height: int, arrays: Arrays, features: slice, device: Device
) -> None:
    """`height` is how many features the arrays have."""
    coding, rows = matrix.coding, len(matrix.codes)

    def put(array: torch.Tensor | None, values: torch.Tensor) -> None:
        assert array is not None
        array.view(values.dtype).view(len(values), height, -1)[:, features] = values

    def by_term(numbers: NDArray[Any], length: int) -> torch.Tensor:
        terms = device.upload(numbers).transpose(1, 2).reshape(rows, numbers.shape[2], -1)
        return _by_chunk(terms, length)

    codes, low = _by_chunk(device.upload(matrix.codes), CHUNK), 0
    for width in planes(coding.bits):
        plane = arrays.codes.view(len(codes), coding.bits, -1)[:, low : low + width]
        put(plane, _words(codes >> low & (1 << width) - 1, width, run=width))
        low += width
    if matrix.scales is not None:
        put(arrays.scales, by_term(matrix.scales, max(1, CHUNK // coding.block)))
    if matrix.factors is not None:
        factors = by_term(matrix.factors, CHUNK // coding.group)
        if not coding.has_byte:
            factors = _words(factors, _factor_width(coding))
        elif _factor_width(coding) == 4:
            factors = factors[..., ::2] | factors[..., 1::2] << 4
        put(arrays.factors, factors)
