"""Check the CUDA back end on this GPU, then time it beside the baselines. It needs no network.

    python benchmarks/gpu.py [--only checks,limits,...] [--minutes 7.5] [--checks REGEX] [--jobs N]

Each section runs in a process of its own, so a failure or a hang costs only that section. Running
it again is quicker, as compiled kernels and tuning results are kept.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "src"))
os.environ.setdefault("TREADLE_CACHE", str(ROOT / ".benchmark_cache"))

import gpu_baselines
import gpu_treadle
from gpu_checking import run_checks
from gpu_checks import all_checks
from gpu_formats import FORMATS

from treadle.errors import TreadleError
from treadle.util import machine

# Its own count needs psutil, which a machine with only torch and Triton lacks.
machine.usable_cores = lambda: len(os.sched_getaffinity(0))

SHAPES = ("llama-3.1-8b", "llama-3.2-1b")
_LEAST_SECONDS, _START_SECONDS = 15, 20
_CHECKS_SHARE = 8


def print_counts() -> None:
    """These need no GPU, and are imported late, as the other sections need no tokenizers."""
    import gpu_counts
    import gpu_steps

    gpu_counts.main()
    gpu_steps.main()


# The sections after the checks, in the order that they run, each with its share of the time.
TIMINGS: dict[str, tuple[Callable[[], None], int]] = {
    "limits": (gpu_treadle.measure_limits, 1),
    **{f"treadle {shape}": (partial(gpu_treadle.time_model, shape), 6) for shape in SHAPES},
    **{
        f"format {name}": (partial(gpu_treadle.time_format, SHAPES[0], name), 4) for name in FORMATS
    },
    **{
        f"{name} {shape}": (partial(baseline, shape), share)
        for name, baseline, share in [
            ("int4", gpu_baselines.time_int4, 1),
            ("exllamav3", gpu_baselines.time_exllamav3, 1),
            ("transformers", gpu_baselines.time_transformers, 2),
        ]
        for shape in SHAPES
    },
    "counts": (print_counts, 2),
}
SHARES = {"checks": _CHECKS_SHARE} | {name: share for name, (_, share) in TIMINGS.items()}


def run_apart(name: str, seconds: float) -> str:
    inside = ["--inside", name, "--minutes", str(seconds / 60)]
    command = [sys.executable, "-u", __file__, *sys.argv[1:], *inside]
    try:  # with stderr in a pipe, there are no progress bars, which would need another package
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return f"STOPPED after {seconds:.0f} s"
    print(done.stderr, end="", file=sys.stderr, flush=True)
    return "FAILED" if done.returncode else "done"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help=f"starts of: {', '.join(SHARES)}")
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--checks", default="", help="only the checks whose names match this")
    parser.add_argument("--jobs", type=int, help="checks at a time; by default, one for each core")
    parser.add_argument("--inside", choices=SHARES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside == "checks":
        checks = {name: each for name, each in all_checks().items() if re.search(args.checks, name)}
        return int(not run_checks(checks, 60 * args.minutes - _START_SECONDS, args.jobs))
    if args.inside:
        TIMINGS[args.inside][0]()
        return 0

    names = [name for name in SHARES if name.startswith(tuple(args.only.split(",")))]
    deadline, outcomes = perf_counter() + 60 * args.minutes, {}
    for index, name in enumerate(names):
        print(f"\n== {name}", flush=True)
        share = SHARES[name] / sum(SHARES[later] for later in names[index:])
        # A section may overrun its share, at the expense of those after it.
        left = deadline - perf_counter()
        spare = max(0, left - _LEAST_SECONDS * len(names[index:]))
        outcomes[name] = run_apart(name, min(left, _LEAST_SECONDS + spare * min(1, 1.5 * share)))
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"done"})


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TreadleError as error:
        sys.exit(str(error))
