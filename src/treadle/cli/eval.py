"""Measure perplexity on a text, and the KL divergence from a reference model."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.measure.plot import check_plot, plot_divergences
from treadle.measure.quality import WINDOW, evaluate
from treadle.options import LoadOptions, keywords_from
from treadle.util.checks import check_whole
from treadle.util.files import as_path, read_text

# Each has a heading, and a format for its value.
_COLUMNS = {
    "stored_bytes": ("bytes", ","),
    "perplexity": ("perplexity", ".4f"),
    "reference_perplexity": ("reference's", ".4f"),
    "kl": ("mean KL", ".6f"),
    "top_token_agreement": ("same top token", ".2%"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("others", nargs="*", metavar="MODEL", help="more models, after that of -m")
    add("--text", type=as_path, required=True, metavar="FILE", help="UTF-8 text to predict")
    add("--reference", metavar="MODEL", help="the model to compare with, usually the float one")
    add(
        "--windows",
        type=int,
        metavar="N",
        help=f"use only the first N windows, each of --length tokens or {WINDOW} (default: all)",
    )
    add("--plot", type=Path, nargs="?", const="eval.png", metavar="FILE", help="plot KL by size")


def run(args: argparse.Namespace) -> None:
    check_whole("--windows", args.windows, 1)
    if args.plot and args.reference is None:
        raise TreadleError("--plot shows the KL divergence, which needs a --reference; name one")
    if args.plot:
        check_plot(args.plot)
    models = [*args.models, *args.others] or [args.model]  # None, which is refused by name
    options = LoadOptions.from_keywords(keywords_from(args))
    qualities = evaluate(models, read_text(args.text), options, args.reference, args.windows)
    reports = []
    for model, quality in zip(models, qualities, strict=True):
        figures = {name: value for name, value in asdict(quality).items() if value is not None}
        reports.append({"model": model, **figures})
        if not args.json:
            _print_latest(reports)
    if args.json:
        print(json.dumps(reports if len(reports) > 1 else reports[0]))
    if args.plot:
        plot_divergences(reports, args.reference, args.plot)


def _print_latest(reports: list[dict[str, Any]]) -> None:
    """Print the newest model's row at once, since each may take minutes."""
    report = reports[-1]
    cells = {
        heading: format(report[name], style)
        for name, (heading, style) in _COLUMNS.items()
        if name in report
    }
    if len(reports) == 1:
        print(*(f"{heading:>15}" for heading in cells), " model")
    print(*(f"{text:>15}" for text in cells.values()), "", report["model"], flush=True)
