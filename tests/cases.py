"""Small graphs that between them use every kernel, each with its tolerance on the CPU."""

import numpy as np
import tiny

from treadle.graph import ops
from treadle.weights.rounding import quantized

MATRICES = {kind.name: tiny.random_matrix(kind, 90, 512) for kind in tiny.GGML_TYPES}
MATRICES["6 bits"] = quantized(MATRICES["F32"], 6)
# The largest codes, against the largest inputs, are what would saturate a narrow sum.
for name in ("Q4_1", "Q5_1", "Q6_K", "Q8_0"):
    matrix = MATRICES[name].read(0, 90)
    matrix.codes[:2], matrix.codes[2] = (1 << matrix.coding.bits) - 1, 0
    MATRICES[name] = tiny.stored(matrix)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def product(matrix):
    """Its inputs are whole numbers that int8 and bfloat16 both hold exactly."""
    inputs = np.random.default_rng(0).integers(-127, 128, (90, 512)).astype(np.float32)
    inputs[:, ::16] = 127
    inputs[0], inputs[1] = 127, -127
    return ops.Linear(ops.Embed(tiny.stored(inputs)), matrix, floats(90))


def attention(heads, kv_heads, size):
    widths = heads * size, kv_heads * size, kv_heads * size
    inputs = [ops.Embed(tiny.stored(floats(90, n, seed=seed))) for seed, n in enumerate(widths)]
    return ops.Attention(*inputs, size, ops.Rope(1e4 ** -np.linspace(0, 1, size // 2), 1.2))


def row_ops():
    x, y = (ops.Embed(tiny.stored(floats(90, 70, seed=seed) * 30)) for seed in (1, 2))
    normed = ops.Normalize(x, ops.Norm(floats(70), 1e-5))
    gate, up = (ops.Linear(normed, tiny.stored(floats(37, 70, seed=seed))) for seed in (3, 4))
    fused = x + ops.Linear(ops.Gate(gate, up), tiny.stored(floats(70, 37)))
    return ops.Gate(y, normed) + ops.Normalize(fused, ops.Norm(floats(70), 1e-5))


CASES = {
    **{f"product {name}": (product(matrix), 1e-5) for name, matrix in MATRICES.items()},
    **{f"rows of {name}": (ops.Embed(matrix), 1e-6) for name, matrix in MATRICES.items()},
    "attention 3/3 x 64": (attention(3, 3, 64), 1e-3),
    "attention 6/2 x 20": (attention(6, 2, 20), 1e-3),
    "attention 7/1 x 80": (attention(7, 1, 80), 1e-3),
    "row ops": (row_ops(), 1e-5),
}
