"""Matrices in the GPU's layout, packed there while they are read.

Each array is `[index, output feature, words]`, so a block of features reads one contiguous piece
for each chunk of 128 inputs:

- `codes`, by chunk: the planes of the codes, one after the other. The two halves of a word hold
  the codes of neighbouring inputs, field by field, so one mask yields two float16 at once.
  The words of 32 inputs take their pairs in turn, as the threads of a tensor core do.
  For a float matrix, the weights themselves.
- `scales`, by chunk and term: the groups' float16. Under two levels, by block: its two terms.
- `factors`, by chunk and term: the groups' bytes, paired like codes.
"""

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
from treadle.weights import Dense, FloatCoding, GroupCoding, Grouped, StoredMatrix
from treadle.weights.dense import F32

CHUNK: int = kernels.CHUNK.value
FEATURE_BLOCK = 128  # the most output features in a tile
_SLAB_WEIGHTS = 1 << 22
_FLOAT_TYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.int16}


class Arrays(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor | None = None
    factors: torch.Tensor | None = None


@dataclass(frozen=True)
class PackedMatrix:
    """The rows of a gated matrix's two parts alternate."""

    stored: StoredMatrix
    parts: int = 1

    @classmethod
    def of(cls, op: ops.Embed | ops.Linear) -> "PackedMatrix":
        return cls(op.table) if isinstance(op, ops.Embed) else cls(op.matrix, 1 + op.gated)

    @property
    def features(self) -> int:
        return round_up(self.stored.shape[0], FEATURE_BLOCK)

    @property
    def chunks(self) -> int:
        return round_up(self.stored.shape[1], CHUNK) // CHUNK

    @property
    def group_coding(self) -> GroupCoding | None:
        return self.stored.coding if isinstance(self.stored.coding, GroupCoding) else None

    @property
    def input_type(self) -> torch.dtype:
        return torch.float if self.stored.coding == F32 else torch.half

    @property
    def nbytes(self) -> int:
        return sum(self.features * prod(shape) * kind.itemsize for shape, kind in self._shapes())

    def _shapes(self) -> list[tuple[tuple[int, int], torch.dtype]]:
        """Each array's indices and words for one feature, and its type."""
        coding, chunks = self.stored.coding, self.chunks
        if isinstance(coding, FloatCoding):
            return [((chunks, CHUNK), _FLOAT_TYPES[coding.name])]
        groups, term_chunks = CHUNK // coding.group, chunks * coding.terms
        shapes = [(chunks, coding.bits * CHUNK // 32)]
        if coding.factor_bits:
            shapes += [(chunks * CHUNK // coding.block, 1), (term_chunks, groups // 4)]
        else:
            shapes += [(term_chunks, groups // 2)]
        return [(shape, torch.int32) for shape in shapes]

    def allocate(self, device: Device) -> Arrays:
        shapes = self._shapes()
        return Arrays(*(device.zeros(n, self.features, w, dtype=kind) for (n, w), kind in shapes))

    def placed(self, bias: NDArray[np.float32]) -> NDArray[np.float32]:
        """A number for each row, placed as the rows are."""
        return np.pad(bias.reshape(self.parts, -1).T.ravel(), (0, self.features - len(bias)))

    def slabs(self) -> Iterator[tuple[int, int, slice]]:
        """Ranges of stored rows, each with the features that it fills."""
        part_rows, rows = self.stored.shape[0] // self.parts, _SLAB_WEIGHTS // self.stored.shape[1]
        for part in range(self.parts):
            for start in range(0, part_rows, rows):
                stop, first = min(start + rows, part_rows), part * part_rows
                features = slice(start * self.parts + part, stop * self.parts, self.parts)
                yield first + start, first + stop, features


def load(placed: Sequence[tuple[PackedMatrix, Arrays]], device: Device, threads: int) -> None:
    def fill(matrix: PackedMatrix, arrays: Arrays, start: int, stop: int, features: slice) -> None:
        match matrix.stored.read(start, stop):
            case Dense(values):
                bits = device.upload(values.view(f"i{values.itemsize}"))
                arrays.codes[:, features] = _by_chunk(bits.view(arrays.codes.dtype), CHUNK)
            case Grouped() as rows:
                _pack_grouped(rows, arrays, features, device)

    fill_slabs(fill, [(m, arrays, *slab) for m, arrays in placed for slab in m.slabs()], threads)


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


def _pack_grouped(matrix: Grouped, arrays: Arrays, features: slice, device: Device) -> None:
    coding, rows = matrix.coding, len(matrix.codes)
    codes, low = _by_chunk(device.upload(matrix.codes), CHUNK), 0
    for width in planes(coding.bits):
        plane = arrays.codes.flatten(1).view(len(codes), coding.bits, -1)[:, low : low + width]
        target = plane.view(len(codes), -1, width * CHUNK // 32)
        target[:, features] = _words(codes >> low & (1 << width) - 1, width, run=width)
        low += width

    def terms(array: NDArray[Any]) -> torch.Tensor:
        by_term = device.upload(array).transpose(1, 2).reshape(rows, coding.terms, -1)
        return _by_chunk(by_term, CHUNK // coding.group)

    assert arrays.scales is not None
    scale_bits = matrix.scales.view(np.uint16).astype(np.int32)
    if matrix.factors is None or arrays.factors is None:
        arrays.scales[:, features] = _words(terms(scale_bits), 16)
    else:
        both = np.pad(scale_bits, ((0, 0), (0, 0), (0, 2 - coding.terms))).swapaxes(0, 1)
        arrays.scales[:, features] = _words(device.upload(both), 16)
        arrays.factors[:, features] = _words(terms(matrix.factors), 8)
