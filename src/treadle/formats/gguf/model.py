"""GGUF models, translated back to the names and conventions of Hugging Face checkpoints."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.formats.checkpoint import Checkpoint, shard_names, spans_of
from treadle.formats.gguf import architectures
from treadle.formats.gguf.header import read_header
from treadle.formats.rwkv import translate as rwkv
from treadle.formats.transforms import renamed_by, split_kv_b_proj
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
_QUERIES_OR_KEYS = re.compile(r"blk\.\d+\.attn_(q|k|qkv)\.(weight|bias)")
_DRAFT_HEAD = re.compile("assistant|mtp|eagle|dflash|dspark|draft")  # in an architecture's name
_HEAD_KIND = "a draft head"
_SIDECAR_TYPES = {
    "mmproj": "a multimodal projector",
    "imatrix": "an importance matrix",
    "adapter": "a LoRA adapter",
}


def read_tensors(path: Path) -> dict[str, StoredMatrix]:
    """The tensors, under their GGUF names."""
    return read_shards(path)[1]


def read_shards(path: Path) -> tuple[dict[str, Any], dict[str, StoredMatrix]]:
    """The metadata and all tensors of a file, or of a split one by any of its shards."""
    header = read_header(path)
    if (count := header[0].get("split.count")) in (None, 0, 1):
        return header
    if len(names := shard_names(path.name)) != count:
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
    return parts[0][0], tensors  # only the first has all the metadata


def sidecar_kind(metadata: dict[str, Any], tensors: Collection[str]) -> str | None:
    """What a GGUF file is, in words, if it is no model but one of the files beside a model."""
    if (kind := str(metadata.get("general.type", "model"))) != "model":
        return _SIDECAR_TYPES.get(kind, f"a GGUF file of the type {kind!r:.40}")
    architecture = str(metadata.get("general.architecture"))
    if "clip" in architecture:
        return _SIDECAR_TYPES["mmproj"]
    if _DRAFT_HEAD.search(architecture):
        return _HEAD_KIND
    if not tensors:
        return "a bare vocabulary"
    # A file of MTP layers has the embedding, but only the blocks that follow the model's last.
    if "token_embd.weight" in tensors and any(name.startswith("blk.0.") for name in tensors):
        return None
    if any(name.endswith(".nextn.eh_proj.weight") for name in tensors):
        return _HEAD_KIND
    return f"a {architecture!r:.40} file that lacks the token embedding or the first block"


def open_model(path: Path) -> Checkpoint:
    """The model in a GGUF file."""
    metadata, tensors = read_shards(path)
    if kind := sidecar_kind(metadata, tensors):
        raise TreadleError(f"{path} is {kind}, not a language model; give the model's own file")
    return replace(_translated(path, metadata, dict(tensors)), stored=spans_of(tensors))


def open_draft_head(path: Path) -> Checkpoint | None:
    """The draft head that a GGUF file is. None if it is something else, such as a whole model."""
    metadata, tensors = read_shards(path)
    if sidecar_kind(metadata, tensors) != _HEAD_KIND:
        return None
    checkpoint = _translated(path, metadata, dict(tensors))
    return checkpoint.open_draft_head() if checkpoint.open_draft_head else checkpoint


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
    own = under(f"{architecture}.")
    config = architectures.config_of(architecture, own, rope, list(stored))
    if embedding := stored.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]

    def weights(tensors: dict[str, StoredMatrix]) -> Weights:
        kept = {n: each for n, each in tensors.items() if architectures.is_needed(own, config, n)}
        if architectures.describe(architecture).permutes_qk:
            kept = {name: unpermuted(path, config, name, each) for name, each in kept.items()}
        kept = renamed_by(partial(architectures.tensor_name, architecture, kept), kept)
        return Weights(split_kv_b_proj(config, kept))

    sampling = architectures.picked(under("general.sampling."), _SAMPLING_SETTINGS)
    pooling = architectures.pooling_of(own, stored)
    model = Checkpoint(config, weights(stored), sampling, metadata, pooling=pooling)
    if mtp := architectures.mtp_tensors(config, stored):
        return replace(model, open_draft_head=lambda: Checkpoint(config, weights(mtp)))
    return model


def unpermuted(path: Path, config: dict[str, Any], name: str, tensor: StoredMatrix) -> StoredMatrix:
    """The queries' or keys' tensor with each head's two RoPE halves apart, as in a checkpoint.

    The converter interleaves them. Any other tensor is returned as it is.
    """
    if not (part := _QUERIES_OR_KEYS.fullmatch(name)):
        return tensor
    queries = config.get("num_attention_heads")
    keys = config.get("num_key_value_heads", queries)
    if not (isinstance(queries, int) and isinstance(keys, int) and min(queries, keys) > 0):
        raise damaged(path, f"it has {queries!r:.20} and {keys!r:.20} attention heads")
    # How many heads have RoPE, and how many heads of values follow them.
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
