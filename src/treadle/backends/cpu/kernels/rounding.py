"""Rounding a group of inputs under many scales, with an output in each lane.

It is `quantize.hessians.round_with_feedback` for blocks of one input.
"""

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
    fma,
    if_less,
    load,
    maximum,
    minimum,
    spread,
    store,
    to_float,
    zeros,
)

_ROWS = 4  # inputs that take the earlier errors together
_WORST = 1e38


def best_trial(cols: int, table: tuple[int, ...], zero: int) -> Function:
    """Without a table of levels, they are the whole numbers from `-zero` up to below `zero`."""
    width, count = cols * LANES, len(table)

    @inline
    def nearest_whole(steps: Tile) -> Tile:
        return to_float(scale_and_round(minimum(maximum(steps, -zero), zero - 1), 1.0))

    @inline
    def nearest_listed(steps: Tile) -> Tile:
        level = zeros(1, cols) + table[0]
        for index in range(1, count):
            level = if_less(steps, (table[index - 1] + table[index]) / 2, level, table[index])
        return level

    nearest = nearest_listed if table else nearest_whole

    @inline
    def attempt(
        wanted: Floats, stride: int, scale: Tile, group: int, feedback: Floats, memory: Floats
    ) -> Tile:
        """Leaves the levels at the start of the memory, and gives the loss."""
        levels, errors, owed = memory, memory + group * width, memory + 2 * group * width
        factor, loss = 1.0 / if_less(scale * scale, TINY, 1.0, scale), zeros(1, cols)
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
