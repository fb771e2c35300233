"""Running `gpu_checks.py`: many checks at a time, each in a process of its own.

So kernels compile on all cores. And a fault such as a bad address, which spoils every later call
in its process, fails only its own check.
"""

import math
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from time import perf_counter
from typing import Any, NamedTuple

import torch
import triton
from gpu_checks import Check

from treadle.backends.cuda.device import TOLERANCE, current_device
from treadle.util import machine
from treadle.util.files import CACHE_VARIABLE

# A fork shares the libraries that are imported. CUDA must not have started in the parent.
_FORK = multiprocessing.get_context("fork")
_MOST_JOBS, _JOB_BYTES = 16, 1_500_000_000
_CHECK_SECONDS = 240
_TRACE_CHARACTERS = 6000


class Outcome(NamedTuple):
    error: float = math.nan
    problem: str = ""

    @property
    def has_passed(self) -> bool:
        return self.error <= TOLERANCE


def run_checks(checks: Mapping[str, Check], seconds: float, jobs: int | None = None) -> bool:
    """Print each check's outcome as it comes, and the failures again. Says whether all passed."""
    started = perf_counter()
    with ProcessPoolExecutor(1, _FORK) as pool:
        name, free_bytes = pool.submit(_look_at_gpu).result()
    jobs = jobs or max(1, min(_MOST_JOBS, machine.usable_cores(), free_bytes // _JOB_BYTES))
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{name}, {versions}: {len(checks)} checks, {jobs} at a time", flush=True)
    failures = []
    for name, outcome in _outcomes(checks, jobs, started + seconds):
        line = f"{'ok  ' if outcome.has_passed else 'FAIL'} {outcome.error:8.1e} {name}"
        print(f"{line}\n{outcome.problem}".rstrip(), flush=True)
        if not outcome.has_passed:
            failures.append(": ".join([line, *outcome.problem.splitlines()[-1:]]))
    elapsed = perf_counter() - started
    print(
        f"\n{len(failures)} of {len(checks)} checks failed, in {elapsed:.0f} s", *failures, sep="\n"
    )
    return bool(checks) and not failures


def _look_at_gpu() -> tuple[str, int]:
    device = current_device()
    return device.name, device.free_memory()


def _outcomes(
    checks: Mapping[str, Check], jobs: int, deadline: float
) -> Iterator[tuple[str, Outcome]]:
    running: dict[Any, tuple[str, Any]] = {}

    def collect() -> Iterator[tuple[str, Outcome]]:
        for receiver in wait(running):
            name, process = running.pop(receiver)
            yield name, _receive(receiver, process)

    for name, check in checks.items():
        if len(running) == jobs:
            yield from collect()
        if (seconds := min(_CHECK_SECONDS, deadline - perf_counter())) <= 0:
            yield name, Outcome(problem="not run, for lack of time")
            continue
        receiver, sender = _FORK.Pipe(duplex=False)
        process = _FORK.Process(target=_run_check, args=(check, seconds, sender))
        process.start()
        sender.close()
        running[receiver] = name, process
    while running:
        yield from collect()


def _receive(receiver: Any, process: Any) -> Outcome:
    try:
        outcome: Outcome | None = receiver.recv()
    except EOFError:
        outcome = None
    process.join()
    if process.exitcode == -signal.SIGALRM:
        return outcome or Outcome(problem="stopped, as it took too long")
    return outcome or Outcome(problem=f"its process died with the code {process.exitcode}")


def _run_check(check: Check, seconds: float, sender: Connection) -> None:
    signal.setitimer(signal.ITIMER_REAL, seconds)  # this ends the process, even in a hung kernel
    torch.set_num_threads(1)
    # Nothing is skipped as checked before, and timings on a shared GPU are not kept.
    with tempfile.TemporaryDirectory() as os.environ[CACHE_VARIABLE]:
        try:
            sender.send(Outcome(check()))
        except Exception:
            sender.send(Outcome(problem=traceback.format_exc(-4)[-_TRACE_CHARACTERS:]))
