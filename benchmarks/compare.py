"""Time treadle and its peers alternately on the same files, and print the ratios.

    python benchmarks/compare.py MODEL.gguf ... --peer llama.cpp=PATH --peer ik_llama.cpp=PATH

Each PATH is a `llama-bench` binary, a `llama-batched-bench` for --batch, or rwkv.cpp's `librwkv`
for its `.bin` files. A peer runs with each of its settings, until they have shown to be slow.
"""

import argparse
import itertools
import timeit
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from limits import limit
from peers import Contest, Peer, RwkvCpp, Work, peer_from

from treadle import LLM, Sampling
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.util import machine

_TOKEN_IDS = 30000  # of prompts; any vocabulary worth timing has as many
SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, seed=1, ignore_eos=True)


def treadle_run(llm: LLM, work: Work) -> Callable[[], object]:
    """A function that does the work once, with the sampling and text that the peers leave out."""
    rng = np.random.default_rng(0)

    def new_prompts() -> Any:
        shape = work.sequences, work.depth or work.prompt or 1
        return rng.integers(_TOKEN_IDS, size=shape).tolist()

    if work.depth:
        session = llm.session().feed(new_prompts()[0])
        # The first token is sampled from logits that the session already has.
        return lambda: session.fork().generate(SAMPLING, max_tokens=work.generated + 1)
    return lambda: llm.generate(new_prompts(), SAMPLING, max_tokens=work.generated or 1)


def rate_of(run: Callable[[], object], work: Work) -> float:
    seconds = timeit.repeat(run, number=1, repeat=work.repeats)
    return work.sequences * (work.prompt or work.generated) / median(seconds)


def spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def quotients(rates: list[float], others: list[float]) -> list[float]:
    return [rate / other for rate, other in zip(rates, others, strict=True)]


def ratio(rates: list[float], others: list[float]) -> str:
    return spread(quotients(rates, others), ".2f")


@dataclass
class Rates:
    """Tokens a second in each round: ours by cache bits, the peers', and the hardware's limit."""

    by_cache: dict[str, list[float]]
    theirs: Contest
    limits: list[float]

    @property
    def ours(self) -> list[float]:
        return self.by_cache["16"]

    @property
    def ratios(self) -> list[float]:
        return quotients(self.ours, self.theirs.fastest)

    @property
    def shares(self) -> list[float]:
        return quotients(self.ours, self.limits)


def measure(
    model: str,
    work: Work,
    peers: list[Peer],
    threads: int,
    rounds: int,
    cache_bits: Sequence[str] = (),
    peer_model: str | None = None,
    quant: str | None = None,
) -> Rates:
    plan = LoadPlan(model, LoadOptions(device="cpu", quant=quant, draft=None))
    contest = Contest(peers, peer_model or model, work, threads)
    rates = Rates({bits: [] for bits in ("16", *cache_bits)}, contest, [])
    with ExitStack() as loaded:
        runs = {}
        for bits in rates.by_cache:
            # The peers have no drafts, and use the same memory for each run.
            plain = {"draft": None, "prefix_cache": 0, "quant": quant}
            llm = LLM(model, device="cpu", threads=threads, cache_bits=bits, **plain)
            loaded.enter_context(llm).warmup()
            runs[bits] = treadle_run(llm, work)
        for _ in range(rounds):
            rates.limits.append(limit(plan, work, threads))
            for bits, run in runs.items():
                rates.by_cache[bits].append(rate_of(run, work))
            rates.theirs.run_round()
    return rates


def report(rates: Rates) -> None:
    print(f"  treadle: {spread(rates.ours, '.1f')} tokens/s")
    for bits, own in list(rates.by_cache.items())[1:]:
        print(f"    with -cq {bits}: {spread(own, '.1f')} tokens/s, {ratio(own, rates.ours)} times")
    for label, own in rates.theirs.rates.items():
        print(f"  {label}: {spread(own, '.1f')} tokens/s in {len(own)} rounds")
    if rates.theirs.rates:
        print(f"  ratio to the faster peer: {spread(rates.ratios, '.2f')}")
    print(f"  share of the hardware's limit: {spread(rates.shares, '.0%')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", type=peer_from, action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--peer-model", metavar="FILE", help="for the peers, if not the same")
    parser.add_argument("--quant", help="round treadle's weights while loading")
    parser.add_argument("--prefill", type=int, default=512, help="prompt tokens; 0 skips it")
    parser.add_argument("--decode", type=int, default=64, help="generated tokens; 0 skips it")
    parser.add_argument("--batch", type=int, default=0, help="also decode this many sequences")
    parser.add_argument("--depth", type=int, default=0, help="cached tokens before the decode")
    parser.add_argument("--cache-bits", nargs="+", default=[], help="also time these caches")
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.depth and any(isinstance(peer, RwkvCpp) for peer in args.peer):
        parser.error("--depth is for models with attention")
    prefill = Work(f"prefill of {args.prefill}", args.prefill, 0)
    decode = Work(f"decode of {args.decode} after {args.depth}", 0, args.decode, depth=args.depth)
    batch = Work(f"{args.batch} sequences", 0, args.decode, args.batch)
    for model, work in itertools.product(args.models, (prefill, decode, batch)):
        if work.sequences and (work.prompt or work.generated):
            print(f"\n{model}, {work.name}: median (range) of {args.rounds} rounds")
            variants = args.cache_bits, args.peer_model, args.quant
            report(measure(model, work, args.peer, args.threads, args.rounds, *variants))


if __name__ == "__main__":
    main()
