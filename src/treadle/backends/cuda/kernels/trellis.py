"""Decoding trellis-coded (EXL3) weights in registers.

A ring is a circular string of bits that codes 256 weights. A weight's state is the 16 bits that end
at its position, and the codebook hashes that to a value. `weights/trellis.py` has the details.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HAS_ASSEMBLY, row_of, token_ids, write
from treadle.weights import trellis

SLOPE, START = tl.constexpr(trellis.MUL1_SLOPE), tl.constexpr(trellis.MUL1_START)
MASK, FLIP = tl.constexpr(trellis.FOLD_MASK), tl.constexpr(trellis.FOLD_FLIP)
MUL1 = tl.constexpr(trellis.HASHES["mul1"][0])
RING = tl.constexpr(trellis.RING)


@triton.jit
def _byte_sum(hashes):
    """1024 plus the sum of the bytes of a hash, as float16."""
    if HAS_ASSEMBLY:  # the bytes times ones, added to the bits of 1024 as a float16
        code: tl.constexpr = "dp4a.u32.u32 $0, $1, 0x01010101, 0x6400;"
        bits = tl.inline_asm_elementwise(code, "=r,r", [hashes], tl.uint32, True, 1)
    else:
        pairs = (hashes & 0xFF00FF) + (hashes >> 8 & 0xFF00FF)
        bits = pairs + (pairs >> 16) + 0x6400
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _mul1(raised):
    """The `mul1` codebook: a `_byte_sum`, scaled and shifted."""
    if HAS_ASSEMBLY:
        slope, start = tl.cast(SLOPE, tl.float16), tl.cast(START - 1024 * SLOPE, tl.float16)
        return tl.fma(raised, slope, start)
    else:  # the interpreter would round twice
        return ((raised.to(tl.float32) - 1024) * SLOPE + START).to(tl.float16)


@triton.jit
def _folded(hashes):
    """The other codebooks: the sum of the two halves of a masked hash, read as float16."""
    halves = hashes & MASK ^ FLIP
    low, high = halves.to(tl.uint16), (halves >> 16).to(tl.uint16)
    return low.to(tl.float16, bitcast=True) + high.to(tl.float16, bitcast=True)


@triton.constexpr_function
def _words_of_a_run(pair_bits):
    """How many words of a ring the states of eight neighbouring positions may touch."""
    spare = 32 - min(32, 4 * (pair_bits & -pair_bits))
    return -(-(16 + 4 * pair_bits - pair_bits // 2 + spare) // 32)


@triton.jit
def _funnel(high, low, shift):
    return ((high.to(tl.uint64) << 32 | low) >> shift).to(tl.uint32)


@triton.jit
def _weight(window, STEP: tl.constexpr, CODING: tl.constexpr):
    """The weight at one of a run's positions. `window` has the run's bits, last word first."""
    BACK: tl.constexpr = 4 * CODING.pair_bits - (STEP + 1) * CODING.pair_bits // 2
    if BACK % 32 <= 16:
        states = window[BACK // 32] >> BACK % 32
    else:
        states = _funnel(window[BACK // 32 + 1], window[BACK // 32], BACK % 32)
    hashes = (states & 0xFFFF) * CODING.multiplier + CODING.addend
    return _byte_sum(hashes) if CODING.codebook == "mul1" else _folded(hashes)


@triton.jit
def _four_weights(window, FIRST: tl.constexpr, CODING: tl.constexpr):
    even = tl.join(_weight(window, FIRST, CODING), _weight(window, FIRST + 2, CODING))
    odd = tl.join(_weight(window, FIRST + 1, CODING), _weight(window, FIRST + 3, CODING))
    return tl.join(even, odd)


@triton.jit
def trellis_tile(
    matrix, k_tile, first, FEATURES: tl.constexpr, SLICES: tl.constexpr, CODING: tl.constexpr
):
    """As `weights.weight_tile`, from `[k_tiles, features / 16, words, 8]` rings.

    A ring is 32 runs of eight positions, and a run is just what one thread gives a tensor core.
    """
    PAIR_BITS: tl.constexpr = CODING.pair_bits
    WORDS: tl.constexpr = 4 * PAIR_BITS
    TOUCHED: tl.constexpr = _words_of_a_run(PAIR_BITS)
    cells = tl.arange(0, SLICES * FEATURES // 16)[:, None, None]
    tiles = (k_tile + cells // (FEATURES // 16)).to(tl.int64) * (matrix.features // 16)
    tiles += first // 16 + cells % (FEATURES // 16)
    rings = matrix.codes.to(tl.pointer_type(tl.uint32)) + tiles * (8 * WORDS)
    last_bit = (tl.arange(0, 32)[None, :, None] + 1) * (4 * PAIR_BITS) - 1
    words, window = (), ()
    for back in tl.static_range(TOUCHED):
        at = (last_bit // 32 + WORDS - back) % WORDS * 8 + tl.arange(0, 8)[None, None, :]
        words = words + (tl.load(rings + at),)  # noqa: RUF005
    words = words + (tl.zeros_like(words[0]),)  # noqa: RUF005
    for back in tl.static_range(TOUCHED):
        if PAIR_BITS % 8:
            aligned = _funnel(words[back + 1], words[back], (31 - last_bit % 32).to(tl.uint64))
        else:
            aligned = words[back]
        window = window + (aligned,)  # noqa: RUF005
    weights = tl.join(_four_weights(window, 0, CODING), _four_weights(window, 4, CODING))
    if CODING.codebook == "mul1":
        weights = _mul1(weights)
    # By tile, output, thread of the output's four, ring, input's 8, input's 1 and output's 8.
    weights = tl.reshape(weights, (SLICES * FEATURES // 16, 8, 4, 8, 2, 2, 2))
    return tl.reshape(tl.permute(weights, (0, 6, 1, 3, 4, 2, 5)), (SLICES * FEATURES, 128))


@triton.jit
def embed_rings(tokens, sampled, records, out, BITS: tl.constexpr):
    """Embedding lookup in a trellis-coded table. A program decodes one ring of a token's row."""
    row, ring, position = tl.program_id(0), tl.program_id(1), tl.arange(0, RING)
    token = token_ids(tokens, sampled, row, True).to(tl.int64)
    record = records + (token * tl.num_programs(1) + ring) * (1 + 16 * BITS)
    states = tl.zeros((RING,), tl.uint32)
    for age in tl.static_range((16 + BITS - 1) // BITS):
        first_bit = (position + RING - age) % RING * BITS
        low = tl.load(record + 1 + first_bit // 16).to(tl.int32) & 0xFFFF
        high = tl.load(record + 1 + (first_bit + BITS - 1) // 16).to(tl.int32) << 16
        states |= (((low | high) >> first_bit % 16 & (1 << BITS) - 1) << age * BITS).to(tl.uint32)
    scale = tl.load(record).to(tl.float16, bitcast=True).to(tl.float32)
    values = _mul1(_byte_sum((states & 0xFFFF) * MUL1)).to(tl.float32) * scale
    write(row_of(out, row) + ring * RING + position, values, position < RING)
