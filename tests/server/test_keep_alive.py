"""Streams that have nothing to say yet, and those that fail after their status is sent."""

import json
from contextlib import closing

import anthropic
import openai
import pytest

HELLO = [{"role": "user", "content": "Hello"}]
# Work starts only while no file is called "start", and steps while none is called "step".
DELAYS = """
import asyncio, pathlib, time
from treadle.backends.cpu.backend import CpuBackend
from treadle.server import responding, service
folder, start, step = pathlib.Path({folder!r}), service.Service.start, CpuBackend.step
async def late_start(self, work):
    await asyncio.sleep(0.03)
    while (folder / "start").exists():
        await asyncio.sleep(0.01)
    await start(self, work)
def late_step(self, batch):
    while (folder / "step").exists():
        time.sleep(0.01)
    return step(self, batch)
responding.MAX_SILENCE, service.Service.start, CpuBackend.step = 0.01, late_start, late_step
"""
# A body, a part of a keep-alive, and a part of the last event.
STREAMS = {
    "/v1/completions": ({"prompt": "Hello"}, ": keep-alive", "[DONE]"),
    "/v1/chat/completions": ({"messages": HELLO}, '"delta":{}', "[DONE]"),
    "/v1/responses": ({"input": HELLO}, '"type":"response.in_progress"', "response.incomplete"),
    "/v1/messages": ({"messages": HELLO}, '{"type":"ping"}', "message_stop"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("delays")


@pytest.fixture(scope="module")
def slow_server(serving, folder):
    with serving("--length", 1000, prelude=DELAYS.format(folder=str(folder))) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def messages(slow_server):
    return anthropic.Anthropic(base_url=slow_server.url, api_key="none", max_retries=0).messages


@pytest.mark.parametrize("delayed", ["start", "step"])
@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_that_waits_is_not_silent(slow_server, folder, path, delayed):
    body, keep_alive, last = STREAMS[path]
    (folder / delayed).touch()
    body = body | {"stream": True, "max_tokens": 2, "ignore_eos": True}
    with closing(slow_server.send(path, body)) as connection:
        response = connection.getresponse()
        for _ in range(10):
            next(line for line in response if keep_alive in line.decode())
        (folder / delayed).unlink()
        assert last in response.read().decode().splitlines()[-2]


def test_clients_read_past_keep_alives(slow_server, messages):
    client, extra = slow_server.client, {"extra_body": {"regex": "Yes"}}
    with client.chat.completions.stream(model="any", messages=HELLO, **extra) as stream:
        message = stream.get_final_completion().choices[0].message
        assert (message.role, message.content) == ("assistant", "Yes")
    with client.responses.stream(model="any", input=HELLO, **extra) as stream:
        assert stream.get_final_response().output_text == "Yes"
    with messages.stream(model="any", messages=HELLO, max_tokens=9, **extra) as stream:
        assert stream.get_final_text() == "Yes"


def test_a_late_refusal_is_the_last_event(slow_server, messages):
    client, long = slow_server.client, [{"role": "user", "content": "0" * 2000}]
    with pytest.raises(openai.APIError, match="too long"):
        list(client.chat.completions.create(model="any", messages=long, stream=True))
    with pytest.raises(openai.APIError, match="too long"):
        list(client.responses.create(model="any", input=long, stream=True))
    with pytest.raises(anthropic.APIError, match="too long"):
        list(messages.create(model="any", messages=long, max_tokens=9, stream=True))
    last = slow_server.ask("/v1/responses", {"input": long, "stream": True}).text.splitlines()[-2]
    failed = json.loads(last.removeprefix("data: "))["response"]
    assert (failed["status"], failed["error"]["code"]) == ("failed", "context_length_exceeded")
