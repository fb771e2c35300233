"""Flash attention over the paged KV cache, for prefill and decode, with GQA and MLA.

A program takes one `Split` of one KV head, and goes through its keys a tile at a time with a
running softmax in base 2. A KV head with more than MEMBERS query heads counts as several.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, row_of, sigmoid, wait_for_inputs
from treadle.backends.cuda.kernels.formula import evaluate, fetch
from treadle.backends.cuda.kernels.kv_cache import (
    PAGE,
    Entries,
    entry_of,
    fetch_entries,
    hadamard,
    load_halves,
    load_levels,
    load_scales,
    prefetch_entries,
    row_sums,
    store_entries,
    unpacked,
)
from treadle.backends.cuda.kernels.rope import (
    computed,
    emphasis_of,
    fetch_heads,
    load_angles,
    with_rope,
    write_cache,
    write_queries,
)
from treadle.backends.cuda.kernels.splits import load_split, merged

_UNSEEN = tl.constexpr(float("-inf"))


@triton.jit
def _leave(PDL: tl.constexpr):
    """Programs with no work make room at once. One waits, lest the launch end too early."""
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait_for_inputs(PDL)


@triton.jit
def _page(memory, split, slot, is_there):
    """The number of the page that has this slot."""
    return tl.load(memory.page_tables + split.page_table + slot // PAGE, is_there, 0)


@triton.jit
def _tile(memory, split, head, slot, end, offsets):
    """The `Entries` of a tile of slots, in one page or two. Those from the end on are dead."""
    pages, live = _page(memory, split, slot, slot < end), offsets < end - slot
    if offsets.numel > PAGE:
        second = _page(memory, split, slot + PAGE, slot + PAGE < end)
        pages, offsets = tl.where(offsets < PAGE, pages, second), offsets % PAGE
    return Entries(row_of(memory.cache, pages), entry_of(head, slot), offsets, live)


@triton.jit
def _sink_scores(memory, split, heads):
    """A softmax starts as if it had seen one token whose value is zero: the sink, or no weight."""
    scores = tl.full(heads.shape, LOWEST, tl.float32)
    if memory.sinks is not None:
        scores = tl.where(split.number == 0, tl.load(memory.sinks + heads), scores)
    return scores


@triton.jit
def _capped(products, scale, LAYER: tl.constexpr):
    """Dot products that, times the scale, are the scores."""
    if LAYER.cap > 0:
        products = (2 * sigmoid(products * (scale * (2 / LAYER.cap))) - 1) * (LAYER.cap / scale)
    return products


@triton.jit
def _softmax_step(products, scale, top, AXIS: tl.constexpr):
    """The weights of more keys, the factor for those before them, and the new top score."""
    new_top = tl.maximum(top, tl.max(products, AXIS, keep_dims=True) * scale)
    return tl.exp2(products * scale - new_top), tl.exp2(top - new_top), new_top


@triton.jit
def _fetch_output(memory, split, LAYER: tl.constexpr, MEMBERS: tl.constexpr, QUERIES: tl.constexpr):
    """Start reading the operands of the output's formula, in rows of `out_heads` queries."""
    SIZE: tl.constexpr = LAYER.value_layout.size
    numbers = tl.arange(0, QUERIES // LAYER.out_heads)[:, None] * LAYER.out_heads
    features = tl.arange(0, LAYER.out_heads * LAYER.value_layout.padded)[None, :]
    rows, live = split.first_row + numbers // MEMBERS, numbers // MEMBERS < split.tokens
    columns = (tl.program_id(0) * MEMBERS + numbers % MEMBERS) * SIZE + features
    inside = live & (features < LAYER.out_heads * SIZE)
    return fetch(memory.out, rows, live, columns, inside), rows, columns, inside


@triton.jit
def _write_output(memory, mixed, fetched, LAYER: tl.constexpr):
    """A second Hadamard rotation undoes that of quantized values, and the formula follows."""
    VALUE: tl.constexpr = LAYER.value_layout
    OUT: tl.constexpr = LAYER.out
    operands, rows, columns, inside = fetched
    result = tl.reshape(hadamard(mixed, VALUE), inside.shape)
    evaluate(OUT, memory.out, [result] + operands, rows, columns, inside)


@triton.jit
def decode_attention(
    splits,
    memory,
    partials,
    scale,
    LAYER: tl.constexpr,
    MEMBERS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    AHEAD: tl.constexpr,
    MERGED: tl.constexpr,
    PDL: tl.constexpr,
):
    """A whole layer for tasks of one token, with as little as can be left for after the wait.

    Keys of earlier steps are on their way by then: one tile to registers, and AHEAD more to the L2
    cache. The token's own key and value never come back from memory.
    """
    KEY: tl.constexpr = LAYER.key_layout
    VALUE: tl.constexpr = LAYER.value_layout
    split = load_split(splits)
    if split.tokens == 0:
        _leave(PDL)
        return

    head, offsets = tl.program_id(0) // (LAYER.group // MEMBERS), tl.arange(0, KEYS)[:, None]
    begin = split.begin & -min(KEYS, PAGE.value)
    end = tl.minimum(split.end, split.first_slot)
    place = _tile(memory, split, head, begin, end, offsets)
    keys, key_scales = fetch_entries(place, 0, KEY.padded, KEY), load_scales(place, KEY)
    values, value_scales = fetch_entries(place, 0, VALUE.padded, VALUE), load_scales(place, VALUE)
    for n in tl.static_range(1, 1 + AHEAD):
        _prefetch(memory, split, head, begin + n * KEYS, end, LAYER, KEYS)
    members = tl.arange(0, QUERIES)[:, None]
    heads, is_member = tl.program_id(0) * MEMBERS + members % MEMBERS, members < MEMBERS
    rows, is_last = split.first_row + members * 0, split.number == split.siblings - 1
    angles = load_angles(memory, rows, True, LAYER)
    own_page = row_of(memory.cache, _page(memory, split, split.first_slot, True))
    sinks = _sink_scores(memory, split, heads)

    wait_for_inputs(PDL)
    output = _fetch_output(memory, split, LAYER, MEMBERS, QUERIES)
    q, key, value = _own_token(memory, split, own_page, rows, heads, angles, LAYER, MEMBERS)
    # The last split starts as if it had seen the token itself. In others, that has no weight.
    own_score = _capped(row_sums(q.to(tl.float32) * key), scale, LAYER) * scale
    own_score = tl.where(is_last, own_score, LOWEST)
    top = own_score
    if memory.sinks is not None:
        top = tl.maximum(own_score, sinks) + tl.log2(1 + tl.exp2(-tl.abs(own_score - sinks)))
        value *= tl.exp2(own_score - top)

    # Tiles are transposed here, as tensor cores need fewer columns than rows. Sums across warps
    # wait until after the loop.
    q, top, mixed = tl.trans(q), tl.trans(top), tl.trans(value)
    totals = tl.broadcast_to(tl.where(offsets == 0, 1.0, 0.0), (KEYS, QUERIES))
    for slot in tl.range(begin, end, KEYS, num_stages=1):
        place = _tile(memory, split, head, slot + KEYS, end, offsets)
        products = _capped(tl.dot(unpacked(keys, KEY), q) * key_scales, scale, LAYER)
        keys, key_scales = fetch_entries(place, 0, KEY.padded, KEY), load_scales(place, KEY)
        is_seen = offsets < end - slot
        if LAYER.window:
            is_seen &= offsets >= split.begin - slot
        weights, kept, top = _softmax_step(tl.where(is_seen, products, _UNSEEN), scale, top, 0)
        totals, weights = totals * kept + weights, (weights * value_scales).to(tl.float16)
        mixed = tl.dot(tl.trans(unpacked(values, VALUE)), weights, mixed * kept)
        values = fetch_entries(place, 0, VALUE.padded, VALUE)
        value_scales = load_scales(place, VALUE)
        if AHEAD:
            _prefetch(memory, split, head, slot + (1 + AHEAD) * KEYS, end, LAYER, KEYS)

    total = tl.sum(totals, 0, keep_dims=True)
    mixed, log_sums = tl.trans(mixed * (1 / total)), tl.trans(top + tl.log2(total))
    mixed, has_result = merged(mixed, log_sums, is_member, split, partials, MERGED)
    if has_result:
        _write_output(memory, mixed, output, LAYER)


@triton.jit
def _prefetch(memory, split, head, slot, end, LAYER: tl.constexpr, KEYS: tl.constexpr):
    """Start a tile of keys and values on its way to the L2 cache."""
    KEY: tl.constexpr = LAYER.key_layout
    VALUE: tl.constexpr = LAYER.value_layout
    for offset in tl.static_range(0, KEYS, PAGE):
        if slot + offset < end:
            page = row_of(memory.cache, _page(memory, split, slot + offset, True))
            first = entry_of(head, slot)
            prefetch_entries(page, first, min(KEYS, PAGE.value), KEY)
            prefetch_entries(page, first, min(KEYS, PAGE.value), VALUE)


@triton.jit
def _load_entries(entries, KV: tl.constexpr):
    levels = load_levels(entries, 0, KV.padded, KV)
    return levels.to(tl.float32) * load_scales(entries, KV)


@triton.jit
def _own_token(
    memory, split, page, rows, heads, angles, LAYER: tl.constexpr, MEMBERS: tl.constexpr
):
    """A token's queries, and its key and value as the cache has them, which this may write.

    Each query has a copy of those beside it, so that no warp needs another's.
    """
    KEY: tl.constexpr = LAYER.key_layout
    VALUE: tl.constexpr = LAYER.value_layout
    Q: tl.constexpr = LAYER.q
    K: tl.constexpr = LAYER.k
    V: tl.constexpr = LAYER.v
    members, kv_heads = tl.arange(0, rows.shape[0])[:, None], heads // LAYER.group
    place, everywhere = entry_of(kv_heads, split.first_slot), members >= 0
    q = fetch_heads(memory.q, rows, heads, members < MEMBERS, KEY)
    if LAYER.writes:
        key = fetch_heads(memory.k, rows, kv_heads, everywhere, KEY)
        value = fetch_heads(memory.v, rows, kv_heads, everywhere, VALUE)
    else:
        entries = Entries(page, place, 0, everywhere)
        key = _load_entries(entries, KEY)
        value = _load_entries(entries, VALUE)
    q = with_rope(computed(memory.q, q, Q), angles, LAYER)
    if LAYER.writes:
        writers = tl.where(split.number == split.siblings - 1, 1, 0)  # the first row of one split
        entries = Entries(page, place, 0, (members < writers) & (heads % LAYER.group == 0))
        emphasis = emphasis_of(tl.sum(q, 0, keep_dims=True)) if KEY.bits < 16 else 0.0
        key = with_rope(computed(memory.k, key, K), angles, LAYER)
        value = hadamard(computed(memory.v, value, V), VALUE)
        key = store_entries(entries, key, emphasis, KEY)
        value = store_entries(entries, value, 0.0, VALUE)
    return q.to(tl.float16), key, value


@triton.jit
def paged_attention(
    splits,
    memory,
    partials,
    scale,
    LAYER: tl.constexpr,
    MEMBERS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MOST: tl.constexpr,
    REST: tl.constexpr,
    ROPE_TILE: tl.constexpr,
    MERGED: tl.constexpr,
    PDL: tl.constexpr,
):
    """Attention for any task. A dot product is one over MOST features plus one over the REST.

    With a ROPE_TILE, a program first does for itself what `rope_and_cache` would have done.
    """
    KEY: tl.constexpr = LAYER.key_layout
    VALUE: tl.constexpr = LAYER.value_layout
    split = load_split(splits)
    if split.tokens == 0:
        _leave(PDL)
        return

    head, offsets = tl.program_id(0) // (LAYER.group // MEMBERS), tl.arange(0, KEYS)
    numbers = tl.arange(0, QUERIES)[:, None]
    tokens, heads = numbers // MEMBERS, tl.program_id(0) * MEMBERS + numbers % MEMBERS
    rows, live = split.first_row + tokens, tokens < split.tokens
    visible_ends = memory.visible_ends + split.first_row
    ends = tl.minimum(tl.load(visible_ends + tokens, live, 0), split.end)
    end = tl.minimum(tl.load(visible_ends + split.tokens - 1), split.end)
    # All of the task's tokens see the slots between these two.
    common_begin = split.first_slot + split.tokens - LAYER.window if LAYER.window else 0
    common_end = tl.minimum(tl.load(visible_ends), split.end)
    begin = split.begin & -min(KEYS, PAGE.value)
    top, total = _sink_scores(memory, split, heads), tl.full((QUERIES, 1), 1, tl.float32)
    if ROPE_TILE is not None:
        for n in tl.static_range(2):
            _prefetch(memory, split, head, begin + n * KEYS, end, LAYER, KEYS)

    wait_for_inputs(PDL)
    if ROPE_TILE is not None:
        _rope_and_cache(memory, split, head, end, LAYER, MEMBERS, ROPE_TILE)
    queries = memory.queries + (rows * (LAYER.kv_heads * LAYER.group) + heads) * KEY.size
    q = load_halves(queries, live, 0, MOST, KEY.size)
    if REST:
        q_rest = load_halves(queries, live, MOST, REST, KEY.size)
    mixed = tl.full((QUERIES, VALUE.padded), 0, tl.float32)
    for slot in tl.range(begin, end, KEYS):
        place = _tile(memory, split, head, slot, end, offsets[:, None])
        scales, slots = _tile(memory, split, head, slot, end, offsets[None, :]), slot + offsets
        products = tl.dot(q, tl.trans(load_levels(place, 0, MOST, KEY)))
        if REST:
            products = tl.dot(q_rest, tl.trans(load_levels(place, MOST, REST, KEY)), products)
        products = _capped(products * load_scales(scales, KEY), scale, LAYER)
        if (slot < common_begin) | (slot + KEYS > common_end):
            is_seen = slots[None, :] < ends
            if LAYER.window:
                is_seen &= slots[None, :] > split.first_slot + tokens - LAYER.window
            products = tl.where(is_seen, products, _UNSEEN)
        weights, kept, top = _softmax_step(products, scale, top, 1)
        total = total * kept + row_sums(weights)
        weights = (weights * load_scales(scales, VALUE)).to(tl.float16)
        mixed = tl.dot(weights, load_levels(place, 0, VALUE.padded, VALUE), mixed * kept)

    mixed, log_sums = mixed * (1 / total), top + tl.log2(total)
    mixed, has_result = merged(mixed, log_sums, live, split, partials, MERGED)
    if has_result:
        _write_output(memory, mixed, _fetch_output(memory, split, LAYER, MEMBERS, QUERIES), LAYER)


@triton.jit
def _rope_and_cache(
    memory, split, head, end, LAYER: tl.constexpr, MEMBERS: tl.constexpr, TILE: tl.constexpr
):
    """Store the task's queries, and those keys and values of this step that the split will read.

    No program can wait for another, so several may store the same numbers in the same place.
    """
    first_member, end_row = tl.program_id(0) * MEMBERS % LAYER.group, split.first_row + split.tokens
    for row in range(split.first_row, end_row, TILE.tokens):
        for member in range(first_member, first_member + MEMBERS, TILE.members):
            write_queries(memory, row, end_row, head, member, LAYER, TILE)
    if LAYER.writes:
        to_row = split.first_row - split.first_slot
        for row in range(split.chunk_start + to_row, end + to_row, TILE.tokens):
            write_cache(memory, row, end + to_row, head, LAYER, TILE)
    tl.debug_barrier()
