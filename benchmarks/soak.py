"""Many clients at once, some of which leave or send nonsense. Exits non-zero if the server errs.

    python benchmarks/soak.py [--clients 64] [--requests 4000] [--models 2]

The requests go to all three chat APIs. The models are tiny and random, so that the server is what
works hardest. Only one fits in its memory at a time, with a cache too small for all of the clients.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families
from serving import ask, asking, events_of, serving

Json = dict[str, Any]

_CHAT, _RESPONSES, _MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
_RESPONSES_NAMES = {"messages": "input", "max_tokens": "max_output_tokens"}
_WORDS = "warp weft shuttle heddle reed loom <|im_end|> 织布机 naïve 3333+777 🦙".split()  # noqa: SIM905
_OBJECT = {"type": "json_schema", "name": "any", "schema": {"type": "object"}}
_VARIANTS: dict[str, list[Json]] = {
    _CHAT: [
        {},
        {"n": 2},
        {"top_p": 0.9, "stop": ["the"]},
        {"repetition_penalty": 1.2, "logprobs": True, "top_logprobs": 2},
        {"response_format": {"type": "json_object"}},
    ],
    _RESPONSES: [{}, {"store": False}, {"instructions": "Weave."}, {"text": {"format": _OBJECT}}],
    _MESSAGES: [
        {},
        {"system": "Weave."},
        {"top_k": 40, "stop_sequences": ["the"]},
        {"output_config": {"format": _OBJECT}},
    ],
}
_FAULTS: list[Json] = [
    {"messages": []},
    {"messages": [{"role": "user", "content": "1" * 600}]},
    {"n": 1000},
    {"temperature": "warm"},
    {"logit_bias": {"99999": 1}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}},
]
_MEMORY_GB = 0.2  # a model wants about 0.14
# Of the peak of resident memory, after the first half. The heap takes some twenty loads to settle.
_MOST_GROWTH = 1.02


def _write_model(folder: Path, seed: int) -> None:
    import transformers

    library: Any = transformers
    library.set_seed(seed)
    tokenizer = library.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = library.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=4, initializer_range=0.3, **sizes
    )
    library.LlamaForCausalLM(config).save_pretrained(folder)


def _spelled_for(path: str, body: Json) -> Json:
    names = _RESPONSES_NAMES if path == _RESPONSES else {}
    return {names.get(name, name): value for name, value in body.items()}


def _texts_in(event: Json) -> list[tuple[int, str]]:
    """The text that a response or an event of any API has for each choice."""
    match event:
        case {"choices": choices}:
            said = [(each["index"], each.get("delta") or each.get("message")) for each in choices]
            return [(index, message.get("content") or "") for index, message in said if message]
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            return [(0, text)]
        case {"object": "response", "output": items}:
            return [text for item in items for text in _texts_in(item)]
        case {"type": "message", "content": parts}:
            return [(0, part["text"]) for part in parts]
    return []


class Soak:
    def __init__(self, port: int, pid: int, models: list[str]) -> None:
        self._port, self._process, self._models = port, psutil.Process(pid), models
        self.outcomes: Counter[str] = Counter()
        self.replies: list[tuple[str, Json, list[str]]] = []
        self.peak_megabytes = [0, 0, 0, 0]  # in each quarter of the requests
        self.longest_seconds = 0.0  # of a request, which a starved model would stretch

    async def run(self, clients: int, requests: int) -> None:
        numbers = iter(range(requests))

        async def client() -> None:
            for number in numbers:
                start = time.monotonic()
                self.outcomes[await self._request(number)] += 1
                self.longest_seconds = max(self.longest_seconds, time.monotonic() - start)
                quarter, resident = 4 * number // requests, self._process.memory_info().rss >> 20
                self.peak_megabytes[quarter] = max(self.peak_megabytes[quarter], resident)

        await asyncio.gather(*(client() for _ in range(clients)))

    async def _request(self, number: int) -> str:
        chance = random.Random(number)
        path, model = chance.choice(list(_VARIANTS)), chance.choice(self._models)
        shared = " ".join(random.Random(number % 7).choices(_WORDS, k=20))  # a prefix to reuse
        text = " ".join([shared, *chance.choices(_WORDS, k=chance.randrange(40))])
        body = {"model": model, "messages": [{"role": "user", "content": text}], "seed": number}
        body |= {"max_tokens": chance.randint(1, 32), "stream": chance.random() < 0.5}
        if number % 10 == 0:
            faulty = [_spelled_for(path, body | fault) for fault in _FAULTS]
            content = chance.choice([json.dumps(body).encode()[:-9], *faulty])
            status, reply = await ask(self._port, path, content)
            # A stream that has waited for its model gets its refusal as an event.
            is_refused = status == 200 and b'"invalid_request_error"' in reply
            return f"malformed, {400 if is_refused else status}"
        body |= chance.choice(_VARIANTS[path])
        if number % 10 in (3, 7):
            return await self._leave(path, body | {"max_tokens": 400, "ignore_eos": True}, chance)
        status, texts = await self._texts(path, body)
        self.replies.append((path, body, texts))
        return f"whole, {status}"

    async def _leave(self, path: str, body: Json, chance: random.Random) -> str:
        async with asking(self._port, path, _spelled_for(path, body)) as reader:
            if body["stream"] and chance.random() < 0.5:
                await reader.readuntil(b"data: ")
            else:
                await asyncio.sleep(chance.uniform(0, 0.3))
        return "dropped"

    async def _texts(self, path: str, body: Json) -> tuple[int, list[str]]:
        status, content = await ask(self._port, path, _spelled_for(path, body))
        texts = [""] * body.get("n", 1)
        for event in events_of(content) if body["stream"] else [json.loads(content)]:
            if event.get("error") or event.get("type") in ("error", "response.failed"):
                return 500 if status == 200 else status, texts
            for index, text in _texts_in(event):
                texts[index] += text
        return status, texts

    async def metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families((await ask(self._port, "/metrics"))[1].decode())
        return {
            " ".join([sample.name.removeprefix("treadle_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    async def differing_alone(self) -> int:
        """How many replies are not those that this server, which is idle, gives one at a time."""
        replies = sorted(self.replies, key=lambda reply: reply[1]["model"])  # to spare swaps
        alone = [await self._texts(path, body | {"stream": False}) for path, body, _ in replies]
        return sum(a != (200, b) for a, (*_, b) in zip(alone, replies, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--models", type=int, default=2, help="with one, a leaked page stays")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = [Path(folder, f"model-{number}") for number in range(args.models)]
        for seed, model in enumerate(models):
            _write_model(model, seed)
        flags: list[object] = [word for model in models[1:] for word in ("-m", model)]
        flags += ["--device", "cpu", "--threads", 1, "--length", 512, "--cache-size", 8192]
        with serving(models[0], *flags, "--memory", _MEMORY_GB) as (port, pid):
            soak = Soak(port, pid, [model.name for model in models])
            asyncio.run(soak.run(args.clients, args.requests))
            differing = asyncio.run(soak.differing_alone())
            metrics = asyncio.run(soak.metrics())
    leaked = metrics["pages_in_use"] - metrics["pages_remembered"]
    left = metrics["running"] + metrics["waiting"]
    failed = sum(count for name, count in metrics.items() if name.startswith("errors_total 5"))
    failed += metrics.get("sequences_total error", 0)
    loads = sum(count for name, count in metrics.items() if name.startswith("model_loads_total"))
    print("outcomes:", dict(soak.outcomes))
    print("whole replies:", dict(Counter(path for path, *_ in soak.replies)))
    print(f"swaps: {loads - 1:.0f}; the longest request: {soak.longest_seconds:.1f} s")
    print(f"failed: {failed:.0f}; cancelled: {metrics['sequences_total cancelled']:.0f} sequences")
    print(f"left running: {left:.0f}; pages leaked: {leaked:.0f} of {metrics['pages']:.0f}")
    print("peak resident MB in each quarter:", soak.peak_megabytes)
    print(f"replies that differ from their reply alone: {differing} of {len(soak.replies)}")
    has_grown = max(soak.peak_megabytes) > max(soak.peak_megabytes[:2]) * _MOST_GROWTH
    is_unexpected = soak.outcomes.keys() - {"whole, 200", "malformed, 400", "dropped"}
    is_too_calm = args.models > 1 and loads <= args.models  # the models did not swap
    faults = failed, left, leaked, differing, has_grown, is_unexpected, is_too_calm
    sys.exit(any(faults))


if __name__ == "__main__":
    main()
