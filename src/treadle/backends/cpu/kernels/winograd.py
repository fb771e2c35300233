"""Winograd's inner product for bytes, which trades one multiplication for two additions.

It pays on processors with more adders than multipliers. For weights a and b, inputs x and y, and
constants U and D,

    a x + b y = (a + U + y)(b - D + x) - (a + U)(b - D) - (y + U)(x - D) - U D.

The second term needs only weights and the rest only inputs, so each of these corrections is worked
out once and used many times. D is the inputs' headroom and U their limit, which keeps the first
factor an unsigned byte and the second a signed one. The sums are the same integers.
"""

from treadle.backends.cpu.kernels.dots import byte_sums, dot_bytes, dot_of_byte_sums
from treadle.backends.cpu.kernels.language import Function, Tile, Words, inline
from treadle.backends.cpu.kernels.tiles import (
    keep,
    lane,
    rearranger,
    row_of,
    row_sum,
    spread,
    sums_across,
    with_row,
)
from treadle.backends.cpu.layouts import RUN, GroupInputs

STRIP = 8  # quads, as its chains of multiplications are shorter
_CROSSED = 6  # of a run's eight quads go this way, in pairs; more would leave the multipliers idle
_EACH_BYTE = 0x01010101

# In a row of codes, each pair's first or second quad, in place of both.
_first_quads = rearranger(lambda place, _: place & ~4)
_second_quads = rearranger(lambda place, _: place | 4)
_sum_of_runs = sums_across([RUN, 2 * RUN])


def input_correction(inputs: GroupInputs) -> Function:
    """(a group's codes): the terms that need only them."""
    up, down = inputs.limit, inputs.headroom

    @inline
    def correction(codes: Tile) -> int:
        x, y = _first_quads(codes), _second_quads(codes)
        twofold: int = lane(row_sum(keep(_sum_of_runs(x * (y + up) - y * down), 4 * _CROSSED, 0)))
        return twofold >> 1

    return correction


@inline
def _is_crossed(quad: int) -> bool:
    return quad & 7 < _CROSSED


def strip_preparer(inputs: GroupInputs, quads: int) -> Function:
    """(a strip, its group's correction so far, its place): adds U and -D, and to the correction."""
    up, down = inputs.limit * _EACH_BYTE, (256 - inputs.headroom) * _EACH_BYTE

    @inline
    def prepare(strip: Tile, correction: Tile, first: int) -> tuple[Tile, Tile]:
        if first == 0:
            correction = correction & 0
        for at in range(0, quads, 2):
            if _is_crossed(first + at):
                a, b = byte_sums(row_of(strip, at), up), byte_sums(row_of(strip, at + 1), down)
                strip = with_row(with_row(strip, at, a), at + 1, b)
                correction = dot_bytes(correction, a, b)
        return strip, correction

    return prepare


def strip_adder(quads: int) -> Function:
    """(a row's sums, its memory, a prepared strip, its inputs, its place): adds their products."""

    @inline
    def add(sums: Tile, own: Words, strip: Tile, inputs: Words, first: int) -> Tile:
        for at in range(0, quads, 2):
            a, b = row_of(strip, at), row_of(strip, at + 1)
            x, y = spread(inputs + at), spread(inputs + at + 1)
            if _is_crossed(first + at):
                sums = dot_of_byte_sums(sums, a, y, b, x)
            else:
                sums = dot_bytes(dot_bytes(sums, a, x), b, y)
        return sums

    return add
