"""Turning stored weights into panels."""

import math

from treadle.backends.cpu.kernels.language import (
    LANES,
    Function,
    Tile,
    Words,
    floats_at,
    inline,
    unaligned_word,
    words_at,
)
from treadle.backends.cpu.kernels.maths import TINY, magnitudes, short_pairs
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    as_float,
    fma,
    from_half,
    if_less,
    load,
    load_shorts,
    maximum,
    minimum,
    spread,
    sqrt,
    store,
    store_bytes,
    store_shorts,
    to_float,
    zeros,
)
from treadle.backends.cpu.layouts import RUN, SHORT_LIMIT, WEIGHT_LENGTH, Float8Panels

_EXPONENT, _FRACTION = 0x7F800000, 0x007FFFFF


def move_bits() -> Function:
    """The one item follows a table from `packing._bit_mover`. Addresses and sizes count bytes."""

    def kernel(
        item: int,
        scratch: Words,
        source: int,
        panels: int,
        blocks: int,
        block_bytes: int,
        fields: Words,
        field_count: int,
        moves: Words,
        target: int,
        target_block_bytes: int,
    ) -> None:
        words, row_bytes = (block_bytes + 3) // 4, blocks * block_bytes
        for panel in range(panels):
            # All of a panel is transposed first: reading a vector just after its lanes would stall.
            for block in range(blocks):
                first = source + panel * LANES * row_bytes + block * block_bytes
                for word in range(words):
                    at = first + min(4 * word, block_bytes - 4)
                    transposed = (block * words + word) * LANES
                    for quad in range(0, LANES, 4):
                        for lane in range(quad, quad + 4):
                            scratch[transposed + lane] = unaligned_word(at + lane * row_bytes)
            for block in range(blocks):
                stored, move = scratch + block * words * LANES, moves
                record = target + (panel * blocks + block) * target_block_bytes
                for index in range(field_count):
                    field = fields + 4 * index
                    value = spread(field + 2)
                    for _ in range(field[3]):
                        bits = load(stored + move[0] * LANES)
                        shifted = bits >> spread(move + 1) << spread(move + 2)
                        value, move = value ^ shifted & spread(move + 3), move + 4
                    place = words_at(record + field[0])
                    if field[1] == 4:
                        store(place, value)
                    elif field[1] == 2:
                        store_shorts(place, value)
                    else:
                        store_bytes(place, value)

    return kernel


def to_shorts(is_bfloat: bool) -> Function:
    """The one item turns pairs of 16-bit floats, which are in place, into `ShortPanels`."""

    @inline
    def low_half(words: Tile) -> Tile:
        return as_float(words << 16) if is_bfloat else from_half(words)

    def kernel(item: int, scratch: Words, target: Words, panels: int, panel_words: int) -> None:
        for index in range(panels):
            panel, end = target + index * panel_words, panel_words - LANES
            largest = longest = as_bits(zeros(1, 1))
            for run in range(0, end, RUN // 2 * LANES):
                squares = zeros(1, 1)
                for at in range(run, run + RUN // 2 * LANES, LANES):
                    low, high = low_half(load(panel + at)), low_half(load(panel + at) >> 16)
                    squares = squares + fma(low, low, high * high)
                    largest = maximum(largest, maximum(magnitudes(low), magnitudes(high)))
                longest = maximum(longest, magnitudes(sqrt(squares)))
            least = maximum(
                as_bits(maximum(TINY, as_float(largest) * (1 / SHORT_LIMIT))),
                as_bits(as_float(longest) * (1 / WEIGHT_LENGTH)),
            )
            # A weight that is not finite makes the scale infinite.
            scale = as_float(minimum(least, _EXPONENT) + _FRACTION & _EXPONENT)
            store(panel + end, scale)
            for at in range(0, end, LANES):
                low, high = low_half(load(panel + at)), low_half(load(panel + at) >> 16)
                store(panel + at, short_pairs(low, high, 1.0 / scale))

    return kernel


@inline
def _shifted_integer(byte: Tile, lowest: Tile) -> Tile:
    """An 8-bit float's code, in a group whose `lowest` exponent gets no shift."""
    exponent = byte >> 3 & 15
    significand = byte & 7 | minimum(exponent, 1) << 3
    shift = maximum(exponent, 1) - lowest
    lost = maximum(0 - shift, 0)
    size = significand * 2 + (1 << lost) >> lost + 1
    signed = size * (1 - (byte >> 6 & 2))
    return (signed << 3 | maximum(shift, 0)) & 0xFF


def to_shifted_integers() -> Function:
    """The one item turns 8-bit floats and their scales, which are in place, into `Float8Panels`.

    A group keeps its eight highest exponents. Smaller weights are rounded to the last one's step.
    """
    block_words = Float8Panels(LANES).block_words

    def kernel(item: int, scratch: Words, target: Words, blocks: int) -> None:
        for index in range(blocks):
            block, largest = target + index * block_words, as_bits(zeros(1, 1))
            for at in range(LANES, block_words, LANES // 2):
                pair = load_shorts(block + at, 1, 0)
                largest = maximum(largest, maximum(pair & 0x7F, pair >> 8 & 0x7F))
            lowest = maximum((largest >> 3) - 7, 1)
            scale = load(floats_at(block)) * to_float(1 << lowest) * 2.0**-10
            store(block, if_less(to_float(largest), 127.0, scale, math.nan))  # 127 codes a NaN
            for at in range(LANES, block_words, LANES // 2):
                pair = load_shorts(block + at, 1, 0)
                codes = _shifted_integer(pair, lowest) | _shifted_integer(pair >> 8, lowest) << 8
                store_shorts(block + at, codes)

    return kernel
