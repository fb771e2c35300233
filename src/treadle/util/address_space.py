"""Linux's limits on memory that is reserved, whether or not it is ever written.

They are `ulimit -v`, `ulimit -d` and strict overcommit. The whole KV cache counts against them.
"""

import ctypes
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")

_LIBRARY_BYTES = 100_000_000  # for those that are imported after the plan is made
_USUAL_STACK_BYTES = 8 << 20
_ARENAS, _ARENA_BYTES = 2, 64 << 20
_M_ARENA_MAX = -8  # glibc's name for that setting of malloc


def free_bytes(threads: int) -> float:
    """The bytes that a model with so many threads may reserve; infinity if there is no limit."""
    if sys.platform != "linux":
        return math.inf
    import resource

    import psutil

    def limit(kind: int, if_unlimited: float = math.inf) -> float:
        soft, _ = resource.getrlimit(kind)
        return if_unlimited if soft == resource.RLIM_INFINITY else soft

    used = psutil.Process().memory_info()
    mappable = limit(resource.RLIMIT_AS) - used.vms - _ARENAS * _ARENA_BYTES
    writable = min(limit(resource.RLIMIT_DATA) - used.data, _uncommitted_bytes())
    stacks = (threads + _other_threads()) * limit(resource.RLIMIT_STACK, _USUAL_STACK_BYTES)
    return max(0, min(mappable, writable) - stacks - _LIBRARY_BYTES)


def limit_arenas() -> None:
    """Under `ulimit -v`, stop glibc from reserving an arena for each thread that allocates."""
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            cap_arenas(_ARENAS)


def cap_arenas(count: int) -> None:
    """Have the threads that start from now on share so many of glibc's heaps."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has neither arenas nor this function
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, count)


def _other_threads() -> int:
    """The stacks besides the kernels': the server's, the tokenizer's smaller ones, and a few."""
    cpus = os.cpu_count() or 1
    return min(32, cpus + 4) + cpus // 4 + 8


def _uncommitted_bytes() -> float:
    """What the whole system may still reserve under strict overcommit, or else infinity."""
    with suppress(OSError):
        if (PROC / "sys/vm/overcommit_memory").read_text().strip() == "2":
            lines = (PROC / "meminfo").read_text().splitlines()
            kilobytes = {name: int(number) for name, number, *_ in map(str.split, lines)}
            return 1024 * (kilobytes["CommitLimit:"] - kilobytes["Committed_AS:"])
    return math.inf
