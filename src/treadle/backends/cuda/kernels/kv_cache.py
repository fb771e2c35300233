"""Storing a head's keys or values in a page, and loading them as float16.

They lie as `[head, token, feature]` in float16, or else as `[head, token]` rows of unsigned codes
and then a float32 scale for each row. A row has the planes of `packing.planes`, and each word of
a plane has an even feature's field in its low half and the next one's in its high half.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from treadle.backends import kv_cache
from treadle.backends.cuda.kernels.elementwise import rotated_rows
from treadle.backends.cuda.kernels.weights import split_halves, unpack_pairs

PAGE = tl.constexpr(kv_cache.PAGE)
TRIALS, TRIAL_STEP = tl.constexpr(kv_cache.TRIALS), tl.constexpr(kv_cache.TRIAL_STEP)
TINY = tl.constexpr(1e-30)


class Codes(NamedTuple):
    """How a layer's keys or values are stored. Sizes of memory count float16s."""

    size: int  # features of a head
    padded: int  # to a power of two
    stored: int  # features in a row, so that it has whole words
    bits: int
    rotation: int  # features in a block of the Hadamard matrix
    row: int  # the size of one
    start: int  # in the layer's share of a page, as are the next two
    scales_at: int
    end: int


@triton.jit
def rotate(x, CODES: tl.constexpr):
    """Rows of a head's features."""
    if CODES.rotation > 1:
        blocks = tl.reshape(x, (x.numel // CODES.rotation, CODES.rotation))
        x = tl.reshape(rotated_rows(blocks), x.shape)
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
def _scales(share, CODES: tl.constexpr):
    """Float16 would do, but only loads of four bytes or more can run ahead of their use."""
    return (share + CODES.scales_at).to(tl.pointer_type(tl.float32))


@triton.jit
def _store_plane(words, fields, WIDTH: tl.constexpr, CODES: tl.constexpr):
    FIELDS: tl.constexpr = 32 // WIDTH
    places, numbers = tl.arange(0, FIELDS)[None, :], tl.arange(0, CODES.padded // FIELDS)
    own = tl.reshape(fields & (1 << WIDTH) - 1, (CODES.padded // FIELDS, FIELDS))
    packed = tl.xor_sum(own << places // 2 * WIDTH + places % 2 * 16, 1)
    tl.store(words + numbers, packed, numbers < CODES.stored // FIELDS)


@triton.jit
def store_row(share, slot, x, emphasis, CODES: tl.constexpr):
    """A row of one head's features, which are zero past its size."""
    row = share + CODES.start + slot * CODES.row
    if CODES.bits == 16:
        features = tl.arange(0, CODES.padded)[None, :]
        tl.store(row + features, x.to(tl.float16), features < CODES.size)
    else:
        LIMIT: tl.constexpr = 1 << CODES.bits - 1
        levels, scale = _fit(x, emphasis, LIMIT)
        codes, words = levels.to(tl.int32) + LIMIT, row.to(tl.pointer_type(tl.int32))
        _store_plane(words, codes, CODES.bits & 12, CODES)
        if CODES.bits == 6:
            _store_plane(words + CODES.stored // 8, codes >> 4, 2, CODES)
        tl.store(_scales(share, CODES) + slot, scale * LIMIT)


@triton.jit
def _load_plane(
    words, live, WIDTH: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, CODES: tl.constexpr
):
    FIELDS: tl.constexpr = 32 // WIDTH
    numbers = FIRST // FIELDS + tl.arange(0, COUNT // FIELDS)[None, :]
    return unpack_pairs(
        tl.load(words + numbers, live & (numbers < CODES.stored // FIELDS), 0), WIDTH, 1
    )


@triton.jit
def load_halves(rows, live, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """Some columns of these rows of float16, with zeros past their size."""
    features = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows + features, live & (features < SIZE), 0.0)


@triton.jit
def load_rows(share, slots, live, FIRST: tl.constexpr, COUNT: tl.constexpr, CODES: tl.constexpr):
    """Some features of a column of slots. Dead rows are zero, and features past the size finite."""
    rows = share + CODES.start + slots * CODES.row
    if CODES.bits == 16:
        features = load_halves(rows, live, FIRST, COUNT, CODES.size)
    else:
        words = rows.to(tl.pointer_type(tl.int32))
        pairs = _load_plane(words, live, CODES.bits & 12, FIRST, COUNT, CODES)
        if CODES.bits == 6:
            pairs |= _load_plane(words + CODES.stored // 8, live, 2, FIRST, COUNT, CODES) << 4
        # In the mantissa of this power of two, codes count from 0 to 2 with no conversion.
        POWER: tl.constexpr = 11 - CODES.bits
        levels = split_halves(pairs | (15 + POWER << 10) * 0x10001) - ((1 << POWER) + 1)
        features = levels * tl.load(_scales(share, CODES) + slots, live, 0.0).to(tl.float16)
    return features
