"""GGUF models, translated back to the names and conventions of Hugging Face checkpoints."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError
from treadle.files import damaged
from treadle.formats import rwkv
from treadle.formats.checkpoint import Checkpoint
from treadle.formats.folder import siblings
from treadle.formats.gguf_header import read_header
from treadle.weights import Matrix, StoredMatrix, Weights
from treadle.weights.stored import map_rows

_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "expert_count": "num_local_experts",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.dimension_count": "rotary_dim",
}
_ROPE_SETTINGS = {
    "rope.freq_base": "rope_theta",
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_SAMPLING_SETTINGS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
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
    metadata, stored = _read_parts(path)
    architecture = metadata.get("general.architecture")
    if architecture in rwkv.GGUF_TYPES:
        return rwkv.from_gguf(path, metadata, stored)

    def renamed(prefix: object, names: dict[str, str]) -> dict[str, Any]:
        keys = {f"{prefix}.{theirs}": ours for theirs, ours in names.items()}
        return {ours: metadata[key] for key, ours in keys.items() if key in metadata}

    rope = renamed(architecture, _ROPE_SETTINGS)
    if rope.setdefault("rope_type", "linear" if rope.get("factor") else "none") == "none":
        rope["rope_type"] = "default"
    if divisors := stored.pop("rope_freqs.weight", None):  # Llama-3 scaling, worked out already
        rope["frequency_divisors"] = divisors.dequantize().ravel().tolist()
    config = renamed(architecture, _SETTINGS) | {
        "model_type": architecture,
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in stored,
    }
    if embedding := stored.get("token_embd.weight"):
        config["vocab_size"] = embedding.shape[0]

    tensors = {}
    for name, tensor in stored.items():
        if architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            heads = config.get("num_attention_heads")
            if ".attn_k." in name:
                heads = config.get("num_key_value_heads", heads)
            tensor = _unpaired(path, tensor, heads, is_bias=name.endswith(".bias"))
        tensors[".".join(_MODULES.get(part, part) for part in name.split("."))] = tensor
    sampling = renamed("general.sampling", _SAMPLING_SETTINGS)
    return Checkpoint(config, Weights(tensors), sampling, metadata)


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
