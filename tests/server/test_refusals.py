"""Bad requests, foreign pages and missing keys."""

import json
import socket
from functools import reduce

import openai
import pytest

from treadle.cli.main import main

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
HEALED = {"prompt": "Go to the", "token_healing": True}
DEEP = reduce(lambda inner, _: {"items": inner}, range(32), {})


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, "{", "Invalid JSON"),
        (CHAT, "[]", "object"),
        (CHAT, b"\xff", "Invalid JSON"),
        (CHAT, "[" * 9999, "recursion"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "no content"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "Invalid JSON"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 99_999}]}, "characters"),
        (CHAT, tool(description="a" * 99_999), "characters"),
        ("/tokenize", {"prompt": "a" * 99_999}, "characters"),
        (CHAT, {"messages": [1] * 9000}, "messages.0"),
        (CHAT, tool(parameters={"type": "string"}), "no object"),
        (COMPLETE, {"prompt": "a" * 99_999}, "99999 characters"),
        (CHAT, {"n": 129}, "128"),
        (CHAT, {"n": True}, "n: "),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"max_tokens": -3}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logit_bias": {"x": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"9999999": 1}}, "logit_bias"),
        (CHAT, {"banned_tokens": "[{}]"}, "banned_tokens"),
        (CHAT, {"regex": "a", "banned_strings": "a"}, "forbid every token"),
        (CHAT, {"template_vars": {"messages": 1}}, "messages is not a variable"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "no json_schema"),
        (CHAT, schema({"type": "thing"}), "json_schema cannot be used"),
        (CHAT, schema(DEEP), "at most 32 levels"),
        (CHAT, tool(parameters=DEEP), "at most 32 levels"),
        (CHAT, tool(name='a"b'), "tools.0.function.name"),
        (CHAT, tool(parameters={"properties": 1}) | {"tool_choice": "required"}, "cannot be used"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        ("/tokenize", {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "names g"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"functions": [{"name": "f"}]}, "use tools"),
        (CHAT, {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "use tools"),
        (COMPLETE, {}, "prompt"),
        (COMPLETE, {"prompt": []}, "empty"),
        (COMPLETE, {"prompt": ["a", ""]}, "empty"),
        (COMPLETE, {"prompt": [-1], "echo": True}, "token id"),
        (COMPLETE, {"prompt": ["a"] * 3, "n": 100}, "at most 256"),
        (COMPLETE, {"prompt": "a", "suffix": "b"}, "cannot take a suffix"),
        (COMPLETE, {"prompt": [1], "suffix": "b"}, "a prompt of text"),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}, "no fill-in-the-middle tokens"),
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", {"input_prefix": "a", "input_suffix": "b", "logprobs": 2}, "logprobs"),
        ("/tokenize", {"prompt": "a", "with_pieces": True}, "with_pieces"),
        ("/tokenize", {"prompt": "a", "parse_special": False}, "parse_special"),
        (COMPLETE, HEALED | {"allowed_token_ids": [5]}, "forbid every token"),
        (CHAT, {"mirostat": 2}, "mirostat is not supported"),
        (CHAT, {"documents": [{"text": "a"}]}, "documents"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "keep one"),
        ("/tokenize", {"messages": None}, "nothing to tokenize"),
        ("/detokenize", {"tokens": [10**30]}, "token id"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_told_the_cause(server, path, body, cause):
    response = server.ask(path, HELLO | body if isinstance(body, dict) else body)
    assert response.status == 400
    assert response.json["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json["error"]["message"]


def test_other_refusals_are_error_objects_too(server):
    too_large = server.ask(CHAT, "{}", {"Content-Length": str(65 << 20)})
    unannounced = server.ask(CHAT, iter([b" " * (4 << 20), b"{}"]))
    responses = [server.ask("/docs"), server.ask("/page/..%2Fapp.py"), server.ask(CHAT)]
    responses += [too_large, unannounced]
    assert [response.status for response in responses] == [404, 404, 405, 413, 413]
    assert all(response.json["error"]["message"] for response in responses)


def test_no_request_reads_a_file_or_fetches_a_url(server, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps({"const": 1}))
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/x"
        image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        assert "fetches no URL" in server.ask(CHAT, {"messages": [image]}).json["error"]["message"]
        for body in (
            schema({"$ref": url}),
            schema({"$ref": path.as_uri()}),
            {"grammar": f"@{path}"},
        ):
            assert server.ask(CHAT, HELLO | body).status == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_prompts_are_not_logged(server):
    for extra in ({}, {"n": 0}):
        server.ask(f"{COMPLETE}?note=private", {"prompt": "private", **extra})
    server.ask("/v1/responses/resp_private")
    server.wait_until(lambda: "GET /v1/responses/ID 404" in server.log)
    assert "private" not in server.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "pages.test"}, 403),
        ({"Host": "localhost.pages.test", "Origin": "http://localhost.pages.test"}, 403),
        ({"Host": "pages.test@localhost"}, 403),
        ({"Origin": "http://pages.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_page_is_refused(server, headers, status):
    before = server.metric("errors_total", status="403")
    assert server.ask(CHAT, HELLO, headers).status == status
    assert server.metric("errors_total", status="403") - before == (status == 403)


def test_a_key_guards_all_but_the_page_and_health(keyed_server):
    server = keyed_server
    assert server.client.chat.completions.create(model="tiny", **HELLO).choices
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="sesam").models.list()
    paths = ["/", "/page/chat.js", "/health", "/metrics", "/v1/models", "/tokenize"]
    statuses = [server.ask(path, None, {"Authorization": "Bearer é"}).status for path in paths]
    assert statuses == [200, 200, 200, 401, 401, 401]
    metrics = server.ask("/metrics", None, {"Authorization": "Bearer sesame"}).text
    assert 'treadle_errors_total{status="401"}' in metrics


def test_a_bad_address_is_refused_before_the_model_loads(server, capsys, monkeypatch):
    monkeypatch.delenv("TREADLE_API_KEY", raising=False)
    assert main(["serve", "--port", server.port]) == 1
    assert "cannot listen" in capsys.readouterr().err
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would listen"))
    for flags, cause in [([], "set --api-key"), (["--api-key", ""], "key is empty")]:
        assert main(["serve", "--host", "0.0.0.0", *flags]) == 1
        assert cause in capsys.readouterr().err
