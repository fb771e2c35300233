"""The sampler's passes over a long row. `backends/probabilities.py` defines them.

Each kernel writes its result in the place of scratch memory.
"""

import math

from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Tile,
    Words,
    floats_at,
    inline,
)
from treadle.backends.cpu.kernels.maths import LOG2_E, exp2
from treadle.backends.cpu.kernels.tiles import (
    as_bits,
    fma,
    if_less,
    lane,
    load,
    load_some,
    row_max,
    row_sum,
    store,
    store_chosen,
    store_some,
    to_float,
    zeros,
)
from treadle.backends.probabilities import HASH_FIRST, HASH_SECOND, HASH_STRIDE

_COLS = 4
_AT_ONCE = _COLS * LANES
_BUCKET = 1024  # tokens, over which a sum in float32 loses little
_STRIDE = 127  # between the tokens of a survey
_CAUTION = 0.8  # of the unwanted mass, which a guess from the survey means to drop
_NEARLY_ONE = 0.999  # leaves a margin for rounding
_SOME_MASS = 1e-38  # is always wanted, so that a token is kept


@inline
def _read(numbers: Floats, at: int, count: int) -> Tile:
    """The next numbers, with zeros past the end."""
    if at + _AT_ONCE <= count:
        return load(numbers + at, _COLS)
    return load_some(numbers + at, _COLS, count - at)


@inline
def _first_places(scratch: Words) -> Tile:
    """The whole numbers from 0 on."""
    for place in range(_AT_ONCE):
        scratch[place] = place
    return load(scratch, _COLS)


def relative_probs() -> Function:
    def kernel(
        item: int, probs: Words, logits: Floats, count: int, top: float, inverse_temperature: float
    ) -> None:
        for at in range(0, count, _AT_ONCE):
            # Squaring takes `exp2` down to the least normal float, which a late temperature lifts.
            half = (_read(logits, at, count) - top) * (inverse_temperature * LOG2_E / 2)
            root = if_less(half, -63.0, 0.0, exp2(half))
            if at + _AT_ONCE <= count:
                store(probs + at, root * root)
            else:
                store_some(probs + at, root * root, count - at)

    return kernel


def mean_depth() -> Function:
    def kernel(
        item: int, result: Words, logits: Floats, probs: Floats, count: int, top: float
    ) -> None:
        whole = moment = 0.0
        for bucket in range(0, count, _BUCKET):
            wholes = moments = zeros(1, _COLS)
            for at in range(bucket, min(bucket + _BUCKET, count), _AT_ONCE):
                prob = _read(probs, at, count)
                depth = if_less(0.0, prob, top - _read(logits, at, count), 0.0)
                wholes, moments = wholes + prob, fma(depth, prob, moments)
            whole, moment = whole + lane(row_sum(wholes)), moment + lane(row_sum(moments))
        floats_at(result)[0] = moment / whole

    return kernel


def contenders() -> Function:
    """Where a few runs of four vectors start, one of which has the race's winner.

    A time lies between its uniform u and u / (1 - u), so no logarithm is needed to rule most out.
    """

    def kernel(
        item: int,
        listed_count: Words,
        probs: Floats,
        count: int,
        ids: Floats,
        has_ids: int,
        key: int,
        starts: Words,
    ) -> None:
        first_places, listed, reached = _first_places(starts), 0, 0.0
        for at in range(0, count, _AT_ONCE):
            own = as_bits(_read(ids, at, count)) if has_ids else first_places + at
            bits = own * HASH_STRIDE + key
            bits = (bits ^ bits >> 16) * HASH_FIRST
            bits = (bits ^ bits >> 13) * HASH_SECOND
            uniform = to_float((bits ^ bits >> 16) >> 1 | 1) * 2.0**-31
            prob = _read(probs, at, count)
            if lane(row_max(prob - uniform * reached)) > 0:
                starts[listed] = at
                listed += 1
                reached = max(reached, lane(row_max(prob * (_NEARLY_ONE - uniform) / uniform)))
        listed_count[0] = listed

    return kernel


def nearest() -> Function:
    """Top-p and typical. It writes up to four vectors past the `count` of each array it fills."""

    def kernel(
        item: int,
        kept_count: Words,
        probs: Floats,
        count: int,
        centre: float,
        share: float,
        kept_places: Words,
        kept_probs: Floats,
        spare: Floats,
    ) -> None:
        whole = _sum_between(probs, count, 0.0, math.inf)
        wanted = max(share * whole, _SOME_MASS)
        low, high = _generous_edges(probs, count, centre, whole - wanted, spare)
        left = _gather(probs, count, low, high, kept_places, kept_probs)
        if _sum_between(kept_probs, left, 0.0, math.inf) < wanted:  # the survey misled
            left = _gather(probs, count, 0.0, math.inf, kept_places, kept_probs)
        low, high = _edges(kept_probs, left, centre, wanted, spare)
        kept = 0
        for at in range(0, left, _AT_ONCE):
            chosen = _between(_read(kept_probs, at, left), low, high)
            store_chosen(kept_places + kept, load(kept_places + at, _COLS), chosen)
            kept += store_chosen(kept_probs + kept, chosen, chosen)
        kept_count[0] = kept

    return kernel


@inline
def _gather(
    probs: Floats, count: int, low: float, high: float, places: Words, gathered: Floats
) -> int:
    """List the probabilities between the edges, with their places, and count them."""
    first_places, listed = _first_places(places), 0
    for at in range(0, count, _AT_ONCE):
        chosen = _between(_read(probs, at, count), low, high)
        store_chosen(places + listed, first_places + at, chosen)
        listed += store_chosen(gathered + listed, chosen, chosen)
    return listed


@inline
def _generous_edges(
    probs: Floats, count: int, centre: float, unwanted: float, spare: Floats
) -> tuple[float, float]:
    """A guess at edges that drop most of the unwanted mass, but not all of it.

    A survey of every _STRIDE-th token misses the few likely ones, but tells well what the many
    unlikely ones add up to.
    """
    size, whole, allowance = count // _STRIDE, 0.0, _CAUTION * unwanted / _STRIDE
    for index in range(size):
        prob = probs[index * _STRIDE]
        spare[index] = prob if prob < allowance else 0.0
        whole += spare[index]
    wanted = max(whole - allowance, _SOME_MASS)
    return _edges(spare, size, centre, wanted, spare)


@inline
def _edges(
    probs: Floats, count: int, centre: float, wanted: float, undecided: Floats
) -> tuple[float, float]:
    """The least and greatest probability to keep, by quickselect. Each round settles its pivot."""
    edges, source, left, missing = (0.0, math.inf), probs, count, wanted
    while left:
        a, b, c = source[left // 4], source[left // 2], source[left * 3 // 4]
        pivot = max(min(a, b), min(max(a, b), c))
        mirrored = centre * centre / pivot
        low, high = min(pivot, mirrored), max(pivot, mirrored)
        inside, kept = _sum_between(source, left, low, high), 0
        is_enough = inside >= missing
        if is_enough:
            edges = low, high
        else:
            missing -= inside
        for at in range(0, left, _AT_ONCE):
            prob = _read(source, at, left)
            if is_enough:
                chosen = if_less(low, prob, if_less(prob, high, prob, 0.0), 0.0)
            else:
                chosen = prob - _between(prob, low, high)
            kept += store_chosen(undecided + kept, prob, chosen)
        source, left = undecided, kept
    return edges


@inline
def _sum_between(probs: Floats, count: int, low: float, high: float) -> float:
    total = 0.0
    for bucket in range(0, count, _BUCKET):
        sums = zeros(1, _COLS)
        for at in range(bucket, min(bucket + _BUCKET, count), _AT_ONCE):
            sums = sums + _between(_read(probs, at, count), low, high)
        total += lane(row_sum(sums))
    return total


@inline
def _between(probs: Tile, low: float, high: float) -> Tile:
    """The probabilities, with zero for any that is past either edge."""
    return if_less(probs, low, 0.0, if_less(high, probs, 0.0, probs))
