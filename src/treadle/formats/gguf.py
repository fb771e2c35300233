"""GGUF models, translated back to the names and conventions of Hugging Face checkpoints."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.files import damaged
from treadle.formats import rwkv
from treadle.formats.checkpoint import Checkpoint, spans_of
from treadle.formats.folder import siblings
from treadle.formats.gguf_families import PAIRED_ROPE, config_of, picked, tensor_name
from treadle.formats.gguf_header import read_header
from treadle.formats.latent import cut_up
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

    tensors = {}
    for name, tensor in stored.items():
        layer = re.match(r"blk\.(\d{1,9})\.", name)
        if (
            layer
            and own.get("nextn_predict_layers")
            and int(layer[1]) >= config["num_hidden_layers"]
        ):
            continue  # it guesses further tokens
        if architecture in PAIRED_ROPE and (".attn_q." in name or ".attn_k." in name):
            heads = config.get("num_attention_heads")
            if ".attn_k." in name:
                heads = config.get("num_key_value_heads", heads)
            tensor = _unpaired(path, tensor, heads, is_bias=name.endswith(".bias"))
        elif architecture in PAIRED_ROPE and ".attn_qkv." in name:
            raise TreadleError(f"{path} fuses queries, keys and values; convert it without that")
        tensors[tensor_name(architecture, name)] = tensor
    sampling = picked(under("general.sampling."), _SAMPLING_SETTINGS)
    return Checkpoint(config, Weights(cut_up(config, tensors)), sampling, metadata)


def _unpaired(path: Path, tensor: StoredMatrix, heads: object, is_bias: bool) -> StoredMatrix:
    """Undo the converter's interleaving of the two halves of each head that RoPE rotates."""
    features = tensor.shape[1 if is_bias else 0]
    if not isinstance(heads, int) or heads < 1 or features % (2 * heads):
        raise damaged(path, f"{features} features do not make {heads} attention heads")
    size = features // heads
    order = np.arange(features).reshape(heads, size // 2, 2).transpose(0, 2, 1).ravel()

    def read(start: int, stop: int) -> Matrix:
        if is_bias:
            return map_rows(lambda row: row[:, order], tensor.read(start, stop))
        first = start - start % size
        whole_heads = tensor.read(first, stop + -stop % size)
        return map_rows(lambda rows: rows[order[start:stop] - first], whole_heads)

    return replace(tensor, read=read)
