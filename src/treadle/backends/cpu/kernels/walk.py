"""Walking a program's table with a team of threads.

Each thread has its own contiguous share of a step's items, so it streams through memory and
claims work without contention. When it runs out, it takes from the others' shares. A step ends
when its items are done, not when all threads have arrived.
"""

from treadle.backends.cpu.kernels.atomics import call, exchange, increase, observe, pause, publish
from treadle.backends.cpu.kernels.language import Function, Longs, Words, inline, longs_at
from treadle.backends.cpu.layouts import BOARD, LINE, STEP

SPINS = 1000  # some tens of microseconds; after that, a waiting thread offers its core
PATIENCE = SPINS + 5000  # a few milliseconds; after that, an idle follower goes to sleep


@inline
def _relax(waited: int, yielder: int) -> int:
    if waited < SPINS:
        pause()
    else:
        call(yielder)
    return waited + 1


@inline
def _items(step: Longs) -> int:
    count: int = observe(longs_at(step[STEP.count_address])) * step[STEP.items]
    return count


@inline
def _work_off(step: Longs, claim: Longs, base: int, low: int, high: int, scratch: Words) -> int:
    """Do what is left of the items from `low` to `high`, and say how many that was."""
    finished = 0
    while True:
        seen = observe(claim)
        item = max(seen - base, low)
        if item >= high:
            return finished
        # A claim stalls the stream of loads, so claims are large at first and small at the end.
        count = (high - item + 2) // 3
        if exchange(claim, seen, base + item + count):
            for claimed in range(item, item + count):
                call(step[STEP.kernel], step + STEP.arguments, claimed, scratch)
            finished += count


@inline
def _walk(
    thread: int, scratch: Words, table: Longs, board: Longs, threads: int, yielder: int, end: int
) -> None:
    done, base = board + BOARD.done, observe(board + BOARD.begin)
    for index in range(observe(board + BOARD.first), observe(board + BOARD.last)):
        step = table + index * STEP.length
        items = _items(step)
        if items == 0:
            continue
        # The leader rewrites the board and counts only after a run, so until then they held.
        if observe(done) >= end:
            return
        if items == 1 and thread == 0:
            call(step[STEP.kernel], step + STEP.arguments, 0, scratch)
            publish(done, base + 1)
        for turn in range(threads if items > 1 else 0):
            owner = (thread + turn) % threads
            low, high = -(-items * owner // threads), -(-items * (owner + 1) // threads)
            finished = _work_off(
                step, board + BOARD.claims + owner * LINE, base, low, high, scratch
            )
            if finished:
                increase(done, finished)
            if observe(done) >= base + items:
                break
        base += items
        waited = 0
        while observe(done) < base:
            waited = _relax(waited, yielder)


def lead() -> Function:
    def kernel(
        thread: int, scratch: Words, table: Longs, board: Longs, threads: int, yielder: int
    ) -> None:
        begin = end = board[BOARD.end]
        for index in range(board[BOARD.first], board[BOARD.last]):
            end += _items(table + index * STEP.length)
        board[BOARD.begin] = begin
        publish(board + BOARD.end, end)
        _walk(thread, scratch, table, board, threads, yielder, end)

    return kernel


def follow() -> Function:
    def kernel(
        thread: int, scratch: Words, table: Longs, board: Longs, threads: int, yielder: int
    ) -> None:
        waited = 0
        while waited < PATIENCE and not observe(board + BOARD.closed):
            end = observe(board + BOARD.end)
            if observe(board + BOARD.done) < end:
                _walk(thread, scratch, table, board, threads, yielder, end)
                waited = 0
            waited = _relax(waited, yielder)

    return kernel
