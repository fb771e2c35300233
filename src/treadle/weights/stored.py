"""Matrices that are known by their shape and coding, and read only when rows are asked for."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.weights.dense import BF16, F16, F32, Dense, FloatCoding
from treadle.weights.grouped import GroupCoding, Grouped, GroupedBlocks
from treadle.weights.spans import Span
from treadle.weights.trellis import RowTrellis, RowTrellisCoding, Trellis, TrellisCoding

Matrix = Dense | Grouped | GroupedBlocks | Trellis | RowTrellis
Coding = FloatCoding | GroupCoding | TrellisCoding | RowTrellisCoding


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """A lazy `[out, in]` matrix. `read(start, stop)` gives those rows, in its coding.

    A coding is the way that numbers are stored: a float type, or a kind of quantization.
    """

    shape: tuple[int, int]
    coding: Coding
    read: Callable[[int, int], Matrix]
    spans: tuple[Span, ...] = ()  # what it is read from

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def nbytes(self) -> int:
        return round(self.size * self.coding.bits_per_weight / 8)

    @property
    def float_coding(self) -> FloatCoding | None:
        """Its type, if it is stored as plain floats of 16 or 32 bits."""
        return next((each for each in (F32, F16, BF16) if self.coding == each), None)

    def dequantize(self) -> NDArray[np.float32]:
        values = self.read(0, self.shape[0]).dequantize()
        self.release()
        return values

    def release(self) -> None:
        """Drop any bytes that are held for reading more rows."""
        for span in self.spans:
            span.release()

    def as_shape(self, rows: int, columns: int) -> Self | None:
        """The matrix less any padding, if it has this shape then."""
        return self if self.shape == (rows, columns) else None


def map_rows(operation: Callable[..., NDArray[Any]], *matrices: Matrix) -> Matrix:
    """Select, reorder or join rows, whatever the kind: all of its arrays lead with the row."""
    first = matrices[0]
    names = [f.name for f in fields(first) if isinstance(getattr(first, f.name), np.ndarray)]
    arrays: dict[str, Any] = {n: operation(*(getattr(m, n) for m in matrices)) for n in names}
    return replace(first, **arrays)


def unpacked(matrix: Matrix) -> Matrix:
    return matrix.unpack(matrix.data) if isinstance(matrix, GroupedBlocks) else matrix


def in_memory(matrix: Dense | Grouped) -> StoredMatrix:
    """A stored matrix for rows that have been read or computed already."""

    def read(start: int, stop: int) -> Matrix:
        return map_rows(lambda rows: rows[start:stop], matrix)

    rows, columns = (matrix.values if isinstance(matrix, Dense) else matrix.codes).shape
    return StoredMatrix((rows, columns), matrix.coding, read)


def row_range(matrix: StoredMatrix, first: int, end: int) -> StoredMatrix:
    def read(start: int, stop: int) -> Matrix:
        return matrix.read(first + start, first + stop)

    return StoredMatrix((end - first, matrix.shape[1]), matrix.coding, read, matrix.spans)


@dataclass(frozen=True, eq=False, kw_only=True)
class FirstRows(StoredMatrix):
    """The first rows of a matrix that a back end holds anyway, and so need no memory."""

    whole: StoredMatrix


def first_rows(matrix: StoredMatrix, count: int) -> FirstRows:
    return FirstRows((count, matrix.shape[1]), matrix.coding, matrix.read, whole=matrix)


def whole_of(matrix: StoredMatrix) -> StoredMatrix:
    """The matrix in whose memory this one lies, which is usually itself."""
    return matrix.whole if isinstance(matrix, FirstRows) else matrix


def stack(parts: Sequence[StoredMatrix]) -> StoredMatrix:
    """The matrix with the rows of all of these, which have one coding and input width."""
    edges = [0, *accumulate(part.shape[0] for part in parts)]

    def read(start: int, stop: int) -> Matrix:
        pieces = [
            parts[n].read(max(start, edges[n]) - edges[n], min(stop, edges[n + 1]) - edges[n])
            for n in range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
        ]
        if len(pieces) == 1:
            return pieces[0]
        # Blocks of one kind stay packed, as a back end repacks those much faster.
        kinds = {piece.unpack if isinstance(piece, GroupedBlocks) else None for piece in pieces}
        if len(kinds) > 1:
            pieces = list(map(unpacked, pieces))
        return map_rows(lambda *arrays: np.concatenate(arrays), *pieces)

    # Ranges of one matrix share their tuple of spans.
    distinct = {id(part.spans): part.spans for part in parts}.values()
    spans = tuple(span for each in distinct for span in each)
    return StoredMatrix((edges[-1], parts[0].shape[1]), parts[0].coding, read, spans)


class Weights:
    """A checkpoint's tensors by name, checked against the shapes that a model expects."""

    def __init__(self, tensors: Mapping[str, StoredMatrix]) -> None:
        self._tensors = tensors
        self.unused = set(tensors)
        self.taken: dict[str, StoredMatrix] = {}  # as the latest graph got them

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, int]:
        if name not in self._tensors:
            raise TreadleError(f"the model's files lack the tensor {name}; download them again")
        return self._tensors[name].shape

    def matrix(self, name: str, rows: int, columns: int) -> StoredMatrix:
        """The tensor of this name, which must have this shape. It then counts as used."""
        shape = self.shape(name)
        if not (matrix := self._tensors[name].as_shape(rows, columns)):
            raise TreadleError(
                f"the tensor {name} has shape {shape}, but the config implies "
                f"{(rows, columns)}; use the config that belongs to these weights"
            )
        self.unused.discard(name)
        self.taken[name] = matrix
        return matrix

    def vector(self, name: str, length: int) -> NDArray[np.float32]:
        return self.matrix(name, 1, length).dequantize().reshape(length)

    def replacing(self, tensors: Mapping[str, StoredMatrix]) -> "Weights":
        return Weights({**self._tensors, **tensors})

    @property
    def spans(self) -> list[Span]:
        return [span for name in sorted(self._tensors) for span in self._tensors[name].spans]
