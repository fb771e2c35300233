"""The ops with a recurrent state: token shift, linear attention and RWKV-4's WKV.

A scheduled chunk reads one row of `states` and writes another. A token with a snapshot writes the
state after it there as well.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, read, row_of

CHUNK_CELLS = tl.constexpr(4)  # the fields of `ChunkRows`


@triton.jit
def _chunk(chunks, index, states):
    """A `ChunkRows`, with the addresses of its states."""
    cells = chunks + index * CHUNK_CELLS
    state, next_state = row_of(states, tl.load(cells + 2)), row_of(states, tl.load(cells + 3))
    return tl.load(cells), tl.load(cells + 1), state, next_state


@triton.jit(do_not_specialize=["rows"])
def token_shift(
    rows,
    row_chunks,
    chunks,
    snapshots,
    states,
    x,
    out,
    width,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each token gets the row of the one before. The state is the last token's row."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < width)
    first, end, state, next_state = _chunk(chunks, tl.load(row_chunks + row, row < rows, 0), states)
    kept = tl.load(state + columns, inside & (row == first), 0.0)
    before = read(row_of(x, row - 1) + columns, inside & (row > first))
    tl.store(row_of(out, row) + columns, kept + before, inside)
    snapshot = tl.load(snapshots + row, row < rows, 0)
    is_last, has_snapshot = inside & (row == end - 1), inside & (snapshot != 0)
    own = read(row_of(x, row) + columns, is_last | has_snapshot)
    tl.store(next_state + columns, own, is_last)
    tl.store(row_of(states, snapshot) + columns, own, has_snapshot)


@triton.jit
def linear_attention(
    chunks,
    snapshots,
    states,
    out,
    heads,
    queries,
    keys,
    values,
    decays,
    delta_a,
    delta_b,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    READS_FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """A program keeps a `[HEADS, KEYS, VALUES]` tile of a chunk's state in its registers."""
    first, end, state, next_state = _chunk(chunks, tl.program_id(0), states)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None, None]
    key = tl.arange(0, KEYS)[None, :, None]
    value = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, None, :]
    key_at, is_key = head * KEY_SIZE + key, (head < heads) & (key < KEY_SIZE)
    value_at, is_value = head * VALUE_SIZE + value, (head < heads) & (value < VALUE_SIZE)
    cells, inside = key_at * VALUE_SIZE + value, is_key & is_value
    matrices = tl.load(state + cells, inside, 0.0)
    for row in tl.range(first, end, num_stages=3):
        new = read(row_of(decays, row) + key_at, is_key) * matrices
        k = read(row_of(keys, row) + key_at, is_key)
        new += k * read(row_of(values, row) + value_at, is_value)
        if delta_a is not None:
            a = read(row_of(delta_a, row) + key_at, is_key)
            recalled = tl.sum(a * matrices, 1, keep_dims=True)
            new += read(row_of(delta_b, row) + key_at, is_key) * recalled
        q = read(row_of(queries, row) + key_at, is_key)
        result = tl.sum(q * (matrices if READS_FIRST else new), 1, keep_dims=True)
        tl.store(row_of(out, row) + value_at, result, is_value)
        matrices = new
        snapshot = tl.load(snapshots + row)
        if snapshot != 0:
            tl.store(row_of(states, snapshot) + cells, matrices, inside)
    tl.store(next_state + cells, matrices, inside)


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
def wkv4(chunks, snapshots, states, out, width, keys, values, decay, bonus, BLOCK: tl.constexpr):
    first, end, state, next_state = _chunk(chunks, tl.program_id(0), states)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    numerator, denominator = read(state + columns, inside), read(state + width + columns, inside)
    peak = tl.where(denominator == 0, LOWEST, read(state + 2 * width + columns, inside))
    for row in tl.range(first, end, num_stages=3):
        key = read(row_of(keys, row) + columns, inside)
        value = read(row_of(values, row) + columns, inside)
        raised = key + read(row_of(bonus, row) + columns, inside)
        above, below, _ = _add_token(numerator, denominator, peak, raised, value)
        tl.store(row_of(out, row) + columns, above / below, inside)
        peak += read(row_of(decay, row) + columns, inside)
        numerator, denominator, peak = _add_token(numerator, denominator, peak, key, value)
        snapshot = tl.load(snapshots + row)
        if snapshot != 0:
            cells = row_of(states, snapshot) + columns
            _store_sums(cells, width, inside, numerator, denominator, peak)
    _store_sums(next_state + columns, width, inside, numerator, denominator, peak)
