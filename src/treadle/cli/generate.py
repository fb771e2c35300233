"""Continue one or several prompts."""

import argparse
import json
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import asdict
from time import perf_counter

from treadle.cli.sampling_flags import add_sampling_flags, sampling_from
from treadle.engine.chat import Chat
from treadle.engine.generation import Piece
from treadle.errors import TreadleError
from treadle.llm import LLM
from treadle.models.pooling import check_task
from treadle.options import spellings
from treadle.runtime import Prompt
from treadle.util.files import as_text
from treadle.util.images import ImageData


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompts", nargs="*", metavar="PROMPT", help="without any, standard input is the prompt")
    add("--chat", action="store_true", help="answer each prompt as a user's message")
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="put an image before each prompt, as a chat; may be repeated",
    )
    add(*spellings("max_tokens"), type=int, default=256, metavar="N", help="default: 256")
    add("-n", type=int, default=1, metavar="COUNT", help="completions of each prompt")
    add_sampling_flags(parser)


def run(args: argparse.Namespace) -> None:
    sampling = sampling_from(args)
    if sampling.logprobs is not None and not args.json:
        raise TreadleError("--logprobs are printed only as JSON; add --json")
    texts = args.prompts or [_standard_input()]
    images = [{"type": "image", "image": ImageData.of(path)} for path in args.image]
    if is_chat := args.chat or bool(images):
        from treadle.text.chat.rendering import start_early  # Only chats pay for importing it.

        start_early()
    with LLM.from_args(args) as llm:
        check_task(llm.task, "generate")
        prompts: list[Prompt] = list(texts)
        if is_chat and (images or all(texts)):  # an empty one is refused as a prompt
            contents = ([*images, {"type": "text", "text": text}] for text in texts)
            messages = ([{"role": "user", "content": content}] for content in contents)
            chats = [Chat(llm.tokenizer, each, sampling) for each in messages]
            prompts, sampling = [chat.turn.prompt for chat in chats], chats[0].sampling
        started, request = perf_counter(), {"max_tokens": args.max_tokens, "n": args.n}
        if args.json:
            print(json.dumps([asdict(each) for each in llm.generate(prompts, sampling, **request)]))
        else:
            pieces = llm.stream(prompts, sampling, **request)
            count = len(prompts) * args.n
            _print_timing(started, _print_in_order(pieces, count), count)


def _standard_input() -> str:
    if not sys.stdin or sys.stdin.isatty():
        raise TreadleError("there is no prompt; give one as an argument or on standard input")
    with as_text(sys.stdin.buffer, "standard input") as text:
        return text.read()


def _print_in_order(pieces: Iterable[Piece], count: int) -> list[float]:
    """Print completions one after another, though they run together. Gives each token's time."""
    held: defaultdict[int, deque[Piece]] = defaultdict(deque)
    times, current = [], 0
    for piece in pieces:
        times.append(perf_counter())
        held[piece.index].append(piece)
        while held[current]:
            print((shown := held[current].popleft()).text, end="", flush=True)
            if shown.finish_reason:
                current += 1
                print("\n---" if current < count else "", flush=True)
    return times


def _print_timing(started: float, times: list[float], count: int) -> None:
    """Each completion's first token comes with its prompt, so it is not counted in the rate."""
    if len(times) > count:
        seconds = (times[-1] - times[0]) / (len(times) - count)
        print(
            f"{len(times)} tokens: the first after {times[0] - started:.2f} s, then "
            f"{1e3 * seconds:.2f} ms a token ({1 / seconds:.1f} tokens/s)",
            file=sys.stderr,
        )
