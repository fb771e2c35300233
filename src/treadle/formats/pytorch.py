"""PyTorch's `.pth` and `.bin` files: a zip of a pickled state dict and of raw storages.

The pickle is read as data. Nothing that it names is imported or called.
"""

import math
import operator
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.formats.checkpoint import (
    MAX_TENSORS,
    TOKEN_ID_TYPE,
    TOKEN_IDS,
    Checkpoint,
    float_type,
    spans_of,
    stored_tensor,
)
from treadle.formats.rwkv import translate as rwkv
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
# Pickle opcodes: those that push a constant or their argument, and how many items others pop.
_LITERALS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "SETITEM": 2, "APPEND": 1}


@dataclass(eq=False, repr=False)
class _Call:
    """A call that the pickle asked for, and that was not made."""

    name: str
    arguments: Any


def open_model(path: Path) -> Checkpoint:
    """A `.pth` file as a model. It must be RWKV, whose tensors say enough without a config."""
    tensors = read_tensors(path)
    return replace(rwkv.from_authors(path, tensors), stored=spans_of(tensors))


def read_tensors(path: Path) -> dict[str, StoredMatrix]:
    """The tensors of the state dict, by name."""
    with open_file(path) as file:
        pinned = PinnedFile(path, file)
        try:
            archive = zipfile.ZipFile(file)
            index = next(name for name in archive.namelist() if name.endswith("/data.pkl"))

            def place_of(storage: str) -> range:
                """Its bytes in the file. They follow a local header, a name and an extra field."""
                entry = archive.getinfo(index.replace("/data.pkl", "/data/" + storage))
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ValueError("its tensors are compressed")
                file.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
                return range(start, start + entry.file_size)

            with archive.open(index) as pickled:
                entries = _unpickle(pickled.read(_MAX_PICKLE_BYTES))
            if not isinstance(entries, dict) or len(entries) > MAX_TENSORS:
                raise _not_tensors(path)
            entries.pop("t2d", None)  # EAGLE-3's booleans, which only training needs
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
    if isinstance(call, _Call) and call.name == "_rebuild_parameter":
        call = call.arguments[0]
    if not isinstance(call, _Call) or call.name != "_rebuild_tensor_v2":
        raise _not_tensors(path)
    storage, first, shape, strides, *_ = call.arguments
    _, storage_type, key, *_ = storage.arguments
    is_ids = (name, storage_type) == (TOKEN_IDS, "LongStorage")
    is_floats = isinstance(storage_type, str) and storage_type in _CODINGS
    if not (is_floats or is_ids) or len(shape) > 4:
        raise _not_tensors(path)
    kind, place = TOKEN_ID_TYPE if is_ids else float_type(_CODINGS[storage_type]), place_of(key)
    first, *strides = map(operator.index, (first, *strides))
    shape = [operator.index(length) for length in shape]
    extent = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    fits = math.prod(shape) <= extent <= len(place) // kind.block_bytes - first
    if not fits or min([first, *strides]) < 0:
        raise damaged(path, f"the tensor {name} does not fit its storage")
    offset, form = place[first * kind.block_bytes], (storage_type, shape, strides)
    tensor = stored_tensor(file, name, kind, shape, offset, form)
    if all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape)):
        return tensor
    return _strided(tensor, stored_tensor(file, name, kind, [extent], offset, form), shape, strides)


def _strided(
    tensor: StoredMatrix, storage: StoredMatrix, shape: list[int], strides: list[int]
) -> StoredMatrix:
    """A tensor that is not contiguous, gathered from its storage as one row."""

    def read(start: int, stop: int) -> Matrix:
        def gather(flat: Any) -> Any:
            byte_strides = [stride * flat.itemsize for stride in strides]
            view = np.lib.stride_tricks.as_strided(flat, shape, byte_strides)
            return np.ascontiguousarray(view.reshape(tensor.shape)[start:stop])

        return map_rows(gather, storage.read(0, 1))

    return StoredMatrix(tensor.shape, tensor.coding, read, storage.spans)


def _unpickle(data: bytes) -> Any:
    """The object that a pickle describes. ValueError if it needs more than a state dict does."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def operands(name: str) -> list[Any]:
        start = len(stack) - _OPERANDS[name] if name in _OPERANDS else marks.pop()
        taken, stack[start:] = stack[start:], []
        return taken

    argument: Any
    for opcode, argument, _ in pickletools.genops(data):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(operands(name)))
            case "APPEND" | "APPENDS":
                items = operands(name)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = operands(name)
                pairs = zip(items[::2], items[1::2], strict=True)
                stack[-1].update(pair for pair in pairs if isinstance(pair[0], str))
            case "GLOBAL":
                stack.append(argument.partition(" ")[2])
            case "STACK_GLOBAL":
                del stack[-2]
            case "BINPERSID":
                stack.append(_Call("persistent_load", stack.pop()))
            case "REDUCE":
                arguments, function = stack.pop(), stack.pop()
                stack.append({} if function == "OrderedDict" else _Call(function, arguments))
            case "BUILD":
                stack.pop()
            case _ if name in _VALUES or name in _LITERALS:
                stack.append(_LITERALS.get(name, argument))
            case _:
                raise ValueError(f"it uses the pickle opcode {name}")
    return stack[-1]
