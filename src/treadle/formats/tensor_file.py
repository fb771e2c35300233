"""Tensors that lie row after row in a file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.files import damaged, open_file
from treadle.weights import Coding, Dense, FloatCoding, Matrix, StoredMatrix

MAX_TENSORS = 1 << 16  # in a file


@dataclass(frozen=True)
class TensorType:
    """`decode` turns bytes, as `[rows, blocks, block_bytes]`, into a matrix."""

    coding: Coding
    block_weights: int
    block_bytes: int
    decode: Callable[[NDArray[np.uint8]], Matrix]


def float_type(coding: FloatCoding) -> TensorType:
    size = coding.bits_per_weight // 8
    return TensorType(coding, 1, size, lambda data: Dense(data.view(coding.dtype)[..., 0]))


def stored_tensor(
    path: Path, name: str, kind: TensorType, shape: Sequence[int], offset: int
) -> StoredMatrix:
    """The tensor at `offset`, as rows of its last dimension."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    blocks, left_over = divmod(columns, kind.block_weights)
    row_bytes = blocks * kind.block_bytes
    if left_over or offset < 0 or any(length <= 0 for length in shape):
        raise damaged(path, f"the tensor {name} has an impossible shape or offset")
    cut_short = damaged(path, f"it ends before the tensor {name} does")
    if offset + rows * row_bytes > path.stat().st_size:
        raise cut_short

    # Plain reads, as mapped pages would count as a second copy of the model in memory.
    def read(start: int, stop: int) -> Matrix:
        data = np.empty((stop - start, blocks, kind.block_bytes), np.uint8)
        with open_file(path) as file:
            file.seek(offset + start * row_bytes)
            if file.readinto(data.data) != data.nbytes:
                raise cut_short
        return kind.decode(data)

    return StoredMatrix((rows, columns), kind.coding, read)
