"""Rounding keys and values to codes, and placing those as `layouts.Codes` describes."""

from treadle.backends.cpu.kernels.dots import short_fields
from treadle.backends.cpu.kernels.language import LANES, Function, Tile, Words, inline, longs_at
from treadle.backends.cpu.kernels.maths import TINY, scale_and_round
from treadle.backends.cpu.kernels.shuffles import butterflies_within
from treadle.backends.cpu.kernels.tiles import (
    lane,
    load,
    maximum,
    minimum,
    row_max,
    row_sum,
    store,
    to_float,
)
from treadle.backends.cpu.layouts import Codes
from treadle.backends.kv_cache import PAGE, TRIAL_STEP, TRIALS


def rotator(codes: Codes) -> Function:
    butterflies, scale = butterflies_within(codes.rotation), codes.rotation**-0.5

    @inline
    def rotate(x: Tile) -> Tile:
        """It is its own inverse."""
        return butterflies(x) * scale

    return rotate


def fitter(codes: Codes) -> Function:
    limit = 1 << codes.bits - 1

    @inline
    def rounded(x: Tile, factor: Tile) -> Tile:
        return maximum(-limit, minimum(limit - 1, scale_and_round(x, factor)))

    @inline
    def fit(x: Tile, emphasis: Tile) -> tuple[Tile, Tile]:
        """The codes and scale that leave the least of `|error| ** 2 + (error . emphasis) ** 2`."""
        highest, lowest = row_max(x), 0.0 - row_max(0.0 - x)
        extreme = maximum(TINY, highest) if lane(highest + lowest) >= 0 else minimum(-TINY, lowest)
        unit, pull = -1.0 / extreme, x + row_sum(x * emphasis) * emphasis
        best_factor = best_scale = best_gain = unit
        for trial in range(TRIALS):
            factor = unit * (limit - 1 + trial * TRIAL_STEP)
            levels = to_float(rounded(x, factor))
            along, agreement = row_sum(levels * emphasis), row_sum(levels * pull)
            scale = agreement / maximum(TINY, row_sum(levels * levels) + along * along)
            if trial == 0 or lane(scale * agreement) > lane(best_gain):
                best_factor, best_scale, best_gain = factor, scale, scale * agreement
        return rounded(x, best_factor), best_scale

    return fit


def key_placer(codes: Codes) -> Function:
    bits, pairs, masks = codes.bits, codes.size // 2, ((1 << codes.bits) - 1) * (1 + (1 << 32))

    @inline
    def place(key: Tile, keys: Words, token: int, scratch: Words) -> None:
        store(scratch, key)
        waiting = filled = 0  # the two halves' bits, 32 apart
        for pair in range(pairs):
            waiting |= (longs_at(scratch)[pair] & masks) << filled
            filled += bits
            if filled >= 16:
                keys[pair * bits // 16 * PAGE + token] = waiting & 0xFFFF | waiting >> 32 << 16
                waiting, filled = waiting >> 16 & 0xFFFF_0000_FFFF, filled - 16

    return place


def value_placer(codes: Codes) -> Function:
    bits, size, mask = codes.bits, codes.size, (1 << codes.bits) - 1
    vectors = size // LANES

    @inline
    def place(value: Tile, values: Words, token: int) -> None:
        """Neighbouring tokens share words, so only one thread may write to a page."""
        start, half = token // 2 * bits, token % 2 * 16
        fields, own = (value & mask) << start % 16, mask << start % 16
        for row in range(start // 16, (start + bits + 15) // 16):
            others = load(values + row * size, vectors) & ~((own & 0xFFFF) << half)
            store(values + row * size, others | (fields & 0xFFFF) << half)
            fields, own = fields >> 16, own >> 16

    return place


def pair_reader(codes: Codes, cols: int, stride: int) -> Function:
    bits = codes.bits

    @inline
    def read(bundle: Words, pair: int) -> Tile:
        """One of a bundle's pairs, as int16. Its rows of words are `stride` apart."""
        words = bundle + pair * bits // 16 * stride
        return short_fields(load(words, cols), load(words + stride, cols), pair * bits % 16, bits)

    return read
