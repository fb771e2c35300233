"""Small graphs that between them use every kernel, each with its tolerance on the CPU."""

from dataclasses import replace

import gguf
import numpy as np

from support import tiny
from treadle.graph import maths, ops
from treadle.load.quantization import rounded
from treadle.measure.synthetic import PACKED_CODINGS, random_matrix
from treadle.weights.dense import F8
from treadle.weights.rounding import rotated_coding
from treadle.weights.stored import unpacked
from treadle.weights.trellis import TrellisCoding

MATRICES = {kind.name: tiny.random_matrix(kind, 90, 512) for kind in tiny.GGML_TYPES}
for bits, group in (2, 64), (3, 32), (4, 128), (5, 128), (6, 64), (7, 128), (8, 128):
    coded = rounded(MATRICES["F32"].dequantize(), rotated_coding(bits, group))
    MATRICES[f"{bits} bits, rotated by {group}"] = tiny.stored(coded)
MATRICES["IQ2_XS"] = tiny.random_matrix(gguf.GGMLQuantizationType.IQ2_XS, 90, 512)
TRELLISES = {}
for coding in [*PACKED_CODINGS, TrellisCoding(4, "3inst")]:
    is_trellis = isinstance(coding, TrellisCoding)
    (TRELLISES if is_trellis else MATRICES)[str(coding)] = random_matrix(
        coding, 128 if is_trellis else 90, 512
    )
# The largest codes, against the largest inputs, are what would saturate a narrow sum.
LARGEST_CODES = ["Q4_1", "Q4_K", "Q5_1", "Q5_K", "Q6_K", "Q8_0", "IQ4_XS"]
LARGEST_CODES += [f"{bits} bits, rotated by 128" for bits in (4, 7, 8)]
for name in LARGEST_CODES:
    matrix = unpacked(MATRICES[name].read(0, 90))
    matrix.codes[:2], matrix.codes[2] = (1 << matrix.coding.bits) - 1, 0
    if matrix.coding.has_offsets:
        matrix.scales[3, :, 0] = 0  # as for constant weights, which are all in the offsets
    MATRICES[name] = tiny.stored(matrix)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matmul(matrix, limit=127, narrow_sums=None):
    """Its inputs are whole numbers that the kernels' codes hold exactly, when scaled to the limit.

    The first rows have the largest sums that they may.
    """
    inputs = np.random.default_rng(0).integers(-limit, limit + 1, (90, 512)).astype(np.float32)
    inputs[:, ::16] = limit
    inputs[0], inputs[1] = limit, -limit
    if narrow_sums:
        quads, most = narrow_sums
        peaks = -(-quads // 4)  # in one sum
        rest = (most - quads - peaks * limit) // (2 * quads - peaks)
        inputs[:, np.arange(512) % 16 > 0] = inputs[:, np.arange(512) % 16 > 0].clip(-rest, rest)
    return ops.Linear(
        ops.Embed(tiny.stored(inputs)), matrix, floats(90) if matrix.shape[0] == 90 else None
    )


def attention(heads, kv_heads, size, value_size=0):
    widths = heads * size, kv_heads * size, kv_heads * (value_size or size)
    inputs = [ops.Embed(tiny.stored(floats(90, n, seed=seed))) for seed, n in enumerate(widths)]
    return ops.Attention(*inputs, size, ops.Rope(1e4 ** -np.linspace(0, 1, size // 2), 1.2))


def rows(width, seed, size=1):
    return ops.Embed(tiny.stored(floats(90, width, seed=seed) * size))


def row_ops():
    x, y = rows(70, 1, 30), rows(70, 2, 30)
    normed = maths.rms_norm(x, 1e-5) * floats(70)
    gate, up = (ops.Linear(normed, tiny.stored(floats(37, 70, seed=seed))) for seed in (3, 4))
    fused = x + ops.Linear(maths.silu(gate) * up, tiny.stored(floats(70, 37)))
    return maths.silu(y) * normed + maths.rms_norm(fused, 1e-5) * floats(70)


def formulas():
    x, y = rows(70, 1, 3), ops.Columns(ops.Columns(rows(100, 2), 3, 90), 5, 75)
    bounded = maths.exp(-maths.exp(x * 30)) + maths.tanh(y) * maths.square(maths.maximum(x, 0))
    return maths.standardize(
        maths.standardize(bounded, 1e-3, 14) - maths.sigmoid(x) * maths.softplus(y * 9), 1e-5
    )


def recurrence(heads, key_size, value_size, is_revised):
    queries, keys, decays, *delta = (rows(heads * key_size, seed, 0.1) for seed in range(5))
    inputs = queries, keys, rows(heads * value_size, 5), maths.sigmoid(decays * 10 + 1)
    return ops.LinearAttention(*inputs, heads, *delta * is_revised, reads_first=not is_revised)


def mixture(**routing):
    router = ops.Router(maths.sigmoid(rows(24, 1)), 3, **routing)
    gate, up = (
        ops.Linear(rows(40, 2), tiny.stored(floats(24 * 20, 40, seed=n)), router=router)
        for n in (3, 4)
    )
    hidden = maths.silu(gate) * up + ops.ExpertLookup(router, floats(24, 20))
    return ops.Combine(ops.Linear(hidden, tiny.stored(floats(24 * 50, 20)), router=router), router)


def wkv4():
    """Its keys are past what exp can take."""
    constants = ops.Constant(-np.exp(floats(300))), ops.Constant(floats(300))
    return ops.Wkv4(rows(300, 1, 5) + floats(300, seed=2) * 100, rows(300, 3), *constants)


SHORTS = "F16", "BF16"  # x86 multiplies them as int16
# Inputs in int16 share a scale among 32, or for FP8 among 128.
PRODUCT_ERRORS = {**dict.fromkeys(SHORTS, 1e-4), str(F8): 2e-4}

CASES = {
    **{
        f"matmul {name}": (matmul(matrix), PRODUCT_ERRORS.get(name, 1e-5))
        for name, matrix in MATRICES.items()
    },
    **{
        f"rows of {name}": (ops.Embed(matrix), 5e-5 if name in SHORTS else 1e-6)
        for name, matrix in MATRICES.items()
    },
    # Kernels on the CPU do not round a trellis's weights to float16.
    **{f"matmul {name}": (matmul(matrix), 5e-4) for name, matrix in TRELLISES.items()},
    "rotation": (
        maths.rotate(
            maths.rotate(ops.Gather(rows(300, 1), np.arange(256) * 7 % 301), 256) * floats(256), 128
        ),
        1e-6,
    ),
    "attention 3/3 x 64": (attention(3, 3, 64), 1e-3),
    "attention 6/2 x 20": (attention(6, 2, 20), 1e-3),
    "attention 7/1 x 80": (attention(7, 1, 80), 1e-3),
    "attention, sliding and capped": (
        replace(attention(4, 2, 40), window=9, cap=1.5, scale=0.3),
        1e-3,
    ),
    "attention, sliding and partial rotary": (
        replace(attention(2, 1, 40), window=70, rope=ops.Rope(np.ones(3))),
        1e-3,
    ),
    "attention 4/2 x 40 and 24": (attention(4, 2, 40, 24), 1e-3),
    "attention, latent": (
        replace(attention(48, 1, 576, 512), rope=ops.Rope(np.ones(32)), scale=0.07),
        1e-3,
    ),
    "attention in 6 and 8 bits": (replace(attention(6, 2, 64), cache_bits=(6, 8)), 0.05),
    "attention in 4 and 6 bits": (
        replace(attention(2, 1, 20, 48), cache_bits=(4, 6), window=70),
        0.3,
    ),
    "attention with sinks": (replace(attention(4, 2, 16), sinks=floats(4) * 3), 1e-3),
    "experts by softmax": (mixture(normalizes=False), 1e-5),
    "experts from groups": (
        mixture(
            normalizes=True, takes_softmax=False, bias=floats(24) / 9, groups=4, top_k_groups=2
        ),
        1e-5,
    ),
    "blocks": (ops.Linear(rows(3 * 40, 1), tiny.stored(floats(3 * 70, 40)), blocks=3), 1e-5),
    "join": (ops.Concat(rows(37, 1), rows(70, 2)), 1e-7),
    "row ops": (row_ops(), 1e-5),
    "formulas": (formulas(), 1e-5),
    "shift": (ops.TokenShift(ops.TokenShift(rows(70, 1))), 1e-7),
    "recurrence 2 x 64 x 64": (recurrence(2, 64, 64, True), 1e-5),
    "recurrence 3 x 10 x 21": (recurrence(3, 10, 21, False), 1e-5),
    "wkv4": (wkv4(), 1e-4),
}
