"""Time treadle and its peers in turn on the same files, and print the ratios.

    python benchmarks/compare.py MODEL.gguf ... --peer llama.cpp=PATH --peer ik_llama.cpp=PATH

Each PATH is a `llama-bench` binary, a `llama-batched-bench` for --batch, or rwkv.cpp's `librwkv`
for its `.bin` files. A peer is first tried with each of its settings, and then runs every row with
the one that was fastest for that row.
"""

import argparse
import itertools
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import Any

import numpy as np
from peers import REPEATS, Peer, RwkvCpp, Work, peer_from

from treadle import LLM, Sampling, machine
from treadle.backends.cpu.bandwidth import read_bandwidth
from treadle.loading import Plan
from treadle.options import LoadOptions

_TOKEN_IDS = 30000  # of prompts; any vocabulary worth timing has as many
SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, seed=1, ignore_eos=True)


def treadle_run(llm: LLM, work: Work) -> Callable[[], object]:
    """With sampling and text on, which the peers' benchmark leaves out."""
    rng = np.random.default_rng(0)

    def new_prompts() -> Any:
        shape = work.sequences, work.depth or work.prompt or 1
        return rng.integers(_TOKEN_IDS, size=shape).tolist()

    if work.depth:
        session = llm.session().feed(new_prompts()[0])
        # The first token is drawn from logits that the session already has.
        return lambda: session.fork().generate(SAMPLING, max_tokens=work.generated + 1)
    return lambda: llm.generate(new_prompts(), SAMPLING, max_tokens=work.generated or 1)


def rate_of(run: Callable[[], object], work: Work) -> float:
    seconds = timeit.repeat(run, number=1, repeat=REPEATS)
    return work.sequences * (work.prompt or work.generated) / median(seconds)


def spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def ratio(rates: list[float], others: list[float]) -> str:
    return spread([rate / other for rate, other in zip(rates, others, strict=True)], ".2f")


def compare(
    model: str, work: Work, peers: list[Peer], threads: int, rounds: int, cache_bits: list[str]
) -> None:
    settings = {peer: peer.best_settings(model, work, threads) for peer in peers}
    weight_bytes = Plan(model, LoadOptions(device="cpu")).bytes_per_token
    by_cache: dict[str, list[float]] = {bits: [] for bits in ("16", *cache_bits)}
    theirs: dict[Peer, list[float]] = {peer: [] for peer in peers}
    bandwidths, runs = [], {}
    with ExitStack() as loaded:
        for bits in by_cache:
            # The peers have no drafts, and use the same memory for each run.
            plain = {"draft": None, "prefix_cache": 0}
            llm = LLM(model, device="cpu", threads=threads, cache_bits=bits, **plain)
            loaded.enter_context(llm).warmup()
            runs[bits] = treadle_run(llm, work)
        for _ in range(rounds):
            bandwidths.append(read_bandwidth(threads))
            for bits, run in runs.items():
                by_cache[bits].append(rate_of(run, work))
            for peer in peers:
                theirs[peer].append(peer.rate(model, work, threads, settings[peer]))

    ours = by_cache.pop("16")
    print(f"\n{model}, {work.name}: median (range) of {rounds} rounds, {threads} threads")
    print(f"  treadle: {spread(ours, '.1f')} tokens/s")
    for bits, rates in by_cache.items():
        print(f"    with -cq {bits}: {spread(rates, '.1f')} tokens/s, {ratio(rates, ours)} times")
    for peer, rates in theirs.items():
        print(f"  {peer.name}: {spread(rates, '.1f')} tokens/s with {' '.join(settings[peer])}")
    if peers:
        fastest = max(theirs.values(), key=median)
        print(f"  ratio to the faster peer: {ratio(ours, fastest)}")
    if work.generated and work.sequences == 1 and not work.depth:
        shares = [rate * weight_bytes / limit for rate, limit in zip(ours, bandwidths, strict=True)]
        print(f"  share of {median(bandwidths) / 1e9:.1f} GB/s read: {spread(shares, '.0%')}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", type=peer_from, action="append", default=[], metavar="NAME=PATH")
    parser.add_argument("--prefill", type=int, default=512, help="prompt tokens; 0 skips it")
    parser.add_argument("--decode", type=int, default=64, help="generated tokens; 0 skips it")
    parser.add_argument("--batch", type=int, default=0, help="also decode this many sequences")
    parser.add_argument("--depth", type=int, default=0, help="tokens of context before the decode")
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
            compare(model, work, args.peer, args.threads, args.rounds, args.cache_bits)


if __name__ == "__main__":
    main()
