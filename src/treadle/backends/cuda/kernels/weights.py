"""Dequantizing a tile of a packed matrix in registers. `packing.py` describes the layout."""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HAS_ASSEMBLY
from treadle.backends.cuda.kernels.trellis import trellis_tile

K_TILE = tl.constexpr(128)  # input features that a matmul takes at a time


@triton.jit
def _load(array, index, features, rows, WIDTH: tl.constexpr):
    """These rows of `array[index]`, where the array is `[any, features, WIDTH]`."""
    first = array + tl.cast(index, tl.int64) * features * WIDTH
    return tl.load(first + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def unpack_pairs(words, BITS: tl.constexpr, RUN: tl.constexpr):
    """Unpack `RUN` words at a time: the lowest field of each half of each, then the next, ..."""
    ROWS: tl.constexpr = words.shape[0]
    runs = tl.reshape(words, (ROWS, words.shape[1] // RUN, RUN))[:, :, None, :]
    fields = runs >> (tl.arange(0, 16 // BITS) * BITS)[None, None, :, None]
    return tl.reshape(fields & ((1 << BITS) - 1) * 0x10001, (ROWS, words.shape[1] * 16 // BITS))


@triton.jit
def split_halves(words):
    """The two float16 in each word."""
    both = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    return tl.reshape(both, (words.shape[0], 2 * words.shape[1]))


@triton.jit
def _counts(pairs, places, ZERO: tl.constexpr, positive):
    """Each code less `ZERO`, as float16. The codes lie `places` bits up in their halves of words.

    There, in the mantissa of the right power of two, a code counts ones with no conversion.
    """
    # An instruction takes one constant; hiding this one joins the masking and this into one.
    powers = (25 - places << 10) * 0x10001
    zeros = tl.broadcast_to(powers + (ZERO << places) * 0x10001, pairs.shape)
    return split_halves(pairs | (powers | positive >> 31)) - split_halves(zeros)


@triton.jit
def _codes(codes, k_tile, features, rows, places, BITS: tl.constexpr, LANE: tl.constexpr):
    """Words with a code in each LANE bits, `places` bits up, put together from the bit planes."""
    words = tl.zeros((rows.shape[0], LANE, 4), tl.int32)
    codes += tl.cast(k_tile, tl.int64) * features * (BITS * K_TILE // 32)
    for level in tl.static_range(4):
        words |= _plane(codes, features, rows, places, BITS, 8 >> level, LANE)
    return words


@triton.jit
def _plane(
    codes, features, rows, places, BITS: tl.constexpr, WIDTH: tl.constexpr, LANE: tl.constexpr
):
    """The bit plane of this WIDTH, shifted to its place in the codes, or 0 if they have none."""
    if BITS & WIDTH:
        ROWS: tl.constexpr = rows.shape[0]
        BELOW: tl.constexpr = BITS // (2 * WIDTH) * (2 * WIDTH)  # wider planes hold the low bits
        words = _load(codes + features * (BELOW * K_TILE // 32), 0, features, rows, 4 * WIDTH)
        words = tl.broadcast_to(
            tl.reshape(words, (ROWS, WIDTH, 1, 4)), (ROWS, WIDTH, LANE // WIDTH, 4)
        )
        down = tl.arange(0, LANE)[None, :, None] * WIDTH % LANE - BELOW - places
        words = tl.reshape(words, (ROWS, LANE, 4)) >> tl.maximum(down, 0) << tl.maximum(-down, 0)
        if WIDTH < LANE:
            words &= ((1 << WIDTH) - 1 << BELOW) * (0xFFFFFFFF // ((1 << LANE) - 1)) << places
        return words
    else:
        return 0


@triton.jit
def _narrow(array, index, features, rows, COUNT: tl.constexpr, BITS: tl.constexpr):
    """As `_load` of `COUNT` fields, which together are 8, 16 or 32 bits.

    Any shift but a constant one would send the weights through shared memory.
    """
    if COUNT * BITS < 32:
        array = array.to(tl.pointer_type(tl.int8 if COUNT * BITS == 8 else tl.int16))
    fields = _load(array, index, features, rows, 1).to(tl.int32)
    if COUNT == 4:
        fields = tl.interleave(fields, fields >> 2 * BITS)
    if COUNT > 1:
        fields = tl.interleave(fields, fields >> BITS)
    return fields & (1 << BITS) - 1


@triton.jit
def _stored_half(scales, k_tile, features, rows, CODING: tl.constexpr, WHICH: tl.constexpr):
    """One of the float16 of each quantization block in the K tile."""
    if CODING.block < K_TILE:
        WORDS: tl.constexpr = K_TILE // CODING.block // 2
        return split_halves(_load(scales, k_tile * CODING.halves + WHICH, features, rows, WORDS))
    else:
        index = k_tile // (CODING.block // K_TILE) * CODING.halves + WHICH
        bits = _narrow(scales, index, features, rows, 1, 16)
        return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _term(scales, factors, k_tile, features, rows, CODING: tl.constexpr, WHICH: tl.constexpr):
    """The K tile's scales (0) or offsets (1), one for each group."""
    GROUPS: tl.constexpr = K_TILE // CODING.group
    if CODING.rule == "square":
        root = _narrow(factors, k_tile, features, rows, GROUPS, 4 if GROUPS > 1 else 8) + 1
        term = ((root * root).to(tl.float32) * CODING.unit).to(tl.float16)
    elif CODING.rule == "power":
        power = _narrow(factors, k_tile, features, rows, GROUPS, 8) << 23
        term = (power.to(tl.float32, bitcast=True) * CODING.unit).to(tl.float16)
    else:
        term = _stored_half(scales, k_tile, features, rows, CODING, WHICH)
        if CODING.factor_bits:
            BITS: tl.constexpr = 4 if CODING.factor_bits == 4 else 8
            index = k_tile * CODING.terms + WHICH
            words = _load(factors, index, features, rows, GROUPS * BITS // 32)
            counts = _counts(
                unpack_pairs(words, BITS, 1),
                tl.zeros((1, 1), tl.int32),
                CODING.factor_zero,
                features,
            )
            term *= counts if CODING.unit == 1 else counts * CODING.unit
    return term


@triton.jit
def _permute(low, high, selectors):
    """PTX's `prmt`: each of the lowest four nibbles picks one of the eight bytes of two words.

    A nibble's top bit asks for that byte's sign in all eight bits.
    """
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    if HAS_ASSEMBLY:
        operands = low, high, tl.cast(selectors, tl.uint32)
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1
        )
    else:
        both, word = high.to(tl.int64) << 32 | low.to(tl.int64), 0
        for n in tl.static_range(4):
            nibble = selectors >> 4 * n & 15
            byte = (both >> nibble % 8 * 8 & 255).to(tl.int32)
            word |= (byte + nibble // 8 * (byte // 128 * 255 - byte)) << 8 * n
        return word


@triton.jit
def _look_up(nibbles, SHIFT: tl.constexpr, CODING: tl.constexpr):
    """The levels of four codes, as the bytes of a word. A byte permute holds half of the table."""
    TABLE: tl.constexpr = CODING.packed_table
    FIRST: tl.constexpr = TABLE % 2**32
    SECOND: tl.constexpr = (TABLE >> 32) % 2**32
    THIRD: tl.constexpr = (TABLE >> 64) % 2**32
    FOURTH: tl.constexpr = TABLE >> 96
    if CODING.bits < 4:
        levels = _permute(FIRST, SECOND, nibbles >> SHIFT)
    elif CODING.level_bits < 8:  # the half that a code is not in gives a sign, which is zero
        levels = _permute(FIRST, SECOND, nibbles >> SHIFT)
        levels += _permute(THIRD, FOURTH, (nibbles ^ ~0x77777777) >> SHIFT)
    else:
        within, halves = (nibbles & 0x77777777) >> SHIFT, nibbles >> 1 & 0x44444444 | 0x32103210
        low, high = _permute(FIRST, SECOND, within), _permute(THIRD, FOURTH, within)
        levels = _permute(low, high, halves >> SHIFT)
    return levels


@triton.jit
def _levels(codes, k_tile, features, rows, CODING: tl.constexpr):
    """`[rows, K_TILE]` levels less their zero, as float16."""
    ROWS: tl.constexpr = rows.shape[0]
    if CODING.packed_table:
        nibbles = _codes(codes, k_tile, features, rows, 0, CODING.bits, 4)
        fours = tl.join(_look_up(nibbles, 0, CODING), _look_up(nibbles, 16, CODING))
        # With 0x64 above it, a byte is the float16 of 1024 more.
        pairs = tl.join(_permute(fours, 0x64, 0x4140), _permute(fours, 0x64, 0x4342))
        pairs = tl.reshape(tl.permute(pairs, (0, 1, 3, 4, 2)), (ROWS, K_TILE // 2))
        return split_halves(pairs) - (1024 + CODING.zero)
    else:
        # The lowest plane's codes stay where they are in their byte, if the mantissa has room.
        LOWEST_WIDTH: tl.constexpr = 8 if CODING.bits > 6 else 4 if CODING.bits > 3 else 2
        places = tl.arange(0, 16)[None, :, None] * LOWEST_WIDTH % 8
        pairs = _codes(codes, k_tile, features, rows, places, CODING.bits, 16)
        places = tl.reshape(tl.broadcast_to(places, (1, 16, 4)), (1, K_TILE // 2))
        return _counts(tl.reshape(pairs, (ROWS, K_TILE // 2)), places, CODING.zero, features)


@triton.jit
def _grouped_tile(codes, scales, factors, k_tile, features, rows, CODING: tl.constexpr):
    GROUPS: tl.constexpr = K_TILE // CODING.group
    weights = _levels(codes, k_tile, features, rows, CODING)
    weights = tl.reshape(weights, (rows.shape[0], GROUPS, CODING.group))
    scale = _term(scales, factors, k_tile, features, rows, CODING, 0)[:, :, None]
    if CODING.rule == "zero point":
        points = _narrow(factors, k_tile, features, rows, GROUPS, 8).to(tl.float16)
        weights = (weights - points[:, :, None]) * scale
    elif CODING.has_offsets:
        offset = _term(scales, factors, k_tile, features, rows, CODING, 1)[:, :, None]
        weights = tl.fma(weights, scale, offset)
    else:
        weights *= scale
    return tl.reshape(weights, (rows.shape[0], K_TILE))


@triton.jit
def weight_rows(matrix, k_tile, rows, CODING: tl.constexpr):
    """`[rows, K_TILE]` weights of some `PackedArrays`: float16 if quantized, or else exact."""
    codes, features = matrix.codes, matrix.features
    if CODING is None:
        weights = _load(codes, k_tile, features, rows, K_TILE)
        if weights.dtype == tl.int16:  # bfloat16, which Turing lacks
            weights = (weights.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        elif weights.dtype == tl.int8:  # so do all before Ada; these bits make a 256th of the value
            halves = (weights.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
            scale = _load(matrix.scales, k_tile, features, rows, 1) * 256
            weights = halves.to(tl.float32) * scale
    else:
        weights = _grouped_tile(
            codes, matrix.scales, matrix.factors, k_tile, features, rows, CODING
        )
    return weights


@triton.jit
def weight_tile(
    matrix, k_tile, first, FEATURES: tl.constexpr, SLICES: tl.constexpr, CODING: tl.constexpr
):
    """`[SLICES * FEATURES, K_TILE]` weights: rows from `first` on, in K tiles from `k_tile` on."""
    if CODING is not None and matrix.scales is None and matrix.factors is None:
        return trellis_tile(matrix, k_tile, first, FEATURES, SLICES, CODING)
    else:
        cells = tl.arange(0, SLICES * FEATURES)
        if SLICES > 1:
            k_tile += (cells // FEATURES)[:, None]
        return weight_rows(matrix, k_tile, first + cells % FEATURES, CODING)
