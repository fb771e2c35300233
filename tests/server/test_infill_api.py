"""Fill-in-the-middle over HTTP, with a tokenizer that has Qwen's tokens for it."""

import json

import pytest
from support import tiny
from transformers import AutoTokenizer

CODE = {"input_prefix": "def f(", "prompt": "x", "input_suffix": "):", "n_predict": 6}
PROMPT = "<|fim_prefix|>def f(x<|fim_suffix|>):<|fim_middle|>"


@pytest.fixture(scope="module")
def coder(serving, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "coder"
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    tokenizer.save_pretrained(folder)
    tiny.llama(vocab_size=len(tokenizer)).save_pretrained(folder)
    with serving("-m", folder, "--length", 100) as server:
        yield lambda path, body: server.ask(path, body | {"model": "coder"})


def test_a_suffix_and_infill_give_what_the_tags_give(coder):
    expected = coder("/v1/completions", {"prompt": PROMPT, "max_tokens": 6}).json
    [choice] = expected["choices"]
    suffixed = coder("/v1/completions", {"prompt": "def f(x", "suffix": "):", "max_tokens": 6}).json
    assert suffixed["choices"] == [choice]
    whole = coder("/infill", CODE).json
    assert (whole["prompt"], whole["content"]) == (PROMPT, choice["text"])
    assert (whole["stop_type"], whole["tokens_predicted"]) == ("limit", 6)
    assert whole["tokens_evaluated"] == expected["usage"]["prompt_tokens"]
    lines = coder("/infill", CODE | {"stream": True}).text.strip().split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line[0] != ":"]
    assert "".join(event["content"] for event in events) == choice["text"]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    stopped = coder("/infill", CODE | {"stop": [choice["text"][-2:]]}).json
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", choice["text"][-2:])


def test_an_editors_request_keeps_the_last_files_that_fit(coder):
    files = [{"filename": "old.py", "text": "a " * 200}, {"filename": "new.py", "text": "b"}]
    editor = {"samplers": ["top_k", "top_p", "infill"], "top_k": 40, "n_indent": 2, "id_slot": 0}
    editor |= {
        "t_max_predict_ms": 500,
        "response_fields": ["prompt", "truncated", "timings/cache_n"],
    }
    for limit in 0, 6:  # with none, it only fills the cache
        reply = coder("/infill", CODE | editor | {"input_extra": files, "n_predict": limit}).json
        assert list(reply) == editor["response_fields"] and reply["truncated"]
        assert "new.py" in reply["prompt"] and "old.py" not in reply["prompt"]
    assert reply["timings/cache_n"] > 10
