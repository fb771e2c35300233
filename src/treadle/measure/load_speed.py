"""Timing the two ways to read a model's files."""

import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

from treadle.errors import TreadleError
from treadle.load.plan import LoadPlan
from treadle.runtime import load_backend
from treadle.weights.spans import Bytes, Span

_PIECE = 4 << 20


@dataclass(frozen=True)
class ReadRate:
    """In GB/s. Cold is after dropping the file from this system's page cache."""

    shard: str
    plain_cold: float
    plain_warm: float
    direct_cold: float
    direct_warm: float


def read_rates(spans: list[Span], threads: int) -> Iterator[ReadRate]:
    """Both ways must also give the same bytes for every tensor."""
    if not hasattr(os, "posix_fadvise"):
        raise TreadleError("this system cannot drop a file from its cache; time loading on Linux")
    shards: dict[Path, dict[int, Span]] = defaultdict(dict)
    for span in spans:
        shards[span.path][span.offset] = span
    for path, by_offset in sorted(shards.items()):
        plain, direct = (
            [replace(by_offset[at], is_direct=is_direct) for at in sorted(by_offset)]
            for is_direct in (False, True)
        )
        rates = []
        for each in (plain, direct):
            _drop_from_cache(path)
            rates += [_rate(each, threads), _rate(each, threads)]
        sums = (
            _read_all(each, threads, lambda data: zlib.crc32(data.data)) for each in (plain, direct)
        )
        for (name, ours), (_, theirs) in zip(*sums, strict=True):
            if ours != theirs:
                raise TreadleError(f"direct I/O gives other bytes for {name}; do not use -fst here")
        yield ReadRate(path.name, *rates)


def load_rates(plan: LoadPlan) -> dict[str, float]:
    """Of whole loads, repacking included."""
    spans, rates = plan.checkpoint.weights.spans, {}
    load_backend(plan).close()  # any kernels get compiled
    for name in ("cold", "warm"):
        for path in {span.path for span in spans} if name == "cold" else ():
            _drop_from_cache(path)
        started = perf_counter()
        backend = load_backend(plan)
        seconds = perf_counter() - started
        backend.close()
        del backend
        rates[f"{name}_load_gb_per_second"] = sum(span.size for span in spans) / seconds / 1e9
    return rates


def _drop_from_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _rate(spans: list[Span], threads: int) -> float:
    started = perf_counter()
    size = sum(length for _, length in _read_all(spans, threads, len))
    return float(size / (perf_counter() - started) / 1e9)


def _read_all(
    spans: list[Span], threads: int, summary: Callable[[Bytes], int]
) -> list[tuple[str, int]]:
    def read(piece: Any) -> tuple[str, int]:
        span, start = piece
        return span.name, summary(span.read(start, min(start + _PIECE, span.size)))

    with ThreadPoolExecutor(2 * threads) as pool:
        return list(pool.map(read, [(s, at) for s in spans for at in range(0, s.size, _PIECE)]))
