"""Paged attention."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import LOWEST, sigmoid, write
from treadle.backends.cuda.kernels.kv_cache import PAGE, load_halves, load_rows
from treadle.backends.cuda.kernels.splits import is_last_to_arrive

TASK_CELLS = tl.constexpr(4)


@triton.jit
def attend(
    tasks,
    page_tables,
    queries,
    cache,
    page_stride,
    score_scale,
    sinks,
    out,
    stride,
    partials,
    arrivals,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    SHARES: tl.constexpr,
    MOST: tl.constexpr,
    REST: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
):
    """A task is some consecutive tokens of a sequence, whose queries for one head fill a tile.

    A key and value head counts as SHARES heads here, with GROUP queries each. A score is a product
    over MOST features plus one over the REST. Only tasks of one token may be split along the
    context. Scores are in base 2.
    """
    task, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    cells = tasks + task * TASK_CELLS
    row, count, start = tl.load(cells), tl.load(cells + 1), tl.load(cells + 2)
    pages, end = page_tables + tl.load(cells + 3), start + count
    passed = tl.maximum(start + 1 - WINDOW, 0) // KEYS if WINDOW else 0
    blocks = tl.cdiv(end, KEYS) - passed
    share = tl.maximum(tl.cdiv(blocks, SPLITS), 2)  # less would not repay the joining
    if split * share >= blocks:
        return

    HEADS: tl.constexpr = KV_HEADS * SHARES
    numbers, features = tl.arange(0, QUERIES), tl.arange(0, VALUE.padded)[None, :]
    tokens, members = (numbers // GROUP)[:, None], (head * GROUP + numbers % GROUP)[:, None]
    queries += ((row + tokens) * (HEADS * GROUP) + members) * KEY.size
    q = load_halves(queries, tokens < count, 0, MOST, KEY.size)
    if REST:
        q_rest = load_halves(queries, tokens < count, MOST, REST, KEY.size)
    top, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # the first split starts as if it had seen that token
        top = tl.where(split == 0, tl.load(sinks + head * GROUP + numbers % GROUP), top)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.full((QUERIES, VALUE.padded), 0, tl.float32)
    offsets = tl.arange(0, KEYS)
    for block in tl.range(split * share, tl.minimum((split + 1) * share, blocks)):
        key = (passed + block) * KEYS
        page = cache + tl.load(pages + key // PAGE).to(tl.int64) * page_stride
        slots = head // SHARES * PAGE + key % PAGE + offsets[:, None]
        written = key + offsets[:, None] < end
        scores = tl.dot(q, tl.trans(load_rows(page, slots, written, 0, MOST, KEY)))
        if REST:
            rest = load_rows(page, slots, written, MOST, REST, KEY)
            scores = tl.dot(q_rest, tl.trans(rest), scores)
        scores *= score_scale
        if CAP > 0:
            scores = CAP * (2 * sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where(key + offsets[None, :] <= start + tokens, scores, LOWEST)
        if WINDOW:
            scores = tl.where(key + offsets[None, :] > start + tokens - WINDOW, scores, LOWEST)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = load_rows(page, slots, written, 0, VALUE.padded, VALUE)
        mixed = tl.dot(weights.to(tl.float16), values, mixed * kept[:, None])
        top, total = new_top, total * kept + tl.sum(weights, 1)
    mixed /= total[:, None]

    used = tl.cdiv(blocks, share)
    if SPLITS == 1 or used == 1:
        target = out + (row + tokens) * stride + members * VALUE.size + features
        write(target, mixed, (tokens < count) & (features < VALUE.size))
    else:
        # For each query and split: its mix of values, then the logarithm of its weight.
        RECORD: tl.constexpr = VALUE.padded + 4
        partials += (task * HEADS + head) * (GROUP * SPLITS * RECORD)
        own = partials + (numbers * SPLITS + split) * RECORD
        tl.store(own[:, None] + features, mixed, tokens < count)
        tl.store(own + VALUE.padded, top + tl.log2(total), numbers < GROUP)
        if is_last_to_arrive(arrivals + task * HEADS + head, used):
            first = out + row * stride + head * GROUP * VALUE.size
            _join_splits(partials, used, first, GROUP, VALUE.size, VALUE.padded, SPLITS)


@triton.jit
def _join_splits(
    partials,
    used,
    out,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    SPLITS: tl.constexpr,
):
    splits, features = tl.arange(0, SPLITS), tl.arange(0, PADDED)
    for member in tl.range(GROUP, loop_unroll_factor=2):
        records = partials + (member * SPLITS + splits) * (PADDED + 4)
        sizes = tl.load(records + PADDED, splits < used, LOWEST, cache_modifier=".cg")
        parts = tl.load(
            records[:, None] + features, splits[:, None] < used, 0.0, cache_modifier=".cg"
        )
        shares = tl.exp2(sizes - tl.max(sizes))
        mixed = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
        write(out + member * SIZE + features, mixed, features < SIZE)
