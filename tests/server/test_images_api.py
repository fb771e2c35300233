"""Images through the three APIs with their own clients, and through the commands."""

import io
import json
import sys

import anthropic
import openai
import pytest
from support.photos import base64_of, data_url, file_of, said
from support.vision import IMAGE_TOKEN, photo

from treadle import Sampling
from treadle.cli.main import main

A, B = photo(50, 30), photo(20, 44, seed=1)
LETTERS = "[a-z]{12}"
SETTINGS = {"regex": LETTERS, "temperature": 0}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
MESSAGES = [
    said(A, "What?"),
    {"role": "assistant", "tool_calls": [CALL]},
    said("Saw", B, role="tool") | {"tool_call_id": "1"},
]


@pytest.fixture(scope="module")
def expected(seeing_llm):
    reply = seeing_llm.chat(MESSAGES, Sampling(**SETTINGS))
    other = seeing_llm.chat([said(B, "What?"), *MESSAGES[1:]], Sampling(**SETTINGS))
    assert reply.text != other.text  # so the text tells that the images were seen
    return reply.text, reply.prompt_tokens


def openai_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def test_chat_completions(seeing_server, expected):
    question, result = ({"type": "text", "text": text} for text in ("What?", "Saw"))
    messages = [
        {"role": "user", "content": [openai_part(data_url(A)), question]},
        MESSAGES[1],
        MESSAGES[2] | {"content": [result, openai_part(data_url(B))]},
    ]
    create = seeing_server.client.chat.completions.create
    reply = create(model="any", messages=messages, n=2, extra_body=SETTINGS)
    assert {(each.message.content, reply.usage.prompt_tokens) for each in reply.choices} == {
        expected
    }
    chunks = create(model="any", messages=messages, stream=True, extra_body=SETTINGS)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[0]
    tokens = seeing_server.ask("/tokenize", {"messages": messages}).json["tokens"]
    assert len(tokens) == expected[1] and IMAGE_TOKEN in tokens and max(tokens) < 1000


def test_responses(seeing_server, expected):
    def parts(*each):
        return [
            {"type": "input_text", "text": part}
            if isinstance(part, str)
            else {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
            for part in each
        ]

    items = [
        {"role": "user", "content": parts(A, "What?")},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": parts("Saw", B)},
    ]
    responses = seeing_server.client.responses
    reply = responses.create(model="any", input=items, extra_body=SETTINGS)
    assert (reply.output_text, reply.usage.input_tokens) == expected
    assert responses.input_tokens.count(model="any", input=items).input_tokens == expected[1]
    later = responses.create(input="And?", previous_response_id=reply.id, max_output_tokens=1)
    assert later.usage.input_tokens_details.cached_tokens >= expected[1]
    with pytest.raises(openai.BadRequestError, match="reads no file"):
        responses.create(
            input=[{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]
        )


def test_messages(seeing_server, expected):
    def image(**source):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", **source}}

    question, result = ({"type": "text", "text": text} for text in ("What?", "Saw"))
    found = [result, image(data=base64_of(B))]
    messages = [
        {"role": "user", "content": [image(data=base64_of(A)), question]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}],
        },
    ]
    client = anthropic.Anthropic(base_url=seeing_server.url, api_key="a", max_retries=0).messages
    reply = client.create(model="any", messages=messages, max_tokens=20, extra_body=SETTINGS)
    count = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert (reply.content[0].text, count) == expected
    assert client.count_tokens(model="any", messages=messages).input_tokens == count
    linked = [{"role": "user", "content": [image(type="url", url=seeing_server.url)]}]
    with pytest.raises(anthropic.BadRequestError, match="'url' is not supported; use base64"):
        client.create(model="any", messages=linked, max_tokens=1)


def chat_body(*parts):
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}


def test_a_large_photo_is_taken_but_not_a_large_structure(seeing_server):
    url = f"data:image/bmp;base64,{base64_of(A.resize((1500, 1000)), 'BMP')}"
    assert len(url) > 5 << 20
    assert seeing_server.ask("/v1/chat/completions", chat_body(openai_part(url))).status == 200
    assert seeing_server.ask("/v1/completions", "{}", {"Content-Length": len(url)}).status == 413


def test_refusals(seeing_server, tmp_path):
    (path := tmp_path / "a.png").write_bytes(file_of(A))
    for part, cause in [
        (openai_part(str(path)), "reads no file"),
        (openai_part(path.as_uri()), "reads no file"),
        (openai_part(f"data:{path}"), "not in base64"),
        ({"type": "image", "image": str(path)}, "the type 'image' is not supported"),
        (openai_part(data_url(A)[:1002]), "image 1 is damaged"),
        (openai_part("data:image/png;base64,AAAA"), "unknown format"),
    ]:
        response = seeing_server.ask("/v1/chat/completions", chat_body(part) | {"stream": True})
        assert response.status == 400 and cause in response.json["error"]["message"]


@pytest.fixture
def command(seeing_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    A.save("a.png"), B.save("my b.png")

    def command(name, *flags, lines=()):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        settings = ["--device", "cpu", "--regex", LETTERS, "--temperature", "0"]
        return main([name, "-m", str(seeing_folder), *settings, *flags]), capsys.readouterr()

    return command


def test_generate(command, seeing_llm):
    status, output = command("generate", "--image", "a.png", "--image", "my b.png", "Why?", "How?")
    replies = seeing_llm.chat(
        [[said(A, B, each)] for each in ("Why?", "How?")], Sampling(**SETTINGS)
    )
    assert (status, output.out.split()) == (0, [replies[0].text, "---", replies[1].text])
    status, output = command("generate", "--image", "c.png", "Why?")
    assert status == 1 and "cannot read c.png" in output.err


def test_the_terminal_chat(command, seeing_llm, tmp_path):
    (tmp_path / "cut.png").write_bytes(file_of(A)[:500])
    lines = ["/image cut.png", "/image a.png", "/image 'my b.png'", "Why?", "How?", "/save"]
    _, output = command("chat", lines=lines)
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert "cut.png is damaged" in output.err and saved[2]["content"] == "How?"
    assert saved[1]["content"] == seeing_llm.chat([said(A, B, "Why?")], Sampling(**SETTINGS)).text
    assert saved[3]["content"] == seeing_llm.chat(saved[:3], Sampling(**SETTINGS)).text
