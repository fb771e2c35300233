"""Matrices that are known by their shape and coding, and read only when rows are asked for."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.weights.dense import BF16, F8, F16, F32, FLOAT8_GROUP, Dense, FloatCoding
from treadle.weights.grouped import GroupCoding, Grouped, GroupedBlocks
from treadle.weights.spans import Span
from treadle.weights.trellis import RowTrellis, RowTrellisCoding, Trellis, TrellisCoding

Matrix = Dense | Grouped | GroupedBlocks | Trellis | RowTrellis
Coding = FloatCoding | GroupCoding | TrellisCoding | RowTrellisCoding
Slicer = Callable[[range, range], "StoredMatrix"]  # from rows and columns to their matrix

_TRELLIS_COLUMNS = 128  # back ends pack a trellis in stretches of so many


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


def picked_rows(matrix: StoredMatrix, rows: NDArray[np.intp]) -> StoredMatrix:
    """The matrix of these rows, in ascending order. Those between them are read too."""

    def read(start: int, stop: int) -> Matrix:
        first, last = int(rows[start]), int(rows[stop - 1])
        return map_rows(lambda each: each[rows[start:stop] - first], matrix.read(first, last + 1))

    return StoredMatrix((len(rows), matrix.shape[1]), matrix.coding, read, matrix.spans)


def column_grain(coding: Coding) -> int:
    """How many neighbouring columns are coded together, and so cannot be cut apart."""
    if isinstance(coding, FloatCoding):
        return FLOAT8_GROUP if coding == F8 else 1
    return coding.block if isinstance(coding, GroupCoding) else _TRELLIS_COLUMNS


@dataclass(frozen=True)
class _SlicingReader:
    """The `read` of a matrix that can read a submatrix without the rest.

    The two go together, so that a matrix that is given another `read` is not sliced behind it.
    """

    read: Callable[[int, int], Matrix]
    submatrix: Slicer

    def __call__(self, start: int, stop: int) -> Matrix:
        return self.read(start, stop)


def submatrix(matrix: StoredMatrix, rows: range, columns: range) -> StoredMatrix:
    """These rows and columns, the latter in whole `column_grain`s. It reads as little as it can."""
    if isinstance(matrix.read, _SlicingReader):
        return matrix.read.submatrix(rows, columns)
    return _trimmed(matrix, rows, columns)


def sliceable(part: Slicer, shape: tuple[int, int], grains: tuple[int, int]) -> StoredMatrix:
    """The whole matrix, given a format's way to read only some of its rows and columns.

    `part` is asked only for whole multiples of the grains, or for all that is left.
    """

    def own_submatrix(*wanted: range) -> StoredMatrix:
        outer, inner = [], []
        for each, grain, length in zip(wanted, grains, shape, strict=True):
            first = each.start - each.start % grain
            outer.append(range(first, min(each.stop + -each.stop % grain, length)))
            inner.append(range(each.start - first, each.stop - first))
        return _trimmed(part(*outer), *inner)

    whole = part(*map(range, shape))
    return replace(whole, read=_SlicingReader(whole.read, own_submatrix))


def divided(indices: range, size: int) -> range:
    """The blocks of this size that a range of whole blocks consists of."""
    return range(indices.start // size, indices.stop // size)


def _trimmed(matrix: StoredMatrix, rows: range, columns: range) -> StoredMatrix:
    """A submatrix that reads whole rows. The columns are the second axis of all their arrays."""
    width = matrix.shape[1]
    if len(columns) == width:
        return row_range(matrix, rows.start, rows.stop)

    def trim(array: NDArray[Any]) -> NDArray[Any]:
        first, end = (edge * array.shape[1] // width for edge in (columns.start, columns.stop))
        return np.ascontiguousarray(array[:, first:end])

    def read(start: int, stop: int) -> Matrix:
        return map_rows(trim, matrix.read(rows.start + start, rows.start + stop))

    return StoredMatrix((len(rows), len(columns)), matrix.coding, read, matrix.spans)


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

    def overlaps(start: int, stop: int) -> Iterator[tuple[StoredMatrix, range]]:
        for n in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            first = edges[n]
            yield parts[n], range(max(start, first) - first, min(stop, edges[n + 1]) - first)

    def own_submatrix(rows: range, columns: range) -> StoredMatrix:
        pieces = [submatrix(*each, columns) for each in overlaps(rows.start, rows.stop)]
        return pieces[0] if len(pieces) == 1 else stack(pieces)

    def read(start: int, stop: int) -> Matrix:
        pieces = [part.read(rows.start, rows.stop) for part, rows in overlaps(start, stop)]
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
    shape = edges[-1], parts[0].shape[1]
    return StoredMatrix(shape, parts[0].coding, _SlicingReader(read, own_submatrix), spans)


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
