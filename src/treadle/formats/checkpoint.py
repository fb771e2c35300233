"""A checkpoint, which every format is read into, and the tensors and shards that it lies in."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from treadle.util.files import damaged
from treadle.util.pinned_file import PinnedFile
from treadle.weights import Coding, Dense, FloatCoding, Matrix, StoredMatrix, Weights
from treadle.weights.dense import F32
from treadle.weights.spans import Bytes, Span
from treadle.weights.stored import divided, sliceable

MAX_TENSORS = 1 << 18  # in a file
_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d{1,5})(?P<suffix>\.\w+)")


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
    # A folder's quantization settings, which may lie outside of its config.
    quantization: dict[str, Any] = field(default_factory=dict)
    # How it embeds or reranks, if its files say. `hf/sentence_transformers.py` lists the settings.
    pooling: dict[str, Any] = field(default_factory=dict)
    # Opens the draft head in its files, if any. A fault in that is no fault of the model.
    open_draft_head: "Callable[[], Checkpoint] | None" = None
    open_tower: "Callable[[], Checkpoint] | None" = None  # likewise, its vision tower


def spans_of(tensors: Mapping[str, StoredMatrix]) -> list[Span]:
    """The ranges of bytes that these tensors are read from."""
    return [span for tensor in tensors.values() for span in tensor.spans]


@dataclass(frozen=True)
class TensorType:
    """How a tensor is stored: in blocks of so many weights and bytes.

    `decode` makes a matrix of bytes that are shaped `[rows, blocks, block_bytes]`.
    """

    coding: Coding
    block_weights: int
    block_bytes: int
    decode: Callable[[Bytes], Matrix]


def float_type(coding: FloatCoding) -> TensorType:
    def decode(data: Bytes) -> Dense:
        return Dense.from_bytes(data.reshape(len(data), -1), coding)

    return TensorType(coding, block_weights=1, block_bytes=coding.bits // 8, decode=decode)


# EAGLE-3's table of token ids, the one tensor of 64-bit integers that is read. Floats hold them.
TOKEN_IDS = "d2t"
TOKEN_ID_TYPE = TensorType(
    F32, 1, 8, lambda data: Dense(data.view("<i8")[..., 0].astype(np.float32))
)


def stored_tensor(
    file: PinnedFile,
    name: str,
    kind: TensorType,
    shape: Sequence[int],
    offset: int,
    form: tuple[object, ...] = (),
) -> StoredMatrix:
    """The tensor that lies at `offset`, as a matrix whose rows are its last dimension.

    `form` is its type and shape in the header's own terms, which count towards a model's identity.
    """
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    blocks, left_over = divmod(columns, kind.block_weights)
    row_bytes = blocks * kind.block_bytes
    if left_over or any(length <= 0 for length in shape):
        raise damaged(file.path, f"the tensor {name} has an impossible shape")
    span = Span(file, name, offset, rows * row_bytes, form)

    def part(outputs: range, inputs: range) -> StoredMatrix:
        own = divided(inputs, kind.block_weights)
        first = outputs.start * row_bytes + own.start * kind.block_bytes

        def read(start: int, stop: int) -> Matrix:
            starts = range(first + start * row_bytes, first + stop * row_bytes, row_bytes)
            data = span.read_runs(starts, len(own) * kind.block_bytes)
            return kind.decode(data.reshape(-1, len(own), kind.block_bytes))

        return StoredMatrix((len(outputs), len(inputs)), kind.coding, read, (span,))

    return sliceable(part, (rows, columns), (1, kind.block_weights))


def shard_names(name: str) -> list[str]:
    """The names that `STEM-00002-of-00003.EXT` implies, from shard 1 on, or else just this name."""
    if not (shard := _SHARD_NAME.fullmatch(name)):
        return [name]
    stem, digits, count = shard["stem"], len(shard["number"]), shard["count"]
    numbers = range(1, int(count) + 1)
    return [f"{stem}-{number:0{digits}}-of-{count}{shard['suffix']}" for number in numbers] or [
        name
    ]
