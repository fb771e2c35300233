"""Time several files of one model alternately, each against the first and against plain reads.

    python benchmarks/formats.py BASE.gguf OTHER ... [--rounds 7]

`python tests/packed.py FOLDER` writes random checkpoints of SmolLM2-1.7B's shape to try.
"""

import argparse
from contextlib import closing
from statistics import median

from treadle.backends.cpu.bandwidth import read_bandwidth
from treadle.load.plan import LoadPlan
from treadle.measure.speed import Benchmark
from treadle.options import LoadOptions

PROMPT, GENERATED = 256, 16


def load(model: str) -> tuple[LoadPlan, Benchmark]:
    plan = LoadPlan(model, LoadOptions(device="cpu", length=2 * PROMPT, max_batch=1))
    benchmark = Benchmark(plan, GENERATED)
    benchmark.warmup()
    return plan, benchmark


def prefill(benchmark: Benchmark) -> float:
    [rate] = benchmark.prefill([PROMPT])
    return rate.tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    _, base = load(args.base)
    for model in args.models:
        plan, other = load(model)
        rounds = []
        with closing(other):
            for _ in range(args.rounds):
                limit = read_bandwidth(plan.resources.threads, rounds=2) / 1e9
                decode, base_decode = other.decode(0), base.decode(0)
                rate, prompt = decode.tokens_per_second, prefill(other)
                shares = rate / base_decode.tokens_per_second, decode.gb_per_second / limit
                rounds.append((rate, *shares, limit, prompt, prompt / prefill(base)))
        line = "decode {:.1f} tokens/s, {:.0%} of the first's, {:.0%} of {:.0f} GB/s; "
        line += "prefill {:.0f}, {:.0%} of the first's"
        print(f"{model}:", line.format(*map(median, zip(*rounds, strict=True))), flush=True)


if __name__ == "__main__":
    main()
