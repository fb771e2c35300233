"""Each stage against transformers, or against its definition written the slow way."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import scripted

from treadle import Sampling, TreadleError
from treadle.backends.sampler import Candidates, SampleSpec
from treadle.engine.sampling.dry import LONGEST_MATCH, Dry
from treadle.engine.sampling.logits_processors import FrequencyPenalty, RepetitionPenalty
from treadle.engine.sampling.sampler import Sampler

SIZE, END = 40, 7


def start(prompt=(1, 2, 3), max_tokens=30, width=SIZE, config=None, **settings):
    config = {"eos_token_id": END} | (config or {})
    return scripted.start(None, list(prompt), max_tokens, width=width, config=config, **settings)


def reply(model, **settings):
    return [piece.token for piece in scripted.finish(start(**settings), model)]


@settings(max_examples=150)
@given(
    size=st.sampled_from([5, 300, 5000, 40_001]),
    spread=st.sampled_from([0.01, 1, 3, 8]),
    masked=st.sampled_from([0, 0.5, 0.99]),
    top_k=st.sampled_from([0, 0, 40, 4500]),
    top_p=st.sampled_from([1, 1, 0.01, 0.5, 0.95, 0.9999]),
    min_p=st.sampled_from([0, 0, 1e-4, 0.1]),
    typical_p=st.sampled_from([1, 0.01, 0.5, 0.95]),
    seed=st.integers(0, 99),
)
def test_filters_leave_what_those_of_transformers_do(
    size, spread, masked, top_k, top_p, min_p, typical_p, seed
):
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal(size, np.float32) * spread
    logits[1:][rng.random(size - 1) < masked] = -np.inf
    scores = torch.tensor(logits[None]).double() / 0.8
    for warper, value, off in [
        (transformers.TopKLogitsWarper, top_k, 0),
        (transformers.TopPLogitsWarper, top_p, 1),
        (transformers.MinPLogitsWarper, min_p, 0),
        (transformers.TypicalLogitsWarper, typical_p, 1),
    ]:
        scores = scores if value == off else warper(value)(None, scores)
    expected = scores.softmax(-1)[0].numpy()

    candidates = Candidates(logits, logits.max(), SampleSpec(size, 1 / 0.8, top_k, top_p, min_p))
    if typical_p < 1:
        candidates.keep_typical(typical_p)
    chances = np.zeros(size)
    chances[list(map(candidates.token, range(len(candidates.probs))))] = candidates.probs
    chances /= chances.sum()
    # Among tens of thousands, rounding may move the edge by a token or two.
    slack = 3 if np.count_nonzero(expected) > 200 else 0
    assert np.count_nonzero((chances > 1e-30) != (expected > 1e-30)) <= slack
    assert np.abs(chances - expected).sum() < 1e-5 + slack * 2 * np.median(expected[expected > 0])


@pytest.mark.parametrize(
    ("chance", "spared", "left"), [(1, 9, [1, 3]), (0.3, 9, [1, 3]), (1, 2, [1, 2, 3])]
)
def test_xtc_keeps_the_least_of_the_top_choices(chance, spared, left):
    chances = np.array([0.3, 0.05, 0.5, 0.15], np.float32)
    sampling = Sampling(temperature=1, xtc_probability=chance, seed=0)
    sampler = Sampler(sampling, 4, is_spared=spared.__eq__)
    tokens = [sampler.choose(np.log(chances), position) for position in range(4000)]
    cut = chances * np.isin(range(4), left)
    expected = chance * cut / cut.sum() + (1 - chance) * chances
    np.testing.assert_allclose(np.bincount(tokens) / 4000, expected, atol=0.025)


@pytest.mark.parametrize("penalty", [0.7, 1.6])
def test_a_greedy_reply_equals_that_under_the_processors_of_transformers(penalty):
    model, tokens, bias = scripted.noise(SIZE, [END, 2, 20], 2), [1, 2, 3], {4: 1.5, 9: -np.inf}
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.SequenceBiasLogitsProcessor({(t,): x for t, x in bias.items()}),
            transformers.MinNewTokensLengthLogitsProcessor(3, 20, END),
        ]
    )
    while tokens[-1] != END:
        scores = processors(torch.tensor([tokens]), torch.tensor(model(tokens)[None]))
        tokens.append(int(scores.argmax()))
    config = {"repetition_penalty": penalty}
    assert reply(model, config=config, logit_bias=bias, min_tokens=20) == tokens[3:]
    unpenalized = reply(model, config=config, logit_bias=bias, min_tokens=20, repetition_penalty=1)
    assert unpenalized == reply(model, logit_bias=bias, min_tokens=20) != tokens[3:]


def slow_dry(tokens, allowed, breaker):
    penalties = np.zeros(5)
    for place, token in enumerate(tokens):
        length = 0
        while length < min(place, LONGEST_MATCH):
            if not breaker != tokens[-1 - length] == tokens[place - 1 - length]:
                break
            length += 1
        if token != breaker and length >= allowed:
            penalties[token] = max(penalties[token], 0.8 * 1.1 ** (length - allowed))
    return penalties


@settings(max_examples=150)
@given(
    motif=st.lists(st.integers(0, 3), min_size=1, max_size=8),
    repeats=st.sampled_from([1, 2, 60]),
    moves=st.lists(st.lists(st.integers(0, 4) | st.none(), max_size=3), max_size=25),
    allowed=st.integers(1, 3),
    window=st.none() | st.integers(1, 12),
)
def test_penalties_follow_their_definitions_as_tokens_come_and_go(
    motif, repeats, moves, allowed, window
):
    prompt, written = motif * repeats, []
    logits = np.array([1, -2, 3, -0.5, 0.25], np.float32)
    stages = [
        RepetitionPenalty(1.3, prompt, 5, window),
        FrequencyPenalty(0.5, 0.2, 5, window),
        Dry(0.8, 1.1, allowed, lambda token: token == 3, prompt, window),
    ]
    for move in [[], *moves]:
        for token in move:
            if token is not None:
                written.append(token)
                [stage.push(token) for stage in stages]
            elif written:
                last = written.pop()
                [stage.pop(last) for stage in stages]
        seen = (prompt + written)[-(window or 0) :]
        counts = np.bincount(written[-(window or 0) :], minlength=5)
        judge = transformers.RepetitionPenaltyLogitsProcessor(1.3)
        expected = [
            judge(torch.tensor([seen]), torch.tensor(logits[None]))[0],
            logits - 0.5 * counts - 0.2 * (counts > 0),
            logits - slow_dry(seen, allowed, 3),
        ]
        for stage, wanted in zip(stages, expected, strict=True):
            stage.apply(changed := logits.copy())
            np.testing.assert_allclose(changed, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0, 1, 0]),
        ({"dry_multiplier": 0.6, "dry_base": 2}, [0, 0, 0, 0, 1, 0]),
        ({"presence_penalty": 1.5, "penalty_range": 1}, [0, 1, 0, 1, 0, 1]),
        ({"presence_penalty": 9, "allowed_token_ids": [3, 4]}, [3, 4, 3, 3, 3, 3]),
        ({"presence_penalty": 9, "stop_token_ids": [2], "ignore_eos": True}, [0, 1, 2]),
    ],
)
def test_penalties_break_a_loop(setting, expected):
    assert reply(lambda _: -np.arange(SIZE, dtype="f"), max_tokens=6, **setting) == expected


def test_logprobs_are_the_models_own_and_finite():
    def model(tokens):
        logits = scripted.noise(3010)(tokens)
        logits[5], logits[3000:] = -np.inf, 50
        return logits

    generation = start(width=3000, logprobs=4, top_k=1, logit_bias={9: 99}, max_tokens=1)
    [piece] = scripted.finish(generation, model)
    expected = torch.tensor(model([1, 2, 3])[:3000]).log_softmax(-1)
    assert (piece.token, piece.logprobs.chosen) == (9, pytest.approx(expected[9].item()))
    tokens, values = zip(*piece.logprobs.top, strict=True)
    assert list(tokens) == expected.topk(4).indices.tolist()
    np.testing.assert_allclose(values, expected.topk(4).values, rtol=1e-6)
    for count in (0, 100):
        [piece] = scripted.finish(start(logprobs=count, max_tokens=1), model)
        json.dumps(asdict(piece), allow_nan=False)
        assert len(piece.logprobs.top) == min(count, SIZE - 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("narrow", ["temperature", "top_p", "typical_p"])
@pytest.mark.parametrize("value", [0.0001, 1e-300])
def test_extreme_settings_under_masks_give_an_allowed_token(narrow, value):
    allowed = {3, 4, 4999}
    tokens = reply(
        scripted.noise(5000),
        width=5000,
        logit_bias=dict.fromkeys(set(range(5000)) - allowed - {END}, -np.inf),
        min_tokens=99,
        dry_multiplier=100,
        dry_base=100,
        xtc_probability=0.5,
        seed=0,
        **{narrow: value},
    )
    assert len(tokens) == 30 and set(tokens) <= allowed


def test_no_token_to_choose_and_broken_logits_are_told_apart():
    generation = start(logit_bias=dict.fromkeys(range(SIZE), -np.inf))
    with pytest.raises(TreadleError, match="forbid every token"):
        generation.accept_logits(np.zeros(SIZE, np.float32))
    for each in (generation, start(typical_p=0.5), start(logprobs=1)):
        with pytest.raises(TreadleError, match="not finite"):
            each.accept_logits(np.full(SIZE, np.nan, np.float32))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"config": {"repetition_penalty": "1"}}, "generation config, repetition_penalty"),
        ({"frequency_penalty": np.nan}, "frequency_penalty"),
        ({"dry_allowed_length": 0}, "dry_allowed_length"),
        ({"dry_sequence_breakers": [1]}, "dry_sequence_breakers"),
        ({"logit_bias": [1]}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "token id in logit_bias"),
        ({"logit_bias": {SIZE: 1}}, "from 0 to 39"),
        ({"logit_bias": {1: np.inf}}, r"logit_bias\[1\]"),
        ({"logit_bias": {1: None}}, "logit_bias"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 101}, "from 0 to 100"),
        ({"banned_strings": "a" * 10**7}, "at most"),
        ({"banned_strings": "a"}, "no tokenizer"),
        ({"token_healing": True}, "no tokenizer"),
        ({"regex": "a"}, "no tokenizer"),
        ({"regex": "a", "grammar": "b"}, "regex and grammar"),
        ({"json_schema": {"a": {1}}}, "not JSON data"),
        ({"json_schema": 5}, "json_schema"),
    ],
)
def test_bad_settings_are_refused_by_name(setting, cause):
    with pytest.raises(TreadleError, match=cause):
        start(**setting)
