"""Plots of the results of `bench` and `eval`. They need the `plot` extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import TreadleError
from treadle.util.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = {  # for each section of a report, the field on the x axis and a title
    "prefill": ("length", "Prefill by prompt length"),
    "decode": ("context", "Decode by context length"),
    "batches": ("batch", "Decode by batch size"),
}


def check_plot(path: Path) -> None:
    """Refuse a plot that cannot be written, before the measuring, which may take long."""
    if not find_spec("matplotlib"):
        raise TreadleError("--plot needs matplotlib; install treadle with its `plot` extra")
    if not path.parent.is_dir():
        raise TreadleError(f"there is no folder {path.parent} for --plot; make it first")


def plot_report(report: dict[str, Any], path: Path) -> None:
    """Plot a benchmark's tokens a second, with a panel for each section that has rows."""
    panels = {section: panel for section, panel in _PANELS.items() if report[section]}
    with _figure(path, 4.5 * len(panels), 3.8) as figure:
        figure.suptitle(f"{report['model']}, {report['threads']} threads", parse_math=False)
        for place, (section, (axis, title)) in enumerate(panels.items(), 1):
            rows, axes = report[section], figure.add_subplot(1, len(panels), place)
            axes.plot(
                [str(row[axis]) for row in rows], [row["tokens_per_second"] for row in rows], "o-"
            )
            axes.set(title=title, xlabel=axis, ylabel="tokens/s", ylim=(0, None))
            axes.grid(alpha=0.3)


def plot_divergences(reports: Sequence[dict[str, Any]], reference: str, path: Path) -> None:
    """Plot each model's KL divergence from the reference against its size."""
    with _figure(path, 8, 5) as figure:
        axes = figure.add_subplot()
        for report in reports:
            point, name = (report["stored_bytes"] / 1e9, report["kl"]), Path(report["model"]).name
            axes.plot(*point, "o")
            axes.annotate(
                name, point, (0, 6), textcoords="offset points", ha="center", parse_math=False
            )
        axes.set_title(f"Against {Path(reference).name}", parse_math=False)
        axes.set(xlabel="weights, GB", ylabel="mean KL divergence", yscale="log")
        axes.margins(0.15)
        axes.grid(alpha=0.3, which="both")


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yields a figure, which is then saved."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    yield figure
    try:
        path = path if path.suffix else path.with_suffix(".png")
        with replacing(path) as temporary:
            figure.savefig(temporary, format=path.suffix[1:])
    except (OSError, ValueError) as error:
        raise TreadleError(f"cannot write {path} ({error}); name a .png or .svg file") from error
