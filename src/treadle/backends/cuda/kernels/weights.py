"""Decoding a chunk of a packed matrix in registers. `packing.py` describes the layout."""

import triton
import triton.language as tl

CHUNK = tl.constexpr(128)  # inputs


@triton.jit
def _load(array, index, features, rows, WIDTH: tl.constexpr):
    """These rows of `array[index]`, where the array is `[any, features, WIDTH]`."""
    first = array + tl.cast(index, tl.int64) * features * WIDTH
    return tl.load(first + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _pairs(words, BITS: tl.constexpr, RUN: tl.constexpr):
    """Unpack `RUN` words at a time: the lowest field of each half of each, then the next, ..."""
    ROWS: tl.constexpr = words.shape[0]
    runs = tl.reshape(words, (ROWS, words.shape[1] // RUN, RUN))[:, :, None, :]
    fields = runs >> (tl.arange(0, 16 // BITS) * BITS)[None, None, :, None]
    return tl.reshape(fields & ((1 << BITS) - 1) * 0x10001, (ROWS, words.shape[1] * 16 // BITS))


@triton.jit
def _halves(words):
    """The two float16 in each word."""
    both = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    return tl.reshape(both, (words.shape[0], 2 * words.shape[1]))


@triton.jit
def _counts(pairs, ZERO: tl.constexpr, positive):
    """Each code less `ZERO`, as float16. In the mantissa of 1024, it needs no conversion."""
    # An instruction takes one constant; hiding this one joins the masking and this into one.
    two_1024s = 0x64006400 | positive >> 31
    return _halves(pairs | two_1024s) - (1024 + ZERO)


@triton.jit
def _code_pairs(codes, chunk, features, rows, BITS: tl.constexpr):
    """Two neighbouring codes in each word, put together from the planes."""
    pairs = tl.zeros((rows.shape[0], CHUNK // 2), tl.int32)
    codes += tl.cast(chunk, tl.int64) * features * (BITS * CHUNK // 32)
    for level in tl.static_range(4):
        pairs |= _plane(codes, features, rows, BITS, 8 >> level)
    return pairs


@triton.jit
def _plane(codes, features, rows, BITS: tl.constexpr, WIDTH: tl.constexpr):
    if BITS & WIDTH:
        BELOW: tl.constexpr = BITS // (2 * WIDTH) * (2 * WIDTH)  # wider planes hold the low bits
        words = _load(
            codes + features * (BELOW * CHUNK // 32), 0, features, rows, WIDTH * CHUNK // 32
        )
        return _pairs(words, WIDTH, WIDTH) << BELOW
    else:
        return 0


@triton.jit
def _term(scales, factors, chunk, features, rows, CODING: tl.constexpr, WHICH: tl.constexpr):
    """The chunk's scales (0) or offsets (1), one for each group."""
    GROUPS: tl.constexpr = CHUNK // CODING.group
    if CODING.factor_bits:
        block = _load(scales, chunk // (CODING.block // CHUNK), features, rows, 1)
        shared = (block >> 16 * WHICH).to(tl.int16).to(tl.float16, bitcast=True)
        words = _load(factors, chunk * CODING.terms + WHICH, features, rows, GROUPS // 4)
        return shared * _counts(_pairs(words, 8, 1), CODING.factor_zero, features)
    else:
        return _halves(_load(scales, chunk * CODING.terms + WHICH, features, rows, GROUPS // 2))


@triton.jit
def weight_tile(codes, scales, factors, chunk, features, rows, CODING: tl.constexpr):
    """`[rows, CHUNK]` weights: float16 if they were grouped, and otherwise exact."""
    if scales is None:
        weights = _load(codes, chunk, features, rows, CHUNK)
        if weights.dtype == tl.int16:  # bfloat16, which Turing lacks
            weights = (weights.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        pairs = _code_pairs(codes, chunk, features, rows, CODING.bits)
        weights = _counts(pairs, CODING.zero, features)
        weights = tl.reshape(weights, (rows.shape[0], CHUNK // CODING.group, CODING.group))
        scale = _term(scales, factors, chunk, features, rows, CODING, 0)[:, :, None]
        if CODING.has_offsets:
            offset = _term(scales, factors, chunk, features, rows, CODING, 1)[:, :, None]
            weights = tl.fma(weights, scale, offset)
        else:
            weights *= scale
        weights = tl.reshape(weights, (rows.shape[0], CHUNK))
    return weights
