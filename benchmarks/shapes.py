"""GGUF files with random weights, in sizes that nothing was tuned to."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from treadle.util.files import replacing

_VOCABULARY, _LENGTH, _PERIOD = 32000, 16384, 251


class Floats(NamedTuple):
    """A tensor that llama.cpp does not quantize. With a value, it has that throughout."""

    shape: tuple[int, ...]
    value: float | None = None
    kind: str = "F32"


# A name gets ".weight", unless it ends in "." or ".bias".
Tensors = dict[str, tuple[int, ...] | Floats]


class Shape(NamedTuple):
    architecture: str
    width: int
    hidden: int
    layers: int  # enough to outgrow the processor's caches
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    settings: Mapping[str, Any] = {}


SHAPES = {
    "8B": Shape("llama", 4096, 14336, 3, 32, 8, 128),
    "heads of 256": Shape("llama", 2304, 9216, 5, 8, 4, 256),
    "odd widths": Shape("llama", 1440, 3872, 12, 18, 6, 80),
    "small": Shape("llama", 896, 4864, 4, 14, 2, 64),
    "whole 8B": Shape("llama", 4096, 14336, 32, 32, 8, 128),
    "experts": Shape(
        "qwen3moe", 2048, 768, 6, 32, 4, 128,
        {"expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768},
    ),
    "hybrid": Shape(
        "qwen35", 2560, 9216, 12, 16, 4, 256,
        {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 4096,
            "ssm.state_size": 128,
            "ssm.time_step_rank": 32,
            "ssm.group_count": 16,
            "full_attention_interval": 4,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
        },
    ),
    "RWKV-7": Shape(
        "rwkv7", 2048, 8192, 24,
        settings={
            "wkv.head_size": 64,
            "attention.layer_norm_epsilon": 1e-5,
            "attention.decay_lora_rank": 96,
            "attention.iclr_lora_rank": 96,
            "attention.value_residual_mix_lora_rank": 64,
            "attention.gate_lora_rank": 256,
        },
    ),
}  # fmt: skip


def _ones(length: int, *names: str) -> Tensors:
    return dict.fromkeys(names, Floats((length,), 1))


def _attention(shape: Shape, queries: int = 1) -> Tensors:
    own, shared = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    rows = {"attn_q": queries * own, "attn_k": shared, "attn_v": shared}
    return {name: (n, shape.width) for name, n in rows.items()} | {
        "attn_output": (shape.width, own)
    }


def _feed_forward(shape: Shape, suffix: str = "", *experts: int) -> Tensors:
    up, down = (*experts, shape.hidden, shape.width), (*experts, shape.width, shape.hidden)
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def _llama(shape: Shape, index: int) -> Tensors:
    return _ones(shape.width, "attn_norm", "ffn_norm") | _attention(shape) | _feed_forward(shape)


def _experts(shape: Shape, index: int) -> Tensors:
    count = shape.settings["expert_count"]
    norms = _ones(shape.width, "attn_norm", "ffn_norm")
    norms |= _ones(shape.head_size, "attn_q_norm", "attn_k_norm")
    router: Tensors = {"ffn_gate_inp": Floats((count, shape.width))}
    return norms | _attention(shape) | router | _feed_forward(shape, "_exps", count)


def _hybrid(shape: Shape, index: int) -> Tensors:
    common = _ones(shape.width, "attn_norm", "post_attention_norm") | _feed_forward(shape)
    if (index + 1) % shape.settings["full_attention_interval"] == 0:
        return common | _attention(shape, 2) | _ones(shape.head_size, "attn_q_norm", "attn_k_norm")
    names = "conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count"
    taps, inner, size, heads, groups = (shape.settings[f"ssm.{name}"] for name in names)
    mixed = 2 * groups * size + inner
    return common | {
        "attn_qkv": (mixed, shape.width),
        "attn_gate": (inner, shape.width),
        "ssm_conv1d": Floats((mixed, taps)),
        "ssm_dt.bias": Floats((heads,), 0),
        "ssm_a.": Floats((heads,), -0.1),
        "ssm_alpha": (heads, shape.width),
        "ssm_beta": (heads, shape.width),
        "ssm_norm": Floats((size,), 1),
        "ssm_out": (shape.width, inner),
    }


def _layer_norms(width: int, *names: str) -> Tensors:
    return _ones(width, *names) | {f"{name}.bias": Floats((width,), 0) for name in names}


def _rwkv7(shape: Shape, index: int) -> Tensors:
    width = shape.width
    ranks = {"w": "decay", "a": "iclr", "v": "value_residual_mix" if index else "iclr", "g": "gate"}
    mix: Tensors = dict.fromkeys(("key", "value", "receptance", "output"), (width, width))
    mix |= dict.fromkeys(("w0", "a0", "v0", "k_k", "k_a", "r_k"), Floats((width,)))
    mix |= _layer_norms(width, "ln") | {"lerp_fused": Floats((6, 1, 1, width), 0.5)}
    for role, name in ranks.items():
        rank = shape.settings[f"attention.{name}_lora_rank"]
        mix[f"{role}1"] = Floats((rank, width), kind="F16")
        mix[f"{role}2"] = Floats((width, rank), kind="F16")
    return {
        **_layer_norms(width, "attn_norm", "attn_norm_2"),
        **{f"time_mix_{name}": tensor for name, tensor in mix.items()},
        "channel_mix_lerp_k": Floats((1, 1, width), 0.5),
        "channel_mix_key": (shape.hidden, width),
        "channel_mix_value": (width, shape.hidden),
    }


_LAYERS: dict[str, Callable[[Shape, int], Tensors]] = {
    "llama": _llama,
    "qwen3moe": _experts,
    "qwen35": _hybrid,
    "rwkv7": _rwkv7,
}


def shape_file(folder: Path, name: str, kind: str) -> str:
    """The path of a shape's GGUF file in a type, which is written unless it is there."""
    if not (path := folder / f"{name} {kind}.gguf").exists():
        with replacing(path) as temporary:
            _write(temporary, SHAPES[name], kind)
    return str(path)


def _write(path: Path, shape: Shape, kind: str) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_tokenizer_model("no_vocab")
    for key, value in _settings(shape).items():
        types = {int: "UINT32", float: "FLOAT32", list: "ARRAY"}
        value_type = gguf.GGUFValueType[types[type(value)]]
        writer.add_key_value(f"{shape.architecture}.{key}", value, value_type)
    for name, tensor in _tensors(shape).items():
        size, value, own = tensor if isinstance(tensor, Floats) else (tensor, None, kind)
        data = _random(size, own) if value is None else np.full(size, value, np.float32)
        full_name = name.rstrip(".") if name.endswith((".", ".bias")) else f"{name}.weight"
        writer.add_tensor(full_name, data, raw_dtype=gguf.GGMLQuantizationType[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _settings(shape: Shape) -> dict[str, Any]:
    return {
        "vocab_size": _VOCABULARY,
        "context_length": _LENGTH,
        "embedding_length": shape.width,
        "feed_forward_length": shape.hidden,
        "block_count": shape.layers,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": shape.head_size,
        **shape.settings,
    }


def _tensors(shape: Shape) -> Tensors:
    tensors = {"token_embd": (_VOCABULARY, shape.width), **_ones(shape.width, "output_norm")}
    if shape.architecture == "rwkv7":
        tensors |= _layer_norms(shape.width, "token_embd_norm", "output_norm")
        tensors["output"] = tensors["token_embd"]
    for index in range(shape.layers):
        layer = _LAYERS[shape.architecture](shape, index)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


@cache
def _random(shape: tuple[int, ...], kind: str) -> NDArray[Any]:
    """A random tensor in a ggml type. Its rows repeat, as quantizing is slow."""
    rows = np.random.default_rng(0).standard_normal((_PERIOD, shape[-1]), np.float32)
    coded = gguf.quantize(rows * shape[-1] ** -0.5, gguf.GGMLQuantizationType[kind])
    return coded[np.arange(math.prod(shape[:-1])).reshape(shape[:-1]) % _PERIOD]
