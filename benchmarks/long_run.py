"""Generate one long sequence, and print the time a token and the memory along the way.

python benchmarks/long_run.py -m MODEL [--tokens 100000]
"""

import argparse
from time import perf_counter

import numpy as np
import psutil

from treadle import LLM, Sampling, add_args

STRETCHES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_args(parser)
    parser.add_argument("--tokens", type=int, default=100_000)
    args = parser.parse_args()
    times = np.zeros(args.tokens // STRETCHES)
    with LLM.from_args(args) as llm:
        sampling = Sampling(temperature=1, seed=1, ignore_eos=True)
        pieces = llm.stream([1], sampling, max_tokens=args.tokens)
        for stretch in range(1, STRETCHES + 1):
            for index, _ in zip(range(len(times)), pieces, strict=False):
                times[index] = perf_counter()
            least, middle = 1e3 * np.percentile(np.diff(times), [5, 50])
            print(
                f"{stretch * len(times):9,} tokens: median {middle:.2f} ms, fastest twentieth "
                f"{least:.2f} ms, {psutil.Process().memory_info().rss / 1e6:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
