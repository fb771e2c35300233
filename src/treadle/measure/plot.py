"""A benchmark report as a picture. Needs the `plot` extra."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from treadle.errors import TreadleError

_PANELS = [
    ("prefill", "length", "Prefill by prompt length"),
    ("decode", "context", "Decode by context length"),
    ("batches", "batch", "Decode by batch size"),
]


def plot_report(report: dict[str, Any], path: Path) -> None:
    panels = [panel for panel in _PANELS if report[panel[0]]]
    figure = Figure(figsize=(4.5 * len(panels), 3.8), layout="constrained")
    figure.suptitle(f"{report['model']}, {report['threads']} threads", parse_math=False)
    for place, (section, axis, title) in enumerate(panels, 1):
        rows, axes = report[section], figure.add_subplot(1, len(panels), place)
        axes.plot(
            [str(row[axis]) for row in rows], [row["tokens_per_second"] for row in rows], "o-"
        )
        axes.set(title=title, xlabel=axis, ylabel="tokens/s", ylim=(0, None))
        axes.grid(alpha=0.3)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise TreadleError(f"cannot write {path} ({error}); name a .png or .svg file") from error
