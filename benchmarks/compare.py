"""Time treadle and its peers in turn on the same files, and print the ratios.

    python benchmarks/compare.py MODEL.gguf ... --peer llama.cpp=PATH --peer ik_llama.cpp=PATH

Each PATH is a `llama-bench` binary, or rwkv.cpp's `librwkv` for its `.bin` files. A peer is first
tried with each of its settings, and then runs every row with the one that was fastest for that row.
"""

import argparse
import itertools
from statistics import median
from time import perf_counter

import numpy as np
from peers import REPEATS, Peer, Work, peer_from

from treadle import LLM, Sampling, machine
from treadle.backends.cpu.bandwidth import read_bandwidth
from treadle.loading import Plan
from treadle.options import LoadOptions

_TOKEN_IDS = 30000  # of prompts; any vocabulary worth timing has as many
SAMPLING = Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, seed=1, ignore_eos=True)


def treadle_rate(llm: LLM, work: Work) -> float:
    """Through `LLM.generate` with sampling and text on, which the peers' benchmark leaves out."""
    shape = work.sequences, work.prompt or 1
    prompts = np.random.default_rng(0).integers(_TOKEN_IDS, size=shape).tolist()
    seconds = []
    for _ in range(REPEATS):
        started = perf_counter()
        llm.generate(prompts, SAMPLING, max_tokens=work.generated or 1)
        seconds.append(perf_counter() - started)
    return work.sequences * (work.prompt or work.generated) / median(seconds)


def spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def compare(model: str, work: Work, peers: list[Peer], threads: int, rounds: int) -> None:
    settings = {peer: peer.best_settings(model, work, threads) for peer in peers}
    weight_bytes = Plan(model, LoadOptions(device="cpu")).bytes_per_token
    ours, bandwidths = [], []
    theirs: dict[Peer, list[float]] = {peer: [] for peer in peers}
    with LLM(model, device="cpu", threads=threads) as llm:
        llm.warmup()
        for _ in range(rounds):
            bandwidths.append(read_bandwidth(threads))
            ours.append(treadle_rate(llm, work))
            for peer in peers:
                theirs[peer].append(peer.rate(model, work, threads, settings[peer]))

    print(f"\n{model}, {work.name}: median (range) of {rounds} rounds, {threads} threads")
    print(f"  treadle: {spread(ours, '.1f')} tokens/s")
    for peer, rates in theirs.items():
        print(f"  {peer.name}: {spread(rates, '.1f')} tokens/s with {' '.join(settings[peer])}")
    if peers:
        fastest = max(theirs.values(), key=median)
        ratios = [our / their for our, their in zip(ours, fastest, strict=True)]
        print(f"  ratio to the faster peer: {spread(ratios, '.2f')}")
    if work.generated and work.sequences == 1:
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
    parser.add_argument("--threads", type=int, default=machine.usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    prefill = Work(f"prefill of {args.prefill}", args.prefill, 0)
    decode = Work(f"decode of {args.decode}", 0, args.decode)
    batch = Work(f"{args.batch} sequences, against a peer's one", 0, args.decode, args.batch)
    for model, work in itertools.product(args.models, (prefill, decode, batch)):
        if work.sequences and (work.prompt or work.generated):
            compare(model, work, args.peer, args.threads, args.rounds)


if __name__ == "__main__":
    main()
