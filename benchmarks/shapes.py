"""GGUF files of Llama's architecture with random weights, in sizes that nothing was tuned to."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

_VOCABULARY, _LENGTH, _PERIOD = 32000, 16384, 251


class Shape(NamedTuple):
    width: int
    hidden: int
    layers: int  # enough to outgrow the processor's caches
    heads: int
    kv_heads: int
    head_size: int


SHAPES = {
    "8B": Shape(4096, 14336, 3, 32, 8, 128),
    "heads of 256": Shape(2304, 9216, 5, 8, 4, 256),
    "odd widths": Shape(1440, 3872, 12, 18, 6, 80),
    "small": Shape(896, 4864, 4, 14, 2, 64),
}


def shape_file(folder: Path, name: str, kind: str) -> str:
    """It is written unless it is there."""
    if not (path := folder / f"{name} {kind}.gguf").exists():
        _write(path, SHAPES[name], gguf.GGMLQuantizationType[kind])
    return str(path)


def _write(path: Path, shape: Shape, kind: gguf.GGMLQuantizationType) -> None:
    width, hidden, layers, heads, kv_heads, size = shape
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(_VOCABULARY)
    writer.add_context_length(_LENGTH)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices = {"token_embd": (_VOCABULARY, width)}
    norms = ["output_norm"]
    for layer in (f"blk.{index}" for index in range(layers)):
        norms += f"{layer}.attn_norm", f"{layer}.ffn_norm"
        rows = {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size}
        rows |= {"ffn_gate": hidden, "ffn_up": hidden}
        matrices |= {f"{layer}.{name}": (count, width) for name, count in rows.items()}
        matrices[f"{layer}.attn_output"] = width, heads * size
        matrices[f"{layer}.ffn_down"] = width, hidden
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name, (count, columns) in matrices.items():
        data = _random_rows(columns, kind)[np.arange(count) % _PERIOD]
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def _random_rows(columns: int, kind: gguf.GGMLQuantizationType) -> NDArray[Any]:
    rows = np.random.default_rng(0).standard_normal((_PERIOD, columns), np.float32)
    return gguf.quantize(rows * columns**-0.5, kind)
