import json
import re
import subprocess
import sys

import numpy as np
import pytest
from support.breadth import by_default
from support.scripted import finish, noise, reciting, start, text_of

from treadle import TreadleError
from treadle.text.tokenizers.auto import choose_tokenizer
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

NAMES = ["smol/json", "smol/gguf", "spm/model", "spm/json", "spm/gguf", "world"]
SCHEMA = {
    "type": "object",
    "properties": {
        "név 🦙": {"type": "string", "maxLength": 6},
        "<|im_start|></s>": {"type": "integer", "minimum": 3, "maximum": 40},
    },
    "required": ["név 🦙", "<|im_start|></s>"],
    "additionalProperties": False,
}
THINKING = (
    "{{ messages[0].content }}<|im_start|>"
    "{% if mode == 'on' %}<think>\n{% elif mode == 'off' %}<think>\n\n</think>\n\n{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizers(ours):
    return ours | {"world": choose_tokenizer({}, None, 65536, is_rwkv=True)}


@pytest.fixture(scope="module")
def thinker(spm_metadata):
    """It has a token for <think>, and spells </think> in several."""
    return tokenizer_from_gguf(spm_metadata | {"tokenizer.chat_template": THINKING})


def answer(tokenizer, seed, **settings):
    model = noise(tokenizer.size + 9, [*tokenizer.end_ids, tokenizer.size])
    generation = start(tokenizer, "Say", 200, width=tokenizer.size + 9, seed=seed, **settings)
    pieces = finish(generation, model)
    assert pieces[-1].finish_reason == "stop"
    return text_of(pieces)


def check_record(text):
    name, count = json.loads(text).values()
    assert list(json.loads(text)) == SCHEMA["required"]
    assert len(name) <= 6 and count in range(3, 41)


@pytest.mark.parametrize("name", NAMES)
def test_random_logits_give_only_what_is_allowed(tokenizers, name):
    pattern = r"( [a-zé]{1,5}){2} = [0-9]{2,}"
    lark = 'start: WORD WORD " = " /[0-9]{2,}/\nWORD: / [a-zé]{1,5}/'
    gbnf = 'root ::= word word " = " [0-9] [0-9]+\nword ::= " " [a-zé]{1,5}'
    for seed in range(3):
        check_record(answer(tokenizers[name], seed, json_schema=SCHEMA, top_k=5 * seed))
        for setting in ({"regex": pattern}, {"grammar": lark}, {"grammar": gbnf}):
            assert re.fullmatch(pattern, answer(tokenizers[name], seed, **setting))


def test_a_constraint_does_not_change_a_reply_that_keeps_to_it(ours):
    tokenizer = ours["smol/json"]
    reply = tokenizer.encode(json.dumps({"city": "Paris", "sights": [1, 2]}))
    generation = start(tokenizer, [5], json_schema='{"type": "object"}')
    finish(generation, reciting(tokenizer.size, [5], reply))
    assert generation.tokens[1:] == reply


@pytest.mark.parametrize("name", by_default(NAMES, "smol/json"))
def test_a_long_forced_text_gets_its_usual_tokens_a_little_at_a_time(tokenizers, name, monkeypatch):
    tokenizer, lengths = tokenizers[name], []
    text = ("The weaver at the café 🦙 presses the treadle" * 9 + "=" * 700) * 4
    encode, expected = tokenizer.encode, tokenizer.encode(text, continues=True)

    def counted(part, **options):
        lengths.append(len(part))
        return encode(part, **options)

    monkeypatch.setattr(tokenizer, "encode", counted)
    generation = start(tokenizer, [5], 10_000, regex=text + "The end")
    pieces = finish(generation, lambda tokens: np.zeros(tokenizer.size, np.float32))
    assert text_of(pieces) == text + "The end"
    assert generation.tokens[1 : len(expected) + 1] == expected
    assert max(lengths) < len(text) / 2


def test_constraints_work_with_the_other_stages(ours):
    tokenizer = ours["spm/model"]
    assert len(answer(tokenizer, 0, regex="[0-9]+", min_tokens=7)) == 7
    assert answer(tokenizer, 0, regex="a{2}", min_tokens=7) == "aa"
    assert answer(tokenizer, 0, regex="ab", ignore_eos=True) == "ab"
    assert answer(tokenizer, 0, regex="") == ""
    for seed in range(10):
        text = answer(tokenizer, seed, regex="[0-2]{12}", banned_strings=["01", "222"])
        assert re.fullmatch("[0-2]{12}", text) and not re.search("01|222", text)


def test_a_grammar_may_name_special_tokens(ours):
    tokenizer = ours["smol/json"]
    generation = start(tokenizer, [5], grammar='start: "a" <|im_start|> "b" <|im_end|>')
    finish(generation, noise(tokenizer.size))
    assert tokenizer.decode(generation.tokens[1:]) == "a<|im_start|>b<|im_end|>"


def test_an_end_token_that_spells_text_cannot_cut_the_answer_short(ours):
    tokenizer = ours["smol/json"]
    [end] = tokenizer.encode("1")
    generation = start(tokenizer, [5], regex="[0-9]{4}", config={"eos_token_id": end})
    assert re.fullmatch("[02-9]{4}", text_of(finish(generation, noise(tokenizer.size, [end]))))


@pytest.mark.parametrize(
    ("mode", "thoughts"),
    [("on", "Hm, {so.</think>\n"), ("off", ""), ("free", "<think>Hm.</think>\n"), ("free", "")],
)
@pytest.mark.parametrize("constrained", [True, False])
def test_reasoning_is_told_apart_and_left_free(thinker, mode, thoughts, constrained):
    prompt = thinker.encode_chat([{"role": "user", "content": "Use <think>"}], mode=mode)
    rest = "<think>Oh" if mode == "off" else "Oh"
    reply = [*thinker.encode(thoughts + rest, continues=True), *thinker.end_ids]
    generation = start(thinker, prompt, 200, json_schema=SCHEMA if constrained else None)
    second_best = thinker.encode(thoughts + "{", continues=True)
    pieces = finish(generation, reciting(thinker.size, prompt, reply, second_best))
    assert text_of(piece for piece in pieces if piece.is_reasoning) == thoughts
    said = text_of(piece for piece in pieces if not piece.is_reasoning)
    if constrained:
        check_record(said)
    else:
        assert said == rest


def test_reasoning_neither_ends_the_reply_nor_runs_into_the_answer(ours):
    tokenizer = ours["smol/json"]
    prompt, [overrun] = tokenizer.encode("<think>"), tokenizer.encode(">.")
    thoughts = tokenizer.encode("Hm</think")
    replies = [[2], [*thoughts, overrun], [*thoughts, *tokenizer.encode(">")]]
    pieces = finish(
        start(tokenizer, prompt, regex="yes"), reciting(tokenizer.size, prompt, *replies)
    )
    assert re.fullmatch("Hm</think>\n*yes", text_of(pieces))


@pytest.mark.parametrize(
    "setting",
    [
        {"json_schema": "{"},
        {"json_schema": {"type": "thing"}},
        {"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}},
        {"json_schema": {"$ref": "#/nowhere"}},
        {"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000},
        {"regex": "(a"},
        {"regex": "\ud800"},
        {"regex": "[^\\s\\S]"},
        {"grammar": "start: missing"},
        {"grammar": "root ::= ("},
        {"grammar": "root ::= " + "(" * 5000},
        {"grammar": ""},
    ],
    ids=lambda setting: ascii(setting)[:40],
)
def test_a_bad_constraint_is_refused_with_the_request(ours, setting):
    with pytest.raises(TreadleError, match=f"^the {next(iter(setting))} cannot be used .*it$"):
        start(ours["spm/model"], [1], **setting)


def test_llguidance_is_imported_only_when_it_is_used():
    script = "import sys, treadle.llm, treadle.text.grammar; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
