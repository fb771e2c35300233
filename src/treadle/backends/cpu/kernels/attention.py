"""Paged attention, with int16 matmuls and an online softmax that is merged span by span.

A span is SPAN slots of the KV cache. Spans lie at fixed slots and are always merged in order, so
the bits do not depend on how the work is split into tasks. Scores are in base 2.
"""

from treadle.backends.cpu.kernels.cache_write import rotator
from treadle.backends.cpu.kernels.dots import dot_shorts, short_fields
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
from treadle.backends.cpu.kernels.maths import LOWEST, TINY, exp2, magnitudes, scale_and_round, tanh
from treadle.backends.cpu.kernels.rows import rows_of
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    as_float,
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
from treadle.backends.cpu.layouts import (
    PROB_SUM_LIMIT,
    SHORT_LIMIT,
    SPAN,
    CacheCoding,
    HeadLayout,
    Task,
)
from treadle.backends.kv_cache import PAGE

TASK_CELLS, SPAN_PAGES = len(Task._fields), SPAN // PAGE
FINE = 8  # fetching counts words in fixed point, with this many bits of fraction
KEY_COLS = ISA.tile.cols
KEYS_AT_ONCE = KEY_COLS * LANES
Pages = tuple[Words, Words, Words, Words]


@inline
def _pages_of(
    task: Longs, span: int, tables: Longs, ends: Longs, stored: Words, stride: int, window: int
) -> Pages:
    """A span's pages. The nearest stands in for any that the task does not see."""
    row, tokens, slot, pages = task[0], task[1], task[2], tables + task[3]
    first = span * SPAN_PAGES
    low, high = max(0, slot + 1 - window) // PAGE, (ends[row + tokens - 1] - 1) // PAGE
    return (
        stored + pages[min(max(first, low), high)] * stride,
        stored + pages[min(max(first + 1, low), high)] * stride,
        stored + pages[min(max(first + 2, low), high)] * stride,
        stored + pages[min(max(first + 3, low), high)] * stride,
    )


def _multiplier(codes: CacheCoding, cols: int, stride: int, rows: int, row_words: int) -> Function:
    """The matmul with stored keys or values, whose rows of words are `stride` apart."""
    bits, bundle, bundle_words = codes.bits, codes.bundle, codes.bundle_words

    @inline
    def multiply(
        sums: Tile, x: Words, stored: Words, pairs: int, upcoming: Pages, fetched: int, pace: int
    ) -> tuple[Tile, int]:
        """Add rows of int16 times stored codes, and fetch more of each upcoming page meanwhile."""
        for first in range(0, pairs, bundle):
            for _ in range(bundle_words):  # memory delivers several streams faster than one
                prefetch(upcoming[0] + (fetched >> FINE))
                prefetch(upcoming[1] + (fetched >> FINE))
                prefetch(upcoming[2] + (fetched >> FINE))
                prefetch(upcoming[3] + (fetched >> FINE))
                fetched += pace
            for pair in range(bundle):
                words, start = stored + pair * bits // 16 * stride, pair * bits % 16
                shorts = short_fields(load(words, cols), load(words + stride, cols), start, bits)
                sums = dot_shorts(sums, shorts, spread(x + first + pair, rows, row_words))
            stored = stored + bundle_words * stride
        return sums, fetched

    return multiply


def _span_softmax(values: CacheCoding) -> Function:
    size, has_signs = values.size, values.bits < 16

    @inline
    def softmax(
        scores: Floats, value_scales: Floats, bounds: tuple[int, ...], probs: Words, part: Floats
    ) -> Tile:
        """Turn a query's scores into int16 probabilities of a bounded sum, and give their scale.

        The tile has scores from `begin` to `reach`. This query sees from `hidden` to `visible`.
        """
        begin, reach, hidden, visible = bounds
        for key in range(begin, min(hidden, reach)):
            scores[key] = LOWEST
        tops = zeros(1, KEY_COLS) + LOWEST
        for key in range(begin, visible, KEYS_AT_ONCE):
            tops = maximum(tops, keep(load(scores + key, KEY_COLS), visible - key, LOWEST))
        top = row_max(tops)
        total = mass = largest = zeros(1, KEY_COLS)
        for key in range(begin, reach, KEYS_AT_ONCE):
            share = keep(exp2(load(scores + key, KEY_COLS) - top), visible - key, 0.0)
            if hidden > key:
                share = share - keep(share, hidden - key, 0.0)
            prob = keep(share * load(value_scales + key, KEY_COLS), visible - key, 0.0)
            store(scores + key, prob)
            if has_signs:
                prob = as_float(magnitudes(prob))
            total, mass, largest = total + share, mass + prob, maximum(largest, prob)
        scale = maximum(TINY, row_max(largest) * (1 / SHORT_LIMIT))
        scale = maximum(scale, row_sum(mass) * (1 / PROB_SUM_LIMIT))
        inverse = 1.0 / scale
        for key in range(begin, reach, KEYS_AT_ONCE):
            store_shorts(probs + key // 2, scale_and_round(load(scores + key, KEY_COLS), inverse))
        part[size], part[size + 1] = lane(top), lane(row_sum(total))
        return scale

    return softmax


def _merger(size: int) -> Function:
    @inline
    def merge(into: Floats, part: Floats, is_first: bool) -> None:
        """Merge two partial results, each weighted relative to its own top score."""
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

    return merge


def attend(layout: HeadLayout, rows: int, is_capped: bool) -> Function:
    """An item is a task for one key and value head, in tiles of `rows` queries.

    The next span, which may be the next item's, is fetched at an even pace during each.
    """
    size, head_words = layout.values.size, layout.words
    query_words, partial_words = layout.query_words, layout.partial_words
    key_scales_at, value_scales_at = layout.key_scales_at, layout.value_scales_at
    values_at, softmax, merge = layout.values_at, _span_softmax(layout.values), _merger(size)
    value_cols = max(n for n in range(1, KEY_COLS + 1) if size // LANES % n == 0)
    features_at_once, bundled_tokens = value_cols * LANES, 2 * layout.values.bundle
    times_keys = _multiplier(layout.keys, KEY_COLS, PAGE, rows, query_words)
    times_values = _multiplier(layout.values, value_cols, size, rows, SPAN // 2)
    # Each load of codes moves the fetching on, by so much that a tile of queries covers a page.
    page_loads = layout.keys.words // KEYS_AT_ONCE + layout.values.words // features_at_once
    tile_pace = (head_words << FINE) // (SPAN_PAGES * page_loads)

    @inline
    def scaled(sums: Tile, query: Words, key_scales: Words, cap: float) -> Tile:
        query_scales = spread(floats_at(query) + (query_words - 1), rows, query_words)
        plain = to_float(sums) * load(floats_at(key_scales), KEY_COLS) * query_scales
        return tanh(plain * (1 / cap)) * cap if is_capped else plain

    def kernel(
        item: int,
        scratch: Words,
        tasks: Longs,
        task_count: Longs,
        page_tables: Longs,
        visible_ends: Longs,
        window: int,
        cap: float,
        head_size: int,
        group: int,
        kv_heads: int,
        queries: Words,
        queries_stride: int,
        cache: Words,
        cache_stride: int,
        partial_starts: Longs,
        partials: Floats,
        partials_stride: int,
    ) -> None:
        head, index = divmod(item, task_count[0])
        task = tasks + index * TASK_CELLS
        row, count, slot, pages = task[0], task[1] * group, task[2], page_tables + task[3]
        first_span, end_span, is_split = task[4], task[5], task[6]
        first_query = queries + head * queries_stride + row * group * query_words
        stored, results = cache + head * head_words, partials + head * partials_stride
        pace = tile_pace // -(-count // rows)

        scores = floats_at(scratch)
        value_scales = scores + rows * SPAN
        parts = value_scales + SPAN
        probs = words_at(parts + rows * partial_words)
        prob_scales = floats_at(probs + rows * SPAN // 2)
        for span in range(first_span, end_span):
            next_head, next_task, next_span = head, task, span + 1
            if next_span == end_span and item + 1 < kv_heads * task_count[0]:
                next_head, index = divmod(item + 1, task_count[0])
                next_task = tasks + index * TASK_CELLS
                next_span = next_task[4]
            next_stored, fetched = cache + next_head * head_words, 0
            upcoming = _pages_of(
                next_task, next_span, page_tables, visible_ends, next_stored, cache_stride, window
            )

            # Keys count from the span's start. The task's first token sees none before `hidden`.
            first_page, origin = span * SPAN_PAGES, span * SPAN
            hidden, ends = slot + 1 - window - origin, visible_ends + row
            for first in range(0, count, rows):
                live, query = min(rows, count - first), first_query + first * query_words
                reach = min(SPAN, ends[(first + live - 1) // group] - origin)
                reach += -reach % bundled_tokens
                begin = max(0, hidden + first // group) // PAGE * PAGE
                for key in range(begin, reach, KEYS_AT_ONCE):
                    keys = stored + pages[first_page + key // PAGE] * cache_stride + key % PAGE
                    sums = as_bits(zeros(rows, KEY_COLS))
                    sums, fetched = times_keys(
                        sums, query, keys, head_size // 2, upcoming, fetched, pace
                    )
                    store(scores + key, scaled(sums, query, keys + key_scales_at, cap), SPAN)
                    store(value_scales + key, load(keys + value_scales_at, KEY_COLS))
                for r in range(live):
                    token = (first + r) // group
                    bounds = begin, reach, hidden + token, min(SPAN, ends[token] - origin)
                    own_probs, part = probs + r * SPAN // 2, parts + r * partial_words
                    scale = softmax(scores + r * SPAN, value_scales, bounds, own_probs, part)
                    prob_scales[r] = lane(scale)
                for feature in range(0, size, features_at_once):
                    mixed = as_bits(zeros(rows, value_cols))
                    for key in range(begin, reach, PAGE):
                        page = stored + pages[first_page + key // PAGE] * cache_stride
                        values = page + values_at + feature
                        pairs = (min(PAGE, reach - key) + 1) // 2
                        mixed, fetched = times_values(
                            mixed, probs + key // 2, values, pairs, upcoming, fetched, pace
                        )
                    mix = to_float(mixed) * spread(prob_scales, rows, 1)
                    store(parts + feature, mix, partial_words)
                for r in range(live):
                    token, member = divmod(first + r, group)
                    if ends[token] > origin and hidden + token < SPAN:
                        earlier = span - max(0, slot + token + 1 - window) // SPAN
                        partial = partial_starts[row + token] + (earlier if is_split else 0)
                        result = results + (partial * group + member) * partial_words
                        merge(result, parts + r * partial_words, is_split or not earlier)

    return kernel


def finish(layout: HeadLayout) -> Function:
    """Merge each token's partial results, and divide by the softmax's denominator."""
    size, partial_words = layout.values.size, layout.partial_words
    merge, rotate_back, vectors = _merger(size), rotator(layout.values), size // LANES

    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        partial_starts: Longs,
        value_size: int,
        group: int,
        kv_heads: int,
        sinks: Floats,
        partials: Floats,
        partials_stride: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        for row in rows_of(item, rows):
            # In order of heads, as the last vector of each may run over into the next.
            for head in range(kv_heads * group):
                own = partials + head // group * partials_stride + head % group * partial_words
                result = floats_at(scratch)
                for index in range(partial_starts[row], partial_starts[row + 1]):
                    merge(result, own + index * group * partial_words, index == partial_starts[row])
                total = spread(result + size + 1)
                if given(sinks):
                    above_top = spread(sinks + head) - spread(result + size)
                    total = total + exp2(minimum(100.0, above_top))
                store(result, rotate_back(load(result, vectors)) * (1.0 / total))
                for at in range(0, value_size, LANES):
                    store(out + row * out_stride + head * value_size + at, load(result + at))

    return kernel
