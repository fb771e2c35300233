"""Turning a step's queries and keys, and adding its keys and values to the cache."""

import triton
import triton.language as tl

from treadle.backends import kv_cache
from treadle.backends.cuda.kernels.common import read
from treadle.backends.cuda.kernels.kv_cache import PAGE, TINY, rotate, store_row

QUERY_WEIGHT = tl.constexpr(kv_cache.QUERY_WEIGHT)


@triton.jit
def _turned(source, turns, live, HALF: tl.constexpr, KEY: tl.constexpr):
    features = tl.arange(0, KEY.padded)[None, :]
    x = read(source + features, live & (features < KEY.size))
    if HALF:
        is_low, turning = features < HALF, features < 2 * HALF
        pairs = tl.where(is_low, features, features - HALF)
        partners = read(source + tl.where(is_low, features + HALF, pairs), live & turning)
        cos, sin = tl.load(turns + pairs, turning, 1.0), tl.load(turns + HALF + pairs, turning, 0.0)
        x = x * cos + partners * tl.where(is_low, -sin, sin)
    return rotate(x, KEY)


@triton.jit
def write_heads(
    q,
    q_stride,
    k,
    k_stride,
    v,
    v_stride,
    positions,
    row_pages,
    turns,
    queries,
    cache,
    page_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    HALF: tl.constexpr,
    MEMBERS: tl.constexpr,
    WRITES: tl.constexpr,
):
    """Turn some of a token's queries. A group's first part also caches its key and value."""
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position, members = tl.load(positions + row), part * MEMBERS + tl.arange(0, MEMBERS)[:, None]
    turns += position.to(tl.int64) * 2 * HALF
    places, features = (head * GROUP + members) * KEY.size, tl.arange(0, KEY.padded)[None, :]
    turned = _turned(q + row * q_stride + places, turns, members < GROUP, HALF, KEY)
    queries += row * (KV_HEADS * GROUP * KEY.size) + places
    tl.store(queries + features, turned.to(tl.float16), (members < GROUP) & (features < KEY.size))
    if WRITES and part == 0:
        share = cache + tl.load(row_pages + row).to(tl.int64) * page_stride
        slot, query_sum = head * PAGE + position % PAGE, tl.sum(turned, 0, keep_dims=True)
        length = tl.maximum(tl.sqrt(tl.sum(query_sum * query_sum)), TINY)
        emphasis = query_sum / length * QUERY_WEIGHT**0.5
        key = _turned(k + row * k_stride + head * KEY.size, turns, True, HALF, KEY)
        store_row(share, slot, key, emphasis, KEY)
        columns = tl.arange(0, VALUE.padded)[None, :]
        value = read(v + row * v_stride + head * VALUE.size + columns, columns < VALUE.size)
        store_row(share, slot, rotate(value, VALUE), 0.0, VALUE)
