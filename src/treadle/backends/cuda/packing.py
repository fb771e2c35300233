"""Matrices in the GPU's layout, packed there while they are read.

A K tile is 128 consecutive inputs, and a span is the 32 of them that one thread takes. Each array
goes by K tile and then by output feature, so a tile of features reads one contiguous piece of it:

- `codes`: the bit planes of the codes, one after the other. A feature's four spans take turns, 16
  bytes at a time. The two halves of a word hold the codes of neighbouring inputs, field by field,
  so one mask yields two float16 at once. Codes that index a table go by nibbles instead, as a byte
  permute takes them. For a float matrix, the weights themselves. For a trellis, the words of each
  16 features' 32 threads, which `kernels/trellis.py` describes.
- `scales`: a record for each span or larger quantization block, with its float16 by term (scale or
  offset). For 8-bit floats, a float32.
- `factors`: a record for each span or larger group, with its factors by term; or with a rule's
  bytes, narrowed where they can be.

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
from triton import cdiv

from treadle.backends.cuda.device import CudaDevice
from treadle.backends.cuda.kernels import weights as kernels
from treadle.backends.packing import fill_slabs, planes, round_up
from treadle.graph import ops
from treadle.weights import Coding, Dense, FloatCoding, GroupCoding, Grouped, StoredMatrix
from treadle.weights.dense import F8, F32
from treadle.weights.stored import unpacked
from treadle.weights.trellis import RING, TILE, RowTrellis, RowTrellisCoding, Trellis, TrellisCoding

K_TILE: int = kernels.K_TILE.value
SPAN: int = kernels.SPAN.value
FEATURE_TILE = 128  # the most output features in a tile
_SLAB_WEIGHTS = 1 << 22
_RECORD_TYPES = {8: torch.uint8, 16: torch.int16, 32: torch.int32, 64: torch.int64}  # by bits
_FLOAT_TYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.int16,
    F8.name: torch.int8,
}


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
        shapes: dict[str, tuple[tuple[int, ...], torch.dtype]]
        shapes = {"codes": ((k_tiles, coding.bits, features, 4), torch.int32)}
        for name, (shared, bits) in _records(coding).items():
            shape = cdiv(k_tiles * K_TILE, max(K_TILE, shared)), features, cdiv(K_TILE, shared)
            shapes[name] = shape, _RECORD_TYPES[bits]
        return shapes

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


def _records(coding: GroupCoding) -> dict[str, tuple[int, int]]:
    """For a coding's scales and its factors, how many weights share a record, and its bits."""
    records = {}
    if coding.halves:
        shared = max(SPAN, coding.block)
        records["scales"] = shared, shared // coding.block * coding.halves * 16
    if width := kernels.factor_width(coding):
        shared, terms = kernels.factor_sharing(coding), kernels.factor_terms(coding)
        records["factors"] = shared, shared // coding.group * terms * width
    return records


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
                tiles = _by_k_tile(bits.view(arrays.codes.dtype), K_TILE)
                arrays.codes[:, features] = _spans_in_turn(tiles)
                if arrays.scales is not None:
                    arrays.scales[:, features] = _by_k_tile(device.upload(scales), 1)
            case Grouped() as rows:
                _pack_grouped(rows, arrays, features, device)
            case Trellis(_, words):
                arrays.codes[:, features] = _runs(device.upload(words.view(np.int16)))
            case RowTrellis(_, records):
                arrays.codes[features] = device.upload(records.view(np.int16))

    slabs: dict[StoredMatrix, list[Any]] = defaultdict(list)
    for matrix, arrays in placed:
        slabs[matrix.stored] += [(matrix, arrays, *slab) for slab in matrix.slabs()]
    fill_slabs(fill, slabs, threads)


def _by_k_tile(rows: torch.Tensor, length: int) -> torch.Tensor:
    """`[rows, n]` as `[K tiles, rows, length]`, the last one padded with zeros."""
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % length))
    return torch.unflatten(padded, -1, (-1, length)).swapaxes(0, 1)


def _spans_in_turn(tiles: torch.Tensor) -> torch.Tensor:
    """The last dimension's four spans, with 16 bytes of each in turn."""
    piece = min(tiles.shape[-1] // 4, 16 // tiles.element_size())
    return torch.unflatten(tiles, -1, (4, -1, piece)).swapaxes(-3, -2).flatten(-3)


def _runs(rings: torch.Tensor) -> torch.Tensor:
    """Each thread's runs of a trellis, from its words' halves as `[out / 16, in / 16, halves]`."""
    tiles, pair_bits = len(rings), rings.shape[2] // 8
    halves = torch.unflatten(rings, -1, (-1, 2)).flip(-1)  # a ring starts at a word's top bit
    runs = halves.reshape(tiles, -1, 4, 2, 8, pair_bits).permute(1, 0, 4, 2, 3, 5)
    words = runs.reshape(-1, tiles, 32, pair_bits, 2).flip(-1).contiguous().view(torch.int32)
    return words.swapaxes(2, 3).reshape(len(words), tiles * TILE, -1)


def _words(fields: torch.Tensor, width: int, lane: int) -> torch.Tensor:
    """Pack the last dimension into 32-bit words, with neighbours in lanes of so many bits."""
    sets = torch.unflatten(fields.int(), -1, (-1, lane // width, 32 // lane))
    places = torch.arange(0, 32, width, device=fields.device, dtype=torch.int32)
    return (sets << places.view(32 // lane, -1).T).sum((-2, -1), dtype=torch.int32)


def _pack_grouped(rows: Grouped, arrays: PackedArrays, features: slice, device: CudaDevice) -> None:
    coding, count = rows.coding, len(rows.codes)
    codes, low = _by_k_tile(device.upload(rows.codes), K_TILE), 0
    for width in planes(coding.bits):
        words = _words(codes >> low & (1 << width) - 1, width, 4 if coding.table else 16)
        plane = arrays.codes[:, low : low + width].view(len(codes), arrays.features, -1)
        plane[:, features] = _spans_in_turn(words)
        low += width

    def put(
        array: torch.Tensor, numbers: NDArray[Any], extent: int, shared: int, bits: int
    ) -> None:
        """`numbers` is `[rows, blocks, terms, n]`, and each is for `extent` weights."""
        by_term = device.upload(numbers).swapaxes(1, 2).flatten(2)
        by_term = torch.nn.functional.pad(by_term, (0, -by_term.shape[2] % (shared // extent)))
        fields = (
            torch.unflatten(by_term, 2, (-1, shared // extent)).swapaxes(1, 2).reshape(count, -1)
        )
        if bits == 4:
            fields = fields[:, ::2] | fields[:, 1::2] << 4
        records = fields.flatten().view(array.dtype).view(count, -1)
        array[:, features] = _by_k_tile(records, array.shape[2])

    if arrays.scales is not None and rows.scales is not None:
        put(arrays.scales, rows.scales[..., None], coding.block, max(SPAN, coding.block), 16)
    if arrays.factors is not None and rows.factors is not None:
        shared, bits = kernels.factor_sharing(coding), kernels.factor_width(coding)
        put(arrays.factors, rows.factors, coding.group, shared, bits)
