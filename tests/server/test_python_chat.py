"""`llm.chat` and `llm.stream_chat`, judged by the server's replies to the same requests."""

import json

import pytest

from treadle import Sampling, TreadleError

HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = {"properties": {"n": {"enum": [7]}}, "required": ["n"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in "ab"
]


def test_reasoning_is_apart_from_the_answer(llm, thinking):
    sampling = Sampling(logit_bias=thinking["logit_bias"], presence_penalty=100)
    reply = llm.chat(HELLO, sampling, enable_thinking=True)
    assert (reply.reasoning, reply.text, reply.tool_calls) == ("Well", "Yes", [])
    assert llm.tokenizer.decode(reply.tokens) == "Well</think>Yes<|im_end|>"
    pieces = list(llm.stream_chat(HELLO, sampling, enable_thinking=True))
    assert [(piece.reasoning, piece.text) for piece in pieces if piece.reasoning or piece.text] == [
        ("Well", ""),
        ("", "Yes"),
    ]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "b"}}])
def test_calls_are_those_of_the_server(llm, server, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 90}
    [served] = server.client.chat.completions.create(model="any", messages=HELLO, **options).choices
    functions = [call.function for call in served.message.tool_calls]
    expected = [(function.name, json.loads(function.arguments)) for function in functions]
    assert expected[0][1] == {"n": 7}
    assert llm.chat(HELLO, **options).tool_calls == expected
    streamed = [call for piece in llm.stream_chat(HELLO, **options) for call in piece.tool_calls]
    assert streamed == expected


def test_a_batch_gives_each_chat_its_own_reply(llm):
    chats = [[{"role": "user", "content": text}] for text in ("One", "Two and two")]
    alone = [llm.chat(chat, max_tokens=9).text for chat in chats]
    assert alone[0] != alone[1]
    assert [reply.text for reply in llm.chat(chats, max_tokens=9)] == alone
    pieces = list(llm.stream_chat(chats, max_tokens=9))
    assert ["".join(p.text for p in pieces if p.index == index) for index in (0, 1)] == alone


def test_tools_reach_the_prompt_unless_none_may_be_called(llm):
    sizes = [
        llm.chat(HELLO, max_tokens=0, **options).prompt_tokens
        for options in ({}, {"tools": TOOLS, "tool_choice": "none"}, {"tools": TOOLS})
    ]
    assert sizes[0] == sizes[1] < sizes[2] == len(llm.tokenizer.encode_chat(HELLO, TOOLS))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": 0.5}, "no option temperature"),
        ({"tools": [{"name": "a"}]}, "tool is malformed"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice is 'any'"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "c"}}}, "names c"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
@pytest.mark.parametrize("method", ["chat", "stream_chat"])
def test_a_bad_chat_is_refused_at_once(llm, options, cause, method):
    with pytest.raises(TreadleError, match=cause):
        getattr(llm, method)(HELLO, **options)
