"""The cores and memory that this process may really use, and starting child processes."""

import ctypes
import gc
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from treadle.util import address_space

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The physical cores that affinity and control groups allow.

    Hyperthreads do not count, as two of them share one core's vector units.
    """
    import psutil

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):  # macOS has no affinity
        limits.append(len(psutil.Process().cpu_affinity()))
    quotas = *_limits("cpu.max"), *_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    limits += [math.ceil(quota / period) for quota, period in quotas if quota > 0]
    return min(limits)


def free_memory() -> int:
    """The bytes that this process may still take, under control groups and `ulimit` too."""
    import psutil

    ceilings = *_limits("memory.max"), *_limits("memory/memory.limit_in_bytes")
    used: int = psutil.Process().memory_info().rss
    free = [psutil.virtual_memory().available, *(ceiling - used for [ceiling] in ceilings)]
    return int(min(*free, address_space.free_bytes(usable_cores())))


def return_freed_memory() -> None:
    """Free what only cycles hold, and have glibc give its free pages back to the system."""
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl gives them back by itself
            ctypes.CDLL(None).malloc_trim(0)


def limit_blas(threads: int) -> AbstractContextManager[object]:
    """A context in which NumPy's matmuls take at most so many threads, and no more than before."""
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas")
    limits = {each["prefix"]: min(threads, each["num_threads"]) for each in libraries.info()}
    limited: AbstractContextManager[object] = libraries.limit(limits=limits)
    return limited


def child_environment() -> dict[str, str]:
    """The variables for a Python process that is to import the same packages as this one."""
    home = str(Path(__file__).parents[2])
    paths = sys.path if sys.flags.safe_path else sys.path[1:]  # all but the script's folder
    # Moved to the front, site-packages could hide a standard module behind an old backport.
    paths = paths if home in paths else [home, *paths]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def start_module(name: str, variables: Mapping[str, str], output: int) -> "subprocess.Popen[bytes]":
    """Start a module as a Python process that reads a pipe, and is spared Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", name],
        stdin=subprocess.PIPE,
        stdout=output,
        env=variables,
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # the same for Windows
    )


def _limits(*files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group around this process that sets them."""
    groups = {Path()}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            groups |= {group, *group.parents}
    for group in groups:
        paths = [CGROUPS / Path(file).parent / group / Path(file).name for file in files]
        with suppress(OSError, ValueError):  # absent, or "max"
            yield [int(number) for path in paths for number in path.read_text().split()]
