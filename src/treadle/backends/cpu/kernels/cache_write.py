"""Rotating and quantizing a step's queries, keys and values, and adding them to the cache.

Queries and keys are scaled to a fixed Euclidean length, so no dot product of them overflows int32.
"""

from treadle.backends.base import PAGE
from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Tile,
    Words,
    floats_at,
    inline,
    shorts_at,
)
from treadle.backends.cpu.kernels.maths import TINY, peak, scale_and_round
from treadle.backends.cpu.kernels.tiles import (
    fma,
    keep,
    lane,
    load,
    maximum,
    prefetch,
    row_sum,
    sqrt,
    store,
    store_shorts,
)
from treadle.backends.cpu.layouts import SHORT_LIMIT, VALUE_LIMIT, HeadLayout


def write_heads(layout: HeadLayout) -> Function:
    """An item is one key and value head, with its query heads, over a page's worth of rows."""
    size, head_words, query_words = layout.key_size, layout.words, layout.query_words
    key_scales_at, value_scales_at = layout.key_scales_at, layout.value_scales_at
    values_at, vectors = layout.values_at, size // LANES
    features, value_vectors = layout.value_size, layout.value_size // LANES

    @inline
    def quantize(x: Tile, step: Tile, target: Words) -> Tile:
        scale = maximum(TINY, step)
        store_shorts(target, scale_and_round(x, 1.0 / scale))
        return scale

    @inline
    def rotate(
        head: Floats, turns: Floats, head_size: int, half: int, work: Floats, target: Words
    ) -> Tile:
        # The last vector of a half may run over, so the lower half is written first.
        for at in range(0, half, LANES):
            sine = load(turns + half + at) * load(head + half + at)
            store(work + at, load(turns + at) * load(head + at) - sine)
        for at in range(0, half, LANES):
            sine = load(turns + half + at) * load(head + at)
            store(work + half + at, fma(load(turns + at), load(head + half + at), sine))
        for at in range(2 * half, head_size, LANES):
            store(work + at, load(head + at))
        x = keep(load(work, vectors), head_size, 0.0)
        return quantize(x, sqrt(row_sum(x * x)) * (1 / SHORT_LIMIT), target)

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        row_blocks: Longs,
        positions: Longs,
        row_pages: Longs,
        turns: Floats,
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
        queries: Words,
        queries_stride: int,
        cache: Words,
        page_words: int,
    ) -> None:
        head, block = divmod(item, row_blocks[0])
        codes, work = scratch, floats_at(scratch) + size + features
        for row in range(block * PAGE, min((block + 1) * PAGE, rows[0])):
            turn, token = turns + positions[row] * 2 * half, positions[row] % PAGE
            # A head's inputs lie too far from row to row for the processor to foresee.
            for at in range(head * head_size, (head + 1) * head_size, 16):
                prefetch(k + (row + 2) * k_stride + at)
            for at in range(head * value_size, (head + 1) * value_size, 16):
                prefetch(v + (row + 2) * v_stride + at)
            for at in range(head * group * head_size, (head + 1) * group * head_size, 16):
                prefetch(q + (row + 2) * q_stride + at)
            for member in range(group):
                source = q + row * q_stride + (head * group + member) * head_size
                query = queries + head * queries_stride + (row * group + member) * query_words
                scale = rotate(source, turn, head_size, half, work, query)
                floats_at(query)[size // 2] = lane(scale * score_scale)

            stored = cache + row_pages[row] * page_words + head * head_words
            scale = rotate(
                k + row * k_stride + head * head_size, turn, head_size, half, work, codes
            )
            floats_at(stored)[key_scales_at + token] = lane(scale)
            for pair in range(size // 2):
                stored[pair * PAGE + token] = codes[pair]

            value = keep(
                load(v + row * v_stride + head * value_size, value_vectors), value_size, 0.0
            )
            scale = quantize(value, peak(value) * (1 / VALUE_LIMIT), codes)
            floats_at(stored)[value_scales_at + token] = lane(scale)
            pairs = shorts_at(stored + values_at + token // 2 * features) + token % 2
            for feature in range(features):
                pairs[2 * feature] = shorts_at(codes)[feature]

    return kernel
