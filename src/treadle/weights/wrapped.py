"""Matrices that are stored reordered, rescaled, rotated, padded or in pieces."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.weights.dense import F32, Dense
from treadle.weights.stored import Coding, Matrix, StoredMatrix, stack

Floats = NDArray[np.float32]


@cache
def hadamard(size: int) -> Floats:
    """Sylvester's Hadamard matrix, scaled to be its own inverse."""
    index = np.arange(size)
    signs = 1 - 2 * (np.bitwise_count(index[:, None] & index) % 2).astype(np.float32)
    return np.asarray(signs / size**0.5, np.float32)


def rotated(rows: Floats, size: int) -> Floats:
    """Each run of `size` numbers along the rows, times the Hadamard matrix."""
    return (rows.reshape(-1, size) @ hadamard(size)).reshape(rows.shape) if size else rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Wrapped(StoredMatrix):
    """A matrix that is stored as other matrices, its parts, with transforms around them.

    A matmul with it takes these steps, in the order of the fields. Kernels see only the parts.
    Reading it multiplies all of that out, and gives float32.
    """

    order: NDArray[np.intp] | None = None  # each stored input's source; past the width is a zero
    input_scales: Floats | None = None
    input_rotation: int = 0
    parts: Sequence[StoredMatrix]  # side by side, each on its stretch of the stored inputs
    output_rotation: int = 0
    output_scales: Floats | None = None
    # The true numbers of outputs and inputs may have been rounded up to multiples of these.
    granules: tuple[int, int] = (1, 1)
    # The matrices that this is a stack of. Arrays then have a row for each, and parts are stacks.
    experts: Sequence[StoredMatrix] = ()

    coding: Coding = field(default=F32, init=False)
    read: Any = field(init=False)
    spans: Any = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "read", self._read)
        object.__setattr__(self, "spans", tuple(s for part in self.parts for s in part.spans))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def float_coding(self) -> None:
        """None: its `coding` is only that of the rows that it gives when it is read."""

    @property
    def sources(self) -> NDArray[np.intp]:
        """`order` written out, with the width itself for each zero."""
        stored = np.arange(sum(part.shape[1] for part in self.parts))
        return np.minimum(stored if self.order is None else self.order, self.shape[1])

    def as_shape(self, rows: int, columns: int) -> Self | None:
        padded = rows + -rows % self.granules[0], columns + -columns % self.granules[1]
        return replace(self, shape=(rows, columns)) if padded == self.shape else None

    def _read(self, start: int, stop: int) -> Matrix:
        if self.experts:
            return stack(self.experts).read(start, stop)
        size = self.output_rotation or 1
        first, end = start - start % size, stop + -stop % size
        stored = np.hstack([part.read(first, end).dequantize() for part in self.parts])
        stored = rotated(rotated(stored, self.input_rotation).T, self.output_rotation).T
        if self.input_scales is not None:
            stored = stored * self.input_scales
        if self.output_scales is not None:
            stored = stored * self.output_scales[first:end, None]
        values = np.zeros((stop - start, self.shape[1] + 1), np.float32)
        values[:, self.sources] = stored[start - first : stop - first]
        return Dense(values[:, :-1])


def stack_experts(matrices: Sequence[StoredMatrix]) -> StoredMatrix:
    """One matrix with the rows of all of a MoE layer's experts."""
    wrapped = [m if isinstance(m, Wrapped) else Wrapped(m.shape, parts=[m]) for m in matrices]
    if len({(m.input_rotation, *((p.shape, p.coding) for p in m.parts)) for m in wrapped}) > 1:
        raise TreadleError(
            "the experts of a layer are quantized in different ways, which is not supported; use "
            "a checkpoint in which they are alike"
        )
    if not any(isinstance(matrix, Wrapped) for matrix in matrices):
        return stack(matrices)

    def stacked(name: str) -> Any:
        rows = [getattr(matrix, name) for matrix in wrapped]
        if rows[0] is None or all(np.array_equal(rows[0], row) for row in rows):
            return rows[0]
        return np.stack(rows)

    return replace(
        wrapped[0],
        shape=(len(wrapped) * wrapped[0].shape[0], wrapped[0].shape[1]),
        order=stacked("sources"),
        input_scales=stacked("input_scales"),
        parts=[stack(each) for each in zip(*(matrix.parts for matrix in wrapped), strict=True)],
        output_scales=stacked("output_scales"),
        experts=wrapped,
    )
