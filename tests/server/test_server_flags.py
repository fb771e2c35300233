"""Allowed origins and hosts, the server's own defaults, and its log."""

import logging
import os
import re
import sys
from contextlib import closing

import pytest
from starlette.datastructures import Headers

from treadle.cli.main import main
from treadle.server.guard import Access
from treadle.server.log import logging_to_stderr
from treadle.util import progress

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
KEY = {"x-api-key": "sesame"}
ORIGIN = "app://notes.test"


@pytest.fixture(scope="module")
def flagged(serving, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "own.jinja"
    template.write_text("{{ messages[0].content }} {{ enable_thinking }} {{ reasoning_effort }}")
    flags = ["--api-key", "sesame", "--chat-template", template, "--verbose"]
    for origin in ORIGIN, "HTTPS://Pages.test:443/", "chrome-extension://*":
        flags += "--allow-origin", origin
    flags += "--allow-host", "box.test", "--no-thinking", "--reasoning-effort", "low"
    with serving(*flags, "--max-tokens", 3, "--logit-bias", "100=100", "--seed", 1) as server:
        yield server
        assert "Traceback" not in server.log


def preflight(server, origin):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = "authorization, x-stainless-os"
    return server.ask(CHAT, None, headers, method="OPTIONS")


@pytest.mark.parametrize("origin", [ORIGIN, "https://pages.test", "chrome-extension://abc"])
def test_an_allowed_page_needs_the_key_only_after_its_preflight(flagged, origin):
    responses = [preflight(flagged, origin)]
    responses += [flagged.ask(CHAT, HELLO, {"Origin": origin} | key) for key in ({}, KEY)]
    assert [each.status for each in responses] == [200, 401, 200]
    assert {each.headers["Access-Control-Allow-Origin"] for each in responses} == {origin}
    assert "x-stainless-os" in responses[0].headers["Access-Control-Allow-Headers"]


@pytest.mark.parametrize(
    "origin", [f"{ORIGIN}.other.test", "app://notes-test", "http://pages.test", "null"]
)
def test_other_pages_are_still_refused(flagged, origin):
    for response in preflight(flagged, origin), flagged.ask(CHAT, HELLO, KEY | {"Origin": origin}):
        assert response.status == 403 and "--allow-origin" in response.text
        assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "Box.test:8000"}, 200),
        ({"Host": "box.test", "Origin": "https://box.test"}, 200),
        ({"Host": "box.test", "Origin": "https://other.test"}, 403),
        ({"Host": "box.test.other.test"}, 403),
        ({"Host": "pages.test", "Origin": "https://pages.test"}, 403),
        ({"Authorization": "Bearer other"}, 200),
        ({"x-api-key": "sesam"}, 401),
    ],
)
def test_allowed_hosts_and_either_header_for_the_key(flagged, headers, status):
    assert flagged.ask("/v1/models", None, KEY | headers).status == status


@pytest.mark.parametrize(
    ("pattern", "allowed", "refused"),
    [
        ("10.0.0.*", "10.0.0.7", "10.0.0.pages.test 10.0.0.test 10.0.0.7.test"),
        ("*.box.test", "a.box.test a.b.box.test", "box.test abox.test a.box.test.pages.test"),
        ("box-*", "box-1", "box-1.pages.test"),
        ("*", "pages.test", ""),
    ],
)
def test_a_star_matches_no_more_than_it_says(pattern, allowed, refused):
    access = Access(None, [f"http://{pattern}"], [pattern])
    for name in (allowed + " " + refused).split():
        for headers in {"host": name}, {"host": "localhost", "origin": f"http://{name}"}:
            assert (access.foreign(Headers(headers)) is None) == (name in allowed.split())


def test_a_star_stands_for_any_port():
    origins = Access(None, ["http://localhost:*"]).origins
    ends = "", ":3000", ".pages.test", ":1.pages.test"
    assert [end for end in ends if origins.fullmatch(f"http://localhost{end}")] == ["", ":3000"]


def test_a_request_overrides_the_sampling_defaults(flagged, llm):
    def text(**body):
        return flagged.ask(COMPLETE, {"prompt": "Go", **body}, KEY).json["choices"][0]["text"]

    usual, other = llm.tokenizer.decode([100]), llm.tokenizer.decode([50])
    assert text() == text(max_tokens=None, logit_bias=None) == 3 * usual
    assert text(max_tokens=5) == 5 * usual
    assert text(max_tokens=-1, stop=7 * usual, include_stop=True) == 7 * usual
    assert text(logit_bias={"50": 100}) == 3 * other
    assert text(logit_bias={}) == text(logit_bias={}, seed=1) != text(logit_bias={}, seed=2)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "Hello False low"),
        ({"reasoning_effort": "high"}, "Hello True high"),
        ({"enable_thinking": True}, "Hello True low"),
        ({"chat_template_kwargs": {"thinking": True}}, "Hello  low"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "Hello True low"),
    ],
)
def test_the_given_template_gets_the_thinking_defaults(flagged, llm, fields, prompt):
    tokens = flagged.ask("/tokenize", HELLO | fields, KEY).json["tokens"]
    assert llm.tokenizer.decode(tokens) == prompt
    assert flagged.ask(CHAT, HELLO | fields, KEY).json["usage"]["prompt_tokens"] == len(tokens)


def test_the_defaults_hold_in_the_other_apis(flagged, llm):
    usage = flagged.ask("/v1/responses", {"input": "Hello"}, KEY).json["usage"]
    counts = len(llm.tokenizer.encode("Hello False low")), 3
    assert (usage["input_tokens"], usage["output_tokens"]) == counts
    message = flagged.ask("/v1/messages", HELLO | {"model": "any", "max_tokens": 2}, KEY).json
    assert message["content"][0]["text"] == (2 * llm.tokenizer.decode([100])).lstrip()


def logged(server, pattern):
    server.wait_until(lambda: re.search(rf"(?m)^[\d-]+ [\d:]+ {pattern}$", server.log))


def test_a_request_is_logged_with_its_status_and_figures(server):
    body = {"prompt": [77] * 71, "max_tokens": 3, "ignore_eos": True}
    for _ in range(2):
        server.ask(COMPLETE, body)
    figures = r"prompt=71 cached=70 generated=3 first_token=[\d.]+ tokens/s=[\d.]+ finish=length"
    logged(server, rf"POST {COMPLETE} 200 seconds=[\d.]+ model=tiny {figures}")
    server.ask("/two%0Alines")
    logged(server, r"GET /two%0Alines 404 seconds=[\d.]+")


def test_the_log_tells_of_a_client_that_left_and_of_a_stream_that_failed(narrow_server):
    server = narrow_server
    with closing(server.send(COMPLETE, {"prompt": [9] * 98_765})):
        server.wait_for_sequences(running=1)
    logged(server, f"POST {COMPLETE} 499 .* prompt=98765 .* finish=cancelled")
    server.ask(COMPLETE, {"prompt": "Go", "regex": "a", "banned_strings": "a", "stream": True})
    logged(server, f"POST {COMPLETE} 200 error=400 .* model=tiny")


def test_health_checks_are_logged_only_if_verbose(server, flagged):
    for each in server, flagged:
        each.ask("/health")
        each.ask("/afterwards")
        logged(each, "GET /afterwards .*")
    assert "/health" not in server.log
    logged(flagged, "GET /health 200 .* client=127.0.0.1")


def test_loading_shows_progress_without_a_terminal(server, caplog, monkeypatch):
    assert re.search("(?s)Loading tiny.*Loading weights: 0%.*Loaded tiny.*Serving tiny", server.log)
    caplog.set_level(logging.INFO, "treadle")
    with progress.progress_bar("Work", 1000) as advance:
        for now, amount in (0, 100), (1e12, 150), (2e12, 1), (3e12, 749):
            monkeypatch.setattr(progress, "monotonic", lambda now=now: now)
            advance(amount)
    assert caplog.messages == ["Work: 0%", "Work: 25%", "Work: 100%"]


def test_a_log_that_nobody_reads_stops_nothing(monkeypatch):
    reading, writing = os.pipe()
    pipe, stderr = os.fdopen(reading), os.fdopen(writing, "w")
    with pipe, stderr, logging_to_stderr(is_verbose=False):
        monkeypatch.setattr(sys, "stderr", stderr)
        for number in range(2000):
            logging.getLogger("treadle").info("%100d", number)
        stderr.close()
        assert 0 < len(pipe.readlines()) < 2000


def test_a_faulty_template_is_refused_at_the_start(model_folder, tmp_path, capsys):
    (template := tmp_path / "own.jinja").write_text("{% if %}")
    flags = ["-m", model_folder, "--port", 0, "--device", "cpu", "--chat-template", template]
    assert main(["serve", *map(str, flags)]) == 1
    assert "does not compile" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--allow-origin", "pages.test"], "use a scheme and a host"),
        (["--allow-origin", "https://pages.test/app"], "use a scheme and a host"),
        (["--allow-host", "http://box.test"], "use a name"),
        (["--top-p", "2"], "top_p"),
        (["--max-tokens", "0"], "--max-tokens"),
    ],
)
def test_a_bad_flag_is_refused_at_once(flags, cause, capsys):
    assert main(["serve", *flags]) == 1
    assert cause in capsys.readouterr().err
