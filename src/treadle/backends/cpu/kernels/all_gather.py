"""An all-gather among the processes of one machine, through memory that they share.

Rows alternate between two buffers, in rounds of as many as fit. A rank writes to a buffer only when
all have come to the round in between, and so have read what it held.
"""

from treadle.backends.cpu.kernels.atomics import load_acquire, store_release
from treadle.backends.cpu.kernels.language import (
    LANES,
    Floats,
    Function,
    Longs,
    Words,
    given,
    inline,
)
from treadle.backends.cpu.kernels.tiles import load, store
from treadle.backends.cpu.kernels.work_stealing import relax
from treadle.backends.cpu.layouts import LINE


@inline
def _copy(source: Floats, target: Floats, count: int) -> None:
    """Copy these floats and not one more: another rank writes those."""
    for at in range(0, count - LANES + 1, LANES):
        store(target + at, load(source + at))
    for at in range(count - count % LANES, count):
        target[at] = source[at]


def all_gather() -> Function:
    def kernel(
        item: int,
        scratch: Words,
        rows: Longs,
        places: Longs,
        piece: Floats,
        piece_stride: int,
        out: Floats,
        out_stride: int,
        start: int,
        stop: int,
        width: int,
        counters: Longs,
        rank: int,
        ranks: int,
        buffers: Floats,
        buffer_words: int,
        yielder: int,
    ) -> None:
        """`counters` has a cache line for each rank's count of rounds, and then one that aborts."""
        at_once, aborted = buffer_words // width, counters + ranks * LINE
        for first in range(0, rows[0], at_once):
            count, number = min(at_once, rows[0] - first), counters[rank * LINE] + 1
            buffer = buffers + number % 2 * buffer_words
            for index in range(count):
                row = places[first + index] if given(places) else first + index
                _copy(piece + row * piece_stride, buffer + index * width + start, stop - start)
            store_release(counters + rank * LINE, number)
            waited = 0
            for other in range(ranks):
                while load_acquire(counters + other * LINE) < number and not load_acquire(aborted):
                    waited = relax(waited, yielder)
            for index in range(count if given(out) else 0):
                row = places[first + index] if given(places) else first + index
                _copy(buffer + index * width, out + row * out_stride, width)

    return kernel
