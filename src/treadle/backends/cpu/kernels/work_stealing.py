"""Walking a program's table with a team of threads.

Each thread has its own contiguous share of a step's items, so it streams through memory and
claims work without contention. When it runs out, it takes from the others' shares. A step ends
when its items are done, not when all threads have arrived.
"""

from treadle.backends.cpu.kernels.atomics import call, exchange, increase, observe, pause, publish
from treadle.backends.cpu.kernels.language import Function, Longs, Words, inline, longs_at, words_at
from treadle.backends.cpu.kernels.tiles import prefetch
from treadle.backends.cpu.layouts import BOARD, LINE, STEP

SPINS = 1000  # some tens of microseconds; after that, a waiting thread offers its core
PATIENCE = SPINS + 5000  # a few milliseconds; after that, an idle follower goes to sleep
HEAD_START = 1 << 16  # words of each stream; both fit in a second-level cache


@inline
def relax(waited: int, yielder: int) -> int:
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
def _share(items: int, thread: int, threads: int) -> tuple[int, int]:
    return -(-items * thread // threads), -(-items * (thread + 1) // threads)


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
def _wait(
    done: Longs, target: int, streams: Longs, fetched: int, thread: int, threads: int, yielder: int
) -> int:
    """Meanwhile, fetch more of this thread's share of the next weights. Gives how much in all."""
    memory, items, item_words = words_at(streams[0]), streams[1], streams[2]
    low, high = _share(items, thread, threads)
    waited = 0
    while observe(done) < target:
        if fetched < min((high - low) * item_words, HEAD_START):
            for line in range(0, 64, 16):
                prefetch(memory + low * item_words + fetched + line)
                prefetch(memory + (items + low) * item_words + fetched + line)
            fetched += 64
        else:
            waited = relax(waited, yielder)
    return fetched


@inline
def _walk(
    thread: int, scratch: Words, table: Longs, board: Longs, threads: int, yielder: int, end: int
) -> None:
    done, base = board + BOARD.done, observe(board + BOARD.begin)
    upcoming = fetched = 0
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
            low, high = _share(items, owner, threads)
            finished = _work_off(
                step, board + BOARD.claims + owner * LINE, base, low, high, scratch
            )
            if finished:
                increase(done, finished)
            if observe(done) >= base + items:
                break
        base += items
        if step[STEP.upcoming] != upcoming:
            upcoming, fetched = step[STEP.upcoming], 0
        fetched = _wait(done, base, step + STEP.upcoming, fetched, thread, threads, yielder)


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
            waited = relax(waited, yielder)

    return kernel
