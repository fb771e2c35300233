"""Running the step table on a thread pool, by work stealing.

Each thread has its own contiguous share of a step's items, so it streams through memory and
claims work without contention. When it runs out, it takes from the others' shares. A step ends
when its items are done, not when all threads have arrived.
"""

from treadle.backends.cpu.kernels.atomics import (
    atomic_add,
    call,
    compare_exchange,
    load_acquire,
    pause,
    store_release,
)
from treadle.backends.cpu.kernels.language import Function, Longs, Words, inline, longs_at, words_at
from treadle.backends.cpu.kernels.tiles import prefetch
from treadle.backends.cpu.layouts import CONTROL, LINE, STEP

SPINS = 1000  # some tens of microseconds; after that, a waiting thread offers its core
IDLE_SPINS = SPINS + 5000  # a few milliseconds; after that, an idle follower goes to sleep
HEAD_START = 1 << 16  # words of each stream; both fit in a second-level cache


@inline
def relax(waited: int, yielder: int) -> int:
    """One round of a spin wait. Gives the new count of rounds."""
    if waited < SPINS:
        pause()
    else:
        call(yielder)
    return waited + 1


@inline
def _items(step: Longs) -> int:
    count: int = load_acquire(longs_at(step[STEP.count_address])) * step[STEP.items]
    return count


@inline
def _share(items: int, thread: int, threads: int) -> tuple[int, int]:
    return -(-items * thread // threads), -(-items * (thread + 1) // threads)


@inline
def _work_off(step: Longs, claim: Longs, base: int, low: int, high: int, scratch: Words) -> int:
    """Do what is left of the items from `low` to `high`, and say how many that was."""
    finished = 0
    while True:
        seen = load_acquire(claim)
        item = max(seen - base, low)
        if item >= high:
            return finished
        # A claim stalls the stream of loads, so claims are large at first and small at the end.
        count = (high - item + 2) // 3
        if compare_exchange(claim, seen, base + item + count):
            for claimed in range(item, item + count):
                call(step[STEP.kernel], step + STEP.arguments, claimed, scratch)
            finished += count


@inline
def _wait(
    done: Longs, target: int, streams: Longs, fetched: int, thread: int, threads: int, yielder: int
) -> int:
    """Wait for a step to end, prefetching the next weights. Gives how much is fetched in all."""
    memory, items, item_words = words_at(streams[0]), streams[1], streams[2]
    low, high = _share(items, thread, threads)
    waited = 0
    while load_acquire(done) < target:
        if fetched < min((high - low) * item_words, HEAD_START):
            for line in range(0, 64, 16):
                prefetch(memory + low * item_words + fetched + line)
                prefetch(memory + (items + low) * item_words + fetched + line)
            fetched += 64
        else:
            waited = relax(waited, yielder)
    return fetched


@inline
def _run_steps(
    thread: int, scratch: Words, table: Longs, control: Longs, threads: int, yielder: int, end: int
) -> None:
    done, base = control + CONTROL.done, load_acquire(control + CONTROL.begin)
    upcoming = fetched = 0
    for index in range(load_acquire(control + CONTROL.first), load_acquire(control + CONTROL.last)):
        step = table + index * STEP.length
        items = _items(step)
        if items == 0:
            continue
        # The leader rewrites its cells and the counts only after a run, so until then they held.
        if load_acquire(done) >= end:
            return
        if items == 1 and thread == 0:
            call(step[STEP.kernel], step + STEP.arguments, 0, scratch)
            store_release(done, base + 1)
        for offset in range(threads if items > 1 else 0):
            owner = (thread + offset) % threads
            low, high = _share(items, owner, threads)
            claim = control + CONTROL.claims + owner * LINE
            finished = _work_off(step, claim, base, low, high, scratch)
            if finished:
                atomic_add(done, finished)
            if load_acquire(done) >= base + items:
                break
        base += items
        if step[STEP.upcoming] != upcoming:
            upcoming, fetched = step[STEP.upcoming], 0
        fetched = _wait(done, base, step + STEP.upcoming, fetched, thread, threads, yielder)


def lead() -> Function:
    """The calling thread's kernel: it opens a run of steps to the others, and works on it."""

    def kernel(
        thread: int, scratch: Words, table: Longs, control: Longs, threads: int, yielder: int
    ) -> None:
        begin = end = control[CONTROL.end]
        for index in range(control[CONTROL.first], control[CONTROL.last]):
            end += _items(table + index * STEP.length)
        control[CONTROL.begin] = begin
        store_release(control + CONTROL.end, end)
        _run_steps(thread, scratch, table, control, threads, yielder, end)

    return kernel


def follow() -> Function:
    """Each other thread's kernel: it joins any run, and returns once it has been idle a while."""

    def kernel(
        thread: int, scratch: Words, table: Longs, control: Longs, threads: int, yielder: int
    ) -> None:
        waited = 0
        while waited < IDLE_SPINS and not load_acquire(control + CONTROL.closed):
            end = load_acquire(control + CONTROL.end)
            if load_acquire(control + CONTROL.done) < end:
                _run_steps(thread, scratch, table, control, threads, yielder, end)
                waited = 0
            waited = relax(waited, yielder)

    return kernel
