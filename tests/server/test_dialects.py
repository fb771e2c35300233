"""The fields of vLLM, llama.cpp, TabbyAPI and Ollama are obeyed, or refused by name."""

import json
import math

import pytest
from support.replies import text_in

from treadle import Sampling
from treadle.server.apis.completions import CompletionBody
from treadle.server.apis.responses.body import ResponsesBody
from treadle.server.bodies.chat import ChatBody
from treadle.server.errors import as_api_error

HELLO = [{"role": "user", "content": "Hello"}]
SEVEN, OBJECT = {"const": 7}, {"type": "object"}


def body(fields, kind=ChatBody):
    return kind.model_validate_json(json.dumps({"messages": HELLO, "prompt": "a", **fields}))


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"guided_json": SEVEN}, {"json_schema": SEVEN}),
        ({"guided_json": json.dumps(SEVEN), "grammar_string": ""}, {"json_schema": SEVEN}),
        ({"guided_regex": "a", "json_schema": {}}, {"regex": "a"}),
        ({"guided_choice": ["a", '"']}, {"grammar": 'start: "a" | "\\""'}),
        ({"structured_outputs": {"json": SEVEN, "regex": None}}, {"json_schema": SEVEN}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": OBJECT}),
        ({"structured_outputs": {"grammar": "g"}}, {"grammar": "g"}),
        ({"format": "json"}, {"json_schema": OBJECT}),
        ({"format": SEVEN, "response_format": {"type": "json_object"}}, {"json_schema": SEVEN}),
        ({"response_format": {"type": "json_object", "schema": SEVEN}}, {"json_schema": SEVEN}),
        ({"repeat_penalty": 2, "repeat_last_n": 9}, {"repetition_penalty": 2, "penalty_range": 9}),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"rep_pen": 2, "rep_pen_range": 0, "repeat_last_n": 0}, {"repetition_penalty": 2}),
        ({"rep_pen_range": 9, "dry_penalty_last_n": 8}, {"penalty_range": 9, "dry_range": 8}),
        ({"options": {"top_k": 3, "seed": -1, "num_ctx": 9}}, {"top_k": 3}),
        ({"logit_bias": [[1, False], [2, 0], [3, 1]]}, {"logit_bias": {1: -math.inf, 2: 0, 3: 1}}),
        ({"stop": ["a", 1], "stop_token_ids": [2]}, {"stop": "a", "stop_token_ids": [2, 1]}),
        ({"allowed_tokens": "1,2"}, {"allowed_token_ids": [1, 2]}),
        ({"stop_sequences": ["a"]}, {"stop": "a"}),
        ({"bad_words": ["a"]}, {"banned_strings": "a"}),
        ({"include_stop_str_in_output": True}, {"include_stop": True}),
        ({"thinking_token_budget": 9}, {"reasoning_budget": 9}),
        ({"reasoning_budget_tokens": 0}, {"reasoning_budget": 0}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning_budget": 9}),
        ({"reasoning": {"max_tokens": 9}}, {"reasoning_budget": 9}),
        (
            {"samplers": ["top_k", "temperature"], "top_k": 3, "temperature": 2, "min_p": 0.5},
            {"top_k": 3, "temperature": 2, "temperature_last": True}
            | {"top_p": 1, "min_p": 0, "repetition_penalty": 1},
        ),
        ({"seed": -1, "reasoning_budget": -1, "repeat_last_n": -1, "dry_range": 0}, {}),
        ({"logit_bias": [], "stop": [], "allowed_token_ids": [], "lora": [], "options": []}, {}),
        ({"mirostat": 0, "mirostat_tau": 5, "tfs": 1, "top_n_sigma": -1, "min_keep": 0}, {}),
        ({"min_temp": 1, "max_temp": 1, "skip_special_tokens": True, "best_of": 1}, {}),
        ({"user": "a", "keep_alive": "5m", "cache_prompt": True, "id_slot": 0, "novel": 1}, {}),
    ],
    ids=str,
)
def test_their_sampling_is_ours(kind, theirs, ours):
    assert body(theirs, kind).sampling(None) == Sampling(**ours)


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
def test_a_limit_has_many_names(kind):
    for name in "max_tokens", "max_completion_tokens", "n_predict", "num_predict", "max_length":
        assert [body({name: n}, kind).max_tokens for n in (0, 5, -1)] == [0, 5, None]
    assert body({"options": {"num_predict": 5}, "n_cmpl": 2}, kind).max_tokens == 5
    assert body({"n_cmpl": 2}, kind).n == 2


@pytest.mark.parametrize(
    "switch",
    [
        lambda is_on: {"enable_thinking": is_on},
        lambda is_on: {"think": is_on},
        lambda is_on: {"think": "low" if is_on else "none"},
        lambda is_on: {"thinking": {"type": "enabled" if is_on else "disabled"}},
        lambda is_on: {"reasoning": {"enabled": is_on}},
        lambda is_on: {"reasoning": {"effort": "high" if is_on else "none"}},
        lambda is_on: {"enable_thinking": not is_on, "template_vars": {"enable_thinking": is_on}},
    ],
)
def test_thinking_has_many_switches(switch):
    assert [body(switch(on)).variables["enable_thinking"] for on in (True, False)] == [True, False]


def test_a_tools_type_may_be_left_out():
    tool = {"function": {"name": "f"}}
    assert body({"tools": [tool], "tool_choice": tool}).chosen_tool == "f"


def test_a_response_takes_the_reasoning_of_a_chat():
    asked = {"input": "a", "reasoning": {"effort": "low", "max_tokens": 9}, "logprobs": True}
    chat = ResponsesBody.model_validate(asked).translated(None).chat
    assert (chat.reasoning_effort, chat.reasoning_budget, chat.logprobs) == ("low", 9, True)


def test_a_prefill_has_many_forms():
    start = {"role": "assistant", "content": "It is"}
    for fields in (
        {"response_prefix": "It is"},
        {"messages": [*HELLO, start | {"prefix": True}]},
        {"messages": [*HELLO, start], "continue_final_message": "content"},
    ):
        chat = body(fields)
        assert chat.variables["continue_final_message"] and text_in(chat.messages[-1]) == "It is"


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat_mode": 2},
        {"options": {"mirostat": 1}},
        {"dynatemp_range": 0.5},
        {"max_temp": 2},
        {"tfs_z": 0.9},
        {"top_n_sigma": 1},
        {"adaptive_target": 0.5},
        {"use_beam_search": True},
        {"best_of": 2},
        {"echo": True},
        {"prompt_logprobs": 0},
        {"skip_special_tokens": False},
        {"truncate_prompt_tokens": 9},
        {"chat_template": "a"},
        {"reasoning_format": "none"},
        {"reasoning": {"exclude": True}},
        {"lora": [{"id": 0, "scale": 1}]},
        {"n_indent": 4},
        {"images": ["a"]},
        {"structured_outputs": {"structural_tag": "a"}},
        {"structured_outputs": {"json": SEVEN, "disable_any_whitespace": True}},
        {"structured_outputs": "a"},
        {"moderation": {"model": "a"}},
        {"response_prefix": "a", "token_healing": True},
        {"guided_json": "{"},
        {"guided_choice": [1]},
        {"guided_regex": "a", "guided_json": SEVEN},
        {"json_schema": OBJECT, "response_format": {"type": "json_object", "schema": SEVEN}},
        {"logit_bias": [["word", 1]]},
        {"logit_bias": [1]},
        {"samplers": ["infill"]},
        {"top_k": 3, "top_p": 0.5, "samplers": "pk"},
        {"messages": [{"role": "user", "content": "", "images": ["a"]}]},
    ],
    ids=str,
)
def test_what_cannot_be_obeyed_is_refused_by_name(fields):
    with pytest.raises(Exception) as refusal:
        body(fields).sampling(None)
    error, name = as_api_error(refusal.value), [*fields.get("options", fields)][-1]
    assert error.status == 400 and name in str(error)
