"""Flash attention over the paged KV cache, for prefill and decode, with GQA and MLA."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, is_last_to_arrive, row_of, sigmoid, write
from treadle.backends.cuda.kernels.kv_cache import PAGE, load_entries, load_halves

TASK_CELLS = tl.constexpr(4)  # the fields of `batch.AttentionTask`


@triton.jit
def paged_attention(
    tasks,
    visible_ends,
    page_tables,
    queries,
    cache,
    score_scale,
    sinks,
    out,
    scratch,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    SUBGROUPS: tl.constexpr,
    MOST: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
):
    """A program attends for one task, one KV head and one split of the keys, by online softmax.

    A task is some consecutive tokens of a sequence, whose queries for one head fill a tile. A KV
    head counts as SUBGROUPS heads here, with GROUP queries each. A score is a dot product over MOST
    features plus one over the REST, and is in base 2.

    Only decode tasks, which have one token, are split. They have no `visible_ends`, since the last
    token of a chunk always sees up to itself.
    """
    task, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    cells = tasks + task * TASK_CELLS
    row, count, start = tl.load(cells), tl.load(cells + 1), tl.load(cells + 2)
    if count == 0:
        return
    pages = page_tables + tl.load(cells + 3)
    end = start + 1 if visible_ends is None else tl.load(visible_ends + row + count - 1)
    first_tile = tl.maximum(start + 1 - WINDOW, 0) // KEYS if WINDOW else 0
    tiles = tl.cdiv(end, KEYS) - first_tile
    per_split = tl.maximum(tl.cdiv(tiles, SPLITS), 2)  # less would not repay the merging
    if split * per_split >= tiles:
        return

    HEADS: tl.constexpr = KV_HEADS * SUBGROUPS
    numbers, features = tl.arange(0, QUERIES), tl.arange(0, VALUE.padded)[None, :]
    tokens, query_heads = (numbers // GROUP)[:, None], (head * GROUP + numbers % GROUP)[:, None]
    ends = end if visible_ends is None else tl.load(visible_ends + row + tokens, tokens < count, 1)
    queries += ((row + tokens) * (HEADS * GROUP) + query_heads) * KEY.size
    q = load_halves(queries, tokens < count, 0, MOST, KEY.size)
    if REST:
        q_rest = load_halves(queries, tokens < count, MOST, REST, KEY.size)
    top, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # the first split starts as if it had seen that token
        top = tl.where(split == 0, tl.load(sinks + head * GROUP + numbers % GROUP), top)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.full((QUERIES, VALUE.padded), 0, tl.float32)
    offsets = tl.arange(0, KEYS)
    for tile in tl.range(split * per_split, tl.minimum((split + 1) * per_split, tiles)):
        slot = (first_tile + tile) * KEYS
        page = row_of(cache, tl.load(pages + slot // PAGE))
        entries = head // SUBGROUPS * PAGE + slot % PAGE + offsets[:, None]
        written = slot + offsets[:, None] < end
        scores = tl.dot(q, tl.trans(load_entries(page, entries, written, 0, MOST, KEY)))
        if REST:
            rest = load_entries(page, entries, written, MOST, REST, KEY)
            scores = tl.dot(q_rest, tl.trans(rest), scores)
        scores *= score_scale
        if CAP > 0:
            scores = CAP * (2 * sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where(slot + offsets[None, :] < ends, scores, LOWEST)
        if WINDOW:
            scores = tl.where(slot + offsets[None, :] > start + tokens - WINDOW, scores, LOWEST)
        new_top = tl.maximum(top, tl.max(scores, 1))
        probs, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = load_entries(page, entries, written, 0, VALUE.padded, VALUE)
        mixed = tl.dot(probs.to(tl.float16), values, mixed * kept[:, None])
        top, total = new_top, total * kept + tl.sum(probs, 1)
    mixed /= total[:, None]

    used = tl.cdiv(tiles, per_split)
    if SPLITS == 1 or used == 1:
        target = out.data + (row + tokens) * out.stride + query_heads * VALUE.size + features
        write(target, mixed, (tokens < count) & (features < VALUE.size))
    else:
        # For each query and split: its mix of values, then the log-sum-exp of its scores.
        RECORD: tl.constexpr = VALUE.padded + 4
        partials = scratch.partials + (task * HEADS + head) * (GROUP * SPLITS * RECORD)
        own = partials + (numbers * SPLITS + split) * RECORD
        tl.store(own[:, None] + features, mixed, tokens < count)
        tl.store(own + VALUE.padded, top + tl.log2(total), numbers < GROUP)
        if is_last_to_arrive(scratch.arrivals + task * HEADS + head, used):
            first = out.data + row * out.stride + head * GROUP * VALUE.size
            _merge(partials, used, first, GROUP, VALUE, SPLITS)


@triton.jit
def _merge(partials, used, out, GROUP: tl.constexpr, VALUE: tl.constexpr, SPLITS: tl.constexpr):
    """Merge the splits' partial results, by the softmax of their log-sum-exps."""
    splits, features = tl.arange(0, SPLITS), tl.arange(0, VALUE.padded)
    is_used = splits < used
    for member in tl.range(GROUP, loop_unroll_factor=2):
        records = partials + (member * SPLITS + splits) * (VALUE.padded + 4)
        log_sums = tl.load(records + VALUE.padded, is_used, LOWEST, cache_modifier=".cg")
        parts = tl.load(records[:, None] + features, is_used[:, None], 0.0, cache_modifier=".cg")
        shares = tl.exp2(log_sums - tl.max(log_sums))
        mixed = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
        write(out + member * VALUE.size + features, mixed, features < VALUE.size)
