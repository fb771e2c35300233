"""Samplers and constraints, through a real model and the command line."""

import json
import math
import re

import pytest
import torch
from support import scripted, tiny

from treadle import LLM, Sampling, TreadleError
from treadle.cli.main import main

STORY = "Once upon a time,"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


def test_requests_in_one_batch_leave_each_other_alone(smol):
    repeatable = [
        Sampling(seed=1),
        Sampling(temperature=0, regex="[ a-z]{200}"),
        Sampling(seed=2, temperature=0.0001, json_schema=CITY),
        Sampling(seed=3, top_p=0.0001, regex="[ a-z]{200}"),
        Sampling(seed=4, xtc_probability=0.5, dry_multiplier=1, repetition_penalty=1.2),
    ]
    alone = [smol.generate(STORY, each, max_tokens=12).tokens for each in repeatable]
    impossible = Sampling(regex=" a1", logit_bias={smol.tokenizer.encode("1")[0]: -math.inf})
    failing, unseeded, *streams = (
        smol.stream(STORY, each, max_tokens=12)
        for each in [impossible, Sampling(temperature=1), *repeatable]
    )
    next(failing), next(unseeded)
    firsts = [next(stream) for stream in streams]  # all of them have now begun
    rests = [list(stream) for stream in streams]
    assert [[p.token for p in (a, *b)] for a, b in zip(firsts, rests, strict=True)] == alone
    with pytest.raises(TreadleError, match="forbid every token"):
        list(failing)
    unseeded.close()


def test_a_chat_answers_to_a_schema_and_a_bad_one_is_refused_at_once(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    result = smol.chat(question, Sampling(json_schema=CITY), max_tokens=30)
    assert (json.loads(result.text), result.finish_reason) == ({"city": "Paris"}, "stop")
    with pytest.raises(TreadleError, match="json_schema"):
        smol.stream(STORY, Sampling(json_schema={"type": "city"}))


def test_logprobs_are_those_of_the_logits(smol):
    session = smol.session().feed(STORY)
    for piece in smol.stream(STORY, Sampling(top_k=1, logprobs=2), max_tokens=3):
        expected = torch.tensor(session.logits).double().log_softmax(-1)
        assert piece.logprobs.chosen == pytest.approx(expected[piece.token].item(), abs=1e-5)
        assert [token for token, _ in piece.logprobs.top] == expected.topk(2).indices.tolist()
        session.feed([piece.token])


@pytest.mark.parametrize("end", [2, 100, 101], ids=["tokenizer", "config", "config too"])
def test_the_tokenizers_end_ids_and_the_models_all_count(smol, end):
    model = scripted.noise(smol.tokenizer.size, [end])
    for ignore_eos, length in [(False, 1), (True, 3)]:
        request = {"config": {"eos_token_id": [100, 101]}, "ignore_eos": ignore_eos}
        generation = scripted.start(smol.tokenizer, [5], 3, **request)
        assert len(scripted.finish(generation, model)) == length


def test_a_ban_rewinds_the_cache_as_if_the_words_had_never_been_written(smol):
    free = smol.generate(STORY, max_tokens=12)
    words = smol.tokenizer.decode(free.tokens[3:6])
    session = smol.session().feed(STORY)
    banned = session.generate(Sampling(banned_strings=words.upper()), max_tokens=12)
    assert words not in banned.text and len(banned.tokens) == 12
    assert banned.tokens[:3] == free.tokens[:3] and banned.tokens[3] != free.tokens[3]
    prompt = smol.tokenizer.encode(STORY)
    assert session.tokens == prompt + banned.tokens
    assert banned.tokens[4:] == smol.generate(prompt + banned.tokens[:4], max_tokens=8).tokens


def test_speculation_changes_no_stage(eager):
    prompt = "one two three four five six seven, " * 8 + "one two"
    sampling = Sampling(
        seed=1,
        temperature=0.3,
        xtc_probability=0.05,
        frequency_penalty=0.05,
        banned_strings="seven, one two three",
        token_healing=True,
        logprobs=1,
    )
    results = []
    for draft in (None, "ngram"):
        with LLM(tiny.SMOL, device="cpu", draft=draft) as llm:
            results.append(llm.generate(prompt, sampling, max_tokens=30))
    plain, drafted = results
    assert drafted.accepted_drafts
    assert (drafted.tokens, drafted.logprobs) == (plain.tokens, plain.logprobs)


def test_healing_completes_a_word_that_the_prompt_cuts(smol):
    cut, healing = "The capital of France is Par", Sampling(token_healing=True, temperature=0)
    whole = smol.generate("The capital of France is", max_tokens=4)
    session = smol.session().feed(cut)
    for result in (
        session.generate(healing, max_tokens=4),
        *smol.generate(cut, healing, max_tokens=4, n=2),
    ):
        assert (" Par" + result.text, result.tokens) == (whole.text, whole.tokens)
    assert session.tokens == smol.tokenizer.encode(cut)[:-1] + whole.tokens


def test_a_healed_prompt_is_scored_to_its_end(smol):
    plain, healed = (
        smol.submit("In Par", Sampling(token_healing=heals), max_tokens=1, prompt_logprobs=True)
        for heals in (False, True)
    )
    assert healed.result().prompt_logprobs == plain.result().prompt_logprobs != []


def test_a_chat_is_not_healed(smol):
    messages = [{"role": "user", "content": "Hi"}]
    plain = smol.chat(messages, max_tokens=2)
    assert smol.chat(messages, Sampling(token_healing=True), max_tokens=2).tokens == plain.tokens


def generated(capsys, *flags):
    assert main(["generate", "-m", tiny.SMOL, "--device", "cpu", "--max-tokens", "9", *flags]) == 0
    return capsys.readouterr().out


def test_flags_reach_the_samplers(capsys, smol, tmp_path):
    (tmp_path / "digits.gbnf").write_text('root ::= " " [0-9]{8}')
    [one] = smol.tokenizer.encode("1")
    flags = ["--grammar", f"@{tmp_path / 'digits.gbnf'}", "--logit-bias", f"{one}=-inf"]
    text = generated(capsys, STORY, *flags, "--presence-penalty", "100")
    assert re.fullmatch(" [02-9]{8}\n", text) and len(set(text.strip())) == 8


def test_json_has_the_logprobs(capsys):
    [result] = json.loads(generated(capsys, STORY, "--logprobs", "2", "--json"))
    assert [each["top"][0] for each in result["logprobs"]] == [
        [token, each["chosen"]]
        for token, each in zip(result["tokens"], result["logprobs"], strict=True)
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--logit-bias", "5"], "42=-1.5"), (["--json-schema", "@nowhere"], "cannot read nowhere")],
)
def test_a_malformed_flag_is_explained(capsys, flags, cause):
    with pytest.raises(SystemExit):
        generated(capsys, STORY, *flags)
    assert cause in capsys.readouterr().err
