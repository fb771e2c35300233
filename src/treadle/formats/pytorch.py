"""Dictionaries of tensors as `torch.save` writes them: a zip of a pickle and of raw storages."""

import math
import operator
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.formats.checkpoint import Checkpoint, spans_of
from treadle.formats.pickles import Call, parse
from treadle.formats.rwkv import rwkv_checkpoint
from treadle.formats.tensor_file import MAX_TENSORS, TensorType, float_type, stored_tensor
from treadle.util.files import damaged, open_file
from treadle.util.pinned_file import PinnedFile
from treadle.weights import Matrix, StoredMatrix
from treadle.weights.dense import BF16, F16, F32
from treadle.weights.stored import map_rows

MAGIC = b"PK\x03\x04"
_MAX_PICKLE_BYTES = 4_000_000
_CODINGS = {"FloatStorage": F32, "HalfStorage": F16, "BFloat16Storage": BF16}
_MALFORMED = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, StopIteration)
_MISSHAPEN = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


def open_model(path: Path) -> Checkpoint:
    """Only RWKV's tensors say enough without a config."""
    tensors = read_tensors(path)
    return replace(rwkv_checkpoint.from_authors(path, tensors), stored=spans_of(tensors))


def read_tensors(path: Path) -> dict[str, StoredMatrix]:
    with open_file(path) as file:
        pinned = PinnedFile(path, file)
        try:
            archive = zipfile.ZipFile(file)
            index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))

            def place_of(storage: str) -> range:
                entry = archive.getinfo(index.replace("/data.pkl", "/data/" + storage))
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("its tensors are compressed")
                file.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                return range(start, start + entry.file_size)

            with archive.open(index) as pickled:
                entries = parse(pickled.read(_MAX_PICKLE_BYTES))
            if not isinstance(entries, dict) or len(entries) > MAX_TENSORS:
                raise _not_tensors(path)
            return {name: _tensor(pinned, name, call, place_of) for name, call in entries.items()}
        except (*_MALFORMED, *_MISSHAPEN) as error:
            raise damaged(path, "it is not a whole PyTorch file of tensors") from error


def _not_tensors(path: Path) -> TreadleError:
    return TreadleError(
        f"{path} holds something other than float tensors by name, and treadle runs no pickled "
        "code; save only the model's state dict"
    )


def _tensor(
    file: PinnedFile, name: str, call: Any, place_of: Callable[[str], range]
) -> StoredMatrix:
    path = file.path
    if isinstance(call, Call) and call.name == "_rebuild_parameter":
        call = call.arguments[0]
    if not isinstance(call, Call) or call.name != "_rebuild_tensor_v2":
        raise _not_tensors(path)
    storage, first, shape, strides, *_ = call.arguments
    _, storage_type, key, *_ = storage.arguments
    if not isinstance(storage_type, str) or storage_type not in _CODINGS or len(shape) > 4:
        raise _not_tensors(path)
    kind, place = float_type(_CODINGS[storage_type]), place_of(key)
    first, *strides = map(operator.index, (first, *strides))
    shape = [operator.index(length) for length in shape]
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    fits = math.prod(shape) <= span <= len(place) // kind.block_bytes - first
    if not fits or min([first, *strides]) < 0:
        raise damaged(path, f"the tensor {name} does not fit its storage")
    form = storage_type, shape, strides
    return _strided(file, name, kind, shape, strides, span, place[first * kind.block_bytes], form)


def _strided(
    file: PinnedFile,
    name: str,
    kind: TensorType,
    shape: list[int],
    strides: list[int],
    span: int,
    at: int,
    form: tuple[object, ...],
) -> StoredMatrix:
    tensor = stored_tensor(file, name, kind, shape, at, form)
    if all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape)):
        return tensor
    storage = stored_tensor(file, name, kind, [span], at, form)

    def read(start: int, stop: int) -> Matrix:
        def gather(flat: Any) -> Any:
            view = np.lib.stride_tricks.as_strided(
                flat, shape, [n * flat.itemsize for n in strides]
            )
            return np.ascontiguousarray(view.reshape(tensor.shape)[start:stop])

        return map_rows(gather, storage.read(0, 1))

    return StoredMatrix(tensor.shape, tensor.coding, read, storage.spans)
