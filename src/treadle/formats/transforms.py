"""Renaming, transposing and splitting tensors, to bring a checkpoint to the usual conventions."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.weights import Dense, Matrix, StoredMatrix, Weights, stack
from treadle.weights.dense import F16
from treadle.weights.stored import map_rows, row_range

_T = TypeVar("_T")
_MLA_SIZES = "num_attention_heads", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank"


def renamed(tensors: Mapping[str, _T], rules: Mapping[str, str]) -> dict[str, _T]:
    """The tensors under new names. Each rule is a regex and its replacement, applied in order."""
    patterns = [(re.compile(pattern), replacement) for pattern, replacement in rules.items()]

    def new_name(name: str) -> str:
        for pattern, replacement in patterns:
            name = pattern.sub(replacement, name)
        return name

    return renamed_by(new_name, tensors)


def renamed_by(new_name: Callable[[str], str], tensors: Mapping[str, _T]) -> dict[str, _T]:
    """The tensors under their new names. Two with one name are refused, as one would be lost."""
    old_names: dict[str, str] = {}
    for name in tensors:
        if (first := old_names.setdefault(new_name(name), name)) != name:
            raise TreadleError(
                f"the tensors {first} and {name} have the same place in the model; "
                "use files that hold only one of them"
            )
    return {new: tensors[old] for new, old in old_names.items()}


def transposed(tensor: StoredMatrix, count: int = 1) -> StoredMatrix:
    """A stack of `count` float matrices, with each of them transposed."""
    if not tensor.float_coding or tensor.shape[0] < count:
        return tensor  # quantizers store every layer the usual way round
    rows, columns = tensor.shape[0] // count, tensor.shape[1]

    def read(start: int, stop: int) -> Matrix:
        first, end = start // columns, -(-stop // columns)

        def transpose(values: NDArray[Any]) -> NDArray[Any]:
            result = values.reshape(-1, rows, columns).mT.reshape(-1, rows)
            return np.ascontiguousarray(result[start - first * columns :][: stop - start])

        return map_rows(transpose, tensor.read(first * rows, end * rows))

    return StoredMatrix((count * columns, rows), tensor.coding, read, tensor.spans)


def split_kv_b_proj(
    config: Mapping[str, Any], tensors: dict[str, StoredMatrix]
) -> dict[str, StoredMatrix]:
    """The tensors, with MLA's up-projection split into `k_b_proj` and `v_b_proj`.

    Each is a stack with a matrix for each head. Those of the keys are transposed, so that they can
    be absorbed into the queries.
    """
    sizes: list[Any] = [config.get(name) for name in _MLA_SIZES]
    if not all(type(size) is int and size > 0 for size in sizes):
        return tensors  # it has no MLA, or the model definition will name the bad setting
    heads, key_size, value_size, latent_size = sizes
    size = key_size + value_size
    joined = [name for name in tensors if ".kv_b_proj.w" in name]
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
    """The matrix as floats, since quantized codes cannot be transposed."""
    if matrix.float_coding:
        return matrix

    def read(start: int, stop: int) -> Dense:
        return Dense(matrix.read(start, stop).dequantize().astype(F16.dtype))

    return StoredMatrix(matrix.shape, F16, read, matrix.spans)
