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
def _fields(words, BITS: tl.constexpr, COUNT: tl.constexpr, MASK: tl.constexpr):
    """`COUNT` fields of `BITS` from each word, lowest first."""
    fields = (words[:, :, None] >> (tl.arange(0, COUNT) * BITS)[None, None, :]) & MASK
    return tl.reshape(fields, (words.shape[0], words.shape[1] * COUNT))


@triton.jit
def _halves(words):
    """The two float16 in each word."""
    both = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    return tl.reshape(both, (words.shape[0], 2 * words.shape[1]))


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
        return _fields(words, WIDTH, 16 // WIDTH, ((1 << WIDTH) - 1) * 0x10001) << BELOW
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
        return shared * (_halves_of_bytes(words) - (1024 + CODING.factor_zero))
    else:
        return _halves(_load(scales, chunk * CODING.terms + WHICH, features, rows, GROUPS // 2))


@triton.jit
def _halves_of_bytes(words):
    return _halves(_fields(words, 8, 2, 0xFF00FF) | 0x64006400)


@triton.jit
def weight_tile(codes, scales, factors, chunk, features, rows, CODING: tl.constexpr):
    """`[rows, CHUNK]` weights: float16 if they were grouped, and otherwise exact."""
    if scales is None:
        weights = _load(codes, chunk, features, rows, CHUNK)
        if weights.dtype == tl.int16:  # bfloat16, which Turing lacks
            weights = (weights.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        # In the mantissa of 1024, a code becomes a float16 without a conversion.
        steps = _halves(_code_pairs(codes, chunk, features, rows, CODING.bits) | 0x64006400)
        steps -= 1024 + CODING.zero
        weights = tl.reshape(steps, (rows.shape[0], CHUNK // CODING.group, CODING.group))
        weights *= _term(scales, factors, chunk, features, rows, CODING, 0)[:, :, None]
        if CODING.has_offsets:
            weights += _term(scales, factors, chunk, features, rows, CODING, 1)[:, :, None]
        weights = tl.reshape(weights, (rows.shape[0], CHUNK))
    return weights
