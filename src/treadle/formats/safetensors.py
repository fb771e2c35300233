"""Hugging Face folders: `config.json` beside one or several safetensors files."""

import json
import math
import operator
import re
from pathlib import Path

from treadle.errors import TreadleError
from treadle.files import damaged, open_file, read_json
from treadle.formats.checkpoint import Checkpoint
from treadle.formats.tensor_file import float_type, stored_tensor
from treadle.weights import StoredMatrix, Weights
from treadle.weights.dense import BF16, F16, F32

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {"F32": float_type(F32), "F16": float_type(F16), "BF16": float_type(BF16)}
_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<count>\d{1,5})\.safetensors")
# Files that publishers put beside a model's weights.
OTHER_WEIGHTS = ("consolidated", "adapter_model", ".")


def open_folder(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise TreadleError(
            f"{folder} is quantized in a format that treadle does not read (see "
            "quantization_config in its config.json); use the float checkpoint or a GGUF file"
        )
    tensors: dict[str, StoredMatrix] = {}
    for shard in _shards(folder):
        found = read_tensors(shard)
        if repeated := found.keys() & tensors.keys():
            raise TreadleError(
                f"{shard} repeats the tensor {min(repeated)}; keep one set of weights in the folder"
            )
        tensors |= found
    generation = folder / "generation_config.json"
    sampling = read_json(generation) if generation.exists() else {}
    return Checkpoint(config, Weights(tensors), sampling, folder)


def _shards(folder: Path) -> list[Path]:
    """The weight files. Their names say which belong together; an index may be stale."""
    present = {path.name for path in folder.glob("*.safetensors")}
    present = {name for name in present if not name.startswith(OTHER_WEIGHTS)}
    index = folder / "model.safetensors.index.json"
    weight_map = read_json(index).get("weight_map") if index.exists() else None
    indexed = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    if "model.safetensors" in present:
        names = {"model.safetensors"}
    elif indexed and (indexed <= present or present <= indexed):
        names = {Path(name).name for name in indexed}
    else:
        names = present.union(*map(_siblings, present))
    if not names:
        raise TreadleError(f"{folder} holds no safetensors or GGUF weights; download them there")
    return [folder / name for name in sorted(names)]


def _siblings(name: str) -> list[str]:
    if not (shard := _SHARD_NAME.fullmatch(name)):
        return []
    return [
        f"{shard['stem']}-{number:0{len(shard['number'])}}-of-{shard['count']}.safetensors"
        for number in range(1, int(shard["count"]) + 1)
    ]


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
