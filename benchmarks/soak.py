"""Many clients at once, some of which leave or send nonsense. Exits non-zero if the server errs.

    python benchmarks/soak.py [--clients 64] [--requests 2000]

The model is tiny and random, so that the server is what works hardest, and its cache is too small
for all of the clients.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from collections import Counter
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families
from serving import ask, asking, events_of, serving

_CHAT = "/v1/chat/completions"
_WORDS = "warp weft shuttle heddle reed loom <|im_end|> 织布机 naïve 3333+777 🦙".split()  # noqa: SIM905
_VARIANTS: list[dict[str, Any]] = [
    {},
    {"n": 2},
    {"top_p": 0.9, "stop": ["the"]},
    {"repetition_penalty": 1.2, "logprobs": True, "top_logprobs": 2},
    {"response_format": {"type": "json_object"}},
]
_FAULTS: list[dict[str, Any]] = [
    {"messages": []},
    {"messages": [{"role": "user", "content": "1" * 600}]},
    {"n": 1000},
    {"temperature": "warm"},
    {"logit_bias": {"99999": 1}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}}}},
]
_MOST_GROWTH = 1.05  # of resident memory, after the first quarter of the requests


def _write_model(folder: str) -> None:
    import transformers

    library: Any = transformers
    library.set_seed(0)
    tokenizer = library.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = library.LlamaConfig(
        vocab_size=len(tokenizer), num_attention_heads=4, initializer_range=0.3, **sizes
    )
    library.LlamaForCausalLM(config).save_pretrained(folder)


class Soak:
    def __init__(self, port: int, pid: int) -> None:
        self._port, self._process = port, psutil.Process(pid)
        self.outcomes: Counter[str] = Counter()
        self.replies: list[tuple[dict[str, Any], list[str]]] = []
        self.megabytes: list[int] = []

    async def run(self, clients: int, requests: int) -> None:
        numbers = iter(range(requests))

        async def client() -> None:
            for number in numbers:
                self.outcomes[await self._request(number)] += 1
                if (number + 1) % (requests // 4) == 0:
                    self.megabytes.append(self._process.memory_info().rss >> 20)

        await asyncio.gather(*(client() for _ in range(clients)))

    async def _request(self, number: int) -> str:
        chance = random.Random(number)
        shared = " ".join(random.Random(number % 7).choices(_WORDS, k=20))  # a prefix to reuse
        text = " ".join([shared, *chance.choices(_WORDS, k=chance.randrange(40))])
        body = {"messages": [{"role": "user", "content": text}], "seed": number}
        body |= {"max_tokens": chance.randint(1, 32), "stream": chance.random() < 0.5}
        body |= chance.choice(_VARIANTS)
        if number % 10 == 0:
            faults = [json.dumps(body).encode()[:-9], *(body | fault for fault in _FAULTS)]
            return f"malformed, {(await ask(self._port, _CHAT, chance.choice(faults)))[0]}"
        if number % 10 in (3, 7):
            return await self._leave(body | {"max_tokens": 400, "ignore_eos": True}, chance)
        status, texts = await self.texts(body)
        self.replies.append((body, texts))
        return f"whole, {status}"

    async def _leave(self, body: dict[str, Any], chance: random.Random) -> str:
        async with asking(self._port, _CHAT, body) as reader:
            if body["stream"] and chance.random() < 0.5:
                await reader.readuntil(b"data: ")
            else:
                await asyncio.sleep(chance.uniform(0, 0.3))
        return "dropped"

    async def texts(self, body: dict[str, Any]) -> tuple[int, list[str]]:
        status, content = await ask(self._port, _CHAT, body)
        texts = [""] * body.get("n", 1)
        for event in events_of(content) if body["stream"] else [json.loads(content)]:
            if "error" in event:
                return 500 if status == 200 else status, texts
            for choice in event["choices"]:
                texts[choice["index"]] += choice.get("delta", choice.get("message")).get(
                    "content", ""
                )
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
        alone = [await self.texts(body | {"stream": False}) for body, _ in self.replies]
        return sum(a != (200, b) for a, (_, b) in zip(alone, self.replies, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _write_model(folder)
        flags = ["--device", "cpu", "--threads", 1, "--length", 512, "--cache-size", 8192]
        with serving(folder, *flags) as (port, pid):
            soak = Soak(port, pid)
            asyncio.run(soak.run(args.clients, args.requests))
            differing = asyncio.run(soak.differing_alone())
            metrics = asyncio.run(soak.metrics())
    leaked = metrics["pages_in_use"] - metrics["pages_remembered"]
    left = metrics["running"] + metrics["waiting"]
    failed = sum(count for name, count in metrics.items() if name.startswith("errors_total 5"))
    failed += metrics.get("sequences_total error", 0)
    print("outcomes:", dict(soak.outcomes))
    print(f"failed: {failed:.0f}; cancelled: {metrics['sequences_total cancelled']:.0f} sequences")
    print(f"left running: {left:.0f}; pages leaked: {leaked:.0f} of {metrics['pages']:.0f}")
    print("resident MB after each quarter:", soak.megabytes)
    print(f"replies that differ from their reply alone: {differing} of {len(soak.replies)}")
    has_grown = max(soak.megabytes) > soak.megabytes[0] * _MOST_GROWTH
    is_unexpected = soak.outcomes.keys() - {"whole, 200", "malformed, 400", "dropped"}
    sys.exit(bool(failed or left or leaked or differing or has_grown or is_unexpected))


if __name__ == "__main__":
    main()
