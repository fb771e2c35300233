"""GGUF models, translated back to the names and conventions of Hugging Face checkpoints."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.formats.checkpoint import Checkpoint, spans_of
from treadle.formats.gguf.architectures import (
    PAIRED_ROPE,
    Settings,
    config_of,
    is_needed,
    picked,
    tensor_name,
)
from treadle.formats.gguf.header import read_header
from treadle.formats.hf.folder import siblings
from treadle.formats.rwkv import translate as rwkv
from treadle.formats.transforms import cut_up, renamed_by
from treadle.util.files import damaged
from treadle.weights import Matrix, StoredMatrix, Weights
from treadle.weights.stored import map_rows

_SAMPLING_SETTINGS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_ROPE_TENSORS = {
    "rope_freqs.weight": "frequency_divisors",  # Llama-3 scaling and its like, worked out already
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}
_ROTATED = re.compile(r"blk\.\d+\.attn_(q|k|qkv)\.(weight|bias)")


def read_tensors(path: Path) -> dict[str, StoredMatrix]:
    return _read_parts(path)[1]


def _read_parts(path: Path) -> tuple[dict[str, Any], dict[str, StoredMatrix]]:
    """A split file opens by any of its parts. The first has the metadata."""
    header = read_header(path)
    if (count := header[0].get("split.count")) in (None, 0, 1):
        return header
    if len(names := siblings(path.name)) != count:
        raise TreadleError(
            f"{path} is one of {count!r:.20} parts, but is not named like NAME-00001-of-00002.gguf;"
            " give the parts their names back"
        )
    tensors: dict[str, StoredMatrix] = {}
    parts = [header if name == path.name else read_header(path.with_name(name)) for name in names]
    for number, (metadata, found) in enumerate(parts):
        if metadata.get("split.no") != number or found.keys() & tensors.keys():
            raise damaged(
                path.with_name(names[number]), f"it is not part {number + 1} of this model"
            )
        tensors |= found
    return parts[0][0], tensors


def open_model(path: Path) -> Checkpoint:
    metadata, tensors = _read_parts(path)
    return replace(_translated(path, metadata, dict(tensors)), stored=spans_of(tensors))


def _translated(
    path: Path, metadata: dict[str, Any], stored: dict[str, StoredMatrix]
) -> Checkpoint:
    architecture = str(metadata.get("general.architecture"))
    if architecture in rwkv.GGUF_TYPES:
        return rwkv.from_gguf(path, metadata, stored)

    def under(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}

    rope: dict[str, Any] = {
        setting: stored.pop(name).dequantize().ravel().tolist()
        for name, setting in _ROPE_TENSORS.items()
        if name in stored
    }
    if "long_factor" in rope:
        rope["rope_type"] = "longrope"
    config = config_of(architecture, own := under(f"{architecture}."), rope, list(stored))
    if embedding := stored.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]

    kept = {name: tensor for name, tensor in stored.items() if is_needed(own, config, name)}
    if architecture in PAIRED_ROPE:
        kept = {name: _unpaired(path, config, name, tensor) for name, tensor in kept.items()}
    tensors = renamed_by(partial(tensor_name, architecture, kept), kept)
    sampling = picked(under("general.sampling."), _SAMPLING_SETTINGS)
    return Checkpoint(config, Weights(cut_up(config, tensors)), sampling, metadata)


def _unpaired(path: Path, config: Settings, name: str, tensor: StoredMatrix) -> StoredMatrix:
    """Undo the converter's interleaving of the two halves of each head that RoPE rotates."""
    if not (part := _ROTATED.fullmatch(name)):
        return tensor
    queries = config.get("num_attention_heads")
    keys = config.get("num_key_value_heads", queries)
    if not (isinstance(queries, int) and isinstance(keys, int) and min(queries, keys) > 0):
        raise damaged(path, f"it has {queries!r:.20} and {keys!r:.20} attention heads")
    rotated, plain = {"q": (queries, 0), "k": (keys, 0), "qkv": (queries + keys, keys)}[part[1]]
    heads, is_bias = rotated + plain, part[2] == "bias"
    features = tensor.shape[1 if is_bias else 0]
    if features % (2 * heads):
        raise damaged(path, f"{features} features do not make {heads} attention heads")
    size = features // heads
    halves = np.arange(rotated * size).reshape(rotated, size // 2, 2).transpose(0, 2, 1).ravel()
    order = np.concatenate([halves, np.arange(rotated * size, features)])

    def read(start: int, stop: int) -> Matrix:
        if is_bias:
            return map_rows(lambda row: row[:, order], tensor.read(start, stop))
        first = start - start % size
        whole_heads = tensor.read(first, stop + -stop % size)
        return map_rows(lambda rows: rows[order[start:stop] - first], whole_heads)

    return replace(tensor, read=read)
