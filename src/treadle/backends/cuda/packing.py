"""Matrices in the GPU's layout, packed there while they are read.

A K tile is 128 consecutive inputs, which a matmul takes at a time. Each array is `[index, output
feature, words]`, so a tile of features reads one contiguous piece for each K tile:

- `codes`, by K tile: the bit planes of the codes, one after the other. The two halves of a word
  hold the codes of neighbouring inputs, field by field, so one mask yields two float16 at once.
  Every four words take their pairs in rotation, as the threads of a tensor core do. Codes that
  index a table lie in a word's eight nibbles instead, as a byte permute takes them.
  For a float matrix, the weights themselves. For a trellis, each 16 features' eight rings, word
  by word.
- `scales`, by K tile or larger quantization block, and then by term (scale or offset): the float16.
  For 8-bit floats, a float32.
- `factors`, by K tile and term: the groups' factors, paired like codes; or a rule's bytes, in order
  and narrowed where they can be.

A trellis-coded embedding table is only looked up, and stays as it is stored.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels import weights as kernels
from treadle.backends.packing import fill_slabs, planes, round_up
from treadle.graph import ops
from treadle.weights import Coding, Dense, FloatCoding, GroupCoding, Grouped, StoredMatrix
from treadle.weights.dense import F8, F32
from treadle.weights.stored import unpacked
from treadle.weights.trellis import RING, TILE, RowTrellis, RowTrellisCoding, Trellis, TrellisCoding

K_TILE: int = kernels.K_TILE.value
FEATURE_TILE = 128  # the most output features in a tile
_SLAB_WEIGHTS = 1 << 22
_FLOAT_TYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.int16,
    F8.name: torch.int8,
}


def _factor_width(coding: GroupCoding) -> int:
    if coding.factor_bits == 4 or (coding.rule == "square" and coding.group < K_TILE):
        return 4
    return 8 if coding.has_byte or coding.factor_bits else 0


class PackedArrays(NamedTuple):
    """A packed matrix in GPU memory, as kernels take it."""

    features: int  # the height of each array
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    factors: torch.Tensor | None = None


@dataclass(frozen=True)
class CudaMatrix:
    """The layout of a stored matrix on a GPU, known before any weight is read.

    A gated matrix has two parts, the gate and the up projection, whose rows alternate.
    """

    stored: StoredMatrix
    parts: int = 1
    experts: int = 1

    @classmethod
    def of(cls, op: ops.Embed | ops.Linear) -> "CudaMatrix":
        if isinstance(op, ops.Embed):
            return cls(op.table)
        return cls(op.matrix, 2 if op.gated else 1, op.stacked)

    @property
    def part_rows(self) -> int:
        return self.stored.shape[0] // self.parts // self.experts

    @property
    def features(self) -> int:
        """The number of packed rows, with each expert's padded to whole tiles."""
        return self.experts * round_up(self.parts * self.part_rows, FEATURE_TILE)

    @property
    def k_tiles(self) -> int:
        return round_up(self.stored.shape[1], K_TILE) // K_TILE

    @property
    def kernel_coding(self) -> Coding | None:
        """The coding that kernels are compiled for. Floats need none, as their type tells."""
        return None if isinstance(self.stored.coding, FloatCoding) else self.stored.coding

    @property
    def input_type(self) -> torch.dtype:
        return torch.float if self.stored.coding == F32 else torch.half

    @property
    def nbytes(self) -> int:
        return sum(prod(shape) * kind.itemsize for shape, kind in self._shapes().values())

    def _shapes(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        coding, k_tiles, features = self.stored.coding, self.k_tiles, self.features
        if isinstance(coding, FloatCoding):
            scales = {"scales": ((k_tiles, features, 1), torch.float32)} if coding == F8 else {}
            return {"codes": ((k_tiles, features, K_TILE), _FLOAT_TYPES[coding.name]), **scales}
        if isinstance(coding, TrellisCoding):
            return {"codes": ((k_tiles, features, 2 * coding.pair_bits), torch.int32)}
        if isinstance(coding, RowTrellisCoding):
            rows, rings = self.stored.shape[0], self.stored.shape[1] // RING
            return {"codes": ((rows, rings, 1 + 16 * coding.bits), torch.int16)}
        groups, stretch = K_TILE // coding.group, max(K_TILE, coding.block)
        steps = k_tiles * K_TILE // stretch * coding.halves
        factor_bytes = groups * _factor_width(coding) // 8
        sizes = {
            "codes": (k_tiles, coding.bits * K_TILE // 8),
            "scales": (steps, 2 * stretch // coding.block),
            "factors": (k_tiles * (coding.terms if coding.factor_bits else 1), factor_bytes),
        }
        # A feature's bytes may be less than a word.
        return {
            name: ((n, features * size // 4), torch.int32)
            for name, (n, size) in sizes.items()
            if n * size
        }

    def allocate(self, device: CudaDevice) -> PackedArrays:
        shapes = self._shapes().items()
        arrays = {name: device.zeros(*shape, dtype=kind) for name, (shape, kind) in shapes}
        return PackedArrays(self.features, **arrays)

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
                low, high = first + start * self.parts + part, first + stop * self.parts
                yield first_row + start, first_row + stop, slice(low, high, self.parts)


def load(
    placed: Sequence[tuple[CudaMatrix, PackedArrays]], device: CudaDevice, threads: int
) -> None:
    """Read the matrices a slab of rows at a time, and pack them into their arrays on the GPU."""

    def fill(
        matrix: CudaMatrix, arrays: PackedArrays, start: int, stop: int, features: slice
    ) -> None:
        match unpacked(matrix.stored.read(start, stop)):
            case Dense(values, scales):
                bits = device.upload(values.view(f"i{values.itemsize}"))
                arrays.codes[:, features] = _by_k_tile(bits.view(arrays.codes.dtype), K_TILE)
                if arrays.scales is not None:
                    arrays.scales[:, features] = _by_k_tile(device.upload(scales), 1)
            case Grouped() as rows:
                _pack_grouped(rows, arrays, features, device)
            case Trellis(_, words):
                rings = torch.unflatten(
                    device.upload(words.view(np.int32)), 1, (-1, K_TILE // TILE)
                )
                by_k_tile = rings.permute(1, 0, 3, 2).reshape(matrix.k_tiles, stop - start, -1)
                arrays.codes[:, features] = by_k_tile
            case RowTrellis(_, records):
                arrays.codes[features] = device.upload(records.view(np.int16))

    slabs: dict[StoredMatrix, list[Any]] = defaultdict(list)
    for matrix, arrays in placed:
        slabs[matrix.stored] += [(matrix, arrays, *slab) for slab in matrix.slabs()]
    fill_slabs(fill, slabs, threads)


def _by_k_tile(rows: torch.Tensor, length: int) -> torch.Tensor:
    """`[rows, ..., n]` as `[K tiles * ..., rows, length]`, the last one padded with zeros."""
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % length))
    return torch.unflatten(padded, -1, (-1, length)).movedim(0, -2).movedim(-3, 0).flatten(0, -3)


def _words(fields: torch.Tensor, width: int, run: int = 1, lane: int = 16) -> torch.Tensor:
    """Pack the last dimension into 32-bit words, which are divided into lanes of so many bits.

    Neighbours go to a word's lanes, and such sets to each of `run` words in rotation.
    """
    sets = torch.unflatten(fields.int(), -1, (-1, lane // width, run, 32 // lane))
    places = torch.arange(0, 32, width, device=fields.device, dtype=torch.int32)
    shifted = sets << places.view(32 // lane, 1, -1).permute(2, 1, 0)
    return shifted.sum((-3, -1), dtype=torch.int32).flatten(-2)


def _pack_grouped(rows: Grouped, arrays: PackedArrays, features: slice, device: CudaDevice) -> None:
    coding, count = rows.coding, len(rows.codes)

    def put(array: torch.Tensor | None, values: torch.Tensor) -> None:
        assert array is not None
        array.view(values.dtype).view(len(values), arrays.features, -1)[:, features] = values

    def by_term(numbers: NDArray[Any], length: int) -> torch.Tensor:
        terms = device.upload(numbers).transpose(1, 2).reshape(count, numbers.shape[2], -1)
        return _by_k_tile(terms, length)

    codes, low = _by_k_tile(device.upload(rows.codes), K_TILE), 0
    if coding.table:  # each thread's eight of every 32 inputs come together
        codes = torch.unflatten(codes, -1, (-1, 4, 4, 2)).transpose(-2, -3).flatten(-4)
    for width in planes(coding.bits):
        plane = arrays.codes.view(len(codes), coding.bits, -1)[:, low : low + width]
        put(plane, _words(codes >> low & (1 << width) - 1, width, 4, 4 if coding.table else 16))
        low += width
    if rows.scales is not None:
        put(arrays.scales, by_term(rows.scales, max(1, K_TILE // coding.block)))
    if rows.factors is not None:
        factors = by_term(rows.factors, K_TILE // coding.group)
        if not coding.has_byte:
            factors = _words(factors, _factor_width(coding))
        elif _factor_width(coding) == 4:
            factors = factors[..., ::2] | factors[..., 1::2] << 4
        put(arrays.factors, factors)
