"""Causal attention over pages, with int16 products and a softmax that is folded span by span.

Spans lie at fixed positions and are always folded in order, so the bits do not depend on how the
work is split into tasks. Scores are in base 2.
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
    SHORT_LIMIT,
    SPAN,
    WEIGHT_SUM_LIMIT,
    Codes,
    HeadLayout,
    Task,
)
from treadle.backends.kv_cache import PAGE

TASK_CELLS, SPAN_PAGES = len(Task._fields), SPAN // PAGE
FINE = 8  # fetching counts words in fixed point, with this many bits of fraction
Pages = tuple[Words, Words, Words, Words]

KEY_COLS = ISA.tile.cols
KEYS_AT_ONCE = KEY_COLS * LANES


@inline
def _pages_of(
    task: Longs, span: int, page_tables: Longs, stored: Words, page_words: int, window: int
) -> Pages:
    """A span's pages. The nearest stands in for any that the task does not see."""
    pages, first = page_tables + task[3], span * SPAN_PAGES
    low, high = max(0, task[2] + 1 - window) // PAGE, (task[2] + task[1] - 1) // PAGE
    return (
        stored + pages[min(max(first, low), high)] * page_words,
        stored + pages[min(max(first + 1, low), high)] * page_words,
        stored + pages[min(max(first + 2, low), high)] * page_words,
        stored + pages[min(max(first + 3, low), high)] * page_words,
    )


def pair_reader(codes: Codes, cols: int, stride: int) -> Function:
    bits = codes.bits

    @inline
    def read(bundle: Words, pair: int) -> Tile:
        """One of a bundle's pairs, as int16. Its rows of words are `stride` apart."""
        words = bundle + pair * bits // 16 * stride
        return short_fields(load(words, cols), load(words + stride, cols), pair * bits % 16, bits)

    return read


def _multiplier(codes: Codes, cols: int, stride: int, rows: int, row_words: int) -> Function:
    read, bundle, bundle_words = pair_reader(codes, cols, stride), codes.bundle, codes.bundle_words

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
                sums = dot_shorts(
                    sums, read(stored, pair), spread(x + first + pair, rows, row_words)
                )
            stored = stored + bundle_words * stride
        return sums, fetched

    return multiply


def softener(values: Codes) -> Function:
    size, has_signs = values.size, values.bits < 16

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
        tops = zeros(1, KEY_COLS) + LOWEST
        for key in range(begin, visible, KEYS_AT_ONCE):
            tops = maximum(tops, keep(load(scores + key, KEY_COLS), visible - key, LOWEST))
        top = row_max(tops)
        total = mass = heaviest = zeros(1, KEY_COLS)
        for key in range(begin, reach, KEYS_AT_ONCE):
            share = keep(exp2(load(scores + key, KEY_COLS) - top), visible - key, 0.0)
            if hidden > key:
                share = share - keep(share, hidden - key, 0.0)
            weight = keep(share * load(value_scales + key, KEY_COLS), visible - key, 0.0)
            store(scores + key, weight)
            if has_signs:
                weight = as_float(magnitudes(weight))
            total, mass, heaviest = total + share, mass + weight, maximum(heaviest, weight)
        scale = maximum(TINY, row_max(heaviest) * (1 / SHORT_LIMIT))
        scale = maximum(scale, row_sum(mass) * (1 / WEIGHT_SUM_LIMIT))
        inverse = 1.0 / scale
        for key in range(begin, reach, KEYS_AT_ONCE):
            store_shorts(weights + key // 2, scale_and_round(load(scores + key, KEY_COLS), inverse))
        part[size], part[size + 1] = lane(top), lane(row_sum(total))
        return scale

    return soften


def folder(size: int) -> Function:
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


def attend(layout: HeadLayout, rows: int, is_capped: bool) -> Function:
    """An item is a task for one key and value head, in tiles of `rows` queries.

    The next span, which may be the next item's, is fetched at an even pace during each.
    """
    size, head_words = layout.values.size, layout.words
    query_words, partial_words = layout.query_words, layout.partial_words
    key_scales_at, value_scales_at = layout.key_scales_at, layout.value_scales_at
    values_at, soften, fold = layout.values_at, softener(layout.values), folder(size)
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
        window: int,
        cap: float,
        head_size: int,
        group: int,
        kv_heads: int,
        queries: Words,
        queries_stride: int,
        cache: Words,
        page_words: int,
        slots: Longs,
        partials: Floats,
        partials_stride: int,
    ) -> None:
        head, index = divmod(item, task_count[0])
        task = tasks + index * TASK_CELLS
        row, count, position, pages = task[0], task[1] * group, task[2], page_tables + task[3]
        first_span, last_span, is_split = task[4], task[5], task[6]
        first_query = queries + head * queries_stride + row * group * query_words
        stored, results = cache + head * head_words, partials + head * partials_stride
        pace = tile_pace // -(-count // rows)

        scores = floats_at(scratch)
        value_scales = scores + rows * SPAN
        parts = value_scales + SPAN
        weights = words_at(parts + rows * partial_words)
        weight_scales = floats_at(weights + rows * SPAN // 2)
        for span in range(first_span, last_span):
            next_head, next_task, next_span = head, task, span + 1
            if next_span == last_span and item + 1 < kv_heads * task_count[0]:
                next_head, index = divmod(item + 1, task_count[0])
                next_task = tasks + index * TASK_CELLS
                next_span = next_task[4]
            next_stored, fetched = cache + next_head * head_words, 0
            upcoming = _pages_of(next_task, next_span, page_tables, next_stored, page_words, window)

            first_page, seen = span * SPAN_PAGES, position + 1 - span * SPAN
            for first in range(0, count, rows):
                live, query = min(rows, count - first), first_query + first * query_words
                reach = min(SPAN, seen + (first + live - 1) // group)
                reach += -reach % bundled_tokens
                begin = max(0, seen + first // group - window) // PAGE * PAGE
                for key in range(begin, reach, KEYS_AT_ONCE):
                    keys = stored + pages[first_page + key // PAGE] * page_words + key % PAGE
                    sums, fetched = times_keys(
                        as_bits(zeros(rows, KEY_COLS)),
                        query,
                        keys,
                        head_size // 2,
                        upcoming,
                        fetched,
                        pace,
                    )
                    store(scores + key, scaled(sums, query, keys + key_scales_at, cap), SPAN)
                    store(value_scales + key, load(keys + value_scales_at, KEY_COLS))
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
                    mixed = as_bits(zeros(rows, value_cols))
                    for key in range(begin, reach, PAGE):
                        page = stored + pages[first_page + key // PAGE] * page_words
                        pairs = (min(PAGE, reach - key) + 1) // 2
                        mixed, fetched = times_values(
                            mixed,
                            weights + key // 2,
                            page + values_at + feature,
                            pairs,
                            upcoming,
                            fetched,
                            pace,
                        )
                    mix = to_float(mixed) * spread(weight_scales, rows, 1)
                    store(parts + feature, mix, partial_words)
                for r in range(live):
                    token, member = divmod(first + r, group)
                    if 0 < seen + token < SPAN + window:
                        earlier = span - max(0, position + token + 1 - window) // SPAN
                        slot = slots[row + token] + earlier * is_split
                        result = results + (slot * group + member) * partial_words
                        fold(result, parts + r * partial_words, is_split or not earlier)

    return kernel


def finish(layout: HeadLayout) -> Function:
    """Fold each token's partial results, and divide by the sum of the weights."""
    size, partial_words = layout.values.size, layout.partial_words
    fold, rotate_back, vectors = folder(size), rotator(layout.values), size // LANES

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
                store(result, rotate_back(load(result, vectors)) * (1.0 / total))
                for at in range(0, value_size, LANES):
                    store(out + row * out_stride + head * value_size + at, load(result + at))

    return kernel
