"""Check the CUDA back end on this GPU, then time it beside the baselines. It needs no network.

    python benchmarks/gpu.py [--only checks,limits,...] [--minutes 7.5]

Each section runs in a process of its own, so a failure or a hang costs only that section. Running
it again is quicker, as compiled kernels and tuning results are kept.
"""

import argparse
import os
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

SHAPES = ("llama-3.1-8b", "llama-3.2-1b")
_LEAST_SECONDS = 15
# In the order that they run, each with its share of the time.
SECTIONS: dict[str, tuple[Callable[[], None], int]] = {
    "checks": (gpu_treadle.check_everything, 6),
    "limits": (gpu_treadle.measure_limits, 1),
    **{f"treadle {shape}": (partial(gpu_treadle.time_model, shape), 6) for shape in SHAPES},
    **{
        f"{name} {shape}": (partial(baseline, shape), share)
        for name, baseline, share in [
            ("int4", gpu_baselines.time_int4, 1),
            ("exllamav3", gpu_baselines.time_exllamav3, 1),
            ("transformers", gpu_baselines.time_transformers, 2),
        ]
        for shape in SHAPES
    },
}


def run_apart(name: str, seconds: float) -> str:
    command = [sys.executable, "-u", __file__, "--inside", name]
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
    parser.add_argument("--only", default="", help=f"starts of: {', '.join(SECTIONS)}")
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--inside", choices=SECTIONS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        SECTIONS[args.inside][0]()
        return 0

    names = [name for name in SECTIONS if name.startswith(tuple(args.only.split(",")))]
    deadline, outcomes = perf_counter() + 60 * args.minutes, {}
    for index, name in enumerate(names):
        print(f"\n== {name}", flush=True)
        share = SECTIONS[name][1] / sum(SECTIONS[later][1] for later in names[index:])
        # A section may overrun its share, at the expense of those after it.
        left = deadline - perf_counter()
        spare = max(0, left - _LEAST_SECONDS * len(names[index:]))
        outcomes[name] = run_apart(name, min(left, _LEAST_SECONDS + spare * min(1, 1.5 * share)))
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"done"})


if __name__ == "__main__":
    sys.exit(main())
