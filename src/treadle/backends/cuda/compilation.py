"""Compiling many Triton kernels at once, before any of them is launched."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import triton

# Triton holds the interpreter's lock for a seventh to a quarter of a compilation.
_MOST_THREADS = 12
_WAIT_SECONDS = 0.25  # at a time: among ranks, one long wait would look like a hang


def variant(kernel: Any, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Hashable:
    """What Triton compiles a kernel anew for: constants, types, and some facts about numbers."""
    *_, bind = kernel.device_caches[triton.runtime.driver.active.get_current_device()]
    _, specialization, options = bind(*arguments, **constants)
    return kernel.fn, tuple(specialization), tuple(options.items())


@dataclass
class DryRun:
    """What launches that were not started would have needed."""

    kernels: dict[Hashable, Callable[[], Any]] = field(default_factory=dict)  # each compiles one
    untuned: set[tuple[str, int]] = field(default_factory=set)  # pieces of work, with their rows

    def add(self, kernel: Any, grid: Any, arguments: Any, constants: dict[str, Any]) -> None:
        if not triton.knobs.runtime.interpret:
            compile_it = partial(kernel.warmup, *arguments, grid=grid, **constants)
            self.kernels.setdefault(variant(kernel, arguments, constants), compile_it)

    def compile(self, selected: Callable[[], Any], advance: Callable[[int], None]) -> None:
        """Compile and load the kernels in threads, on the GPU that the context `selected` picks."""

        def load(compile_it: Callable[[], Any]) -> None:
            # A faulty kernel fails again if it is launched, where the autotuner can pass it over.
            with suppress(Exception), selected():
                compile_it().run  # noqa: B018 (this loads it, and Triton 3.6 builds a launcher)

        pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
        try:
            pending = {pool.submit(load, each) for each in self.kernels.values()}
            while pending:
                done, pending = wait(pending, _WAIT_SECONDS, FIRST_COMPLETED)
                advance(len(done))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C need not wait for them all
