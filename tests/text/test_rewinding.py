"""Banned strings and token healing, which both take tokens back."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripted import accept, finish, finish_on_a_device, noise, reciting, start, text_of

from treadle import TreadleError

ALPHABET = "the 🦙é"


@settings(max_examples=150)
@given(
    banned=st.lists(st.text(ALPHABET, min_size=1, max_size=4), min_size=1, max_size=4),
    stop=st.lists(st.text(ALPHABET, min_size=2, max_size=3), max_size=1),
    others=st.sampled_from([{}, {"token_healing": True}, {"dry_multiplier": 1, "logprobs": 1}]),
    seed=st.integers(0, 99),
)
def test_no_banned_string_is_written_and_nothing_else_changes(ours, banned, stop, others, seed):
    tokenizer = ours["spm/model"]
    model = noise(tokenizer.size, tokenizer.encode("the he t e 🦙é<|im_start|>")[1:], 6)
    prompt, request = tokenizer.encode("Hello t"), {"seed": seed, "stop": stop, **others}
    generation = start(tokenizer, prompt, banned_strings=banned, **request)
    text = text_of(finish(generation, model))
    assert not any(string in text.casefold() for string in banned + stop)
    whole = tokenizer.decode(generation.tokens, special=False).removeprefix("Hello t")
    before_stop = whole.split(stop[0])[0] if stop else whole
    assert text.rstrip("\ufffd") == before_stop.rstrip("\ufffd")
    twin = start(tokenizer, prompt, banned_strings=banned, **request)
    assert finish_on_a_device(twin, model) == generation.tokens
    free = start(tokenizer, prompt, **request)
    finish(free, model)
    if not any(
        string in tokenizer.decode(free.tokens, special=False)[7:].lower() for string in banned
    ):
        assert generation.tokens == free.tokens


@pytest.mark.parametrize(
    ("banned", "first", "second"),
    [
        ("AS an ai", "Well, as an AI model", "Well, here it is"),
        ("s an", "Well, as an AI model", "Well, here it is"),
        ("🦙!", "A🦙!", "A cat"),
        ("ell", "Well", "Fine"),
    ],
)
def test_a_ban_goes_back_to_the_token_that_began_it(ours, banned, first, second):
    tokenizer = ours["smol/json"]
    replies = [[*tokenizer.encode(text), 2] for text in (first, second)]
    generation = start(tokenizer, [5], banned_strings=banned, frequency_penalty=0.1)
    assert text_of(finish(generation, reciting(tokenizer.size, [5], *replies))) == second


def test_pieces_wait_only_while_a_ban_could_take_them(ours):
    tokenizer = ours["smol/json"]
    reply = tokenizer.encode("one two three four two three")
    generation = start(tokenizer, [5], len(reply), banned_strings="two three five")
    model = reciting(tokenizer.size, [5], reply)
    given = [text_of(accept(generation, model(generation.tokens))) for _ in reply]
    assert given == ["one", "", "", " two three four", "", " two three"]


def test_what_replaces_a_banned_token_is_drawn_fairly(ours):
    tokenizer = ours["spm/model"]
    tokens = sorted(tokenizer.starting_with(letter)[0] for letter in (b"a", b"b", b"c"))
    logits = np.full(tokenizer.size, -np.inf, np.float32)
    logits[tokens] = np.log([0.8, 0.05, 0.15])
    counts = Counter(
        accept(start(tokenizer, [1], 1, banned_strings="a", seed=seed), logits)[0].text
        for seed in range(600)
    )
    assert counts["b"] / 600 == pytest.approx(0.25, abs=0.05) and not counts["a"]


def test_bans_that_leave_too_little_are_an_error(ours):
    tokenizer = ours["smol/json"]
    generation = start(tokenizer, [5], banned_strings=" ")
    with pytest.raises(TreadleError, match="ban fewer"):
        finish(generation, noise(tokenizer.size, tokenizer.starting_with(b" ")))


@pytest.mark.parametrize("name", ["smol/json", "gpt2/gguf", "spm/model", "spm/json"])
@pytest.mark.parametrize("prompt", ["Hello th", "Hello ", "Hello 🦙"])
def test_healing_respells_the_last_token_and_gives_only_new_text(ours, name, prompt):
    tokenizer = ours[name]
    ids, model = tokenizer.encode(prompt), noise(tokenizer.size)
    generation = start(tokenizer, ids, 3, token_healing=True)
    assert generation.tokens == ids[:-1]
    pieces = finish(generation, model)
    last = tokenizer.token_bytes(ids[-1])
    longer = [t for t in range(tokenizer.size) if tokenizer.token_bytes(t).startswith(last)]
    assert pieces[0].token == max(longer, key=model(ids[:-1]).__getitem__)
    whole = tokenizer.decode(generation.tokens, special=False)
    assert (prompt + text_of(pieces)).rstrip("\ufffd") == whole.rstrip("\ufffd")
    assert len(pieces) == 3


@pytest.mark.parametrize(
    ("prompt", "request_"),
    [("a", {}), ("a<|im_start|>", {}), ("a b", {"max_tokens": 0}), ("a b", {"regex": "c"})],
)
def test_what_cannot_be_healed_is_left_whole(ours, prompt, request_):
    tokenizer = ours["smol/json"]
    generation = start(tokenizer, prompt, token_healing=True, **request_)
    assert generation.tokens == tokenizer.encode(prompt)
