"""Capturing CUDA graphs, safely beside the threads of other models, and timing launches by them."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Launches = Callable[[], None]

_CAPTURE_LOCK = threading.RLock()
_REPLAYS = 3
_ROW_CELLS = 4096
_SHORT_MILLISECONDS, _SHORT_RUNS = 0.3, 12  # a run as short as that is timed so often in a replay


def capture(run: Launches, pool: Any, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Record these launches as a CUDA graph, without running them."""
    # `torch.cuda.graph` would also wait for the GPU, and empty the caches of its allocators. The
    # first capture makes tensors that later ones write to, whatever the caller's mode is by then.
    with undisturbed(), torch.inference_mode(False), torch.cuda.stream(stream):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    return graph


def milliseconds(run: Launches, stream: torch.cuda.Stream) -> float:
    """The GPU's time for a run, as a CUDA graph: Python takes longer than a kernel.

    Each run follows a read that empties the L2 cache, as a step's other weights would. That time
    is included, so the result is good only for comparing.
    """
    cache_bytes = torch.cuda.get_device_properties(stream.device).L2_cache_size
    # In many rows, as one result for all would take scratch memory in each capture.
    ballast = torch.empty(
        2 * cache_bytes // (4 * _ROW_CELLS), _ROW_CELLS, device=stream.device, dtype=torch.int32
    )
    largest = ballast.amax(1)

    def timed(runs: int) -> float:
        def launch() -> None:
            for _ in range(runs):
                torch.amax(ballast, 1, out=largest)
                run()

        graph = capture(launch, None, stream)
        marks: list[Any] = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]  # type: ignore[no-untyped-call]
        for mark in marks:  # the first replay keeps the GPU busy while the next is queued
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / runs

    with undisturbed():  # freeing a graph, too, may spoil another thread's capture
        once = timed(1)
        return timed(_SHORT_RUNS) if once < _SHORT_MILLISECONDS else once


class _CollectorPause:
    """Keeps the garbage collector off from when the first thread enters until the last leaves."""

    def __init__(self) -> None:
        self._lock, self._entries, self._was_collecting = threading.RLock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._entries:
                self._was_collecting = gc.isenabled()
                gc.disable()
            self._entries += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entries -= 1
            if not self._entries and self._was_collecting:
                gc.enable()


_COLLECTOR_PAUSE = _CollectorPause()


@contextmanager
def undisturbed() -> Iterator[None]:
    """A lock that keeps other threads from spoiling the capture of a CUDA graph.

    They would by waiting for the GPU or freeing its memory. The garbage collector stays off
    meanwhile: it might free a kernel, or wait for a dropped model to close, which takes the lock.
    """
    with _COLLECTOR_PAUSE, _CAPTURE_LOCK:
        yield
