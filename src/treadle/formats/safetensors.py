"""The safetensors container: a JSON header, and then the tensors' bytes."""

import json
import math
import operator
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.formats.checkpoint import (
    MAX_TENSORS,
    TOKEN_ID_TYPE,
    TOKEN_IDS,
    float_type,
    stored_tensor,
)
from treadle.util.files import damaged, open_file
from treadle.util.pinned_file import PinnedFile
from treadle.weights import StoredMatrix
from treadle.weights.dense import BF16, F8, F16, F32
from treadle.weights.spans import Span

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FLOATS = {"F32": F32, "F16": F16, "BF16": BF16}
# Signed and unsigned are alike where only the bits matter.
_INTEGERS = {
    "BOOL": "u1",
    "U8": "u1",
    "I8": "u1",
    "F8_E8M0": "u1",
    "I16": "u2",
    "I32": "u4",
    "I64": "u8",
}
_BITS = re.compile(r"[A-Z]+(\d{1,2})(_\w+)?")  # each type but BOOL has them in its name


@dataclass(frozen=True)
class Tensor:
    """A tensor as the header describes it. `type` is the header's dtype, such as `BF16`."""

    type: str
    shape: tuple[int, ...]
    span: Span

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type in _INTEGERS:
            return np.dtype(_INTEGERS[self.type])
        return FLOATS.get(self.type, F8).dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def load(self) -> NDArray[Any]:
        return self.span.read(0, self.span.size).view(self.dtype).reshape(self.shape)

    def rows(self, start: int, stop: int, columns: range | None = None) -> NDArray[Any]:
        """These rows, whole or with only these indices of the second dimension."""
        columns = columns or range(self.shape[1])
        data = self.span.read_runs(*self._runs(range(start, stop), columns))
        return data.view(self.dtype).reshape(-1, len(columns), *self.shape[2:])

    def scattered(self, rows: range | None = None, columns: range | None = None) -> Self:
        """These rows and columns, as far as it has them, as a tensor to read by `columns`.

        That reads all of its bytes at once, and holds them until its span is released.
        """
        rows, columns = (
            range(length)[wanted.start : wanted.stop] if wanted else range(length)
            for wanted, length in zip((rows, columns), self.shape, strict=False)
        )
        shape, span = (len(rows), len(columns), *self.shape[2:]), self.span
        if span.is_scattered and shape == self.shape:
            return self
        starts, size = self._runs(rows, columns)
        offset, extent = span.offset + starts[0], starts[-1] - starts[0] + size
        part = Span(span.file, span.name, offset, extent, is_direct=span.is_direct)
        part.is_scattered, part.runs = True, (size, starts.step)
        return replace(self, shape=shape, span=part)

    def _runs(self, rows: range, columns: range) -> tuple[range, int]:
        """Where the bytes of these columns start in each of these rows, and how many they are."""
        row_bytes = self.span.size // self.shape[0]
        column_bytes = row_bytes // self.shape[1]
        first = rows.start * row_bytes + columns.start * column_bytes
        return range(first, first + len(rows) * row_bytes, row_bytes), len(columns) * column_bytes

    def columns(self, start: int, stop: int) -> NDArray[Any]:
        return self.span.whole().view(self.dtype).reshape(self.shape)[:, start:stop]

    def as_matrix(self) -> StoredMatrix:
        """A float tensor as a matrix. Any other type is refused."""
        span = self.span
        if self.type in FLOATS:
            kind = float_type(FLOATS[self.type])
        elif (span.name, self.type) == (TOKEN_IDS, "I64"):
            kind = TOKEN_ID_TYPE
        else:
            raise _unsupported_type(span.path, span.name, self.type)
        return stored_tensor(span.file, span.name, kind, self.shape, span.offset)

    def invalid(self, problem: str = "") -> TreadleError:
        """The error for a tensor that is damaged."""
        problem = problem or f"is {self.type} {list(self.shape)}, which does not fit its layer"
        return damaged(self.span.path, f"the tensor {self.span.name} {problem}")


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The file's metadata and tensors."""
    with open_file(path) as file:
        pinned = PinnedFile(path, file)
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(_MAX_HEADER_BYTES, pinned.size - 8):
            raise damaged(path, "it does not start with a whole safetensors header")
        header = file.read(header_bytes)
    if header.count(b"data_offsets") > MAX_TENSORS:
        raise damaged(path, f"it claims more than {MAX_TENSORS} tensors")
    try:
        entries = json.loads(header)
        metadata = dict(entries.pop("__metadata__", None) or {})
        tensors = {name: _tensor(pinned, name, e, 8 + header_bytes) for name, e in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, "its header is malformed") from error
    # Tensors that shared bytes could make a small file ask for any amount of memory.
    if sum(tensor.span.size for tensor in tensors.values()) > pinned.size:
        raise damaged(path, "its tensors overlap")
    return metadata, tensors


def _tensor(file: PinnedFile, name: str, entry: dict[str, Any], data_start: int) -> Tensor:
    """A header's entry. Its type and size may be odd, as in an unused vision tower."""
    if not (bits := _BITS.fullmatch(entry["dtype"].replace("BOOL", "U8"))):
        raise _unsupported_type(file.path, name, entry["dtype"])
    shape = tuple(map(operator.index, entry["shape"]))
    start, stop = map(operator.index, entry["data_offsets"])
    is_possible = start >= 0 and len(shape) <= 8 and min(shape, default=0) >= 0
    if not is_possible or 8 * (stop - start) != math.prod(shape) * int(bits[1]):
        raise damaged(file.path, f"the size of {name} does not match its shape")
    span = Span(file, name, data_start + start, stop - start, form=(entry["dtype"], shape))
    return Tensor(entry["dtype"], shape, span)


def _unsupported_type(path: Path, name: str, type_name: str) -> TreadleError:
    return TreadleError(
        f"{path} stores {name} as {type_name:.20}, in no format that treadle reads; use the float "
        "checkpoint or a GGUF file"
    )
