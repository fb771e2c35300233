"""The safetensors container."""

import json
import math
import operator
from pathlib import Path

from treadle.errors import TreadleError
from treadle.files import damaged, open_file
from treadle.formats.tensor_file import float_type, stored_tensor
from treadle.weights import StoredMatrix
from treadle.weights.dense import BF16, F16, F32

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {"F32": float_type(F32), "F16": float_type(F16), "BF16": float_type(BF16)}


def read_tensors(path: Path) -> dict[str, StoredMatrix]:
    with open_file(path) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(_MAX_HEADER_BYTES, path.stat().st_size - 8):
            raise damaged(path, "it does not start with a whole safetensors header")
        header = file.read(header_bytes)
    tensors = {}
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _TYPES:
                raise TreadleError(
                    f"{path} stores {name} as {entry['dtype']}, which treadle does not read; "
                    "use a float checkpoint or a GGUF file"
                )
            kind = _TYPES[entry["dtype"]]
            shape = [operator.index(length) for length in entry["shape"]]
            start, stop = map(operator.index, entry["data_offsets"])
            if start < 0 or stop - start != math.prod(shape) * kind.block_bytes:
                raise damaged(path, f"the size of {name} does not match its shape")
            tensors[name] = stored_tensor(path, name, kind, shape, 8 + header_bytes + start)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, "its header is malformed") from error
    return tensors
