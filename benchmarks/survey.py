"""Time many shapes, formats and sizes of work against the peers, and rank them, the worst first.

    python benchmarks/survey.py FOLDER --peer NAME=PATH ... [--only WORD ...] [--plot FILE]

FOLDER keeps the random models and the results. Give each peer's `llama-bench` and its
`llama-batched-bench`. With TREADLE_ISA set, give peers that were built for that instruction set.
"""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from compare import measure
from peers import LlamaBatchedBench, Work, peer_from
from shapes import SHAPES, shape_file

from treadle.backends.cpu.isa import ISA_VARIABLE
from treadle.util import machine


def rows() -> Iterator[tuple[str, str, Work]]:
    """The survey's rows: each is a shape, a type of weights, and the work."""
    prompt, decode = Work("prompt of 256", 256, 0), Work("decode", 0, 24)
    for shape in SHAPES:
        repeats = 1 if shape == "whole 8B" else 3
        yield from ((shape, "Q4_0", replace(work, repeats=repeats)) for work in (prompt, decode))
    for kind in "Q8_0", "Q5_1", "F16", "BF16":
        yield from (("odd widths", kind, work) for work in (prompt, decode))
    for count in 7, 33:
        yield "8B", "Q4_0", Work(f"prompt of {count}", count, 0)
    yield "small", "Q4_0", Work("prompt of 10,000", 10_000, 0, repeats=1)
    yield "small", "Q4_0", Work("decode after 10,000", 0, 64, depth=10_000, repeats=1)
    yield "heads of 256", "Q4_0", Work("decode after 1,000", 0, 24, depth=1000, repeats=1)
    for shape in "experts", "hybrid", "RWKV-7":
        yield shape, "Q4_0", Work("batch of 16", 0, 12, 16)
    for count in 2, 5, 16, 64:
        yield "8B", "Q4_0", Work(f"batch of {count}", 0, 12, count)


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.8 + 0.22 * len(results)), layout="constrained")
    axes = figure.add_subplot()
    axes.barh(list(results), [row["ratio"] for row in results.values()])
    axes.axvline(1, color="black")
    axes.axvline(2, color="gray", linestyle=":")
    axes.set(xlabel="tokens/s, as a multiple of the faster peer's", ymargin=0.01)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", type=peer_from, action="append", required=True)
    parser.add_argument("--only", nargs="+", help="time rows with any of these in their names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    kept = args.folder / "results.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    for shape, kind, work in rows():
        name = ", ".join(filter(None, [shape, kind, work.name, os.environ.get(ISA_VARIABLE)]))
        if any(word in name for word in args.only) if args.only else name not in results:
            peers = [
                p for p in args.peer if isinstance(p, LlamaBatchedBench) == (work.sequences > 1)
            ]
            peers = [peer for peer in peers if not (shape == "experts" and peer.repeats_tokens)]
            model = shape_file(args.folder, shape, kind)
            rates = measure(model, work, peers, machine.usable_cores(), args.rounds)
            figures = {"treadle": rates.ours, "peer": rates.theirs.fastest, "ratio": rates.ratios}
            results[name] = {k: median(v) for k, v in (figures | {"limit": rates.shares}).items()}
            kept.write_text(json.dumps(results))
    results = dict(sorted(results.items(), key=lambda item: item[1]["ratio"]))
    print("| shape, weights, work | treadle | faster peer | ratio | of the limit |")
    print("|---|---|---|---|---|")
    for name, row in results.items():
        print(
            "| {} | {treadle:,.0f} | {peer:,.0f} | {ratio:.2f} | {limit:.0%} |".format(name, **row)
        )
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
