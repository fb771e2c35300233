"""Timing loads: plain and direct reads of a model's files, and whole loads."""

import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter

from treadle.errors import TreadleError
from treadle.load.plan import LoadPlan
from treadle.runtime import load_backend
from treadle.weights.spans import Bytes, Span

_PIECE = 4 << 20


@dataclass(frozen=True)
class ReadRate:
    """One file's read speeds in GB/s. Cold is after dropping it from the system's file cache."""

    shard: str
    plain_cold: float
    plain_warm: float
    direct_cold: float
    direct_warm: float


def read_rates(spans: list[Span], threads: int) -> Iterator[ReadRate]:
    """Time plain and direct reads of each file, and check that both give the same bytes."""
    if not hasattr(os, "posix_fadvise"):
        raise TreadleError("this system cannot drop a file from its cache; time loading on Linux")
    shards: dict[Path, dict[int, Span]] = defaultdict(dict)
    for span in spans:
        shards[span.path][span.offset] = span
    for path, by_offset in sorted(shards.items()):
        rates: dict[str, float] = {}
        checksums = {}
        for mode in "plain", "direct":
            own = [replace(by_offset[at], is_direct=mode == "direct") for at in sorted(by_offset)]
            _drop_from_cache(path)
            rates |= {f"{mode}_cold": _rate(own, threads), f"{mode}_warm": _rate(own, threads)}
            checksums[mode] = _read_all(own, threads, lambda data: zlib.crc32(data.data))
        for (name, plain), (_, direct) in zip(*checksums.values(), strict=True):
            if plain != direct:
                raise TreadleError(f"direct I/O gives other bytes for {name}; do not use -fst here")
        yield ReadRate(path.name, **rates)


def load_rates(plan: LoadPlan) -> dict[str, float]:
    """The GB/s of a cold load and a warm one, repacking included."""
    spans, rates = plan.checkpoint.weights.spans, {}
    load_backend(plan).close()  # any kernels get compiled
    for path in {span.path for span in spans}:
        _drop_from_cache(path)
    for name in "cold", "warm":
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
    """Read the spans in pieces. Gives each piece's tensor, and a summary of its bytes."""

    def read(piece: tuple[Span, int]) -> tuple[str, int]:
        span, start = piece
        return span.name, summary(span.read(start, min(start + _PIECE, span.size)))

    with ThreadPoolExecutor(2 * threads) as pool:
        return list(pool.map(read, [(s, at) for s in spans for at in range(0, s.size, _PIECE)]))
