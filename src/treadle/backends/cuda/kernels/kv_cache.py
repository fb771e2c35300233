"""The KV cache's kernels: RoPE and the cache write, and loading keys and values as float16.

An entry is one token's key or value for one head. In a page, they lie as `[head, token, feature]`
in float16. A quantized cache has `[head, token]` rows of unsigned codes instead, and then a float32
scale for each row. A row has the bit planes of `packing.planes`, and each word of a plane has an
even feature's field in its low half and the next one's in its high half.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from treadle.backends import kv_cache
from treadle.backends.cuda.kernels.common import read, row_of
from treadle.backends.cuda.kernels.formula import hadamard_rows
from treadle.backends.cuda.kernels.weights import split_halves, unpack_pairs

PAGE = tl.constexpr(kv_cache.PAGE)
TRIALS, TRIAL_STEP = tl.constexpr(kv_cache.TRIALS), tl.constexpr(kv_cache.TRIAL_STEP)
QUERY_WEIGHT = tl.constexpr(kv_cache.QUERY_WEIGHT)
TINY = tl.constexpr(1e-30)


class CacheLayout(NamedTuple):
    """How a layer's keys or values are stored. Sizes of memory count float16s."""

    size: int  # features of a head
    padded: int  # to a power of two
    stored: int  # features in a row, so that it has whole words
    bits: int
    rotation: int  # features that a Hadamard matrix mixes
    row: int  # the size of an entry's row
    start: int  # in the layer's share of a page, as are the next two
    scales_at: int
    end: int


@triton.jit
def _hadamard(x, KV: tl.constexpr):
    """The Hadamard rotation of rows of features, which spreads outliers before quantization."""
    if KV.rotation > 1:
        groups = tl.reshape(x, (x.numel // KV.rotation, KV.rotation))
        x = tl.reshape(hadamard_rows(groups), x.shape)
    return x


@triton.jit
def _rounded(x, LIMIT: tl.constexpr):
    return tl.minimum(tl.maximum(tl.floor(x + 0.5), -LIMIT), LIMIT - 1)


@triton.jit
def _fit(x, emphasis, LIMIT: tl.constexpr):
    """The codes and scale that leave the least of `|error| ** 2 + (error . emphasis) ** 2`."""
    highest, lowest = tl.max(x), tl.min(x)
    extreme = tl.where(highest + lowest >= 0, tl.maximum(highest, TINY), tl.minimum(lowest, -TINY))
    unit, pull = -1 / extreme, x + tl.sum(x * emphasis) * emphasis
    best_factor, best_scale, best_gain = unit, unit, unit
    for trial in range(TRIALS):
        factor = unit * (trial * TRIAL_STEP + (LIMIT - 1))
        levels = _rounded(x * factor, LIMIT)
        along, agreement = tl.sum(levels * emphasis), tl.sum(levels * pull)
        scale = agreement / tl.maximum(tl.sum(levels * levels) + along * along, TINY)
        if trial == 0 or scale * agreement > best_gain:
            best_factor, best_scale, best_gain = factor, scale, scale * agreement
    return _rounded(x * best_factor, LIMIT), best_scale


@triton.jit
def _scales(share, KV: tl.constexpr):
    """The address of the scales. They are float32, as only loads of 4 bytes can be prefetched."""
    return (share + KV.scales_at).to(tl.pointer_type(tl.float32))


@triton.jit
def _store_plane(words, fields, WIDTH: tl.constexpr, KV: tl.constexpr):
    FIELDS: tl.constexpr = 32 // WIDTH
    places, numbers = tl.arange(0, FIELDS)[None, :], tl.arange(0, KV.padded // FIELDS)
    own = tl.reshape(fields & (1 << WIDTH) - 1, (KV.padded // FIELDS, FIELDS))
    packed = tl.xor_sum(own << places // 2 * WIDTH + places % 2 * 16, 1)
    tl.store(words + numbers, packed, numbers < KV.stored // FIELDS)


@triton.jit
def _store_entry(share, entry, x, emphasis, KV: tl.constexpr):
    """Store one head's features, which are zero past its size. `_fit` describes `emphasis`."""
    row = share + KV.start + entry * KV.row
    if KV.bits == 16:
        features = tl.arange(0, KV.padded)[None, :]
        tl.store(row + features, x.to(tl.float16), features < KV.size)
    else:
        LIMIT: tl.constexpr = 1 << KV.bits - 1
        levels, scale = _fit(x, emphasis, LIMIT)
        codes, words = levels.to(tl.int32) + LIMIT, row.to(tl.pointer_type(tl.int32))
        _store_plane(words, codes, KV.bits & 12, KV)
        if KV.bits == 6:
            _store_plane(words + KV.stored // 8, codes >> 4, 2, KV)
        tl.store(_scales(share, KV) + entry, scale * LIMIT)


@triton.jit
def _load_plane(
    words, live, WIDTH: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, KV: tl.constexpr
):
    FIELDS: tl.constexpr = 32 // WIDTH
    numbers = FIRST // FIELDS + tl.arange(0, COUNT // FIELDS)[None, :]
    fields = tl.load(words + numbers, live & (numbers < KV.stored // FIELDS), 0)
    return unpack_pairs(fields, WIDTH, 1)


@triton.jit
def load_halves(rows, live, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """Some columns of these rows of float16, with zeros past their size."""
    features = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + features, live & (features < SIZE), 0.0)


@triton.jit
def load_entries(share, entries, live, FIRST: tl.constexpr, COUNT: tl.constexpr, KV: tl.constexpr):
    """COUNT features of a column of entries. Dead ones are zero, and padding is finite."""
    rows = share + KV.start + entries * KV.row
    if KV.bits == 16:
        features = load_halves(rows, live, FIRST, COUNT, KV.size)
    else:
        words = rows.to(tl.pointer_type(tl.int32))
        pairs = _load_plane(words, live, KV.bits & 12, FIRST, COUNT, KV)
        if KV.bits == 6:
            pairs |= _load_plane(words + KV.stored // 8, live, 2, FIRST, COUNT, KV) << 4
        # In the mantissa of this power of two, codes count from 0 to 2 with no conversion.
        POWER: tl.constexpr = 11 - KV.bits
        levels = split_halves(pairs | (15 + POWER << 10) * 0x10001) - ((1 << POWER) + 1)
        features = levels * tl.load(_scales(share, KV) + entries, live, 0.0).to(tl.float16)
    return features


@triton.jit
def _rope(source, cos_sin, live, HALF: tl.constexpr, KEY: tl.constexpr):
    """Queries or a key after RoPE on their first 2 * HALF features, and any Hadamard rotation."""
    features = tl.arange(0, KEY.padded)[None, :]
    x = read(source + features, live & (features < KEY.size))
    if HALF:
        is_low, is_rotary = features < HALF, features < 2 * HALF
        pairs = tl.where(is_low, features, features - HALF)
        partners = read(source + tl.where(is_low, features + HALF, pairs), live & is_rotary)
        cos = tl.load(cos_sin + pairs, is_rotary, 1.0)
        sin = tl.load(cos_sin + HALF + pairs, is_rotary, 0.0)
        x = x * cos + partners * tl.where(is_low, -sin, sin)
    return _hadamard(x, KEY)


@triton.jit
def rope_and_cache(
    q,
    k,
    v,
    positions,
    slots,
    row_pages,
    cos_sin_cache,
    queries,
    cache,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    HALF: tl.constexpr,
    MEMBERS: tl.constexpr,
    WRITES: tl.constexpr,
):
    """A program applies RoPE to MEMBERS of the queries of one token and KV head, into `queries`.

    The first program of a group also writes the key and the value to the token's slot.
    """
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    cos_sin = cos_sin_cache + tl.load(positions + row).to(tl.int64) * 2 * HALF
    members = part * MEMBERS + tl.arange(0, MEMBERS)[:, None]
    places, features = (head * GROUP + members) * KEY.size, tl.arange(0, KEY.padded)[None, :]
    rotated = _rope(row_of(q, row) + places, cos_sin, members < GROUP, HALF, KEY)
    queries += row * (KV_HEADS * GROUP * KEY.size) + places
    tl.store(queries + features, rotated.to(tl.float16), (members < GROUP) & (features < KEY.size))
    if WRITES and part == 0:
        share = row_of(cache, tl.load(row_pages + row))
        entry = head * PAGE + tl.load(slots + row) % PAGE
        query_sum = tl.sum(rotated, 0, keep_dims=True)
        length = tl.maximum(tl.sqrt(tl.sum(query_sum * query_sum)), TINY)
        emphasis = query_sum / length * QUERY_WEIGHT**0.5
        key = _rope(row_of(k, row) + head * KEY.size, cos_sin, True, HALF, KEY)
        _store_entry(share, entry, key, emphasis, KEY)
        columns = tl.arange(0, VALUE.padded)[None, :]
        value = read(row_of(v, row) + head * VALUE.size + columns, columns < VALUE.size)
        _store_entry(share, entry, _hadamard(value, VALUE), 0.0, VALUE)
