"""rwkv.cpp's `.bin` files: a header, and then one record for each tensor."""

import struct
from dataclasses import replace
from pathlib import Path

from treadle.errors import TreadleError
from treadle.formats.checkpoint import MAX_TENSORS, Checkpoint, TensorType, spans_of, stored_tensor
from treadle.formats.quant.gguf_types import TYPES
from treadle.formats.rwkv import translate as rwkv
from treadle.util.files import damaged, open_file
from treadle.util.pinned_file import PinnedFile
from treadle.weights import FloatCoding, StoredMatrix

MAGIC = b"fmgg"
_MAX_NAME_BYTES = 1024
# rwkv.cpp's type ids, each with ggml's.
_GGML_IDS = {0: 0, 1: 1, 2: 2, 3: 3, 7: 6, 8: 7, 9: 8, 11: 10, 12: 11, 13: 12, 14: 13, 15: 14}
_RETIRED = {4: "Q4_1_O", 5: "Q4_2", 6: "Q4_3"}


def open_model(path: Path) -> Checkpoint:
    """The model in an rwkv.cpp file."""
    tensors = read_tensors(path)
    # rwkv.cpp differs from the authors' code in this, and its files run here as they do there.
    is_fifth = rwkv.version_of(path, tensors) == 5
    settings = {"group_norm_epsilon": 1e-5} if is_fifth else {}
    return replace(rwkv.from_converted(path, tensors, **settings), stored=spans_of(tensors))


def read_tensors(path: Path) -> dict[str, StoredMatrix]:
    """The tensors, under the authors' names."""
    tensors: dict[str, StoredMatrix] = {}
    with open_file(path) as file:
        pinned = PinnedFile(path, file)

        def numbers(count: int) -> tuple[int, ...]:
            if len(data := file.read(4 * count)) < 4 * count:
                raise damaged(path, "it ends within a header")
            return struct.unpack(f"<{count}I", data)

        _, version, _, _, layers, _ = numbers(6)
        if version not in (100, 101):
            raise TreadleError(f"{path} is an rwkv.cpp file of version {version}; use 100 or 101")
        while file.peek(1):
            rank, name_bytes, type_id = numbers(3)
            if not 1 <= rank <= 3 or name_bytes > _MAX_NAME_BYTES or len(tensors) == MAX_TENSORS:
                raise damaged(path, f"the record of tensor {len(tensors) + 1} is malformed")
            shape = list(numbers(rank)[::-1])
            while shape[1:] and shape[-1] == 1:
                shape.pop()
            name = file.read(name_bytes).decode(errors="replace")
            if name in tensors:
                raise damaged(path, f"it repeats the tensor {name}")
            kind = _tensor_type(path, name, type_id, version)
            tensors[name] = stored_tensor(pinned, name, kind, shape, file.tell(), (type_id, shape))
            file.seek(tensors[name].spans[0].size, 1)
    if f"blocks.{layers - 1}.ln1.weight" not in tensors:
        raise damaged(path, f"it ends before the last of its {layers} layers")
    return tensors


def _tensor_type(path: Path, name: str, type_id: int, version: int) -> TensorType:
    remedy = "quantize the FP16 file again with a current rwkv.cpp, or load that with --quant"
    if type_id in _RETIRED:
        raise TreadleError(f"{path} uses {_RETIRED[type_id]}, a type that is retired; {remedy}")
    if not (kind := TYPES.get(_GGML_IDS.get(type_id, -1))):
        raise TreadleError(f"{path} stores {name} as the unknown type {type_id}; {remedy}")
    if version == 100 and not isinstance(kind.coding, FloatCoding):
        raise TreadleError(f"{path} is quantized in the retired layout of version 100; {remedy}")
    return kind
