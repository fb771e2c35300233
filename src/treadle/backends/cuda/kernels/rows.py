"""Kernels that fetch a row for each token."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import read, row_of, token_ids, wait_for_inputs, write
from treadle.backends.cuda.kernels.weights import K_TILE, dequantized, load_spans


@triton.jit(do_not_specialize=["rows", "first", "count"])
def embed(
    rows,
    tokens,
    sampled,
    table,
    first,
    count,
    out,
    width,
    CODING: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Embedding lookup, in a table that has `count` ids from `first` on. Other ids give zeros."""
    k_tile, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    wait_for_inputs(PDL)
    ids = token_ids(tokens, sampled, row, row < rows) - first
    is_here = (ids >= 0) & (ids < count)
    spans = tl.reshape(4 * tl.where(is_here, ids, 0)[:, None] + tl.arange(0, 4), (4 * ROWS,))
    stored = load_spans(table, k_tile, spans, spans >= 0, CODING)
    weights = tl.reshape(dequantized(table, stored, spans, CODING), (ROWS, K_TILE))
    weights = tl.where(is_here[:, None], weights.to(tl.float32), 0.0)
    columns = k_tile * K_TILE + tl.arange(0, K_TILE)
    inside = (row < rows)[:, None] & (columns < width)[None, :]
    write(row_of(out, row[:, None]) + columns[None, :], weights, inside)


@triton.jit
def previous_rows(row_chunks, x, first, out, width, BLOCK: tl.constexpr):
    """`out[row] = x[row - 1]`, or `first[row]` in the first row of a chunk."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    above, inside = tl.maximum(row - 1, 0), columns < width
    follows = (row > 0) & (tl.load(row_chunks + above) == tl.load(row_chunks + row))
    previous = read(row_of(x, above) + columns, inside)
    given = read(row_of(first, row) + columns, inside)
    write(row_of(out, row) + columns, tl.where(follows, previous, given), inside)
