"""Time all that happens between a row of logits and its piece of text, for each sampler.

python benchmarks/sampling.py [--prompt 1000] [--tokens 200] [NAME ...]
"""

import argparse
import re
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter
from typing import Any

import numpy as np

from treadle import Sampling
from treadle.backends.sampler import Floats
from treadle.engine.generation_factory import GenerationFactory
from treadle.text.chat.templates import ChatTemplates
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizers import rwkv_world as world

VOCABULARY = 150_000
ROWS = 8
SHAPES = {"peaked": 2.0, "broad": 1.1, "flat": 0.9}  # top_p keeps 5, 1,106 and 37,789 tokens
RECORD = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top_k": {"top_k": 50},
    "top_p": {"top_p": 0.95},
    "min_p": {"min_p": 0.05},
    "typical_p": {"typical_p": 0.95},
    "xtc": {"xtc_probability": 1},
    "repetition": {"repetition_penalty": 1.1},
    "frequency": {"frequency_penalty": 0.1, "presence_penalty": 0.1},
    "dry": {"dry_multiplier": 0.8},
    "logit_bias": {"logit_bias": dict.fromkeys(range(1000, 1300), -1)},
    "min_tokens": {"min_tokens": 10**6},
    "banned_strings": {"banned_strings": ["as an AI", "tapestry", "delve"]},
    "logprobs": {"logprobs": 5},
    "json_schema": {
        "json_schema": {"type": "array", "items": RECORD, "minItems": 1000},
    },
    "forced_text": {"regex": "(the weaver ){9000}"},
}


def large_tokenizer() -> Tokenizer:
    """RWKV's World vocabulary, filled up with pairs of its words."""
    known = world.world_from_file(Path(str(files("rwkv") / world.FILE_NAME)))
    spellings = dict.fromkeys(map(known.token_bytes, range(known.size)))
    words = [spelled for spelled in spellings if re.fullmatch(rb" ?[a-z]{2,6}", spelled)]
    rng = np.random.default_rng(0)
    while len(spellings) < VOCABULARY:
        first, second = rng.integers(len(words), size=2)
        spellings[words[first] + words[second].strip()] = None
    vocabulary, chat = world.WorldVocabulary(dict(enumerate(spellings))), ChatTemplates("", "", {})
    return Tokenizer(vocabulary, chat, bos_id=0, expects_bos=False, end_ids=frozenset([0]))


def zipf_logits(exponent: float) -> Floats:
    """Logits under which the token of rank r has a probability like 1 / r ** exponent."""
    rng = np.random.default_rng(0)
    ranks = np.array([rng.permutation(VOCABULARY) + 1 for _ in range(ROWS)])
    logits: Floats = (20 - exponent * np.log(ranks)).astype(np.float32)
    logits[:, 0] = -20  # the end token
    return logits


def microseconds(
    generations: GenerationFactory, prompt: list[int], sampling: Sampling, rows: Floats, tokens: int
) -> float:
    generation = generations.start(prompt, sampling, tokens)
    times: list[float] = []
    while not generation.finished:
        logits = rows[len(times) % ROWS].copy()  # just written, as a back end's are
        started = perf_counter()
        generation.accept_logits(logits)
        generation.settle()
        times.append(perf_counter() - started)
    return 1e6 * float(np.median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=SETTINGS, metavar="NAME")
    parser.add_argument("--prompt", type=int, default=1000, help="tokens of Python's manual")
    parser.add_argument("--tokens", type=int, default=200)
    args = parser.parse_args()
    tokenizer = large_tokenizer()
    generations = GenerationFactory(tokenizer, "", VOCABULARY, {}, {})
    prompt = tokenizer.encode("".join(topics.values()))[: args.prompt]
    shapes = [zipf_logits(exponent) for exponent in SHAPES.values()]
    print(f"median microseconds a token, after {len(prompt)} tokens, at temperature 0.8")
    print(" " * 16 + "".join(f"{shape:>8}" for shape in SHAPES) + "   and with top_k=50")
    for name in args.names:
        sampling = replace(Sampling(temperature=0.8, seed=0), **SETTINGS[name])
        times = [
            microseconds(generations, prompt, replace(sampling, top_k=top_k), rows, args.tokens)
            for top_k in (sampling.top_k, 50)
            for rows in shapes
        ]
        print(f"{name:16}" + "".join(f"{time:8.0f}" for time in times), flush=True)


if __name__ == "__main__":
    main()
