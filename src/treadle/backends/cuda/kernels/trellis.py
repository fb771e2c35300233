"""Decoding trellis-coded (EXL3) weights in registers.

A ring is a circular string of bits that codes 256 weights. A weight's state is the 16 bits that end
at its position, and the codebook hashes that to a value. `weights/trellis.py` has the details.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import HAS_ASSEMBLY, row_of, token_ids, write
from treadle.backends.cuda.kernels.instructions import funnel_shift, multiply_add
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
    slope, start = tl.cast(SLOPE, tl.float16), tl.cast(START - 1024 * SLOPE, tl.float16)
    return multiply_add(raised, slope, start)


@triton.jit
def _folded(hashes):
    """The other codebooks: the sum of the two halves of a masked hash, read as float16."""
    halves = hashes & MASK ^ FLIP
    low, high = halves.to(tl.uint16), (halves >> 16).to(tl.uint16)
    return low.to(tl.float16, bitcast=True) + high.to(tl.float16, bitcast=True)


@triton.jit
def load_runs(matrix, k_tiles, threads, live, CODING: tl.constexpr):
    """The words of some threads' runs, and then the two words that end the runs before theirs.

    A run is 32 positions of a ring, which are 16 inputs of two outputs. A thread has one run in
    each of two rings. `threads` counts within a K tile, in which 16 features have 32 of them.
    """
    WORDS: tl.constexpr = CODING.pair_bits
    first = matrix.codes.to(tl.pointer_type(tl.uint32)) + threads // 32 * (32 * WORDS)
    first += k_tiles.to(tl.int64) * (matrix.features * 2 * WORDS)
    own, before, words = first + threads % 32, first + (threads + 28) % 32, []
    for n in tl.static_range(WORDS):
        words = words + [tl.load(own + 32 * n, live, 0)]
    tails = [
        tl.load(before + 32 * ((WORDS - 1) // 2), live, 0),
        tl.load(before + 32 * (WORDS - 1), live, 0),
    ]
    return words + tails


@triton.jit
def _hash(words, POSITION: tl.constexpr, CODING: tl.constexpr):
    """The hash of the state at one of a thread's 64 positions."""
    WORDS: tl.constexpr = CODING.pair_bits
    END: tl.constexpr = (POSITION + 1) * WORDS // 2
    LAST: tl.constexpr = (END - 1) // 32
    SPARE: tl.constexpr = 32 * (LAST + 1) - END
    word, earlier = words[LAST], words[max(0, LAST - 1)]
    if LAST == POSITION // 32 * WORDS // 2:  # the run's first word, which follows another thread's
        earlier = words[WORDS + POSITION // 32]
        if WORDS % 2 and POSITION < 32:
            earlier >>= 16
        elif WORDS % 2:
            word = earlier << 16 | word & 0xFFFF
    states = funnel_shift(earlier, word, SPARE % 16) >> SPARE // 16 * 16  # each may serve two
    return (states & 0xFFFF) * CODING.multiplier + CODING.addend


@triton.constexpr_function
def _position_step(level):
    """From one weight to the next input, to the one after, ..., and at last to the other output."""
    return (1, 8, 16, 2, 32, 4)[level]


@triton.jit
def _weights(words, POSITION: tl.constexpr, LEVEL: tl.constexpr, CODING: tl.constexpr):
    if LEVEL == 6:
        hashes = _hash(words, POSITION, CODING)
        return _byte_sum(hashes) if CODING.codebook == "mul1" else _folded(hashes)
    else:
        first = _weights(words, POSITION, LEVEL + 1, CODING)
        return tl.join(first, _weights(words, POSITION + _position_step(LEVEL), LEVEL + 1, CODING))


@triton.jit
def decoded_runs(words, CODING: tl.constexpr):
    """`[threads, 2, 32]` weights from `load_runs`: a span of each of the two outputs."""
    weights = tl.reshape(_weights(words, 0, 0, CODING), (words[0].shape[0], 2, 32))
    return _mul1(weights) if CODING.codebook == "mul1" else weights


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
