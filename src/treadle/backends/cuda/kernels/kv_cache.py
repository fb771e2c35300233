"""The KV cache within kernels: storing keys and values, and loading them as float16.

An entry is one token's key or value for one head. In a page, they lie as `[head, token, feature]`
in float16. A quantized cache has `[head, token]` rows of unsigned codes instead, and then a float32
scale for each row. A row has the bit planes of `packing.planes`, and each word of a plane has an
even feature's field in its low half and the next one's in its high half.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from treadle.backends import kv_cache
from treadle.backends.cuda.kernels.common import HAS_ASSEMBLY
from treadle.backends.cuda.kernels.formula import hadamard_rows
from treadle.backends.cuda.kernels.weights import split_halves

PAGE = tl.constexpr(kv_cache.PAGE)
TRIALS, TRIAL_STEP = tl.constexpr(kv_cache.TRIALS), tl.constexpr(kv_cache.TRIAL_STEP)
TINY = tl.constexpr(1e-30)
_LINE = tl.constexpr(32)  # float16s that the L2 cache is sure to fetch together


@dataclass(frozen=True)
class CacheLayout:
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


class Entries(NamedTuple):
    """A tile of a layer's keys, or of its values."""

    shares: Any  # the layer's, of the pages that they are in
    first: Any  # an `entry_of` the page, from which the offsets count
    offsets: Any
    live: Any


@triton.jit
def _rows(entries, KV: tl.constexpr):
    """Offsets come last, so that a thread's loads share one address register."""
    return entries.shares + (KV.start + entries.first * KV.row) + entries.offsets * KV.row


@triton.jit
def entry_of(head, slot):
    """The number of an entry within its page."""
    return head * PAGE + slot % PAGE.value


@triton.jit
def hadamard(x, KV: tl.constexpr):
    """The Hadamard rotation of rows of features, which spreads outliers before quantization."""
    if KV.rotation > 1:
        x = hadamard_rows(x, KV.rotation)
    return x


@triton.jit
def _rounded(x, LIMIT: tl.constexpr):
    return tl.minimum(tl.maximum(tl.floor(x + 0.5), -LIMIT), LIMIT - 1)


@triton.jit
def row_sums(x):
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _fit(x, emphasis, LIMIT: tl.constexpr):
    """Each row's codes and scale with the least `|error| ** 2 + (error . emphasis) ** 2`."""
    highest, lowest = tl.max(x, 1, keep_dims=True), tl.min(x, 1, keep_dims=True)
    extreme = tl.where(highest + lowest >= 0, tl.maximum(highest, TINY), tl.minimum(lowest, -TINY))
    unit, pull = -1 / extreme, x + row_sums(x * emphasis) * emphasis
    best_factor, best_scale, best_gain = unit, unit, unit
    for trial in tl.range(TRIALS, loop_unroll_factor=4):
        factor = unit * (trial * TRIAL_STEP + (LIMIT - 1))
        levels = _rounded(x * factor, LIMIT)
        along, agreement = row_sums(levels * emphasis), row_sums(levels * pull)
        scale = agreement / tl.maximum(row_sums(levels * levels) + along * along, TINY)
        is_best = (trial == 0) | (scale * agreement > best_gain)
        best_factor = tl.where(is_best, factor, best_factor)
        best_scale = tl.where(is_best, scale, best_scale)
        best_gain = tl.where(is_best, scale * agreement, best_gain)
    return _rounded(x * best_factor, LIMIT), best_scale


@triton.jit
def _scales(entries, KV: tl.constexpr):
    """Their addresses. They are float32, as only loads of 4 bytes can be prefetched."""
    scales = (entries.shares + KV.scales_at).to(tl.pointer_type(tl.float32))
    return scales + entries.first + entries.offsets


@triton.jit
def _store_plane(words, fields, live, WIDTH: tl.constexpr, KV: tl.constexpr):
    FIELDS: tl.constexpr = 32 // WIDTH
    places, numbers = tl.arange(0, FIELDS), tl.arange(0, KV.padded // FIELDS)[None, :]
    own = tl.reshape(fields & (1 << WIDTH) - 1, (fields.shape[0], KV.padded // FIELDS, FIELDS))
    packed = tl.xor_sum(own << places // 2 * WIDTH + places % 2 * 16, 2)
    tl.store(words + numbers, packed, live & (numbers < KV.stored // FIELDS))


@triton.jit
def store_entries(entries, x, emphasis, KV: tl.constexpr):
    """Store rows of features, which are zero past their size, and give them as they were rounded.

    `_fit` describes `emphasis`.
    """
    rows, live = _rows(entries, KV), entries.live
    if KV.bits == 16:
        features, halves = tl.arange(0, KV.padded)[None, :], x.to(tl.float16)
        tl.store(rows + features, halves, live & (features < KV.size))
        rounded = halves.to(tl.float32)
    else:
        LIMIT: tl.constexpr = 1 << KV.bits - 1
        levels, scale = _fit(x, emphasis, LIMIT)
        codes, words = levels.to(tl.int32) + LIMIT, rows.to(tl.pointer_type(tl.int32))
        _store_plane(words, codes, live, KV.bits & 12, KV)
        if KV.bits == 6:
            _store_plane(words + KV.stored // 8, codes >> 4, live, 2, KV)
        tl.store(_scales(entries, KV), scale * LIMIT, live)
        rounded = levels * scale
    return rounded


@triton.jit
def load_halves(rows, live, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """Some columns of these rows of float16, with zeros past their size."""
    features = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + features, live & (features < SIZE), 0.0)


@triton.jit
def _load_plane(
    words, live, WIDTH: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, KV: tl.constexpr
):
    FIELDS: tl.constexpr = 32 // WIDTH
    numbers = FIRST // FIELDS + tl.arange(0, COUNT // FIELDS)[None, :]
    return tl.load(words + numbers, live & (numbers < KV.stored // FIELDS), 0)


@triton.jit
def fetch_entries(entries, FIRST: tl.constexpr, COUNT: tl.constexpr, KV: tl.constexpr):
    """COUNT features of a column of `Entries`, as they are stored: a tuple of planes of words."""
    words = _rows(entries, KV).to(tl.pointer_type(tl.int32))
    planes = (_load_plane(words, entries.live, KV.bits & ~2, FIRST, COUNT, KV),)
    if KV.bits == 6:
        planes = planes[0], _load_plane(words + KV.stored // 8, entries.live, 2, FIRST, COUNT, KV)
    return planes


@triton.jit
def _code_pairs(words, WIDTH: tl.constexpr):
    """Two neighbouring codes in each word. Interleaving keeps each thread's words its own."""
    for level in tl.static_range(3):
        if 8 >> level >= WIDTH:
            words = tl.interleave(words, words >> (8 >> level))
    return words & ((1 << WIDTH) - 1) * 0x10001


@triton.jit
def unpacked(planes, KV: tl.constexpr):
    """Fetched entries as float16, still to be multiplied by their scales. All are finite."""
    if KV.bits == 16:
        levels = split_halves(planes[0])
    else:
        pairs = _code_pairs(planes[0], KV.bits & ~2)
        if KV.bits == 6:
            pairs |= _code_pairs(planes[1], 2) << 4
        # In the mantissa of this power of two, codes count from 0 to 2 with no conversion.
        POWER: tl.constexpr = 11 - KV.bits
        levels = split_halves(pairs | (15 + POWER << 10) * 0x10001) - ((1 << POWER) + 1)
    if HAS_ASSEMBLY:  # Triton would take the unpacking for a reason not to use ldmatrix
        levels = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [levels], tl.float16, False, 2
        )
    return levels


@triton.jit
def load_levels(entries, FIRST: tl.constexpr, COUNT: tl.constexpr, KV: tl.constexpr):
    """COUNT features of a column of entries, as `unpacked` gives them."""
    if KV.bits == 16:
        levels = load_halves(_rows(entries, KV), entries.live, FIRST, COUNT, KV.size)
    else:
        levels = unpacked(fetch_entries(entries, FIRST, COUNT, KV), KV)
    return levels


@triton.jit
def load_scales(entries, KV: tl.constexpr):
    """The entries' scales, which are zero for dead ones. Those of float16 are all 1."""
    return tl.load(_scales(entries, KV), entries.live, 0.0) if KV.bits < 16 else 1.0


@triton.jit
def _prefetch(pointers):
    if HAS_ASSEMBLY:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1
        )


@triton.jit
def prefetch_entries(share, first, COUNT: tl.constexpr, KV: tl.constexpr):
    """Start COUNT consecutive entries on their way to the L2 cache."""
    lines = tl.arange(0, triton.next_power_of_2(COUNT * KV.row // _LINE)) * _LINE
    entries = Entries(share, first, 0, True)
    _prefetch(_rows(entries, KV) + tl.minimum(lines, COUNT * KV.row - 1))
    if KV.bits < 16:
        _prefetch(_scales(entries, KV) + tl.arange(0, COUNT))
