"""Time decode steps of a few rows against what one row and a prompt's rows cost.

    python benchmarks/rows.py MODEL ... [--rows 2 3 4] [--rounds 3]

At best, a step takes the larger of one row's time, which memory bounds, and the time of as many
rows of a prompt, which arithmetic bounds. Each figure is a step's time over that. More rows read
more experts, so for a mixture one row's time is scaled by the bytes that are read.
"""

import argparse
from contextlib import closing
from statistics import median

from treadle.load.plan import LoadPlan
from treadle.measure.speed import Benchmark
from treadle.options import LoadOptions

PROMPT, STEPS = 192, 4
ROWS = [2, 3, 4, 5, 8, 11, 16, 33, 64]


def one_round(plan: LoadPlan, benchmark: Benchmark, counts: list[int]) -> list[float]:
    """Milliseconds for one row and for a prompt's row, and then each count's ratio."""

    def step(rows: int) -> float:
        return 1000 * rows / benchmark.decode(0, rows).tokens_per_second

    [prompt] = benchmark.prefill([PROMPT])
    prompt_row, one = 1000 / prompt.tokens_per_second, step(1)

    def best(rows: int) -> float:
        return max(one * plan.bytes_read(rows) / plan.bytes_read(1), rows * prompt_row)

    return [one, prompt_row, *(step(rows) / best(rows) for rows in counts)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quant", help="round the weights while loading")
    args = parser.parse_args()
    print("| model | one row, ms | a prompt's row, ms |", *(f"{rows} |" for rows in args.rows))
    for model in args.models:
        limits = {"length": 2 * PROMPT, "max_batch": max(args.rows), "prefix_cache": 0}
        plan = LoadPlan(model, LoadOptions(device="cpu", quant=args.quant, **limits))
        with closing(Benchmark(plan, STEPS)) as benchmark:
            benchmark.decode(0, max(args.rows))  # so that no round touches new memory
            rounds = [one_round(plan, benchmark, args.rows) for _ in range(args.rounds)]
        cells = (f"{median(column):.2f} |" for column in zip(*rounds, strict=True))
        print(f"| {model} |", *cells, flush=True)


if __name__ == "__main__":
    main()
