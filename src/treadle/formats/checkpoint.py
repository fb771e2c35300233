"""What every format is read into."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.util.files import damaged
from treadle.util.pinned_file import PinnedFile
from treadle.weights import Coding, Dense, FloatCoding, Matrix, StoredMatrix, Weights
from treadle.weights.spans import Bytes, Span


@dataclass(frozen=True)
class Checkpoint:
    """A model as its headers describe it. Names are Hugging Face's, or for RWKV its authors'."""

    config: dict[str, Any]
    weights: Weights
    generation_config: dict[str, Any] = field(default_factory=dict)
    # A folder with tokenizer files, or GGUF metadata.
    vocabulary: Path | dict[str, Any] = field(default_factory=dict)
    # Every tensor as its files have it, before any is renamed, cut up or left out.
    stored: Sequence[Span] = ()
    # How a folder's packed tensors are to be read, which may be said outside of its config.
    quantization: dict[str, Any] = field(default_factory=dict)


def spans_of(tensors: Mapping[str, StoredMatrix]) -> list[Span]:
    return [span for tensor in tensors.values() for span in tensor.spans]


MAX_TENSORS = 1 << 18  # in a file


@dataclass(frozen=True)
class TensorType:
    """`decode` turns bytes, as `[rows, blocks, block_bytes]`, into a matrix."""

    coding: Coding
    block_weights: int
    block_bytes: int
    decode: Callable[[Bytes], Matrix]


def float_type(coding: FloatCoding) -> TensorType:
    return TensorType(
        coding,
        1,
        coding.bits // 8,
        lambda data: Dense.from_bytes(data.reshape(len(data), -1), coding),
    )


def stored_tensor(
    file: PinnedFile,
    name: str,
    kind: TensorType,
    shape: Sequence[int],
    offset: int,
    form: tuple[object, ...] = (),
) -> StoredMatrix:
    """The tensor at `offset`, as rows of its last dimension."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    blocks, left_over = divmod(columns, kind.block_weights)
    row_bytes = blocks * kind.block_bytes
    if left_over or any(length <= 0 for length in shape):
        raise damaged(file.path, f"the tensor {name} has an impossible shape")
    span = Span(file, name, offset, rows * row_bytes, form)

    def read(start: int, stop: int) -> Matrix:
        data = span.read(start * row_bytes, stop * row_bytes)
        return kind.decode(data.reshape(-1, blocks, kind.block_bytes))

    return StoredMatrix((rows, columns), kind.coding, read, (span,))
