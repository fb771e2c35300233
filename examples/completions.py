"""Read a prompt once, then stream several completions from copies of its state.

python examples/completions.py -m MODEL [--prompt TEXT] [-n COUNT]
"""

import argparse
from time import perf_counter

from treadle import LLM, Sampling, add_args

parser = argparse.ArgumentParser(description=__doc__)
add_args(parser)
parser.add_argument("--prompt", default="The old lighthouse keeper climbed the stairs and")
parser.add_argument("-n", type=int, default=3)
parser.add_argument("--max-tokens", type=int, default=100)
args = parser.parse_args()

sampling = Sampling(top_p=0.5, temperature=0.8, temperature_last=True)  # as in rwkv.cpp
with LLM.from_args(args) as llm:
    prompt = llm.session().feed(args.prompt)
    for number in range(1, args.n + 1):
        print(f"\n--- Completion {number}\n{args.prompt}", end="")
        started, tokens = perf_counter(), 0
        for piece in prompt.fork().stream(sampling, max_tokens=args.max_tokens):
            print(piece.text, end="", flush=True)
            tokens += 1
        print(f"\n({1e3 * (perf_counter() - started) / max(tokens, 1):.1f} ms a token)")
