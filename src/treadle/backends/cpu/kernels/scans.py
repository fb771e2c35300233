"""The ops with a state. A scheduled chunk reads one recurrent state and writes another.

A row with a snapshot writes the state after it there as well.
"""

from treadle.backends.batch import ChunkRows
from treadle.backends.cpu.kernels.language import (
    ISA,
    LANES,
    Floats,
    Function,
    Longs,
    Tile,
    Words,
    inline,
    rows_at,
)
from treadle.backends.cpu.kernels.maths import exp
from treadle.backends.cpu.kernels.rows import rows_of
from treadle.backends.cpu.kernels.tiles import (
    fma,
    keep,
    load,
    maximum,
    prefetch,
    spread,
    store,
    store_past_cache,
    store_some,
    zeros,
)
from treadle.backends.cpu.layouts import WKV_FEATURES

CHUNK_CELLS = len(ChunkRows._fields)
ROWS_AHEAD = 2


@inline
def _chunk(
    chunks: Longs, index: int, states: Floats, stride: int
) -> tuple[int, int, Floats, Floats]:
    """A `ChunkRows`, with the addresses of its states."""
    cells = chunks + index * CHUNK_CELLS
    return cells[0], cells[1], states + cells[2] * stride, states + cells[3] * stride


def token_shift() -> Function:
    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        row_chunks: Longs,
        chunks: Longs,
        snapshots: Longs,
        operands: Longs,
        width: int,
        states: Floats,
        states_stride: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        for row in rows_of(item, rows):
            first, end, state, next_state = _chunk(chunks, row_chunks[row], states, states_stride)
            before = state if row == first else rows_at(operands, 1, row - 1)[0]
            for at in range(0, width, LANES):
                store(out + row * out_stride + at, load(before + at))
            x = rows_at(operands, 1, row)[0]
            after = next_state if row == end - 1 else states + snapshots[row] * states_stride
            for at in range(0, width if row == end - 1 or snapshots[row] else 0, LANES):
                store(after + at, keep(load(x + at), width - at, 0.0))

    return kernel


def linear_attention(
    key_size: int, value_size: int, has_delta: bool, reads_first: bool
) -> Function:
    """An item is one head of one chunk. Values lie across lanes, to avoid horizontal sums."""
    vectors = -(-value_size // LANES)
    cols = next(cols for cols in (ISA.registers // 8, 2, 1) if vectors % cols == 0)
    operand_count = 6 if has_delta else 4
    delta_a, delta_b = operand_count - 2, operand_count - 1
    is_aligned = value_size % LANES == 0
    put: Function = inline(lambda to, tile, count: store(to, tile)) if is_aligned else store_some

    @inline
    def advance(
        rows: Tile,
        first_key: int,
        values: Tile,
        old: Floats,
        new: Floats,
        n: int,
        lead: int,
        is_alone: bool,
    ) -> Tile:
        """Some columns of the matrix, `n` or more short of its edge. Gives their result.

        As many floats are fetched meanwhile, from `lead` floats on, unless that is 0. No other
        token reads what one that is alone in its chunk writes, so that goes past the cache.
        """
        probed = result = zeros(1, cols)
        for key in range(key_size if has_delta else 0):
            probe = spread(rows[delta_a] + first_key + key)
            probed = fma(probe, load(old + key * value_size, cols), probed)
        for key in range(key_size):
            at = first_key + key
            for line in range(0, cols * LANES if lead else 0, 16):
                prefetch(old + lead + key * cols * LANES + line)
                if not is_alone:
                    prefetch(new + lead + key * cols * LANES + line)
            before = load(old + key * value_size, cols)
            after = fma(spread(rows[1] + at), values, before * spread(rows[3] + at))
            if has_delta:
                after = fma(spread(rows[delta_b] + at), probed, after)
            if is_alone:
                store_past_cache(new + key * value_size, after)
            else:
                put(new + key * value_size, after, n)
            result = fma(spread(rows[0] + at), before if reads_first else after, result)
        return result

    @inline
    def copy(columns: Floats, snapshot: Floats, n: int) -> None:
        """Most snapshots are never read, so they go past the cache."""
        for at in range(0, key_size * value_size, value_size):
            if is_aligned:
                store_past_cache(snapshot + at, load(columns + at, cols))
            else:
                store_some(snapshot + at, load(columns + at, cols), n)

    def kernel(
        item: int,
        scratch: Words,
        chunks: Longs,
        snapshots: Longs,
        parts: int,
        operands: Longs,
        states: Floats,
        states_stride: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        chunk, head = divmod(item, parts)
        own = states + head * key_size * value_size
        first, end, state, next_state = _chunk(chunks, chunk, own, states_stride)
        is_alone = is_aligned and end == first + 1
        # Columns are independent, and a group of them stays in the first-level cache.
        for at in range(0, value_size, cols * LANES):
            feature, left = head * value_size + at, value_size - at
            old, new = state + at, next_state + at
            for row in range(first, end):
                # A head's share of a row is too short for the processor to see the pattern.
                coming = rows_at(operands, operand_count, min(row + ROWS_AHEAD, end - 1))
                for index in range(operand_count):
                    start = feature if index == 2 else head * key_size
                    for line in range(0, cols * LANES if index == 2 else key_size, 16):
                        prefetch(coming[index] + start + line)
                rows = rows_at(operands, operand_count, row)
                lead = key_size * (value_size + at) - at if row == first else 0  # the next head's
                values = load(rows[2] + feature, cols)
                result = advance(rows, head * key_size, values, old, new, left, lead, is_alone)
                put(out + row * out_stride + feature, result, left)
                if snapshots[row]:
                    copy(new, own + snapshots[row] * states_stride + at, left)
                old = new

    return kernel


@inline
def _join(total: Tile, weight: Tile, peak: Tile, key: Tile, value: Tile) -> tuple[Tile, Tile, Tile]:
    top = maximum(peak, key)
    old, new = exp(peak - top), exp(key - top)
    return fma(old, total, new * value), fma(old, weight, new), top


def wkv4() -> Function:
    """An item is WKV_FEATURES features of one chunk."""

    def kernel(
        item: int,
        scratch: Words,
        chunks: Longs,
        snapshots: Longs,
        parts: int,
        operands: Longs,
        width: int,
        states: Floats,
        states_stride: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        chunk, part = divmod(item, parts)
        first, end, old, new = _chunk(chunks, chunk, states, states_stride)
        for row in range(first, end):
            keys, values, fading, bonus = rows_at(operands, 4, row)
            for at in range(part * WKV_FEATURES, min((part + 1) * WKV_FEATURES, width), LANES):
                key, value = load(keys + at), load(values + at)
                total, weight = load(old + at), load(old + width + at)
                # The weight is 1 or more, except in the blank state, whose peak must not count.
                peak = load(old + 2 * width + at) - maximum(0.0, 1.0 - weight) * 1e30
                above, below, _ = _join(total, weight, peak, key + load(bonus + at), value)
                store(out + row * out_stride + at, above / below)
                sums = _join(total, weight, peak + load(fading + at), key, value)
                for index in range(3):
                    store_some(new + index * width + at, sums[index], width - at)
                    if snapshots[row]:
                        snapshot = states + snapshots[row] * states_stride
                        store_some(snapshot + index * width + at, sums[index], width - at)
            old = new

    return kernel
