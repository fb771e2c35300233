"""What attention does with its inputs: their formulas, RoPE, and the write to the KV cache."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends import kv_cache
from treadle.backends.cuda.kernels.common import Strided, row_of, wait_for_inputs
from treadle.backends.cuda.kernels.formula import Formula, FormulaMemory, evaluate, fetch
from treadle.backends.cuda.kernels.kv_cache import (
    TINY,
    CacheLayout,
    Entries,
    entry_of,
    hadamard,
    row_sums,
    store_entries,
)

_QUERY_WEIGHT, _NO_PAGE = tl.constexpr(kv_cache.QUERY_WEIGHT), tl.constexpr(kv_cache.NO_PAGE)
_EMPHASIS_FEATURES = tl.constexpr(2048)  # the most, of the queries that steer a key's rounding


@dataclass(frozen=True)
class LayerForm:
    """The constants of an attention layer."""

    kv_heads: int
    group: int  # query heads for each of those
    half: int  # of the features that RoPE turns
    window: int
    cap: float  # in base 2
    writes: bool  # to the KV cache, which another layer may have done
    key_layout: CacheLayout
    value_layout: CacheLayout
    q: Formula
    k: Formula
    v: Formula
    out: Formula
    out_heads: int  # that a group of the output's formula spans


class LayerMemory(NamedTuple):
    """The memory of an attention layer."""

    q: FormulaMemory
    k: FormulaMemory
    v: FormulaMemory
    out: FormulaMemory
    cache: Strided  # this layer's share of each page
    cos_sin: Any  # for each position
    sinks: Any  # in base 2, or None
    queries: Any  # float16, after RoPE
    # The batch's.
    positions: Any
    slots: Any
    visible_ends: Any
    row_pages: Any
    page_tables: Any


@triton.jit
def load_angles(memory, rows, live, LAYER: tl.constexpr):
    """RoPE's cosines and sines for a column of rows, with the signs that `with_rope` needs."""
    HALF: tl.constexpr = LAYER.half
    if HALF:
        features = tl.arange(0, LAYER.key_layout.padded)[None, :]
        positions = tl.load(memory.positions + rows, live, 0, eviction_policy="evict_last")
        places = memory.cos_sin + positions.to(tl.int64) * (2 * HALF) + features % HALF
        cos = tl.load(places, features < 2 * HALF, 1.0, eviction_policy="evict_last")
        sin = tl.load(places + HALF, features < 2 * HALF, 0.0, eviction_policy="evict_last")
        angles = cos, tl.where(features < HALF, -sin, sin)
    else:
        angles = ()
    return angles


@triton.jit
def _partners(x, HALF: tl.constexpr):
    """In place of each feature that RoPE turns, the one that it turns with."""
    if HALF & HALF - 1:
        features = tl.arange(0, x.shape[1])[None, :]
        others = tl.where(features < 2 * HALF, (features + HALF) % (2 * HALF), features)
        partners = tl.gather(x, tl.broadcast_to(others, x.shape), 1)
    else:  # one shuffle
        pairs = tl.reshape(x, (x.numel // (2 * HALF), 2, HALF)).to(tl.int32, bitcast=True)
        swapped = pairs ^ tl.xor_sum(pairs, 1, keep_dims=True)
        partners = tl.reshape(swapped.to(tl.float32, bitcast=True), x.shape)
    return partners


@triton.jit
def with_rope(x, angles, LAYER: tl.constexpr):
    """Queries or keys after RoPE and any Hadamard rotation."""
    KEY: tl.constexpr = LAYER.key_layout
    if LAYER.half:
        x = x * angles[0] + _partners(x, LAYER.half) * angles[1]
    return hadamard(x, KEY)


@triton.jit
def fetch_heads(source, rows, heads, live, KV: tl.constexpr):
    """Start reading a head of each row, for `computed`. The rows and heads are columns."""
    features = tl.arange(0, KV.padded)[None, :]
    columns, inside = heads * KV.size + features, live & (features < KV.size)
    return fetch(source, rows, live, columns, inside), rows, columns, inside


@triton.jit
def computed(source, fetched, FORMULA: tl.constexpr):
    """The heads that an input's formula gives, with zeros around them."""
    operands, rows, columns, inside = fetched
    return tl.where(inside, evaluate(FORMULA, source, operands, rows, columns, inside), 0.0)


@triton.jit
def emphasis_of(query_sums):
    """The direction in which an error of each key counts more."""
    lengths = tl.maximum(tl.sqrt(row_sums(query_sums * query_sums)), TINY)
    return query_sums / lengths * _QUERY_WEIGHT**0.5


@triton.jit
def _rotated_queries(
    memory, first_row, end_row, head, first, LAYER: tl.constexpr, TILE: tl.constexpr
):
    """A tile of tokens by members of a group, as rows; where they go; and which of them exist."""
    KEY: tl.constexpr = LAYER.key_layout
    Q: tl.constexpr = LAYER.q
    numbers = tl.arange(0, TILE.tokens * TILE.members)[:, None]
    rows, members = first_row + numbers % TILE.tokens, first + numbers // TILE.tokens
    heads, live = head * LAYER.group + members, (rows < end_row) & (members < LAYER.group)
    fetched = fetch_heads(memory.q, rows, heads, live, KEY)
    queries = with_rope(
        computed(memory.q, fetched, Q), load_angles(memory, rows, live, LAYER), LAYER
    )
    return queries, rows * (LAYER.kv_heads * LAYER.group) + heads, live


@triton.jit
def write_queries(memory, first_row, end_row, head, first, LAYER: tl.constexpr, TILE: tl.constexpr):
    """Store a tile of a KV head's queries after RoPE, from this first member of its group."""
    KEY: tl.constexpr = LAYER.key_layout
    queries, places, live = _rotated_queries(memory, first_row, end_row, head, first, LAYER, TILE)
    features = tl.arange(0, KEY.padded)[None, :]
    target = memory.queries + places * KEY.size + features
    tl.store(target, queries.to(tl.float16), live & (features < KEY.size))


@triton.jit
def write_cache(memory, first_row, end_row, head, LAYER: tl.constexpr, TILE: tl.constexpr):
    """Store a head's keys and values for a tile's tokens. Rows that pad a step have no page."""
    KEY: tl.constexpr = LAYER.key_layout
    VALUE: tl.constexpr = LAYER.value_layout
    K: tl.constexpr = LAYER.k
    V: tl.constexpr = LAYER.v
    rows = first_row + tl.arange(0, TILE.tokens)[:, None]
    live = rows < end_row
    keys = fetch_heads(memory.k, rows, head, live, KEY)
    values = fetch_heads(memory.v, rows, head, live, VALUE)
    pages = tl.load(memory.row_pages + rows, live, _NO_PAGE)
    places = entry_of(head, tl.load(memory.slots + rows, live, 0))
    keys = with_rope(computed(memory.k, keys, K), load_angles(memory, rows, live, LAYER), LAYER)
    values, emphasis = hadamard(computed(memory.v, values, V), VALUE), 0.0
    if KEY.bits < 16:
        sums = tl.zeros(keys.shape, tl.float32)
        for first in range(0, min(LAYER.group, _EMPHASIS_FEATURES // KEY.padded), TILE.members):
            queries = _rotated_queries(memory, first_row, end_row, head, first, LAYER, TILE)[0]
            sums += tl.sum(tl.reshape(queries, [TILE.members, TILE.tokens, KEY.padded]), 0)
        emphasis = emphasis_of(sums)
    entries = Entries(row_of(memory.cache, pages), places, 0, pages != _NO_PAGE)
    store_entries(entries, keys, emphasis, KEY)
    store_entries(entries, values, 0.0, VALUE)


@dataclass(frozen=True)
class RopeTile:
    """The queries of one KV head that get RoPE at a time. Both numbers are powers of two."""

    tokens: int
    members: int


@triton.jit(do_not_specialize=["rows"])
def rope_and_cache(rows, memory, LAYER: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr):
    """A program takes a tile of one KV head's queries, or those tokens' keys and values."""
    wait_for_inputs(PDL)
    first_row, head = tl.program_id(0) * TILE.tokens, tl.program_id(1)
    first = (tl.program_id(2) - LAYER.writes) * TILE.members
    if first >= 0:
        write_queries(memory, first_row, rows, head, first, LAYER, TILE)
    elif LAYER.writes:
        write_cache(memory, first_row, rows, head, LAYER, TILE)
