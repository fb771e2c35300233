"""What back ends share in repacking weights."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import zip_longest
from typing import Any

from treadle.util import machine
from treadle.util.progress import progress_bar
from treadle.weights import StoredMatrix

_MAX_READERS, _MATRICES_AHEAD = 16, 4


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def planes(bits: int) -> list[int]:
    """The widths of the bit planes that a field is split into, low bits first: 6 is 4 and 2.

    Each divides a byte.
    """
    return [width for width in (8, 4, 2, 1) if bits & width]


def fill_slabs(
    fill: Callable[..., None], slabs: Mapping[StoredMatrix, Sequence[tuple[Any, ...]]], threads: int
) -> None:
    """Call `fill(*slab)` for each matrix's slabs, in the order of their files.

    A slab is a range of rows. Only the slabs being filled, and a few scattered tensors, are in
    memory besides the result.
    """
    matrices = sorted(slabs, key=lambda m: [(span.path, span.offset) for span in m.spans[:1]])
    pending: deque[tuple[StoredMatrix, list[Future[Any]]]] = deque()
    # More threads can wait for the disk while the others repack, unless they would take more cores.
    readers = 2 * threads if threads >= machine.usable_cores() else threads
    pool = ThreadPoolExecutor(min(readers, _MAX_READERS))

    def finish_oldest() -> None:
        matrix, futures = pending.popleft()
        for future in futures:
            future.result()
        matrix.release()
        advance(matrix.nbytes)

    try:
        with progress_bar("Loading weights", sum(m.nbytes for m in matrices)) as advance:
            for matrix, following in zip_longest(matrices, matrices[1:]):
                spans = following.spans if following else ()
                futures: list[Future[Any]] = [pool.submit(s.whole) for s in spans if s.is_scattered]
                futures += (pool.submit(fill, *slab) for slab in slabs[matrix])
                pending.append((matrix, futures))
                if len(pending) > _MATRICES_AHEAD:
                    finish_oldest()
            while pending:
                finish_oldest()
    finally:
        pool.shutdown(cancel_futures=True)
