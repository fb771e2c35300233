"""An exchange between the processes of one machine, through memory that they share.

Rows pass through two slots in turn, as many at a time as fit. A rank writes to a slot only when all
have come to the round in between, and so have read what it held.
"""

from treadle.backends.cpu.kernels.atomics import observe, publish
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
    """Not a number more: another rank writes those."""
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
        board: Longs,
        rank: int,
        ranks: int,
        slots: Floats,
        slot_words: int,
        yielder: int,
    ) -> None:
        """The board has a line for each rank's count of rounds, and then one that aborts."""
        at_once = slot_words // width
        for first in range(0, rows[0], at_once):
            count, turn = min(at_once, rows[0] - first), board[rank * LINE] + 1
            slot = slots + turn % 2 * slot_words
            for index in range(count):
                row = places[first + index] if given(places) else first + index
                _copy(piece + row * piece_stride, slot + index * width + start, stop - start)
            publish(board + rank * LINE, turn)
            waited = 0
            for other in range(ranks):
                while observe(board + other * LINE) < turn and not observe(board + ranks * LINE):
                    waited = relax(waited, yielder)
            for index in range(count if given(out) else 0):
                row = places[first + index] if given(places) else first + index
                _copy(slot + index * width, out + row * out_stride, width)

    return kernel
