"""Kernels that work on each token's row by itself."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.activations import gate, read, write
from treadle.backends.cuda.kernels.weights import CHUNK, weight_tile


@triton.jit(do_not_specialize=["rows"])
def embed(
    tokens,
    drawn,
    codes,
    scales,
    factors,
    features,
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
    weights = weight_tile(codes, scales, factors, chunk, features, tl.maximum(ids, 0), CODING)
    columns = chunk * CHUNK + tl.arange(0, CHUNK)
    inside = (row < rows)[:, None] & (columns < width)[None, :]
    write(out + row[:, None] * stride + columns[None, :], weights.to(tl.float32), inside)


@triton.jit
def copy_rows(x, x_stride, sources, norm, epsilon, out, stride, width, BLOCK: tl.constexpr):
    """Copy to the output's type; from the rows in `sources`, and normalized, if those are given."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    out += row * stride
    if sources is not None:
        row = tl.load(sources + row)
    x += row * x_stride
    if norm is not None:
        squares = tl.zeros((BLOCK,), tl.float32)
        for at in tl.range(0, width, BLOCK):
            values = read(x + at + columns, at + columns < width)
            squares += values * values
        factor = 1 / tl.sqrt(tl.sum(squares) / width + epsilon)
    for at in tl.range(0, width, BLOCK):
        inside = at + columns < width
        values = read(x + at + columns, inside)
        if norm is not None:
            values *= factor * tl.load(norm + at + columns, inside, 0.0)
        write(out + at + columns, values, inside)


@triton.jit
def combine(
    left,
    left_stride,
    right,
    right_stride,
    out,
    stride,
    width,
    IS_GATE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The ops of two inputs, where no product could take them in."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    x, y = (
        read(left + row * left_stride + columns, inside),
        read(right + row * right_stride + columns, inside),
    )
    write(out + row * stride + columns, gate(x, y) if IS_GATE else x + y, inside)
