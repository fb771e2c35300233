"""Time prefill, decode and batches."""

import argparse
import json
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.load.plan import LoadPlan
from treadle.measure.facts import machine_facts, model_facts, print_facts
from treadle.measure.load_speed import load_rates, read_rates
from treadle.measure.plot import check_plot, plot_report
from treadle.measure.speed import Benchmark, DecodeRate, PrefillRate, doublings
from treadle.measure.synthetic import SHAPES, synthetic_checkpoint
from treadle.options import LoadOptions, keywords_from, spellings
from treadle.util.checks import check_whole

_COLUMNS = {"tokens_per_second": "tokens/s", "gb_per_second": "GB/s"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--synthetic", metavar="SHAPE", help=f"random weights, not -m: {', '.join(SHAPES)}")
    add(
        *spellings("max_length", "-max_length"),
        type=int,
        default=32768,
        metavar="N",
        help="the longest prompt and context (default: 32768, or the model's limit)",
    )
    add("--batch", type=int, default=16, metavar="N", help="the largest batch (default: 16)")
    add(*spellings("skip_prefill", "-spf"), action="store_true", help="time only decode")
    add(*spellings("skip_warmup", "-swu"), action="store_true", help="time from a cold start")
    add("--load", action="store_true", help="time reading the files instead, plainly and with -fst")
    add("--plot", type=Path, nargs="?", const="bench.png", metavar="FILE", help="plot the results")


def run(args: argparse.Namespace) -> None:
    check_whole("--max-length", args.max_length, 1)
    check_whole("--batch", args.batch, 1)
    if args.synthetic and args.model:
        raise TreadleError("both -m and --synthetic name a model; leave one out")
    if args.plot:
        check_plot(args.plot)
    options = LoadOptions.from_keywords(keywords_from(args))
    model = synthetic_checkpoint(args.synthetic, options.quant) if args.synthetic else args.model
    plan = LoadPlan(model, replace(options, draft=None))  # it is timed without speculation
    if args.load:
        return _time_loading(plan, args.json)
    check_whole("the length of a benchmarked model", plan.resources.length, 2)
    report = {"model": args.synthetic or args.model, **machine_facts(options)}
    report |= model_facts(plan)
    bandwidth = plan.backend.read_bandwidth(plan.resources.threads)
    with closing(Benchmark(plan)) as benchmark:
        report |= {"load_seconds": benchmark.load_seconds, "read_gb_per_second": bandwidth / 1e9}
        if not args.json:
            print_facts(report)
        if not args.skip_warmup:
            benchmark.warmup()
        lengths = doublings(256, min(args.max_length, plan.resources.length))
        batches = doublings(1, min(args.batch, benchmark.largest_batch))[1:]
        sections: dict[str, Iterable[PrefillRate | DecodeRate]] = {
            "prefill": [] if args.skip_prefill else benchmark.prefill(lengths),
            "decode": (benchmark.decode(cached) for cached in [0, *lengths]),
            "batches": (benchmark.decode(0, batch) for batch in batches),
        }
        for name, rates in sections.items():
            report[name] = []
            for rate in rates:
                report[name].append(asdict(rate))
                if not args.json:
                    _print_latest(name, report[name], report["read_gb_per_second"])
    if args.json:
        print(json.dumps(report))
    if args.plot:
        plot_report(report, args.plot)


def _time_loading(plan: LoadPlan, as_json: bool) -> None:
    shards = list(map(asdict, read_rates(plan.checkpoint.weights.spans, plan.resources.threads)))
    if not shards:
        raise TreadleError("--load times a model's files; name one with -m")
    report = {"every_tensor_equal": True, **load_rates(plan)}
    if as_json:
        return print(json.dumps({"shards": shards, **report}))
    for shard in shards:
        print_facts({f"{k}_gb_per_second" if k != "shard" else k: v for k, v in shard.items()})
        print()
    print_facts(report)


def _print_latest(title: str, rows: list[dict[str, Any]], read_rate: float) -> None:
    """Print a section's newest row at once, since a long run takes many minutes."""
    cells = {
        _COLUMNS.get(name, name): f"{value:.1f}" if isinstance(value, float) else str(value)
        for name, value in rows[-1].items()
    }
    if "GB/s" in cells:
        cells["of read"] = f"{rows[-1]['gb_per_second'] / read_rate:.0%}"
    if len(rows) == 1:
        print(f"\n{title}\n" + "".join(f"{name:>10}" for name in cells))
    print("".join(f"{text:>10}" for text in cells.values()), flush=True)
