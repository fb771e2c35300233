"""A softmax in base 2 over one span, and the folding of spans' partial results."""

from treadle.backends.cpu.kernels.language import ISA, LANES, Floats, Function, Tile, Words, inline
from treadle.backends.cpu.kernels.maths import LOWEST, TINY, exp2, magnitudes, scale_and_round
from treadle.backends.cpu.kernels.tiles import (
    as_float,
    fma,
    keep,
    lane,
    load,
    maximum,
    row_max,
    row_sum,
    spread,
    store,
    store_shorts,
    zeros,
)
from treadle.backends.cpu.layouts import SHORT_LIMIT, WEIGHT_SUM_LIMIT, Codes

KEY_COLS = ISA.tile.cols
KEYS_AT_ONCE = KEY_COLS * LANES


def softener(values: Codes) -> Function:
    size, has_signs = values.size, values.bits < 16

    @inline
    def soften(
        scores: Floats,
        value_scales: Floats,
        begin: int,
        hidden: int,
        visible: int,
        reach: int,
        weights: Words,
        part: Floats,
    ) -> Tile:
        """Turn a query's scores into int16 weights of a bounded sum, and give their scale.

        The tile has scores from `begin` to `reach`. This query sees from `hidden` to `visible`.
        """
        for key in range(begin, min(hidden, reach)):
            scores[key] = LOWEST
        tops = zeros(1, KEY_COLS) + LOWEST
        for key in range(begin, visible, KEYS_AT_ONCE):
            tops = maximum(tops, keep(load(scores + key, KEY_COLS), visible - key, LOWEST))
        top = row_max(tops)
        total = mass = heaviest = zeros(1, KEY_COLS)
        for key in range(begin, reach, KEYS_AT_ONCE):
            share = keep(exp2(load(scores + key, KEY_COLS) - top), visible - key, 0.0)
            if hidden > key:
                share = share - keep(share, hidden - key, 0.0)
            weight = keep(share * load(value_scales + key, KEY_COLS), visible - key, 0.0)
            store(scores + key, weight)
            if has_signs:
                weight = as_float(magnitudes(weight))
            total, mass, heaviest = total + share, mass + weight, maximum(heaviest, weight)
        scale = maximum(TINY, row_max(heaviest) * (1 / SHORT_LIMIT))
        scale = maximum(scale, row_sum(mass) * (1 / WEIGHT_SUM_LIMIT))
        inverse = 1.0 / scale
        for key in range(begin, reach, KEYS_AT_ONCE):
            store_shorts(weights + key // 2, scale_and_round(load(scores + key, KEY_COLS), inverse))
        part[size], part[size + 1] = lane(top), lane(row_sum(total))
        return scale

    return soften


def folder(size: int) -> Function:
    @inline
    def fold(into: Floats, part: Floats, is_first: bool) -> None:
        """Join two partial results, each weighted relative to its own top score."""
        if is_first:
            for at in range(0, size + LANES, LANES):
                store(into + at, load(part + at))
            return
        old_top, part_top = spread(into + size), spread(part + size)
        top = maximum(old_top, part_top)
        old_share, part_share = exp2(old_top - top), exp2(part_top - top)
        for at in range(0, size + LANES, LANES):
            store(into + at, fma(load(into + at), old_share, load(part + at) * part_share))
        into[size] = lane(top)

    return fold
