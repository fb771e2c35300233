"""The ops with a small recurrent state: token shift and RWKV-4's WKV.

A scheduled chunk reads one row of `states` and writes another. A token with a snapshot writes the
state after it there as well. No launch of a step writes the states that it starts from.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, read, row_of, wait_for_inputs
from treadle.backends.cuda.kernels.formula import evaluate, fetch, span_columns

CHUNK_CELLS = tl.constexpr(4)  # the fields of `ChunkRows`


class Chunks(NamedTuple):
    """The batch's scheduled chunks. Those that pad it have no rows."""

    rows: Any  # each one's `ChunkRows`
    count: Any  # of the real ones
    of_rows: Any  # each row's chunk
    snapshots: Any  # for each row, the state to write after it, or 0


@triton.jit
def chunk_at(chunks, index, states):
    """A `ChunkRows`, with the addresses of its states."""
    cells = chunks.rows + index * CHUNK_CELLS
    state, next_state = row_of(states, tl.load(cells + 2)), row_of(states, tl.load(cells + 3))
    return tl.load(cells), tl.load(cells + 1), state, next_state


@triton.jit(do_not_specialize=["rows"])
def token_shift(
    rows,
    chunks,
    states,
    starts,
    x,
    memory,
    width,
    FORMULAS: tl.constexpr,
    SHIFTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
):
    """Shift x once and then again, SHIFTS times in all, and give the results to the formulas.

    The state of each shift is its input's last row, and lies at its place in `starts`.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, is_column = span_columns(tl.program_id(1), width, SPAN)
    is_row, inside = row < rows, (row < rows) & is_column
    chunk = tl.load(chunks.of_rows + row, is_row, 0)
    first, end, state, next_state = chunk_at(chunks, chunk, states)
    snapshot = tl.load(chunks.snapshots + row, is_row, 0)
    kept = []
    for n in tl.static_range(SHIFTS):
        is_kept = is_row & (row - n <= first)
        start = tl.load(starts + n - (row - first), is_kept, 0)
        cells = state + tl.multiple_of(start, (16, 16)) + columns
        kept = kept + [tl.load(cells, is_kept & is_column, 0.0)]

    wait_for_inputs(PDL)
    own, shifted = read(row_of(x, row) + columns, inside), []
    for n in tl.static_range(SHIFTS):
        earlier = read(row_of(x, row - n - 1) + columns, inside & (row - n > first))
        shifted = shifted + [kept[n] + earlier]
    sources = fetch(memory, row, is_row, columns, inside)
    evaluate(FORMULAS, memory, shifted + sources, row, columns, inside)
    for n in tl.static_range(SHIFTS):
        cells = tl.multiple_of(tl.load(starts + n), 16) + columns
        last = shifted[n - 1] if n else own
        tl.store(next_state + cells, last, inside & (row == end - 1))
        tl.store(row_of(states, snapshot) + cells, last, inside & (snapshot != 0))


@triton.jit
def _add_token(numerator, denominator, peak, key, value):
    """WKV's two sums with one more token. Both are kept divided by exp(peak)."""
    top = tl.maximum(peak, key)
    old, new = tl.exp(peak - top), tl.exp(key - top)
    return old * numerator + new * value, old * denominator + new, top


@triton.jit
def _store_sums(cells, width, inside, numerator, denominator, peak):
    tl.store(cells, numerator, inside)
    tl.store(cells + width, denominator, inside)
    tl.store(cells + 2 * width, peak, inside)


@triton.jit
def wkv4(
    chunks, states, out, width, keys, values, decay, bonus, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    first, end, state, next_state = chunk_at(chunks, tl.program_id(0), states)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < tl.where(first < end, width, 0)
    numerator, denominator = read(state + columns, inside), read(state + width + columns, inside)
    peak = tl.where(denominator == 0, LOWEST, read(state + 2 * width + columns, inside))
    wait_for_inputs(PDL)
    for row in tl.range(first, end, num_stages=3):
        key = read(row_of(keys, row) + columns, inside)
        value = read(row_of(values, row) + columns, inside)
        raised = key + read(row_of(bonus, row) + columns, inside)
        above, below, _ = _add_token(numerator, denominator, peak, raised, value)
        tl.store(row_of(out, row) + columns, above / below, inside)
        peak += read(row_of(decay, row) + columns, inside)
        numerator, denominator, peak = _add_token(numerator, denominator, peak, key, value)
        snapshot = tl.load(chunks.snapshots + row)
        if snapshot != 0:
            cells = row_of(states, snapshot) + columns
            _store_sums(cells, width, inside, numerator, denominator, peak)
    _store_sums(next_state + columns, width, inside, numerator, denominator, peak)
