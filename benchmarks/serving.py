"""Time concurrent streams through `treadle serve`, the Python API and `llama-server`.

    python benchmarks/serving.py MODEL.gguf [--llama-server PATH]

It also shows how long a stream pauses while the server reads another request's long prompt.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from compare import spread

from treadle import LLM, Sampling

SETTINGS: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
SETTINGS |= {"seed": 1, "ignore_eos": True}
_PROMPT_TOKENS, _CHUNK, _LONG_CHUNKS = 16, 512, 4
_RANDOM = np.random.default_rng(0)


@contextmanager
def running(*command: object) -> Iterator[tuple[int, int]]:
    """A server on a free port of loopback, once it is healthy. Gives the port and the process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(words) as process:
        try:
            while not asyncio.run(_is_healthy(port)):
                if process.poll() is not None:
                    sys.exit(f"{words[0]} did not start")
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()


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


def _body(prompt: list[int], max_tokens: int) -> dict[str, Any]:
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {"prompt": prompt, "max_tokens": max_tokens, **streamed, **SETTINGS}


def through_http(port: int, prompts: list[list[int]], max_tokens: int) -> int:
    async def stream(prompt: list[int]) -> int:
        _, content = await ask(port, "/v1/completions", _body(prompt, max_tokens))
        [last] = events_of(content[content.rindex(b"data: {") :])
        return int(last["usage"]["completion_tokens"])

    async def streams() -> int:
        return sum(await asyncio.gather(*map(stream, prompts)))

    return asyncio.run(streams())


def through_python(llm: LLM, prompts: list[list[int]], max_tokens: int) -> int:
    results = llm.generate(prompts, Sampling(**SETTINGS), max_tokens=max_tokens)
    return sum(len(result.tokens) for result in results)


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
        variants: dict[str, Callable[[list[list[int]], int], int]] = {
            "treadle serve": partial(through_http, port),
            "Python API": partial(through_python, llm),
        }
        if args.llama_server:
            flags = ["-t", args.threads, "-np", args.streams, "-fa", args.flash_attention]
            flags += ["-c", args.streams * 2 * (_PROMPT_TOKENS + args.tokens), "--cache-ram", 0]
            peer = running(args.llama_server, "-m", args.model, "--log-disable", *flags)
            variants["llama-server"] = partial(through_http, stack.enter_context(peer)[0])
        rates: dict[str, list[float]] = {name: [] for name in variants}
        for generate in variants.values():
            generate(_prompts(args.streams), 4)
        for _ in range(args.rounds):
            prompts = _prompts(args.streams)
            for name, generate in variants.items():
                started = time.perf_counter()
                rates[name].append(generate(prompts, args.tokens) / (time.perf_counter() - started))
        print(f"{args.streams} streams: median (range) of {args.rounds} rounds")
        for name, own in rates.items():
            ratios = [
                ours / theirs for ours, theirs in zip(rates["treadle serve"], own, strict=True)
            ]
            print(f"  {name}: {spread(own, '.0f')} tokens/s; ours is {spread(ratios, '.2f')} of it")
        print(asyncio.run(pauses(port)))


if __name__ == "__main__":
    main()
