"""Arrays for kernels: aligned, zeroed, and taking memory only where they are written."""

import mmap
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from treadle.backends.packing import round_up
from treadle.errors import TreadleError

HUGE_PAGE = 2 << 20
_PRIVATE: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike, huge: bool = False) -> NDArray[Any]:
    """A new array. Under `huge`, it asks for huge pages: faster, but committed 2 MB at a time."""
    size = (shape if isinstance(shape, int) else prod(shape)) * np.dtype(dtype).itemsize
    alignment = HUGE_PAGE if huge else mmap.PAGESIZE
    try:
        memory = mmap.mmap(-1, round_up(size, alignment) + alignment, **_PRIVATE)
    except (OSError, OverflowError) as error:
        raise TreadleError(
            f"cannot reserve {size / 1e9:.1f} GB of memory; free some, or lower the cache size "
            "or the chunk size"
        ) from error
    if huge:
        with suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = np.frombuffer(memory, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size].view(dtype).reshape(shape)
