"""Time speculative decoding against plain decoding, and a chat's second turn against its first.

python benchmarks/generator.py MODEL [--text FILE] [--draft DRAFT] [--rounds 3] [WORK ...]
"""

import argparse
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from compare import spread

from treadle import LLM, Result, Sampling
from treadle.engine.speculative.drafter import Drafts

GREEDY = Sampling(temperature=0)
SAMPLED = Sampling(temperature=0.8, top_p=0.95, seed=1, ignore_eos=True)
CODE = Path(__file__).with_name("long_run.py").read_text()
# What is asked, with the start of the text in place of {}, and how the reply is sampled.
REQUESTS = {
    "quote": ("Repeat this text word for word.\n\n{}", GREEDY),
    "edit": ("Rename `args` to `flags`, and give the whole file.\n\n```python\n{code}```", GREEDY),
    "summary": ("Summarize this text.\n\n{}", GREEDY),
    "question": ("Explain how a loom works.", GREEDY),
    "story": ("Write a story about a weaver.", SAMPLED),
    "numbers": ("Go on with these random numbers: 41, 7, 93, 58, 12, 66, 85, 30,", SAMPLED),
}
CHATS = [
    "How can I learn a new language as an adult?",
    "Why do we have seasons?",
    "Write a friendly note to a neighbour whose dog barks at night.",
    "What should I cook tonight? I have rice, eggs and some vegetables.",
    "Explain recursion to a new programmer, with an example.",
    "Tell me a short story about a fox who wants to fly.",
    "How do vaccines work?",
    "I have a weekend in Lisbon. What should I do?",
    "Is it better to rent or to buy a home?",
    "Write a product description for a steel water bottle.",
    "Who was Ada Lovelace, and why is she remembered?",
    "My laptop has become slow. How can I fix that?",
    "How do I keep a tomato plant alive on a balcony?",
    "What is inflation? Keep it simple.",
    "Help me to write a toast for my sister's wedding.",
    "Recommend three science fiction novels, and say why.",
    "What is the difference between a list and a tuple in Python?",
    "I keep putting off my work. What can I do about it?",
]
# The useless one comes last, as the engine learns from it to distrust its drafter.
WORKS = ["chat", *REQUESTS, "turn", "useless"]
_TEXT_CHARACTERS, _CHAT_TOKENS, _TURN_TOKENS = 1000, 4000, 30


def compare(llms: list[LLM], name: str, requests: list[tuple[str, Sampling]], tokens: int) -> None:
    """Time each request on two models in turn: the first without drafts, the second with them."""
    pairs: list[list[Result]] = [
        [
            llm.chat([{"role": "user", "content": content}], sampling, max_tokens=tokens)
            for llm in llms
        ]
        for content, sampling in requests
    ]
    if any(plain.tokens != drafted.tokens for plain, drafted in pairs):
        raise SystemExit(f"speculation changed a reply of {name}")
    rates = [median(pair[index].tokens_per_second for pair in pairs) for index in (0, 1)]
    ratios = [drafted.tokens_per_second / plain.tokens_per_second for plain, drafted in pairs]
    seconds = [sum(pair[index].decode_seconds for pair in pairs) for index in (0, 1)]
    accepted = sum(drafted.accepted_drafts for _, drafted in pairs)
    print(
        f"{name}: {rates[0]:.1f} tokens/s plain and {rates[1]:.1f} with drafts, which gave "
        f"{accepted} of {sum(len(plain.tokens) for plain, _ in pairs)} tokens; "
        f"ratio {spread(ratios, '.2f')}, and {seconds[0] / seconds[1]:.3f} in all",
        flush=True,
    )


def ordinary_chats(rounds: int) -> list[tuple[str, Sampling]]:
    """Six for each round. They differ, as n-grams would gain from a topic that came before."""
    chats = enumerate(islice(cycle(CHATS), 6 * rounds))
    return [(content, Sampling(temperature=0.7, seed=seed)) for seed, content in chats]


def wrong_drafts() -> AbstractContextManager[Any]:
    """Makes any drafter useless: it is as slow and as sure as ever, but of the wrong token."""
    add = Drafts.add

    def add_wrong(drafts: Drafts, token: int, *features: Any, **limits: Any) -> None:
        add(drafts, abs(token - 1), *features, **limits)

    return patch.object(Drafts, "add", add_wrong)


def second_turn(llm: LLM, rounds: int) -> None:
    """Time what the prefix cache leaves of a second turn, on random ids that suit any model."""
    rng, shares = np.random.default_rng(0), []
    for _ in range(rounds):
        history, turn = (rng.integers(30000, size=n).tolist() for n in (_CHAT_TOKENS, _TURN_TOKENS))
        first = llm.generate(history, replace(SAMPLED, seed=2), max_tokens=20)
        second = llm.generate(history + first.tokens + turn, max_tokens=1)
        shares.append(second.prompt_seconds / first.prompt_seconds)
    print(f"second turn: {spread(shares, '.1%')} of {first.prompt_seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("works", nargs="*", default=WORKS, metavar="WORK", help=", ".join(WORKS))
    parser.add_argument("--text", type=Path, help="English prose, for quote and summary")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    if unknown := set(args.works) - set(WORKS):
        parser.error(f"there is no work called {unknown.pop()}")
    if not args.text and {"quote", "summary"} & set(args.works):
        parser.error("quote and summary need --text")
    text = args.text.read_text("utf-8").strip()[:_TEXT_CHARACTERS] if args.text else ""
    llms = [LLM(args.model, device="cpu", draft=draft) for draft in (None, args.draft)]
    for llm in llms:
        llm.warmup()
    for name in args.works:
        if name == "turn":
            second_turn(llms[1], args.rounds)
        elif name in REQUESTS:
            request, sampling = REQUESTS[name]
            requests = [(request.format(text, code=CODE), sampling)] * args.rounds
            compare(llms, name, requests, args.tokens)
        else:
            with wrong_drafts() if name == "useless" else nullcontext():
                compare(llms, name, ordinary_chats(args.rounds), args.tokens)


if __name__ == "__main__":
    main()
