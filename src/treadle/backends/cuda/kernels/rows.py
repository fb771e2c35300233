"""Kernels that fetch a row, or some of a row, for each token."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import read, row_of, token_ids, write
from treadle.backends.cuda.kernels.weights import K_TILE, weight_tile


@triton.jit(do_not_specialize=["rows", "first", "count"])
def embed(
    rows, tokens, sampled, table, first, count, out, width, CODING: tl.constexpr, ROWS: tl.constexpr
):
    """Embedding lookup, in a table that has `count` ids from `first` on. Other ids give zeros."""
    k_tile, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    ids = token_ids(tokens, sampled, row, row < rows) - first
    is_here = (ids >= 0) & (ids < count)
    weights = weight_tile(table, k_tile, tl.where(is_here, ids, 0), CODING)
    weights = tl.where(is_here[:, None], weights.to(tl.float32), 0.0)
    columns = k_tile * K_TILE + tl.arange(0, K_TILE)
    inside = (row < rows)[:, None] & (columns < width)[None, :]
    write(row_of(out, row[:, None]) + columns[None, :], weights, inside)


@triton.jit
def select_rows(sources, x, out, width, BLOCK: tl.constexpr):
    """`out[row] = x[sources[row]]`."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = read(row_of(x, tl.load(sources + row)) + columns, columns < width)
    write(row_of(out, row) + columns, values, columns < width)


@triton.jit
def previous_rows(row_chunks, x, first, out, width, BLOCK: tl.constexpr):
    """`out[row] = x[row - 1]`, or `first[row]` in the first row of a chunk."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    above, inside = tl.maximum(row - 1, 0), columns < width
    follows = (row > 0) & (tl.load(row_chunks + above) == tl.load(row_chunks + row))
    previous = read(row_of(x, above) + columns, inside)
    given = read(row_of(first, row) + columns, inside)
    write(row_of(out, row) + columns, tl.where(follows, previous, given), inside)


@triton.jit
def gather_columns(sources, row_experts, x, x_width, out, width, BLOCK: tl.constexpr):
    """`out[row] = x[row, sources]`. With `row_experts`, each expert has its own row of sources."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row_experts is not None:
        sources += tl.load(row_experts + row) * width
    places = tl.load(sources + columns, columns < width, x_width)
    values = read(row_of(x, row) + places, places < x_width)
    write(row_of(out, row) + columns, values, columns < width)
