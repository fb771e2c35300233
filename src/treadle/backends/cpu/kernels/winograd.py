"""Winograd's inner product for bytes, which trades one multiplication for two additions.

It pays on processors with more adders than multipliers. For weights a and b, inputs x and y, and
constants U and D,

    a x + b y = (a + U + y)(b - D + x) - (a + U)(b - D) - (y + U)(x - D) - U D.

The second term needs only weights and the rest only inputs, so each of these corrections is worked
out once and used many times. D is the inputs' headroom and U their limit, which keeps the first
factor an unsigned byte and the second a signed one. Of each BUNDLE quads (of four inputs), the
first two go this way; more would leave the multipliers idle. The sums are the same integers.
"""

from treadle.backends.cpu.kernels.dots import byte_sums, dot_bytes
from treadle.backends.cpu.kernels.language import LANES, Function, Tile, Words, inline
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    lane,
    load,
    rearranger,
    row_sum,
    store,
    zeros,
)
from treadle.backends.cpu.layouts import ByteInputs

BUNDLE = 4
_EACH_BYTE = 0x01010101

# In a row of codes, a bundle's first or second quad, in place of each of its quads.
_first_quads = rearranger(lambda place, _: place & ~12)
_second_quads = rearranger(lambda place, _: place & ~12 | 4)


def input_correction(inputs: ByteInputs) -> Function:
    """(a group's codes): the terms that need only them."""
    up, down = inputs.limit, inputs.headroom

    @inline
    def correction(codes: Tile) -> int:
        x, y = _first_quads(codes), _second_quads(codes)
        fourfold: int = lane(row_sum(x * (y + up) - y * down))
        return fourfold >> 2

    return correction


def weight_preparer(inputs: ByteInputs, cols: int) -> Function:
    """(a group's unpacked quads): adds U and -D in place, and gives the weights' own term."""
    up, down = inputs.limit * _EACH_BYTE, (256 - inputs.headroom) * _EACH_BYTE
    quad_words, quads = cols * LANES, inputs.group // 4

    @inline
    def prepare(weights: Words) -> Tile:
        correction = as_bits(zeros(1, cols))
        for quad in range(0, quads, BUNDLE):
            first, second = weights + quad * quad_words, weights + (quad + 1) * quad_words
            a, b = byte_sums(load(first, cols), up), byte_sums(load(second, cols), down)
            store(first, a)
            store(second, b)
            correction = dot_bytes(correction, a, b)
        return correction

    return prepare
