"""Causal attention over pages, with int16 products and a softmax that is folded span by span.

Spans lie at fixed positions and are always folded in order, so the bits do not depend on how the
work is split into tasks. Scores are in base 2.
"""

from treadle.backends.base import PAGE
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
from treadle.backends.cpu.kernels.maths import TINY, exp2, scale_and_round, tanh
from treadle.backends.cpu.kernels.rows import rows_of
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    fma,
    keep,
    lane,
    load,
    maximum,
    minimum,
    prefetch,
    row_max,
    row_sum,
    spread,
    store,
    store_shorts,
    to_float,
    zeros,
)
from treadle.backends.cpu.layouts import SHORT_LIMIT, SPAN, WEIGHT_SUM_LIMIT, HeadLayout, Task

LOWEST = -1e30
TASK_CELLS = len(Task._fields)


def _folder(size: int) -> Function:
    @inline
    def fold(into: Floats, part: Floats, is_first: bool) -> None:
        """Join two partial results, each weighted relative to its own top score."""
        if is_first:
            for at in range(0, size + LANES, LANES):
                store(into + at, load(part + at))
            return
        old_top, part_top = spread(into + size), spread(part + size)
        top = maximum(old_top, part_top)
        old_share, part_share = exp2(old_top - top), exp2(part_top - top)
        for at in range(0, size + LANES, LANES):
            store(into + at, fma(load(into + at), old_share, load(part + at) * part_share))
        into[size] = lane(top)

    return fold


def attend(layout: HeadLayout, rows: int, streaming: bool, is_capped: bool) -> Function:
    """An item is a task for one key and value head, in tiles of `rows` queries.

    `streaming` is for single tokens, which read each page just once.
    """
    size, head_words = layout.value_size, layout.words
    query_words, partial_words = layout.query_words, layout.partial_words
    key_scales_at, value_scales_at = layout.key_scales_at, layout.value_scales_at
    values_at, fold = layout.values_at, _folder(size)
    key_cols = ISA.tile.cols
    value_cols = max(n for n in range(1, key_cols + 1) if size // LANES % n == 0)
    keys_at_once, features_at_once = key_cols * LANES, value_cols * LANES

    @inline
    def score(
        query: Words, stored: Words, token: int, scores: Floats, pairs: int, cap: float
    ) -> None:
        sums = as_bits(zeros(rows, key_cols))
        for pair in range(pairs):
            at = pair * PAGE + token
            if streaming:
                for line in range(0, keys_at_once, 16):
                    prefetch(stored + values_at + at + line)
            sums = dot_shorts(
                sums, load(stored + at, key_cols), spread(query + pair, rows, query_words)
            )
        key_scales = load(floats_at(stored) + key_scales_at + token, key_cols)
        query_scales = spread(floats_at(query) + (query_words - 1), rows, query_words)
        plain = to_float(sums) * key_scales * query_scales
        store(scores, tanh(plain * (1 / cap)) * cap if is_capped else plain, SPAN)

    @inline
    def soften(
        scores: Floats,
        value_scales: Floats,
        begin: int,
        hidden: int,
        visible: int,
        reach: int,
        weights: Words,
        part: Floats,
    ) -> Tile:
        """Turn a query's scores into int16 weights of a bounded sum, and give their scale.

        The tile has scores from `begin` to `reach`. This query sees from `hidden` to `visible`.
        """
        for key in range(begin, min(hidden, reach)):
            scores[key] = LOWEST
        tops = zeros(1, key_cols) + LOWEST
        for key in range(begin, visible, keys_at_once):
            tops = maximum(tops, keep(load(scores + key, key_cols), visible - key, LOWEST))
        top = row_max(tops)
        total = mass = heaviest = zeros(1, key_cols)
        for key in range(begin, reach, keys_at_once):
            share = keep(exp2(load(scores + key, key_cols) - top), visible - key, 0.0)
            if hidden > key:
                share = share - keep(share, hidden - key, 0.0)
            weight = keep(share * load(value_scales + key, key_cols), visible - key, 0.0)
            store(scores + key, weight)
            total, mass, heaviest = total + share, mass + weight, maximum(heaviest, weight)
        scale = maximum(TINY, row_max(heaviest) * (1 / SHORT_LIMIT))
        scale = maximum(scale, row_sum(mass) * (1 / WEIGHT_SUM_LIMIT))
        inverse = 1.0 / scale
        for key in range(begin, reach, keys_at_once):
            store_shorts(weights + key // 2, scale_and_round(load(scores + key, key_cols), inverse))
        part[size], part[size + 1] = lane(top), lane(row_sum(total))
        return scale

    @inline
    def mix(sums: Tile, weights: Words, values: Words, pairs: int, upcoming: Words) -> Tile:
        for pair in range(pairs):
            if streaming:
                for line in range(0, features_at_once, 16):
                    prefetch(upcoming + pair * size + line)
            both = load(values + pair * size, value_cols)
            sums = dot_shorts(sums, both, spread(weights + pair, rows, SPAN // 2))
        return sums

    def kernel(
        item: int,
        scratch: Words,
        tasks: Longs,
        task_count: Longs,
        page_tables: Longs,
        window: int,
        cap: float,
        head_size: int,
        group: int,
        queries: Words,
        queries_stride: int,
        cache: Words,
        page_words: int,
        partials: Floats,
        partials_stride: int,
    ) -> None:
        head, index = divmod(item, task_count[0])
        task = tasks + index * TASK_CELLS
        row, count, position, pages = task[0], task[1] * group, task[2], page_tables + task[3]
        first_span, last_span, slot = task[4], task[5], task[6]
        first_query = queries + head * queries_stride + row * group * query_words
        results = partials + head * partials_stride + slot * group * partial_words
        stored = cache + head * head_words
        last_page = (position + task[1] - 1) // PAGE

        scores = floats_at(scratch)
        value_scales = scores + rows * SPAN
        parts = value_scales + SPAN
        weights = words_at(parts + rows * partial_words)
        weight_scales = floats_at(weights + rows * SPAN // 2)
        for span in range(first_span, last_span):
            first_page, seen = span * (SPAN // PAGE), position + 1 - span * SPAN
            for first in range(0, count, rows):
                live = min(rows, count - first)
                reach = min(SPAN, seen + (first + live - 1) // group)
                begin = max(0, seen + first // group - window) // PAGE * PAGE
                for key in range(begin, reach, keys_at_once):
                    page, token = stored + pages[first_page + key // PAGE] * page_words, key % PAGE
                    score(
                        first_query + first * query_words,
                        page,
                        token,
                        scores + key,
                        head_size // 2,
                        cap,
                    )
                    store(value_scales + key, load(page + value_scales_at + token, key_cols))
                for r in range(live):
                    end = seen + (first + r) // group
                    own_weights, part = weights + r * SPAN // 2, parts + r * partial_words
                    scale = soften(
                        scores + r * SPAN,
                        value_scales,
                        begin,
                        end - window,
                        min(SPAN, end),
                        reach,
                        own_weights,
                        part,
                    )
                    weight_scales[r] = lane(scale)
                for feature in range(0, size, features_at_once):
                    sums = as_bits(zeros(rows, value_cols))
                    for key in range(begin, reach, PAGE):
                        number = first_page + key // PAGE
                        values = stored + pages[number] * page_words + values_at + feature
                        next_span = pages[min(number + SPAN // PAGE, last_page)] * page_words
                        pairs = (min(PAGE, reach - key) + 1) // 2
                        sums = mix(
                            sums, weights + key // 2, values, pairs, stored + next_span + feature
                        )
                    store(
                        parts + feature,
                        to_float(sums) * spread(weight_scales, rows, 1),
                        partial_words,
                    )
                for r in range(live):
                    end = seen + (first + r) // group
                    if 0 < end < SPAN + window:
                        result = results + (first + r) * partial_words
                        fold(result, parts + r * partial_words, span == first_span or end >= window)

    return kernel


def finish(layout: HeadLayout) -> Function:
    """Fold each token's partial results, and divide by the sum of the weights."""
    size, partial_words, fold = layout.value_size, layout.partial_words, _folder(layout.value_size)

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        slots: Longs,
        value_size: int,
        group: int,
        kv_heads: int,
        sinks: Floats,
        partials: Floats,
        partials_stride: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        slot_words = group * partial_words
        for row in rows_of(item, rows):
            # In order of heads, as the last vector of each may run over into the next.
            for head in range(kv_heads * group):
                own = partials + head // group * partials_stride + head % group * partial_words
                result = floats_at(scratch)
                for slot in range(slots[row], slots[row + 1]):
                    fold(result, own + slot * slot_words, slot == slots[row])
                total = spread(result + size + 1)
                if given(sinks):
                    total = total + exp2(
                        minimum(100.0, spread(sinks + head) - spread(result + size))
                    )
                inverse = 1.0 / total
                for at in range(0, value_size, LANES):
                    store(
                        out + row * out_stride + head * value_size + at, load(result + at) * inverse
                    )

    return kernel
