"""Kernels that fetch a row, or some of a row, for each token."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import read, write
from treadle.backends.cuda.kernels.weights import CHUNK, weight_tile


@triton.jit(do_not_specialize=["rows", "first", "count"])
def embed(
    tokens,
    drawn,
    codes,
    scales,
    factors,
    features,
    first,
    count,
    out,
    rows,
    width,
    stride,
    CODING: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """A negative token stands for the one that its row drew in the step before."""
    chunk, row = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    given = tl.load(tokens + row, row < rows, 0)
    ids = tl.maximum(given, tl.load(drawn + row, given < 0, 0)).to(tl.int32)
    ids = tl.maximum(ids, 0) - first
    is_here = (ids >= 0) & (ids < count)
    weights = weight_tile(
        codes, scales, factors, chunk, features, tl.where(is_here, ids, 0), CODING
    )
    weights = tl.where(is_here[:, None], weights.to(tl.float32), 0.0)
    columns = chunk * CHUNK + tl.arange(0, CHUNK)
    inside = (row < rows)[:, None] & (columns < width)[None, :]
    write(out + row[:, None] * stride + columns[None, :], weights, inside)


@triton.jit
def select(sources, x, x_stride, out, stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = read(x + tl.load(sources + row).to(tl.int64) * x_stride + columns, columns < width)
    write(out + row.to(tl.int64) * stride + columns, values, columns < width)


@triton.jit
def gather(sources, row_experts, x, x_stride, x_width, out, stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row_experts is not None:
        sources += tl.load(row_experts + row) * width
    places = tl.load(sources + columns, columns < width, x_width)
    values = read(x + row * x_stride + places, places < x_width)
    write(out + row * stride + columns, values, columns < width)
