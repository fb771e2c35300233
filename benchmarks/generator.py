"""Time speculative decoding against plain decoding, and a chat's second turn against its first.

python benchmarks/generator.py MODEL --text FILE [--draft ngram] [--rounds 3] [WORK ...]
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
from compare import spread

from treadle import LLM, Result, Sampling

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
_TEXT_CHARACTERS, _CHAT_TOKENS, _TURN_TOKENS = 1000, 4000, 30


def speculation(llms: list[LLM], name: str, text: str, tokens: int, rounds: int) -> None:
    """Time one request on two models: the first without drafts, and the second with them."""
    request, sampling = REQUESTS[name]
    content = request.format(text[:_TEXT_CHARACTERS], code=CODE)
    pairs: list[list[Result]] = [
        [
            llm.chat([{"role": "user", "content": content}], sampling, max_tokens=tokens)
            for llm in llms
        ]
        for _ in range(rounds)
    ]
    if any(plain.tokens != drafted.tokens for plain, drafted in pairs):
        raise SystemExit(f"speculation changed the reply to {name}")
    rates = [median(pair[index].tokens_per_second for pair in pairs) for index in (0, 1)]
    ratios = [drafted.tokens_per_second / plain.tokens_per_second for plain, drafted in pairs]
    print(
        f"{name}: {rates[0]:.1f} tokens/s plain and {rates[1]:.1f} with drafts, of which "
        f"{pairs[-1][1].accepted_drafts} were accepted; ratio {spread(ratios, '.2f')}",
        flush=True,
    )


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
    parser.add_argument("works", nargs="*", default=[*REQUESTS, "turn"], metavar="WORK")
    parser.add_argument("--text", type=Path, required=True, help="English prose")
    parser.add_argument("--draft", default="ngram")
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    llms = [LLM(args.model, device="cpu", draft=draft) for draft in (None, args.draft)]
    for name in args.works:
        if name == "turn":
            second_turn(llms[1], args.rounds)
        else:
            speculation(llms, name, args.text.read_text("utf-8").strip(), args.tokens, args.rounds)


if __name__ == "__main__":
    main()
