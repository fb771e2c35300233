"""Bidirectional flash attention over a step's own rows, with no KV cache."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HALF_UNIT, LOWEST, read, row_of, write
from treadle.backends.cuda.kernels.recurrent import CHUNK_CELLS


@triton.jit
def rope_and_round(
    x,
    cos_sin,
    positions,
    factor,
    out,
    width,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A row's heads after any RoPE, times a factor, as float16.

    Without `positions`, each row has its own row of `cos_sin`.
    """
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, own = columns < width, row_of(x, row) + columns
    heads = read(own, inside)
    if HALF:
        feature = columns % SIZE
        is_low, turns = feature < HALF, inside & (feature < 2 * HALF)
        angles = row_of(cos_sin, row if positions is None else tl.load(positions + row))
        cos, sin = read(angles + feature % HALF, turns), read(angles + HALF + feature % HALF, turns)
        partners = read(own + tl.where(is_low, HALF, -HALF), turns)
        heads = tl.where(turns, heads * cos + tl.where(is_low, -sin, sin) * partners, heads)
    tl.store(row_of(out, row) + columns, (heads * factor).to(tl.float16), inside)


@triton.jit
def encoder_attention(
    queries,
    keys,
    values,
    row_count,
    row_chunks,
    chunk_rows,
    reach,
    score_scale,
    out,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MOST: tl.constexpr,
    REST: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A program attends for one head of consecutive rows, which may be of several chunks.

    A head is a tile of MOST features and one of the REST. Scores are in base 2.
    """
    head, rows = tl.program_id(1), tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    is_real = rows < tl.load(row_count)
    chunks = chunk_rows + tl.load(row_chunks + rows, is_real, 0) * CHUNK_CELLS
    starts, ends = tl.load(chunks), tl.load(chunks + 1)  # of the rows that each one sees
    if WINDOW:
        starts, ends = tl.maximum(starts, rows - WINDOW), tl.minimum(ends, rows + WINDOW + 1)
    if reach is not None:
        before, after = read(row_of(reach, rows), is_real), read(row_of(reach, rows) + 1, is_real)
        starts = tl.maximum(starts, rows - before.to(tl.int32))
        ends = tl.minimum(ends, rows + after.to(tl.int32) + 1)
    start, end = tl.min(tl.where(is_real, starts, 1 << 30)), tl.max(tl.where(is_real, ends, 0))

    kv_head = head // GROUP
    q = _head(queries, rows, is_real, head, 0, MOST, SIZE)
    mixed = tl.zeros((QUERIES, MOST), tl.float32)
    if REST:
        q_rest = _head(queries, rows, is_real, head, MOST, REST, SIZE)
        mixed_rest = tl.zeros((QUERIES, REST), tl.float32)
    top, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for first in tl.range(start, end, KEYS):
        seen = first + tl.arange(0, KEYS)
        is_there = seen < end
        scores = tl.dot(q, tl.trans(_head(keys, seen, is_there, kv_head, 0, MOST, SIZE)))
        if REST:
            rest = _head(keys, seen, is_there, kv_head, MOST, REST, SIZE)
            scores = tl.dot(q_rest, tl.trans(rest), scores)
        is_visible = (seen[None, :] >= starts[:, None]) & (seen[None, :] < ends[:, None])
        scores = tl.where(is_visible, scores * score_scale, LOWEST)
        new_top = tl.maximum(top, tl.max(scores, 1))
        probs, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total, halves = new_top, total * kept + tl.sum(probs, 1), probs.to(tl.float16)
        own = _head(values, seen, is_there, kv_head, 0, MOST, SIZE)
        mixed = tl.dot(halves, own, mixed * kept[:, None])
        if REST:
            rest = _head(values, seen, is_there, kv_head, MOST, REST, SIZE)
            mixed_rest = tl.dot(halves, rest, mixed_rest * kept[:, None])

    scale = 1 / tl.maximum(total, 1.0)[:, None] * HALF_UNIT
    places, inside = _places(out, rows, is_real, head, 0, MOST, SIZE)
    write(places, mixed * scale, inside)
    if REST:
        places, inside = _places(out, rows, is_real, head, MOST, REST, SIZE)
        write(places, mixed_rest * scale, inside)


@triton.jit
def _places(x, rows, is_row, head, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """Pointers to some features of a head in these rows, and which of them are real."""
    features = FIRST + tl.arange(0, COUNT)[None, :]
    return row_of(x, rows)[:, None] + head * SIZE + features, is_row[:, None] & (features < SIZE)


@triton.jit
def _head(x, rows, is_row, head, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    places, inside = _places(x, rows, is_row, head, FIRST, COUNT, SIZE)
    return tl.load(places, inside, 0.0)
