"""Latent attention's up-projection, cut into the part for keys and the part for values."""

from collections.abc import Mapping
from typing import Any

from treadle.formats.names import transposed
from treadle.weights import Dense, StoredMatrix, Weights, Wrapped, stack
from treadle.weights.dense import BF16, F16, F32
from treadle.weights.stored import row_range

_SIZES = "num_attention_heads", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank"


def cut_up(config: Mapping[str, Any], tensors: dict[str, StoredMatrix]) -> dict[str, StoredMatrix]:
    """Each is a stack with a block for each head. The keys' blocks are turned, to take queries."""
    sizes: list[Any] = [config.get(name) for name in _SIZES]
    if not all(type(size) is int and size > 0 for size in sizes):
        return tensors  # the model's page names the setting
    heads, key_size, value_size, latent_size = sizes
    size, joined = key_size + value_size, [name for name in tensors if ".kv_b_proj.w" in name]
    parts = {}
    for name in joined:
        whole = _as_floats(Weights(tensors).matrix(name, heads * size, latent_size))
        starts = range(0, heads * size, size)
        keys = stack([row_range(whole, start, start + key_size) for start in starts])
        values = stack([row_range(whole, start + key_size, start + size) for start in starts])
        parts[name.replace(".kv_b", ".k_b")] = transposed(keys, heads)
        parts[name.replace(".kv_b", ".v_b")] = values
    return parts | {name: tensor for name, tensor in tensors.items() if name not in joined}


def _as_floats(matrix: StoredMatrix) -> StoredMatrix:
    """Codes cannot be turned."""
    if matrix.coding in (F32, F16, BF16) and not isinstance(matrix, Wrapped):
        return matrix

    def read(start: int, stop: int) -> Dense:
        return Dense(matrix.read(start, stop).dequantize().astype(F16.dtype))

    return StoredMatrix(matrix.shape, F16, read, matrix.spans)
