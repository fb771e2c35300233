"""Well-known shapes with random weights, for timing without a download."""

from functools import lru_cache
from typing import Any

import numpy as np

from treadle.formats import Checkpoint
from treadle.formats.rwkv.translate import LENGTH
from treadle.util.checks import check_choice
from treadle.weights import (
    Coding,
    Dense,
    FloatCoding,
    GroupCoding,
    Grouped,
    Matrix,
    StoredMatrix,
    Weights,
)
from treadle.weights.dense import F8, F16, FLOAT8_GROUP
from treadle.weights.rounding import QUANTS, symmetric_coding
from treadle.weights.stored import in_memory, map_rows
from treadle.weights.trellis import TILE, Trellis, TrellisCoding

_PERIOD = 251  # rows, after which a random matrix repeats
_SETTINGS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
)
_LLAMAS = {
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152, 8192, True),
    "smollm2-1.7b": (2048, 8192, 24, 32, 32, 49152, 8192, True),
    "tinyllama-1.1b": (2048, 5632, 22, 32, 4, 32000, 2048, False),
    "llama-2-7b": (4096, 11008, 32, 32, 32, 32000, 4096, False),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256, 131072, True),
    "llama-3.2-3b": (3072, 8192, 28, 24, 8, 128256, 131072, True),
    "llama-3.1-8b": (4096, 14336, 32, 32, 8, 128256, 131072, False),
    "llama-3.1-70b": (8192, 28672, 80, 64, 8, 128256, 131072, False),
}
_RWKV_SETTINGS = "hidden_size", "num_hidden_layers", "w_rank", "a_rank", "v_rank", "g_rank"
_RWKVS = {
    "rwkv7-0.1b": (768, 12, 64, 64, 32, 128),
    "rwkv7-1.5b": (2048, 24, 96, 96, 64, 256),
    "rwkv7-7.2b": (4096, 32, 128, 128, 96, 480),
}
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_SETTINGS, sizes, strict=True), model_type="llama")
    for name, sizes in _LLAMAS.items()
} | {
    name: dict(zip(_RWKV_SETTINGS, sizes, strict=True), model_type="rwkv7", head_size=64)
    | {"intermediate_size": 4 * sizes[0], "vocab_size": 65536, "max_position_embeddings": LENGTH}
    for name, sizes in _RWKVS.items()
}
SHAPES["qwen3.5-9b"] = dict(
    zip(_SETTINGS, (4096, 12288, 32, 16, 4, 248320, 262144, False), strict=True),
    model_type="qwen3_5_text",
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)


def synthetic_checkpoint(shape: str, quant: str | None = None) -> Checkpoint:
    """A checkpoint of one of the `SHAPES`, with weights coded like Q4_0, or Q8_0 under q8."""
    check_choice("the synthetic shape", shape, SHAPES)
    config = SHAPES[shape]
    weights = _RandomWeights(config["vocab_size"], *QUANTS[quant or "q4"])
    return Checkpoint(config, weights)


class _RandomWeights(Weights):
    """Weights that make up whatever tensor a model asks for."""

    def __init__(self, vocabulary: int, layer_bits: int, head_bits: int) -> None:
        super().__init__({})
        self._vocabulary, self._layer_bits, self._head_bits = vocabulary, layer_bits, head_bits

    def shape(self, name: str) -> tuple[int, int]:
        """Only `ModelBuilder.flat` asks, which then takes one row."""
        return 1, 1

    def matrix(self, name: str, rows: int, columns: int) -> StoredMatrix:
        if rows == 1:
            return in_memory(Dense(np.ones((1, columns), np.float32)))
        if "conv1d" in name or not name.endswith(".weight"):  # or RWKV's low-rank matrices
            return random_matrix(F16, rows, columns)
        bits = self._head_bits if rows == self._vocabulary else self._layer_bits
        return random_matrix(symmetric_coding(bits), rows, columns)


def random_matrix(coding: Coding, rows: int, columns: int) -> StoredMatrix:
    """A random matrix in any coding. Its rows repeat, so even a huge one is quick to make."""

    def read(start: int, stop: int) -> Matrix:
        if isinstance(coding, TrellisCoding):
            shape = 1, columns // TILE, 4 * coding.pair_bits
            row_of_tiles = np.random.default_rng(0).integers(2**32, size=shape, dtype="u4")
            return Trellis(coding, row_of_tiles.repeat((stop - start) // TILE, 0))
        places = np.arange(start, stop) % _PERIOD
        return map_rows(lambda array: array[places], _random_rows(coding, columns))

    return StoredMatrix((rows, columns), coding, read)


# One of each way that the safetensors formats code a matrix, beyond ggml's types.
PACKED_CODINGS: list[Coding] = [
    F8,
    GroupCoding(4, zero=8, group=128, block=128),
    GroupCoding(4, has_offsets=True, group=128, block=128, rule="zero point"),
    GroupCoding(3, zero=4, group=64, block=64, rule="square", unit=2**-15),
    TrellisCoding(8, "mul1"),
    TrellisCoding(5, "mul1"),
    TrellisCoding(14, "mcg"),
]


@lru_cache(maxsize=8)
def _random_rows(coding: Coding, columns: int) -> Matrix:
    """One period of a random matrix, scaled so that its outputs are as large as its inputs."""
    rng = np.random.default_rng(0)
    if isinstance(coding, FloatCoding):
        floats = Dense.rounded(rng.standard_normal((_PERIOD, columns)) / columns**0.5, coding)
        ones = np.ones((_PERIOD, columns // FLOAT8_GROUP), np.float32)
        return Dense(floats.values, ones if coding == F8 else None)
    assert isinstance(coding, GroupCoding)
    codes = rng.integers(1, 1 << coding.bits, (_PERIOD, columns), np.uint8)
    terms = _PERIOD, columns // coding.block, coding.terms
    size = 4 / (1 << coding.level_bits + coding.factor_bits) / columns**0.5
    factors = rng.integers(1 << coding.factor_bits, size=(*terms, coding.block // coding.group))
    scales = rng.uniform(-size, size, terms).astype(np.float16)
    if coding.has_byte:
        factors += {"power": 120, "zero point": 1 << coding.bits - 1}.get(coding.rule, 3)
        halves = scales[..., :1] if coding.halves else None
        return Grouped(coding, codes, halves, factors[:, :, :1].astype(np.uint8))
    return Grouped(coding, codes, scales, factors.astype(np.uint8) if coding.factor_bits else None)
