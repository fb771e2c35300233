"""Rounding weights to treadle's own format."""

from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Tile,
    Words,
    floats_at,
    inline,
)
from treadle.backends.cpu.kernels.maths import TINY, scale_and_round
from treadle.backends.cpu.kernels.tiles import (
    butterflies_within,
    fma,
    if_less,
    lane,
    load,
    maximum,
    minimum,
    row_max,
    row_sum,
    spread,
    sqrt,
    store,
    store_bytes,
    to_float,
    zeros,
)

_ROWS = 4  # inputs that take the earlier errors together
_WORST = 1e38


def _nearest(cols: int, table: tuple[int, ...], zero: int, as_code: bool = False) -> Function:
    """Rounds to a level of the table, or else to a whole number from `-zero` to `zero - 1`."""
    count, shift = len(table), zero if as_code else 0
    results = tuple(range(count)) if as_code else table

    @inline
    def nearest_whole(steps: Tile) -> Tile:
        return to_float(scale_and_round(minimum(maximum(steps, -zero), zero - 1), 1.0) + shift)

    @inline
    def nearest_listed(steps: Tile) -> Tile:
        level = zeros(1, cols) + results[0]
        for index in range(1, count):
            level = if_less(steps, (table[index - 1] + table[index]) / 2, level, results[index])
        return level

    return nearest_listed if table else nearest_whole


@inline
def _reciprocal(scale: Tile) -> Tile:
    return 1.0 / if_less(scale * scale, TINY, 1.0, scale)


def plainly(group: int, table: tuple[int, ...], zero: int) -> Function:
    """The one item rotates all groups, and rounds each under the best of a few scales."""
    cols, rotate, has_table = group // LANES, butterflies_within(group), bool(table)
    nearest, code_of = _nearest(cols, table, zero), _nearest(cols, table, zero, as_code=True)

    def kernel(
        item: int,
        scratch: Words,
        weights: Floats,
        groups: int,
        flips: Floats,
        width: int,
        factors: Floats,
        trial_count: int,
        codes: Words,
        scales: Floats,
    ) -> None:
        for index in range(groups):
            at = index * group
            x = rotate(load(weights + at, cols) * load(flips + at % width, cols)) * group**-0.5
            if has_table:
                size = sqrt(row_sum(x * x) / group)
            else:
                high, low = row_max(x), row_max(x * -1.0)
                size = if_less(low, high, high, low * -1.0)
            most, best, fitted = size * 0.0 - 1.0, size, size
            for trial in range(trial_count):
                factor = _reciprocal(size * factors[trial])
                levels = nearest(x * factor)
                overlap = row_sum(x * levels)
                scale = overlap / maximum(row_sum(levels * levels), 1.0)
                explained = scale * overlap
                best = if_less(most, explained, factor, best)
                fitted = if_less(most, explained, scale, fitted)
                most = maximum(explained, most)
            store_bytes(codes + at // 4, scale_and_round(code_of(x * best), 1.0))
            scales[index] = lane(fitted)

    return kernel


def best_trial(cols: int, table: tuple[int, ...], zero: int) -> Function:
    """LDLQ for one group of inputs under each trial scale, with an output in each lane."""
    width, nearest = cols * LANES, _nearest(cols, table, zero)

    @inline
    def attempt(
        wanted: Floats, stride: int, scale: Tile, group: int, feedback: Floats, memory: Floats
    ) -> Tile:
        """Leaves the levels at the start of the memory, and gives the loss."""
        levels, errors, owed = memory, memory + group * width, memory + 2 * group * width
        factor, loss = _reciprocal(scale), zeros(1, cols)
        for first in range(group - _ROWS, -1, -_ROWS):
            sums = zeros(_ROWS, cols)
            for done in range(first + _ROWS, group):
                shares = spread(feedback + done * group + first, _ROWS, 1)
                sums = fma(shares, load(errors + done * width, cols), sums)
            store(owed, sums, width)
            for at in range(first + _ROWS - 1, first - 1, -1):
                steps = load(wanted + at * stride, cols) * factor
                target = steps + load(owed + (at - first) * width, cols)
                for done in range(at + 1, first + _ROWS):
                    share = feedback[done * group + at]
                    target = fma(load(errors + done * width, cols), share, target)
                level = nearest(target)
                store(levels + at * width, level)
                store(errors + at * width, steps - level)
                miss = (target - level) * feedback[at * group + at]
                loss = fma(miss, miss, loss)
        return loss * scale * scale

    def kernel(
        item: int,
        scratch: Words,
        wanted: Floats,
        trials: Floats,
        trial_count: int,
        stride: int,
        group: int,
        feedback: Floats,
        levels: Floats,
        scales: Floats,
    ) -> None:
        """`feedback` has the weight of each input's error on its diagonal, in place of ones."""
        own, memory = item * width, floats_at(scratch)
        least, best = zeros(1, cols) + _WORST, zeros(1, cols)
        for trial in range(trial_count + 1):  # the last repeats the best
            scale = load(trials + trial * stride + own, cols) if trial < trial_count else best
            loss = attempt(wanted + own, stride, scale, group, feedback, memory)
            least, best = minimum(loss, least), if_less(loss, least, scale, best)
        store(scales + own, best)
        for at in range(group):
            store(levels + at * stride + own, load(memory + at * width, cols))

    return kernel
