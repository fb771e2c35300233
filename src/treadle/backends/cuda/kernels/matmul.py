"""The quantized matmul, with its epilogue: bias, SiLU gate and residual."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels import common
from treadle.backends.cuda.kernels.common import HALF_UNIT, read, row_of, sigmoid, write
from treadle.backends.cuda.kernels.moe import expert_tile
from treadle.backends.cuda.kernels.weights import K_TILE, weight_tile


class Epilogue(NamedTuple):
    """What is added to a matmul's sums, and where they go."""

    bias: Any  # placed as the packed matrix's rows are, or None
    residual: common.Strided | None
    out: common.Strided
    width: int  # of the output of one matrix in a stack


@triton.jit
def _finish(total, tokens, rows, tile, first_column, epilogue, GATED: tl.constexpr):
    """Apply the epilogue to `total`, which is `[tokens, features]` for this tile of features."""
    FEATURES: tl.constexpr = total.shape[1]
    if epilogue.bias is not None:
        total += tl.load(epilogue.bias + tile * FEATURES + tl.arange(0, FEATURES))[None, :]
    if GATED:  # the rows of the gate and of the up projection alternate
        gate, up = tl.split(tl.reshape(total, (total.shape[0], FEATURES // 2, 2)))
        total = gate * sigmoid(gate) * up
    columns = tile * total.shape[1] + tl.arange(0, total.shape[1])
    inside = (tokens < rows)[:, None] & (columns < epilogue.width)[None, :]
    if epilogue.residual is not None:
        total += read(row_of(epilogue.residual, tokens[:, None]) + columns[None, :], inside)
    write(row_of(epilogue.out, tokens[:, None]) + first_column + columns[None, :], total, inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def matmul(
    rows,
    x,
    matrix,
    k_tiles,
    epilogue,
    scratch,
    splits,
    starts,
    row_tokens,
    EXPERTS: tl.constexpr,
    STACKED: tl.constexpr,
    SHARE: tl.constexpr,
    CODING: tl.constexpr,
    PRECISION: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """A program multiplies TOKENS rows of x by FEATURES rows of weights, over one split of K.

    Weights are the left operand, which tensor cores take from registers and in any height. In an
    MoE, `starts` has where each expert's rows start, and `row_tokens` the row of x for each, unless
    x is dispatched already. Each of several STACKED matrices takes its own SHARE of a row of x.
    """
    token_tile, feature_tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, first_tile = token_tile * TOKENS, 0
    if starts is not None:
        expert, first_row, rows = expert_tile(starts, token_tile, TOKENS, EXPERTS)
        first_tile = expert * tl.num_programs(1)
        if rows == 0:
            return
    tokens = first_row + tl.arange(0, TOKENS)
    outputs = (first_tile + feature_tile) * FEATURES + tl.arange(0, FEATURES)
    sources = tokens if row_tokens is None else tl.load(row_tokens + tokens, tokens < rows, 0)
    places, x_stride = tl.arange(0, K_TILE)[:, None], k_tiles * K_TILE
    own_tile, first_column = feature_tile, 0
    if STACKED > 1:
        tiles_each = tl.num_programs(1) // STACKED
        index, own_tile = feature_tile // tiles_each, feature_tile % tiles_each
        x, first_column = x + index * SHARE, index * epilogue.width
        x_stride = tl.cdiv(STACKED * SHARE, K_TILE) * K_TILE
    inputs = x + sources[None, :] * x_stride + places
    sums = tl.zeros((FEATURES, TOKENS), tl.float32)
    first, last = k_tiles * split // splits, k_tiles * (split + 1) // splits
    tl.assume(first < last)  # or Hopper would wait for each multiplication in turn
    for k_tile in tl.range(first, last):
        weights = weight_tile(matrix, k_tile, outputs, CODING)
        if STACKED > 1:
            values = tl.load(inputs + k_tile * K_TILE, k_tile * K_TILE + places < SHARE, 0.0)
        else:
            values = tl.load(inputs + k_tile * K_TILE)
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision=PRECISION)
    total = tl.trans(sums) * (HALF_UNIT if x.dtype.element_ty == tl.float16 else 1.0)

    is_whole = splits == 1
    if not is_whole:
        tile, live = token_tile * tl.num_programs(1) + feature_tile, (tokens < rows)[:, None]
        cells = tl.arange(0, TOKENS)[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :]
        parts = scratch.partials + tile * splits * TOKENS * FEATURES + cells
        tl.store(parts + split * TOKENS * FEATURES, total, live)
        is_whole = common.is_last_to_arrive(scratch.arrivals + tile, splits)
        if is_whole:  # in a fixed order, so that a run repeats
            total = tl.zeros((TOKENS, FEATURES), tl.float32)
            for part in tl.range(splits, loop_unroll_factor=4):
                total += tl.load(parts + part * TOKENS * FEATURES, live, 0.0, cache_modifier=".cg")
    if is_whole:
        _finish(total, tokens, rows, own_tile, first_column, epilogue, GATED)


@triton.jit
def dequantize(matrix, k_tiles, out, CODING: tl.constexpr, FEATURES: tl.constexpr):
    """Write the whole matrix as float16, for cuBLAS."""
    k_tile, rows = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    weights = weight_tile(matrix, k_tile, rows, CODING)
    starts = (rows[:, None].to(tl.int64) * k_tiles + k_tile) * K_TILE
    tl.store(out + starts + tl.arange(0, K_TILE)[None, :], weights.to(tl.float16))


@triton.jit(do_not_specialize=["rows"])
def apply_epilogue(
    rows, sums, epilogue, GATED: tl.constexpr, TOKENS: tl.constexpr, FEATURES: tl.constexpr
):
    """The epilogue alone, on the float32 sums that cuBLAS made of float16 activations."""
    tile, tokens = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    columns = tile * FEATURES + tl.arange(0, FEATURES)[None, :]
    total = tl.load(row_of(sums, tokens[:, None]) + columns, (tokens < rows)[:, None], 0.0)
    _finish(total * HALF_UNIT, tokens, rows, tile, 0, epilogue, GATED)
