"""Load a model across devices, warm it up, and time one completion and a batch of four.

python examples/several_devices.py -m MODEL [-gs 24,24,16] [-cs 16384] [-cq 6]
"""

import argparse
from time import perf_counter

from treadle import LLM, Sampling, add_args

PROMPTS = [
    "Once upon a time,",
    "The secret to weaving is",
    "There is no such thing as",
    "Here is why the sky is blue:",
]

parser = argparse.ArgumentParser(description=__doc__)
add_args(parser)
parser.add_argument("--max-tokens", type=int, default=200)
parser.set_defaults(tensor_parallel=True)
args = parser.parse_args()

with LLM.from_args(args) as llm:  # on a terminal, with a progress bar
    llm.warmup()
    for prompts in PROMPTS[:1], PROMPTS:
        started = perf_counter()
        results = llm.generate(prompts, Sampling(temperature=0.8), max_tokens=args.max_tokens)
        rate = sum(len(result.tokens) for result in results) / (perf_counter() - started)
        for prompt, result in zip(prompts, results, strict=True):
            print(f"---\n{prompt}{result.text}")
        print(f"\n{len(prompts)} at a time: {rate:.1f} tokens/s\n")
