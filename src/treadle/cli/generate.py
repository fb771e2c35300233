"""Continue one or several prompts."""

import argparse
import io
import json
import sys
from dataclasses import asdict, fields
from time import perf_counter

from treadle.engine.sampling import Sampling
from treadle.errors import TreadleError
from treadle.llm import LLM
from treadle.options import spellings
from treadle.runtime import Prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="without any, standard input is the prompt")
    add("--chat", action="store_true", help="answer each prompt as a user's message")
    add(*spellings("max_tokens"), type=int, default=256, metavar="N", help="default: 256")
    add("-n", type=int, default=1, metavar="COUNT", help="completions of each prompt")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    add(*spellings("top_k"), type=int, metavar="K", help="keep the K likeliest tokens")
    add(*spellings("top_p"), type=float, metavar="P", help="keep the likeliest that add up to P")
    add(*spellings("min_p"), type=float, metavar="P", help="keep those above P times the likeliest")
    add("--seed", type=int, metavar="S", help="the same seed gives the same text")
    add("--stop", action="append", default=[], metavar="TEXT", help="end here; may be repeated")
    add(*spellings("ignore_eos"), action="store_true", help="go on past the model's end tokens")


def run(args: argparse.Namespace) -> None:
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in fields(Sampling)})
    texts = args.prompts or [_standard_input()]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale lacks
    with LLM.from_args(args) as llm:
        prompts: list[Prompt] = [
            llm.tokenizer.encode_chat([{"role": "user", "content": text}])
            if args.chat and text
            else text
            for text in texts
        ]
        if len(prompts) == 1 and args.n == 1 and not args.json:
            return _stream(llm, prompts[0], sampling, args.max_tokens)
        started = perf_counter()
        results = llm.generate(prompts, sampling, max_tokens=args.max_tokens, n=args.n)
        seconds = perf_counter() - started
    if args.json:
        print(json.dumps([asdict(result) for result in results]))
    else:
        print(*(result.text for result in results), sep="\n---\n")
    tokens = sum(len(result.tokens) for result in results)
    print(f"{tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s", file=sys.stderr)


def _standard_input() -> str:
    if not sys.stdin or sys.stdin.isatty():
        raise TreadleError("there is no prompt; give one as an argument or on standard input")
    try:
        return io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read()
    except UnicodeError as error:
        raise TreadleError(f"standard input is not UTF-8 ({error}); save it as that") from error


def _stream(llm: LLM, prompt: Prompt, sampling: Sampling, max_tokens: int) -> None:
    started, times = perf_counter(), []
    for piece in llm.stream(prompt, sampling, max_tokens=max_tokens):
        times.append(perf_counter() - started)
        print(piece.text, end="", flush=True)
    print(flush=True)
    if len(times) > 1:
        rate = (len(times) - 1) / (times[-1] - times[0])
        print(
            f"{len(times)} tokens: the first after {times[0]:.2f} s, then {rate:.1f} tokens/s",
            file=sys.stderr,
        )
