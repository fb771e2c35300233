"""The GGUF container's header: metadata, and a table of tensors.

It is parsed here because the `gguf` package's reader takes seconds over a vocabulary.
"""

import struct
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.formats.checkpoint import (
    MAX_TENSORS,
    TOKEN_ID_TYPE,
    TOKEN_IDS,
    TensorType,
    stored_tensor,
)
from treadle.formats.quant.gguf_types import TYPES, recoded_type
from treadle.util.files import damaged, open_file
from treadle.util.pinned_file import PinnedFile
from treadle.weights import StoredMatrix

MAGIC = b"GGUF"
# The value types: those of numbers, with their codes for `struct`, and the other two.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_HEADER_BYTES, _MAX_VALUES = 100_000_000, 1 << 22
_FIRST_READ = 1 << 18


class _Cursor:
    """A position in the header, which is read from the file as far as it is needed.

    A mapped file would crash the process if it were cut short.
    """

    def __init__(self, file: PinnedFile) -> None:
        self._file, self.data = file, b""
        self.at = 0
        self._values = 0  # how many have been read

    def _reach(self, end: int) -> bytes:
        """The file up to here, and at least the next string's length if it has that."""
        if end > (limit := min(self._file.size, _MAX_HEADER_BYTES)):
            raise ValueError("a value runs past the header")
        if end + 8 > (done := len(self.data)):
            wanted = min(max(end + 8, done + done // 2, _FIRST_READ), limit)
            self.data += self._file.read(done, wanted - done).data
        return self.data

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start = self.at
        self.at += struct.calcsize("<" + layout)
        return struct.unpack_from("<" + layout, self._reach(self.at), start)

    def strings(self, count: int) -> list[str]:
        data, at, read_length = self.data, self.at, struct.Struct("<Q").unpack_from
        strings, end = [], len(data) - 8
        for _ in range(count):
            start = at + 8
            at = start + read_length(data, at)[0]
            if at > end:
                data = self._reach(at)
                end = len(data) - 8
            strings.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        self._values += count
        if self._values > _MAX_VALUES:
            raise OverflowError
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.values(*self.numbers("IQ")) for _ in range(count)]
        return list(self.numbers(f"{count}{_SCALARS[kind]}"))


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, StoredMatrix]]:
    """The file's metadata and tensors, under their GGUF names."""
    with open_file(path) as file:
        if file.read(4) != MAGIC:
            raise damaged(path, "it does not start as a GGUF file does")
        pinned = PinnedFile(path, file)
    try:
        return _parse(pinned)
    except OverflowError:
        raise damaged(path, f"its header claims more than {_MAX_VALUES} values") from None
    except (struct.error, ValueError, KeyError, RecursionError) as error:
        raise damaged(path, "its header is cut short or malformed") from error


def _parse(file: PinnedFile) -> tuple[dict[str, Any], dict[str, StoredMatrix]]:
    path, cursor = file.path, _Cursor(file)
    version, tensor_count, key_count = cursor.numbers("4xIQQ")
    if version in (2 << 24, 3 << 24):
        raise TreadleError(f"{path} is a big-endian GGUF; use the usual, little-endian file")
    if version not in (2, 3):
        raise TreadleError(f"{path} is GGUF version {version}; convert it to version 2 or 3")
    if max(tensor_count, key_count) > MAX_TENSORS:
        raise damaged(path, f"it claims more than {MAX_TENSORS} keys or tensors")
    metadata = {}
    for _ in range(key_count):
        [key], [kind] = cursor.strings(1), cursor.numbers("I")
        [metadata[key]] = cursor.values(kind, 1)
    entries = []
    for _ in range(tensor_count):
        [name], [dimensions] = cursor.strings(1), cursor.numbers("I")
        if dimensions > 4:
            raise damaged(path, f"the tensor {name} has {dimensions} dimensions")
        shape = cursor.numbers(f"{dimensions}Q")[::-1]  # ggml lists the innermost first
        type_id, offset = cursor.numbers("IQ")
        # Some files of Gemma's assistant have an index of its vocabulary, partly in integers.
        if not name.startswith("masked_embd_"):
            entries.append((name, shape, type_id, offset))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise damaged(path, f"its alignment is {alignment!r}")
    start = cursor.at + -cursor.at % alignment
    tensors = {}
    for name, shape, type_id, offset in entries:
        kind = _tensor_type(path, name, type_id)
        tensors[name] = stored_tensor(file, name, kind, shape, start + offset, (type_id, shape))
    if len(tensors) < len(entries):
        raise damaged(path, "two of its tensors have the same name")
    if sum(tensor.spans[0].size for tensor in tensors.values()) > file.size:
        raise damaged(path, "its tensors overlap")
    return metadata, tensors


def _tensor_type(path: Path, name: str, type_id: int) -> TensorType:
    if (name, type_id) == (TOKEN_IDS, 27):  # I64
        return TOKEN_ID_TYPE
    if kind := TYPES.get(type_id) or recoded_type(type_id):
        return kind
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    raise TreadleError(
        f"{path} stores {name} as {names.get(type_id, f'type {type_id}')}, which the gguf "
        "package cannot decode; upgrade that, or use a file of a common type such as Q4_K_M"
    )
