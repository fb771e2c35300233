"""Dequantizing a tile of a packed matrix in registers. `packing.py` describes the layout."""

import triton
import triton.language as tl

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
def _counts(pairs, ZERO: tl.constexpr, positive):
    """Each code less `ZERO`, as float16. In the mantissa of 1024, it needs no conversion."""
    # An instruction takes one constant; hiding this one joins the masking and this into one.
    two_1024s = 0x64006400 | positive >> 31
    return split_halves(pairs | two_1024s) - (1024 + ZERO)


@triton.jit
def _code_pairs(codes, k_tile, features, rows, BITS: tl.constexpr):
    """Two neighbouring codes in each word, put together from the planes."""
    pairs = tl.zeros((rows.shape[0], K_TILE // 2), tl.int32)
    codes += tl.cast(k_tile, tl.int64) * features * (BITS * K_TILE // 32)
    for level in tl.static_range(4):
        pairs |= _plane(codes, features, rows, BITS, 8 >> level)
    return pairs


@triton.jit
def _plane(codes, features, rows, BITS: tl.constexpr, WIDTH: tl.constexpr):
    """The bit plane of this WIDTH, shifted to its place in the codes, or 0 if they have none."""
    if BITS & WIDTH:
        BELOW: tl.constexpr = BITS // (2 * WIDTH) * (2 * WIDTH)  # wider planes hold the low bits
        plane = codes + features * (BELOW * K_TILE // 32)
        words = _load(plane, 0, features, rows, WIDTH * K_TILE // 32)
        return unpack_pairs(words, WIDTH, WIDTH) << BELOW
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
            counts = _counts(unpack_pairs(words, BITS, 1), CODING.factor_zero, features)
            term *= counts if CODING.unit == 1 else counts * CODING.unit
    return term


@triton.jit
def _level(codes, TABLE: tl.constexpr):
    """The value of each 4-bit code in a lookup table of 16 bytes, given as one integer."""
    low, high = tl.full((), TABLE % (1 << 64), tl.uint64), tl.full((), TABLE >> 64, tl.uint64)
    return (tl.where(codes < 8, low, high) >> (codes % 8 * 8).to(tl.uint64)).to(tl.int32) & 255


@triton.jit
def _grouped_tile(codes, scales, factors, k_tile, features, rows, CODING: tl.constexpr):
    GROUPS: tl.constexpr = K_TILE // CODING.group
    pairs = _code_pairs(codes, k_tile, features, rows, CODING.bits)
    if CODING.packed_table:
        low = _level(pairs & 15, CODING.packed_table)
        pairs = low | _level(pairs >> 16, CODING.packed_table) << 16
    weights = _counts(pairs, CODING.zero, features)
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
def weight_tile(matrix, k_tile, rows, CODING: tl.constexpr):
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
    elif matrix.scales is None and matrix.factors is None:
        weights = trellis_tile(codes, k_tile, features, rows, CODING)
    else:
        weights = _grouped_tile(
            codes, matrix.scales, matrix.factors, k_tile, features, rows, CODING
        )
    return weights
