"""Applying RoPE to a step's queries and keys, rounding them and the values, and filling the cache.

Queries and 16-bit keys are scaled to a fixed Euclidean length, so no dot product overflows int32.
Codes are placed as `layouts.CacheCoding` describes.
"""

from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Tile,
    Words,
    floats_at,
    inline,
    longs_at,
)
from treadle.backends.cpu.kernels.maths import (
    TINY,
    length,
    round_by_length,
    round_by_peak,
    scale_and_round,
)
from treadle.backends.cpu.kernels.tiles import (
    butterflies_within,
    fma,
    keep,
    lane,
    load,
    maximum,
    minimum,
    prefetch,
    row_max,
    row_sum,
    store,
    store_shorts,
    to_float,
    zeros,
)
from treadle.backends.cpu.layouts import VALUE_LIMIT, CacheCoding, HeadLayout
from treadle.backends.kv_cache import PAGE, QUERY_WEIGHT, TRIAL_STEP, TRIALS


def rotator(codes: CacheCoding) -> Function:
    butterflies, scale = butterflies_within(codes.rotation), codes.rotation**-0.5

    @inline
    def rotate(x: Tile) -> Tile:
        """The Hadamard transform, which is its own inverse."""
        return butterflies(x) * scale

    return rotate


def _fitter(codes: CacheCoding) -> Function:
    limit = 1 << codes.bits - 1

    @inline
    def rounded(x: Tile, factor: Tile) -> Tile:
        return maximum(-limit, minimum(limit - 1, scale_and_round(x, factor)))

    @inline
    def fit(x: Tile, emphasis: Tile) -> tuple[Tile, Tile]:
        """The codes and scale that leave the least of `|error| ** 2 + (error . emphasis) ** 2`."""
        highest, lowest = row_max(x), 0.0 - row_max(0.0 - x)
        extreme = maximum(TINY, highest) if lane(highest + lowest) >= 0 else minimum(-TINY, lowest)
        unit, pull = -1.0 / extreme, x + row_sum(x * emphasis) * emphasis
        best_factor = best_scale = best_gain = unit
        for trial in range(TRIALS):
            factor = unit * (limit - 1 + trial * TRIAL_STEP)
            levels = to_float(rounded(x, factor))
            along, agreement = row_sum(levels * emphasis), row_sum(levels * pull)
            scale = agreement / maximum(TINY, row_sum(levels * levels) + along * along)
            if trial == 0 or lane(scale * agreement) > lane(best_gain):
                best_factor, best_scale, best_gain = factor, scale, scale * agreement
        return rounded(x, best_factor), best_scale

    return fit


def _key_placer(codes: CacheCoding) -> Function:
    bits, pairs, masks = codes.bits, codes.size // 2, ((1 << codes.bits) - 1) * (1 + (1 << 32))

    @inline
    def place(key: Tile, keys: Words, token: int, scratch: Words) -> None:
        store(scratch, key)
        waiting = filled = 0  # the two halves' bits, 32 apart
        for pair in range(pairs):
            waiting |= (longs_at(scratch)[pair] & masks) << filled
            filled += bits
            if filled >= 16:
                keys[pair * bits // 16 * PAGE + token] = waiting & 0xFFFF | waiting >> 32 << 16
                waiting, filled = waiting >> 16 & 0xFFFF_0000_FFFF, filled - 16

    return place


def _value_placer(codes: CacheCoding) -> Function:
    bits, size, mask = codes.bits, codes.size, (1 << codes.bits) - 1
    vectors = size // LANES

    @inline
    def place(value: Tile, values: Words, token: int) -> None:
        """Store a token's codes. Neighbours share words, so only one thread may write a page."""
        start, half = token // 2 * bits, token % 2 * 16
        fields, own = (value & mask) << start % 16, mask << start % 16
        for row in range(start // 16, (start + bits + 15) // 16):
            others = load(values + row * size, vectors) & ~((own & 0xFFFF) << half)
            store(values + row * size, others | (fields & 0xFFFF) << half)
            fields, own = fields >> 16, own >> 16

    return place


@inline
def apply_rope(head: Floats, cos_sin: Floats, head_size: int, half: int, work: Floats) -> None:
    """Write a head after RoPE to `work`."""
    # The last vector of a half may run over, so the lower half is written first.
    for at in range(0, half, LANES):
        sine = load(cos_sin + half + at) * load(head + half + at)
        store(work + at, load(cos_sin + at) * load(head + at) - sine)
    for at in range(0, half, LANES):
        sine = load(cos_sin + half + at) * load(head + at)
        store(work + half + at, fma(load(cos_sin + at), load(head + half + at), sine))
    for at in range(2 * half, head_size, LANES):
        store(work + at, load(head + at))


@inline
def _page_edge(row_pages: Longs, row: int, rows: int) -> int:
    """The first row from this one on whose page is not that of the row before."""
    while 0 < row < rows and row_pages[row] == row_pages[row - 1]:
        row += 1
    return min(row, rows)


def write_heads(layout: HeadLayout) -> Function:
    """An item is one key and value head, with its query heads, over the pages of some rows."""
    keys, values = layout.keys, layout.values
    head_words, query_words, values_at = layout.words, layout.query_words, layout.values_at
    key_scales_at, value_scales_at = layout.key_scales_at, layout.value_scales_at
    key_vectors, value_vectors = keys.size // LANES, values.size // LANES
    rotate_key, fit_key, place_key = rotator(keys), _fitter(keys), _key_placer(keys)
    rotate_value, fit_value, place_value = rotator(values), _fitter(values), _value_placer(values)
    round_key: Function = inline(lambda key, queries: round_by_length(key))
    if keys.bits < 16:
        round_key = inline(lambda key, q: fit_key(key, q * (QUERY_WEIGHT**0.5 / length(q))))
    round_value: Function = inline(lambda value: round_by_peak(value, VALUE_LIMIT))
    if values.bits < 16:
        round_value = inline(lambda value: fit_value(value, zeros(1, 1)))

    @inline
    def rope(head: Floats, cos_sin: Floats, head_size: int, half: int, work: Floats) -> Tile:
        """A head after RoPE, and after the Hadamard transform if the cache is quantized."""
        apply_rope(head, cos_sin, head_size, half, work)
        return rotate_key(keep(load(work, key_vectors), head_size, 0.0))

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        row_groups: Longs,
        positions: Longs,
        slots: Longs,
        row_pages: Longs,
        cos_sin: Floats,
        q: Floats,
        q_stride: int,
        k: Floats,
        k_stride: int,
        v: Floats,
        v_stride: int,
        head_size: int,
        value_size: int,
        group: int,
        score_scale: float,
        half: int,
        writes: int,
        queries: Words,
        queries_stride: int,
        cache: Words,
        cache_stride: int,
    ) -> None:
        head, row_group = divmod(item, row_groups[0])
        work, first = floats_at(scratch), _page_edge(row_pages, row_group * PAGE, rows[0])
        for row in range(first, _page_edge(row_pages, (row_group + 1) * PAGE, rows[0])):
            angles, token = cos_sin + positions[row] * 2 * half, slots[row] % PAGE
            # A head's inputs lie too far from row to row for the processor to foresee.
            for at in range(head * head_size, (head + 1) * head_size, 16):
                prefetch(k + (row + 2) * k_stride + at)
            for at in range(head * value_size, (head + 1) * value_size, 16):
                prefetch(v + (row + 2) * v_stride + at)
            for at in range(head * group * head_size, (head + 1) * group * head_size, 16):
                prefetch(q + (row + 2) * q_stride + at)
            query_sum = zeros(1, key_vectors)
            for member in range(group):
                source = q + row * q_stride + (head * group + member) * head_size
                query = queries + head * queries_stride + (row * group + member) * query_words
                x = rope(source, angles, head_size, half, work)
                codes, scale = round_by_length(x)
                store_shorts(query, codes)
                floats_at(query)[query_words - 1] = lane(scale * score_scale)
                query_sum = query_sum + x
            if not writes:
                continue

            stored = cache + row_pages[row] * cache_stride + head * head_words
            key = rope(k + row * k_stride + head * head_size, angles, head_size, half, work)
            key_codes, scale = round_key(key, query_sum)
            place_key(key_codes, stored, token, scratch)
            floats_at(stored)[key_scales_at + token] = lane(scale)

            value = load(v + row * v_stride + head * value_size, value_vectors)
            value_codes, scale = round_value(rotate_value(keep(value, value_size, 0.0)))
            place_value(value_codes, stored + values_at, token)
            floats_at(stored)[value_scales_at + token] = lane(scale)

    return kernel
