"""Plot speed against KL divergence, for treadle's folders and for the peers' GGUF files.

    python benchmarks/tradeoff.py MODEL=KL ... --peer NAME=PATH ... --plot FILE

Each KL is from `treadle eval` or `llama-perplexity`. A GGUF file is run by the peers, and anything
else by treadle. They alternate in each round.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import median

from compare import rate_of, spread, treadle_run
from matplotlib.figure import Figure
from peers import Contest, Peer, Work, peer_from

from treadle import LLM
from treadle.util import machine

WORKS = Work("prefill of 512", 512, 0, repeats=1), Work("decode", 0, 24)


def rates_of(models: list[str], work: Work, peers: list[Peer], rounds: int) -> dict[str, float]:
    contests = {m: Contest(peers, m, work, machine.usable_cores()) for m in models if _is_gguf(m)}
    runs: dict[str, Callable[[], object]] = {}
    for model in (model for model in models if model not in contests):
        llm = LLM(model, device="cpu", draft=None, prefix_cache=0)
        runs[model] = treadle_run(llm, work)
        runs[model]()
    rates: dict[str, list[float]] = {model: [] for model in runs}
    for _ in range(rounds):
        for model, run in runs.items():
            rates[model].append(rate_of(run, work))
        for contest in contests.values():
            contest.run_round()
    rates |= {model: contest.fastest for model, contest in contests.items()}
    for model, own in rates.items():
        print(f"{model}, {work.name}: {spread(own, '.1f')} tokens/s", flush=True)
    return {model: median(own) for model, own in rates.items()}


def _is_gguf(model: str) -> bool:
    return model.endswith(".gguf")


def plot(divergences: dict[str, float], rates: list[dict[str, float]], path: Path) -> None:
    models = sorted(divergences, key=divergences.__getitem__)
    figure = Figure((9, 3.6), layout="constrained")
    for axes, work, speeds in zip(figure.subplots(1, 2), WORKS, rates, strict=True):
        for label, is_peer in ("treadle", False), ("the faster peer", True):
            own = [model for model in models if _is_gguf(model) == is_peer]
            axes.plot([divergences[m] for m in own], [speeds[m] for m in own], "o-", label=label)
        for model in models:
            point, name = (
                (divergences[model], speeds[model]),
                Path(model).name.removesuffix(".gguf"),
            )
            axes.annotate(name, point, (0, -13), textcoords="offset points", ha="center", size=8)
        axes.margins(0.12)
        axes.set_xscale("log", subs=(2, 5))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("{x:g}")
        axes.set(title=work.name, xlabel="mean KL", ylabel="tokens/s", ylim=(0, None))
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL=KL")
    parser.add_argument("--peer", type=peer_from, action="append", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, required=True)
    args = parser.parse_args()
    divergences = {m: float(kl) for m, _, kl in (each.rpartition("=") for each in args.models)}
    rates = [rates_of(list(divergences), work, args.peer, args.rounds) for work in WORKS]
    plot(divergences, rates, args.plot)


if __name__ == "__main__":
    main()
