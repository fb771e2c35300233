"""Time concurrent streams through each API of `treadle serve`, the Python API and `llama-server`.

    python benchmarks/serving.py MODEL.gguf [--llama-server PATH]

It also shows how long a stream pauses while the server reads another request's long prompt.
"""

import argparse
import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import pairwise
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from compare import spread

from treadle import LLM, Sampling

SETTINGS: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
SETTINGS |= {"seed": 1, "ignore_eos": True}
_PROMPT_TOKENS, _CHUNK, _LONG_CHUNKS = 16, 512, 4
_RANDOM = np.random.default_rng(0)
# Lines of the server's log that would bury the results.
_ROUTINE = re.compile(r" (GET|POST) /\S* [24]| (Load|Unloaded|Reading|waits for)|^Serving")
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# What each API calls a chat, and the limit of its reply.
_CHAT_FIELDS = {
    "/v1/chat/completions": ("messages", "max_tokens"),
    "/v1/responses": ("input", "max_output_tokens"),
    "/v1/messages": ("messages", "max_tokens"),
}

_Variant = Callable[[int, int], int]  # from a number of streams and of tokens each, to all tokens


@contextmanager
def running(*command: object) -> Iterator[tuple[int, int]]:
    """A server on a free port of loopback, once it is healthy. Gives the port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with TemporaryFile("a+") as log, subprocess.Popen(words, stderr=log) as process:
        try:
            while not asyncio.run(_is_healthy(port)):
                if process.poll() is not None:
                    sys.exit(f"{words[0]} did not start")
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()
            process.wait()
            log.seek(0)
            sys.stderr.writelines(line for line in log if not _ROUTINE.search(line))


def serving(model: object, *flags: object) -> Any:
    return running(sys.executable, "-m", "treadle", "serve", "-m", model, *flags)


@asynccontextmanager
async def asking(port: int, path: str, body: Any = None) -> AsyncIterator[asyncio.StreamReader]:
    """An open request in bare HTTP, as a client library would take much of the processor."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    content = b"" if body is None else body if type(body) is bytes else json.dumps(body).encode()
    head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.0\r\nHost: localhost\r\n"
    writer.write(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    try:
        yield reader
    finally:
        writer.close()


async def ask(port: int, path: str, body: Any = None) -> tuple[int, bytes]:
    async with asking(port, path, body) as reader:
        head, _, content = (await reader.read()).partition(b"\r\n\r\n")
    return int(head.split()[1]), content


def events_of(stream: bytes) -> list[Any]:
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


async def _is_healthy(port: int) -> bool:
    with suppress(OSError, IndexError):
        return (await ask(port, "/health"))[0] == 200
    return False


def _prompts(count: int, length: int = _PROMPT_TOKENS) -> Any:
    """Random prompts, new each time so that the prefix cache has none of them."""
    return _RANDOM.integers(100, 30000, (count, length)).tolist()


def _chats(count: int) -> list[list[dict[str, str]]]:
    """The same for chats, as random digits."""
    digits = _RANDOM.integers(0, 10, (count, _PROMPT_TOKENS))
    return [[{"role": "user", "content": "".join(map(str, row))}] for row in digits]


def _body(prompt: list[int], max_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": max_tokens, **_STREAMED, **SETTINGS}


def _streams(port: int, path: str, bodies: list[dict[str, Any]]) -> int:
    """Runs the requests at once, and counts the tokens that they generate."""

    async def stream(body: dict[str, Any]) -> int:
        _, content = await ask(port, path, body)
        usage = content[content.rindex(b'"usage":') :]
        return int(re.findall(rb'"(?:completion|output)_tokens":(\d+)', usage)[0])

    async def streams() -> int:
        return sum(await asyncio.gather(*map(stream, bodies)))

    return asyncio.run(streams())


def through_http(port: int, prompts: list[list[int]], max_tokens: int) -> int:
    return _streams(port, "/v1/completions", [_body(prompt, max_tokens) for prompt in prompts])


def complete_by_http(port: int, count: int, max_tokens: int) -> int:
    return through_http(port, _prompts(count), max_tokens)


def complete_in_python(llm: LLM, count: int, max_tokens: int) -> int:
    results = llm.generate(_prompts(count), Sampling(**SETTINGS), max_tokens=max_tokens)
    return sum(len(result.tokens) for result in results)


def chat_by_http(port: int, path: str, count: int, max_tokens: int) -> int:
    chat_field, limit_field = _CHAT_FIELDS[path]
    settings = {limit_field: max_tokens, **_STREAMED, **SETTINGS}
    return _streams(port, path, [{chat_field: chat, **settings} for chat in _chats(count)])


def chat_in_python(llm: LLM, count: int, max_tokens: int) -> int:
    results = llm.chat(_chats(count), Sampling(**SETTINGS), max_tokens=max_tokens)
    return sum(len(result.tokens) for result in results)


def compare(title: str, variants: dict[str, _Variant], args: argparse.Namespace) -> None:
    """Times the variants in turns, and prints each one's share of the first one's rate."""
    rates: dict[str, list[float]] = {name: [] for name in variants}
    for generate in variants.values():
        generate(args.streams, 4)
    for _ in range(args.rounds):
        for name, generate in variants.items():
            started = time.perf_counter()
            tokens = generate(args.streams, args.tokens)
            rates[name].append(tokens / (time.perf_counter() - started))
    print(f"{args.streams} streams of {title}: median (range) of {args.rounds} rounds")
    first = next(iter(rates))
    for name, own in rates.items():
        shares = [rate / base for rate, base in zip(own, rates[first], strict=True)]
        print(f"  {name}: {spread(own, '.0f')} tokens/s, {spread(shares, '.2f')} of the {first}")


async def pauses(port: int) -> str:
    times: list[float] = []

    async def listen() -> None:
        body = _body(_prompts(1)[0], 2000) | {"logprobs": 0}  # so that a token with no text shows
        async with asking(port, "/v1/completions", body) as reader:
            while await reader.readuntil(b"\n\n"):
                times.append(time.perf_counter())

    listener = asyncio.create_task(listen())
    while len(times) < 3:
        await asyncio.sleep(0.01)
    started = time.perf_counter()
    await ask(port, "/v1/completions", _body(_prompts(1, _LONG_CHUNKS * (_CHUNK - 1))[0], 1))
    seconds = time.perf_counter() - started
    await asyncio.sleep(0.2)
    listener.cancel()
    longest = sorted(pairwise(times), key=lambda gap: gap[0] - gap[1])[: _LONG_CHUNKS + 1]
    gaps = ", ".join(f"{end - start:.2f}" for start, end in sorted(longest))
    return f"a prompt of {_LONG_CHUNKS} chunks took {seconds:.2f} s; a stream paused for {gaps} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server", metavar="PATH")
    parser.add_argument("--flash-attention", default="auto", help="llama-server's: on or off")
    parser.add_argument("--only", choices=["completions", "chats", "pauses"])
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    with ExitStack() as stack:
        options = {"device": "cpu", "threads": args.threads, "draft": "none", "length": 4096}
        options["chunk_size"] = _CHUNK
        llm = stack.enter_context(LLM(args.model, **options))
        port, _ = stack.enter_context(
            serving(args.model, *(f"--{k}={v}" for k, v in options.items()))
        )
        completions: dict[str, _Variant] = {
            "Python API": partial(complete_in_python, llm),
            "/v1/completions": partial(complete_by_http, port),
        }
        if args.llama_server:
            flags = ["-t", args.threads, "-np", args.streams, "-fa", args.flash_attention]
            flags += ["-c", args.streams * 2 * (_PROMPT_TOKENS + args.tokens), "--cache-ram", 0]
            peer = running(args.llama_server, "-m", args.model, "--log-disable", *flags)
            completions["llama-server"] = partial(complete_by_http, stack.enter_context(peer)[0])
        chats: dict[str, _Variant] = {"Python API": partial(chat_in_python, llm)}
        chats |= {path: partial(chat_by_http, port, path) for path in _CHAT_FIELDS}
        for title, variants in {"completions": completions, "chats": chats}.items():
            if args.only in (None, title):
                compare(title, variants, args)
        if args.only in (None, "pauses"):
            print(asyncio.run(pauses(port)))


if __name__ == "__main__":
    main()
