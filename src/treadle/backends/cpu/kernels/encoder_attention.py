"""Bidirectional attention without a KV cache, with int16 matmuls and an online softmax.

Each lane has a query, so the softmax adds nothing across lanes. An item rounds the keys and values
that it needs itself, a span at a time, and they never leave its thread's cache. Tasks and spans
count from the start of their chunk, so the bits do not depend on the batch. Scores are in base 2.
"""

from treadle.backends.cpu.kernels.cache_write import apply_rope
from treadle.backends.cpu.kernels.dots import dot_shorts
from treadle.backends.cpu.kernels.language import (
    ISA,
    LANES,
    Floats,
    Function,
    Longs,
    Tile,
    Words,
    floats_at,
    given,
    inline,
    words_at,
)
from treadle.backends.cpu.kernels.maths import (
    LOWEST,
    TINY,
    exp2,
    magnitudes,
    round_by_length,
    scale_and_round,
    short_exp2,
    short_pairs,
)
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    as_float,
    fma,
    if_less,
    keep,
    lane,
    load,
    maximum,
    minimum,
    prefetch,
    row_of,
    row_sum,
    spread,
    sqrt,
    store,
    store_shorts,
    store_some,
    to_float,
    with_row,
    zeros,
)
from treadle.backends.cpu.layouts import (
    ENCODER_QUERIES,
    ENCODER_SPAN,
    PROB_SUM_LIMIT,
    SHORT_LIMIT,
    VALUE_LIMIT,
    EncoderTask,
    encoder_scratch,
)

TASK_CELLS = len(EncoderTask._fields)
ROWS, COLS = ISA.registers // 4, 2  # of a tile: keys by queries, and then queries by features
BLOCK = COLS * LANES  # queries that pass a span together
_KEYS_AT_ONCE = ROWS // 2  # in the softmax, whose long chains then overlap
_ROWS_AHEAD = 8  # a head's inputs lie too far from row to row for the processor to foresee
# A query's state is a float in each of these arrays: the scale of its codes, the first and last
# key that it sees, and its top score and denominator so far.
_SCALE, _FIRST, _LAST, _TOP, _TOTAL = range(0, 5 * ENCODER_QUERIES, ENCODER_QUERIES)
Angles = tuple[Floats, int, Longs, int]  # cosines and sines, their stride, positions, and half
Span = tuple[int, int]  # the first row of some keys, and the end of their rows


def _head_reader(size: int, has_rope: bool) -> Function:
    vectors = size // LANES

    @inline
    def read(x: Floats, stride: int, row: int, width: int, angles: Angles, work: Floats) -> Tile:
        """A row's head, after any RoPE, and padded with zeros."""
        head = x + row * stride
        for at in range(0, size, 16):
            prefetch(head + _ROWS_AHEAD * stride + at)
        if has_rope:
            cos_sin, cos_sin_stride, positions, half = angles
            index = positions[row] if given(positions) else row
            apply_rope(head, cos_sin + index * cos_sin_stride, width, half, work)
            head = work
        return keep(load(head, vectors), width, 0.0)

    return read


def _span_rounders(size: int, has_rope: bool) -> tuple[Function, Function]:
    vectors = size // LANES
    read_key, read_value = _head_reader(size, has_rope), _head_reader(size, has_rope=False)

    @inline
    def round_keys(
        k: Floats, stride: int, rows: Span, width: int, angles: Angles, work: Floats, codes: Words
    ) -> Tile:
        """Keys as int16 under one scale. The last is repeated to fill a tile."""
        count, longest = rows[1] - rows[0], zeros(1, 1) + TINY
        for index in range(count):
            key = read_key(k, stride, rows[0] + index, width, angles, work + index * size)
            store(work + index * size, key)
            longest = maximum(longest, row_sum(key * key))
        scale = sqrt(longest) * (1 / SHORT_LIMIT)
        inverse = 1.0 / scale
        for index in range(count + ROWS - 1):
            key = load(work + min(index, count - 1) * size, vectors)
            store_shorts(codes + index * (size // 2), scale_and_round(key, inverse))
        return scale

    @inline
    def round_values(
        v: Floats, stride: int, rows: Span, width: int, angles: Angles, work: Floats, codes: Words
    ) -> None:
        """Values as pairs of tokens' int16. Each feature's scale is left in `work`."""
        count, peaks = rows[1] - rows[0], as_bits(zeros(1, vectors) + TINY)
        for index in range(count):
            value = read_value(v, stride, rows[0] + index, width, angles, work)
            store(work + index * size, value)
            peaks = maximum(peaks, magnitudes(value))
        store(work + count * size, zeros(1, vectors))
        inverse = VALUE_LIMIT / as_float(peaks)
        for index in range(0, count, 2):
            even, odd = load(work + index * size, vectors), load(work + (index + 1) * size, vectors)
            store(codes + index // 2 * size, short_pairs(even, odd, inverse))
        store(work, as_float(peaks) * (1 / VALUE_LIMIT))

    return round_keys, round_values


@inline
def _keys_seen(state: Floats, queries: int) -> Span:
    """The keys that any of these queries sees."""
    first, last = state[_FIRST], state[_LAST]
    for at in range(queries):
        first, last = min(first, state[_FIRST + at]), max(last, state[_LAST + at])
    return int(first), int(last) + 1


def _scorer(size: int, is_masked: bool) -> Function:
    @inline
    def score(
        queries: Words, state: Floats, scale: Tile, keys: Words, pairs: int, seen: Span, to: Floats
    ) -> Tile:
        """Write a block of queries' scores for each of these keys, and give their highest."""
        scales, top = load(state + _SCALE, COLS) * scale, zeros(1, COLS) + LOWEST
        for first in range(0, seen[1] - seen[0], ROWS):
            sums, own = as_bits(zeros(ROWS, COLS)), keys + first * (size // 2)
            for pair in range(pairs):
                codes = load(queries + pair * BLOCK, COLS)
                sums = dot_shorts(sums, codes, spread(own + pair, ROWS, size // 2))
            tile = to_float(sums) * scales
            for r in range(ROWS):
                scores = row_of(tile, r)
                if is_masked:
                    key, last = zeros(1, 1) + (seen[0] + first + r), seen[1] - 1
                    scores = if_less(key, load(state + _FIRST, COLS), LOWEST, scores)
                    scores = if_less(minimum(load(state + _LAST, COLS), last), key, LOWEST, scores)
                    tile = with_row(tile, r, scores)
                top = maximum(top, scores)
            store(to + first * BLOCK, tile, BLOCK)
        return top

    return score


@inline
def _softmax(scores: Floats, count: int, top: Tile, state: Floats, shares: Floats) -> None:
    """Turn scores into pairs of int16 probabilities of a bounded sum, in place, and merge.

    `shares` gets what each query's earlier sum is to be multiplied by, and then its new one.
    """
    total = zeros(1, COLS)
    store(scores + count * BLOCK, zeros(_KEYS_AT_ONCE, COLS) + LOWEST, BLOCK)
    for key in range(0, count, _KEYS_AT_ONCE):
        probs = zeros(_KEYS_AT_ONCE, COLS)
        for r in range(_KEYS_AT_ONCE):
            probs = with_row(probs, r, load(scores + (key + r) * BLOCK, COLS))
        probs = short_exp2(probs - top)
        store(scores + key * BLOCK, probs, BLOCK)
        for r in range(_KEYS_AT_ONCE):
            total = total + row_of(probs, r)
    scale = maximum(1 / SHORT_LIMIT, total * (1 / PROB_SUM_LIMIT))
    inverse = 1.0 / scale
    for key in range(0, count, 2):
        even, odd = load(scores + key * BLOCK, COLS), load(scores + (key + 1) * BLOCK, COLS)
        store(scores + key // 2 * BLOCK, short_pairs(even, odd, inverse))

    old_top = load(state + _TOP, COLS)
    new_top = maximum(old_top, top)
    old_share, share = exp2(old_top - new_top), exp2(top - new_top)
    store(state + _TOP, new_top)
    store(state + _TOTAL, fma(load(state + _TOTAL, COLS), old_share, total * share))
    store(shares, old_share)
    store(shares + BLOCK, share * scale)


def _mixer(size: int) -> Function:
    @inline
    def mix(
        probs: Words, values: Words, keys: int, scales: Floats, shares: Floats, sums: Floats
    ) -> None:
        """Add a span's weighted values to the sums of a tile's queries."""
        for feature in range(0, size, BLOCK):
            whole = as_bits(zeros(ROWS, COLS))
            for pair in range((keys + 1) // 2):
                codes = load(values + pair * size + feature, COLS)
                whole = dot_shorts(whole, codes, spread(probs + pair * BLOCK, ROWS, 1))
            tile = to_float(whole) * load(scales + feature, COLS)
            for r in range(ROWS):
                own = sums + r * size + feature
                earlier = load(own, COLS) * spread(shares + r)
                store(own, fma(row_of(tile, r), spread(shares + BLOCK + r), earlier))

    return mix


def attend(size: int, has_rope: bool, is_masked: bool) -> Function:
    """An item is a task for one query head, which is padded to `size` features."""
    vectors, read_query = size // LANES, _head_reader(size, has_rope)
    round_keys, round_values = _span_rounders(size, has_rope)
    score, mix = _scorer(size, is_masked), _mixer(size)
    queries_at, sums_at, keys_at, values_at, work_at, scores_at, _ = encoder_scratch(size)

    def kernel(
        item: int,
        scratch: Words,
        tasks: Longs,
        heads: int,
        group: int,
        head_size: int,
        score_scale: float,
        q: Floats,
        q_stride: int,
        k: Floats,
        k_stride: int,
        v: Floats,
        v_stride: int,
        cos_sin: Floats,
        cos_sin_stride: int,
        positions: Longs,
        half: int,
        window: int,
        reach: Floats,
        reach_stride: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        index, head = divmod(item, heads)
        task = tasks + index * TASK_CELLS
        row, count, chunk_start, chunk_end = task[0], task[1], task[2], task[3]
        q, out = q + head * head_size, out + head * head_size
        k, v = k + head // group * head_size, v + head // group * head_size
        angles = cos_sin, cos_sin_stride, positions, half
        state, sums = floats_at(scratch), floats_at(scratch + sums_at)
        queries, keys, values = scratch + queries_at, scratch + keys_at, scratch + values_at
        work, shares = floats_at(scratch + work_at), floats_at(scratch + scores_at)
        scores, pairs = shares + 2 * BLOCK, (head_size + 1) // 2

        for at in range(0, count, BLOCK):
            for field in range(_SCALE, _TOTAL + 1, ENCODER_QUERIES):
                store(state + field + at, zeros(1, COLS) + (LOWEST if field == _TOP else 0.0))
        for at in range(count):
            query = read_query(q, q_stride, row + at, head_size, angles, work)
            codes, scale = round_by_length(query)
            store_shorts(words_at(sums + at * size), codes)
            state[_SCALE + at] = lane(scale * score_scale)
            before = after = window
            if given(reach):
                own = reach + (row + at) * reach_stride
                before, after = min(window, int(own[0])), min(window, int(own[1]))
            state[_FIRST + at] = max(row + at - before, chunk_start)
            state[_LAST + at] = min(row + at + after, chunk_end - 1)
        for at in range(count + -count % ROWS):  # the codes move to their lanes
            own_lane = queries + at // BLOCK * BLOCK * (size // 2) + at % BLOCK
            for run in range(0, size // 2, 8):
                for pair in range(run, run + 8):
                    own_lane[pair * BLOCK] = words_at(sums + at * size)[pair]
            store(sums + at * size, zeros(1, vectors))

        low, high = _keys_seen(state, count)
        for start in range(low, high, ENCODER_SPAN):
            span = start, min(start + ENCODER_SPAN, high)
            key_scale = round_keys(k, k_stride, span, head_size, angles, work, keys)
            round_values(v, v_stride, span, head_size, angles, work, values)
            for block in range(0, count, BLOCK):
                live, own, (first, end) = min(BLOCK, count - block), state + block, span
                if is_masked:
                    first, end = _keys_seen(own, live)
                    first, end = start + (max(first - start, 0) & ~1), min(end, span[1])
                if first >= end:
                    continue
                own_queries, passed = queries + block * (size // 2), (first - start) * (size // 2)
                top = score(own_queries, own, key_scale, keys + passed, pairs, (first, end), scores)
                _softmax(scores, end - first, top, own, shares)
                for at in range(0, live, ROWS):
                    probs, own_sums = words_at(scores + at), sums + (block + at) * size
                    mix(probs, values + passed, end - first, work, shares + at, own_sums)

        for at in range(count):
            result = load(sums + at * size, vectors) * (1.0 / spread(state + _TOTAL + at))
            store_some(out + (row + at) * out_stride, result, head_size)

    return kernel
