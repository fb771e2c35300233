"""The matrix product, with its bias, gate and residual."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HALF_UNIT, read, sigmoid, write
from treadle.backends.cuda.kernels.moe import expert_tile
from treadle.backends.cuda.kernels.splits import is_last_to_arrive
from treadle.backends.cuda.kernels.weights import CHUNK, weight_tile


@triton.jit
def _finish(
    total,
    tokens,
    block,
    bias,
    residual,
    residual_stride,
    out,
    rows,
    width,
    stride,
    GATED: tl.constexpr,
):
    """`total` is `[tokens, features]`, for this block of features."""
    FEATURES: tl.constexpr = total.shape[1]
    if bias is not None:
        total += tl.load(bias + block * FEATURES + tl.arange(0, FEATURES))[None, :]
    if GATED:  # its rows alternate with their partners
        opening, x = tl.split(tl.reshape(total, (total.shape[0], FEATURES // 2, 2)))
        total = opening * sigmoid(opening) * x
    columns = block * total.shape[1] + tl.arange(0, total.shape[1])
    row = tokens[:, None].to(tl.int64)
    inside = (tokens < rows)[:, None] & (columns < width)[None, :]
    if residual is not None:
        total += read(residual + row * residual_stride + columns[None, :], inside)
    write(out + row * stride + columns[None, :], total, inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def product(
    x,
    codes,
    scales,
    factors,
    features,
    chunks,
    bias,
    residual,
    residual_stride,
    out,
    rows,
    width,
    stride,
    partials,
    arrivals,
    splits,
    starts,
    row_tokens,
    EXPERTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    SHARE: tl.constexpr,
    CODING: tl.constexpr,
    PRECISION: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """Weights are the left operand, which tensor cores take from registers and in any height.

    Under a route, `starts` has where each expert's rows start, and `row_tokens` any rows' sources.
    Each of several `BLOCKS` takes its own `SHARE` of a row of x.
    """
    token_block, block, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, first_block = token_block * TOKENS, 0
    if starts is not None:
        expert, first_row, rows = expert_tile(starts, token_block, TOKENS, EXPERTS)
        first_block = expert * tl.num_programs(1)
        if rows == 0:
            return
    tokens = first_row + tl.arange(0, TOKENS)
    outputs = (first_block + block) * FEATURES + tl.arange(0, FEATURES)
    sources = tokens if row_tokens is None else tl.load(row_tokens + tokens, tokens < rows, 0)
    places, x_stride, own_block = tl.arange(0, CHUNK)[:, None], chunks * CHUNK, block
    if BLOCKS > 1:
        each = tl.num_programs(1) // BLOCKS
        x, out, own_block = x + block // each * SHARE, out + block // each * width, block % each
        x_stride = tl.cdiv(BLOCKS * SHARE, CHUNK) * CHUNK
    inputs = x + sources[None, :] * x_stride + places
    sums = tl.zeros((FEATURES, TOKENS), tl.float32)
    first, last = chunks * split // splits, chunks * (split + 1) // splits
    tl.assume(first < last)  # or Hopper would wait for each multiplication in turn
    for chunk in tl.range(first, last):
        weights = weight_tile(codes, scales, factors, chunk, features, outputs, CODING)
        if BLOCKS > 1:
            values = tl.load(inputs + chunk * CHUNK, chunk * CHUNK + places < SHARE, 0.0)
        else:
            values = tl.load(inputs + chunk * CHUNK)
        sums = tl.dot(weights.to(values.dtype), values, sums, input_precision=PRECISION)
    total = tl.trans(sums) * (HALF_UNIT if x.dtype.element_ty == tl.float16 else 1.0)

    is_whole = splits == 1
    if not is_whole:
        tile = token_block * tl.num_programs(1) + block
        cells = tl.arange(0, TOKENS)[:, None] * FEATURES + tl.arange(0, FEATURES)[None, :]
        parts, live = partials + tile * splits * TOKENS * FEATURES + cells, (tokens < rows)[:, None]
        tl.store(parts + split * TOKENS * FEATURES, total, live)
        is_whole = is_last_to_arrive(arrivals + tile, splits)
        if is_whole:  # in a fixed order, so that a run repeats
            total = tl.zeros((TOKENS, FEATURES), tl.float32)
            for part in tl.range(splits, loop_unroll_factor=4):
                total += tl.load(parts + part * TOKENS * FEATURES, live, 0.0, cache_modifier=".cg")
    if is_whole:
        _finish(
            total,
            tokens,
            own_block,
            bias,
            residual,
            residual_stride,
            out,
            rows,
            width,
            stride,
            GATED,
        )


@triton.jit
def expand(
    codes, scales, factors, features, chunks, out, CODING: tl.constexpr, FEATURES: tl.constexpr
):
    """The whole matrix as float16, for cuBLAS."""
    chunk, rows = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    weights = weight_tile(codes, scales, factors, chunk, features, rows, CODING)
    places = (rows[:, None].to(tl.int64) * chunks + chunk) * CHUNK + tl.arange(0, CHUNK)[None, :]
    tl.store(out + places, weights.to(tl.float16))


@triton.jit(do_not_specialize=["rows"])
def finish_product(
    plain,
    features,
    bias,
    residual,
    residual_stride,
    out,
    rows,
    width,
    stride,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    """What `product` does last, for cuBLAS's float32 product of float16 activations."""
    block, tokens = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    columns = block * FEATURES + tl.arange(0, FEATURES)
    places = tokens[:, None].to(tl.int64) * features + columns[None, :]
    total = tl.load(plain + places, (tokens < rows)[:, None], 0.0) * HALF_UNIT
    _finish(total, tokens, block, bias, residual, residual_stride, out, rows, width, stride, GATED)
