"""Decoding trellis-coded (EXL3) weights in registers.

A ring is a circular string of bits that codes 256 weights. A weight's state is the 16 bits that end
at its position, and the codebook hashes that to a value. `weights/trellis.py` has the details.
"""

import triton
import triton.language as tl

from treadle.backends.cuda.kernels.common import row_of, token_ids, write
from treadle.weights import trellis

SLOPE, START = tl.constexpr(trellis.MUL1_SLOPE), tl.constexpr(trellis.MUL1_START)
MASK, FLIP = tl.constexpr(trellis.FOLD_MASK), tl.constexpr(trellis.FOLD_FLIP)
MUL1 = tl.constexpr(trellis.HASHES["mul1"][0])
RING = tl.constexpr(trellis.RING)
HAS_ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _mul1(hashes):
    """The `mul1` codebook: the sum of the bytes of a hash, scaled and shifted."""
    if HAS_ASSEMBLY:  # the bytes times ones, added to the bits of 1024 as a float16
        code: tl.constexpr = "dp4a.u32.u32 $0, $1, 0x01010101, 0x6400;"
        bits = tl.inline_asm_elementwise(code, "=r,r", [hashes], tl.uint32, True, 1)
    else:
        pairs = (hashes & 0xFF00FF) + (hashes >> 8 & 0xFF00FF)
        bits = pairs + (pairs >> 16) + 0x6400
    raised = bits.to(tl.uint16).to(tl.float16, bitcast=True)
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


@triton.jit
def trellis_tile(rings, k_tile, features, rows, CODING: tl.constexpr):
    """`[rows, 128]` weights from `[k_tiles, features / 16, 8, words]` rings.

    An output has four runs of four positions in a ring, and each run lies within 64 bits.
    """
    PAIR_BITS: tl.constexpr = CODING.pair_bits
    WORDS: tl.constexpr = 4 * PAIR_BITS
    output, eighth = rows[:, None, None, None, None], tl.arange(0, 8)[None, :, None, None, None]
    run = tl.arange(0, 4)[None, None, None, :, None]
    rings += tl.cast(k_tile, tl.int64) * features * (WORDS // 2)
    ring = rings.to(tl.pointer_type(tl.uint32)) + (output // 16 * 8 + eighth) * WORDS
    last_bit = (output % 8 * 16 + run * 4 + output // 8 % 2 * 2 + 2) * PAIR_BITS - 1
    at, spare = last_bit // 32, (31 - last_bit % 32).to(tl.uint64)
    earlier = tl.load(ring + (at + WORDS - 1) % WORDS).to(tl.uint64)
    window = (earlier << 32 | tl.load(ring + at)) >> spare
    if PAIR_BITS == 14:  # only then can a run touch three words
        window |= tl.load(ring + (at + WORDS - 2) % WORDS).to(tl.uint64) << 32 << 32 - spare
    pair = tl.arange(0, 2)[None, None, :, None, None]
    step = pair * 2 + tl.arange(0, 2)[None, None, None, None, :]
    states = (window >> (2 * PAIR_BITS - (step + 1) * PAIR_BITS // 2).to(tl.uint64)).to(tl.uint32)
    hashes = (states & 0xFFFF) * CODING.multiplier + CODING.addend
    weights = _mul1(hashes) if CODING.codebook == "mul1" else _folded(hashes)
    return tl.reshape(weights, (rows.shape[0], 128))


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
    values = _mul1((states & 0xFFFF) * MUL1).to(tl.float32) * scale
    write(row_of(out, row) + ring * RING + position, values, position < RING)
