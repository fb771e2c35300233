"""Writing a model's folder."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from treadle.formats import Checkpoint
from treadle.formats.hf.folder import GENERATION_CONFIG, GGUF_TOKENIZER, INDEX
from treadle.formats.hub import TOKENIZER_FILES
from treadle.graph.adapters import float_coding
from treadle.quantize.grouped import slabs
from treadle.quantize.work import Arrays
from treadle.util.files import read_bytes, replacing
from treadle.weights import FloatCoding, StoredMatrix
from treadle.weights.dense import F16, F32

_SHARD_BYTES = 500_000_000


def small_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The tokenizer, its chat templates and the settings for sampling, by their files' names."""
    source, sampling = checkpoint.vocabulary, checkpoint.generation_config
    files = {GENERATION_CONFIG: as_json(sampling)} if sampling else {}
    if isinstance(source, Path):
        paths = {name: source / name for name in TOKENIZER_FILES}
        return files | {name: read_bytes(path) for name, path in paths.items() if path.exists()}
    metadata = {key: value for key, value in source.items() if key.startswith("tokenizer.")}
    if metadata and "general.name" in source:  # by which Phi-3's tokenizer is known
        metadata["general.name"] = source["general.name"]
    return files | ({GGUF_TOKENIZER: json.dumps(metadata).encode()} if metadata else {})


def as_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def plain_coding(matrix: StoredMatrix) -> FloatCoding:
    """That of a tensor which is not quantized."""
    return float_coding(matrix) or (F32 if matrix.shape[0] == 1 else F16)


def plain_tensor(matrix: StoredMatrix) -> NDArray[Any]:
    values = np.concatenate([slab.astype(plain_coding(matrix).dtype) for slab in slabs(matrix)])
    return values[0] if len(values) == 1 else values


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as draft:
            draft.write_bytes(content)


def write_shards(folder: Path, batches: Iterable[Arrays]) -> None:
    """One shard is in memory at a time."""
    contents: list[list[str]] = []
    shard: Arrays = {}
    total = 0

    def flush() -> None:
        write_files(folder, {str(len(contents)): save(shard, {"format": "pt"})})
        contents.append(list(shard))
        shard.clear()

    for batch in batches:
        size = sum(tensor.nbytes for tensor in batch.values())
        if shard and size + sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            flush()
        shard |= {name: np.asarray(tensor, order="C") for name, tensor in batch.items()}
        total += size
    flush()
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for index, names in enumerate(contents):
        file = f"model-{index + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    listing = {"metadata": {"total_size": total}, "weight_map": places}
    write_files(folder, {INDEX: as_json(listing)})
