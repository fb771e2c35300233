"""What back ends share in repacking weights."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from treadle.progress import progress_bar

_MAX_READERS = 8


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def planes(bits: int) -> list[int]:
    """Fields are split into planes whose widths divide a byte, low bits first: 6 is 4 and 2."""
    return [width for width in (8, 4, 2, 1) if bits & width]


def fill_slabs(fill: Callable[..., None], slabs: Sequence[tuple[Any, ...]], threads: int) -> None:
    """Call `fill(*slab)` for each. Only the slabs being filled are in memory unpacked."""
    with (
        progress_bar("Loading weights", len(slabs)) as advance,
        ThreadPoolExecutor(min(threads, _MAX_READERS)) as pool,
    ):
        for _ in pool.map(lambda slab: fill(*slab), slabs):
            advance(1)
