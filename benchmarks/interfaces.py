"""Time what surrounds the model: each interface, starting, tokenizing, grammars, and growth.

    python benchmarks/interfaces.py MODEL.gguf --text FILE [--llama-cpp FOLDER]

A small model shows the most. FOLDER has `llama-completion` and `llama-tokenize`.
"""

import argparse
import json
import re
import subprocess
import sys
import timeit
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
from compare import quotients, spread
from serving import SETTINGS, serving, through_http

from treadle import LLM, Sampling
from treadle.util import machine

SAMPLING, TOKENS, ROUNDS = Sampling(**SETTINGS), 256, 5
_PROMPT = "Once upon a time,"
_RECORD: dict[str, Any] = {
    "properties": {"name": {"enum": ["Ada", "Bo"]}, "alive": {"type": "boolean"}}
}
_RECORD |= {"required": ["name", "alive"], "additionalProperties": False}
SCHEMA = {"type": "array", "items": {"type": "object", **_RECORD}, "minItems": 100}


def seconds(run: Callable[[], object]) -> float:
    return timeit.timeit(run, number=1)


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), input=b"", capture_output=True, check=True)
    return done.stderr.decode(errors="replace")


def compare_variants(title: str, variants: Mapping[str, Callable[[], float]]) -> None:
    """Measure each variant once a round, after one to warm up, and compare it with the first."""
    rounds = [[measure() for measure in variants.values()] for _ in range(1 + ROUNDS)][1:]
    first, *_ = columns = [list(column) for column in zip(*rounds, strict=True)]
    print(title)
    for name, own in zip(variants, columns, strict=True):
        print(f"  {name}: {median(own):.2f}, {spread(quotients(own, first), '.2f')} of the first")


def interfaces(llm: LLM, model: str, peer: Path | None) -> None:
    ids, flags = llm.tokenizer.encode(_PROMPT), [f"--{k}={v}" for k, v in SETTINGS.items()][:-1]
    ours = [sys.executable, "-m", "treadle", "generate", "-m", model, "--draft=none", _PROMPT]
    theirs = [f"{peer}/llama-completion", "-m", model, "-p", _PROMPT, "-no-cnv", "-c", 1024]
    theirs += ["-t", machine.usable_cores()]

    def rate(generate: Callable[[], object]) -> Callable[[], float]:
        return lambda: TOKENS / seconds(generate)

    def printed(*command: object) -> Callable[[], float]:
        return lambda: float(re.findall(r"([\d.]+) tokens/s", run(*command))[-1])

    def peer_rate(*more: object) -> float:
        """The peer's tokens a second, by the time that they add: its own rate omits sampling."""
        times = [seconds(partial(run, *theirs, *more, "-n", n)) for n in (1, 1 + TOKENS)]
        return TOKENS / (times[1] - times[0])

    constrained = replace(SAMPLING, json_schema=SCHEMA, ignore_eos=False)
    with serving(model, "--draft=none") as (port, _):
        variants = {
            "generate": rate(lambda: llm.generate(ids, SAMPLING, max_tokens=TOKENS)),
            "stream": rate(lambda: list(llm.stream(ids, SAMPLING, max_tokens=TOKENS))),
            "session": rate(lambda: llm.session().feed(ids).generate(SAMPLING, max_tokens=TOKENS)),
            "command": printed(*ours, *flags, "--ignore-eos", "--max-tokens", TOKENS),
            "HTTP stream": rate(lambda: through_http(port, [ids], TOKENS)),
            "JSON schema": rate(lambda: llm.generate(ids, constrained, max_tokens=TOKENS)),
        }
        if peer:
            variants["llama.cpp"] = partial(peer_rate, "--ignore-eos")
            variants["llama.cpp, JSON schema"] = partial(peer_rate, "-j", json.dumps(SCHEMA))
        compare_variants("tokens/s", variants)
    starts = {"treadle": [*ours, "--max-tokens", 1]}
    if peer:
        starts["llama.cpp"] = [*theirs, "-n", 1]
        starts["llama.cpp, only mapping"] = [*theirs, "-n", 1, "--no-warmup", "--no-repack"]
    compare_variants(
        "seconds for a run of one token",
        {n: partial(seconds, partial(run, *c)) for n, c in starts.items()},
    )


def tokenizing(llm: LLM, model: str, text: str, peer: Path | None) -> None:
    text = (text * (1 + 10**6 // len(text)))[: 10**6]
    with TemporaryDirectory() as folder:
        (file := Path(folder, "text")).write_text(text, "utf-8")
        command = partial(run, f"{peer}/llama-tokenize", "-m", model, "--ids")
        variants = {"treadle": lambda: seconds(lambda: llm.tokenizer.encode(text))}
        if peer:
            long, short = partial(command, "-f", file), partial(command, "-p", "a")
            variants["llama.cpp"] = lambda: seconds(long) - seconds(short)
        compare_variants("seconds to tokenize a million characters", variants)


def growth(llm: LLM) -> None:
    rng, memory = np.random.default_rng(0), psutil.Process().memory_info
    usual = {"prompt": 400, "output": 100, "batch": 6, "stop strings": 1000}

    def job(sizes: dict[str, int]) -> None:
        prompts: Any = rng.integers(30000, size=(sizes["batch"], sizes["prompt"])).tolist()
        stops = [f"<{number}>" for number in range(sizes["stop strings"])]
        llm.generate(prompts, replace(SAMPLING, stop=stops), max_tokens=sizes["output"])

    print("at ten times the size")
    for name, size in usual.items():
        least = {
            "prompt": 8,
            "output": 1 if name == "prompt" else 100,
            "batch": 1,
            "stop strings": 0,
        }
        small = median(seconds(partial(job, least | {name: size})) for _ in range(3))
        before, large = memory().rss, seconds(partial(job, least | {name: 10 * size}))
        grown = (memory().rss - before) / 1e6
        print(f"  {name} of {10 * size}: {large / small:.1f} times as long, {grown:+.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    with LLM(args.model, device="cpu", draft=None, prefix_cache=0) as llm:
        interfaces(llm, args.model, args.llama_cpp)
        tokenizing(llm, args.model, args.text.read_text("utf-8"), args.llama_cpp)
        growth(llm)


if __name__ == "__main__":
    main()
