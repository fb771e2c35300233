"""Clients that leave, a full queue, a failing engine and a server that is told to stop."""

import os
from contextlib import ExitStack, closing, suppress

import openai
import psutil
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of completions

COMPLETE = "/v1/completions"
ENDLESS = {"prompt": "Go", "max_tokens": 99_000, "ignore_eos": True, "logprobs": 0}
# A step waits for as long as one file exists, and fails for as long as another does.
FAULTS = """
import pathlib, time
from treadle.backends.cpu.backend import CpuBackend
folder, step = pathlib.Path({folder!r}), CpuBackend.step
def faulty(self, batch):
    while (folder / "wait").exists():
        time.sleep(0.01)
    if (folder / "fail").exists():
        raise OSError("the device is lost")
    return step(self, batch)
CpuBackend.step = faulty
"""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("body", [ENDLESS, {"prompt": [9] * 99_000}], ids=["decode", "prefill"])
def test_a_client_that_leaves_is_cancelled(narrow_server, body, stream):
    server, body = narrow_server, body | {"stream": stream}
    before = server.metric("sequences_total", reason="cancelled")
    with closing(server.send(COMPLETE, body)):
        server.wait_for_sequences(running=1)
        with closing(server.send(COMPLETE, body | {"n": 2})):
            server.wait_for_sequences(running=1, waiting=2)
        server.wait_for_sequences(running=1)
    server.wait_for_sequences(running=0)
    assert server.metric("sequences_total", reason="cancelled") == before + 3
    assert server.metric("pages_in_use") == server.metric("pages_remembered")
    assert server.ask("/health").status == 200


def test_a_full_queue_says_when_to_come_back(narrow_server):
    server = narrow_server
    with closing(server.send(COMPLETE, ENDLESS | {"n": 3})):
        server.wait_for_sequences(running=1, waiting=2)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.client.completions.create(model="tiny", prompt="Me too")
        assert refusal.value.response.headers["Retry-After"] == "1"
    server.wait_for_sequences(running=0)
    before = server.metric("tokens_total", kind="completion")
    server.client.completions.create(model="tiny", prompt="Me too", max_tokens=4, n=3)
    assert server.metric("tokens_total", kind="completion") == before + 12


def test_a_failing_engine_fails_health_and_all_who_wait(serving, tmp_path):
    prelude = FAULTS.format(folder=str(tmp_path))
    with serving("--max-batch", 1, prelude=prelude) as server, ExitStack() as stack:
        stream = server.client.completions.create(
            model="tiny", prompt="Go", stream=True, extra_body=ENDLESS
        )
        queued = stack.enter_context(closing(server.send(COMPLETE, ENDLESS)))
        server.wait_for_sequences(running=1, waiting=1)
        (tmp_path / "fail").touch()
        with pytest.raises(openai.APIError, match="OSError"):
            list(stream)
        assert queued.getresponse().status == 500
        assert server.ask("/health").status == 503 and "the device is lost" in server.log
        (tmp_path / "fail").unlink()
        assert server.ask(COMPLETE, {"prompt": "Again"}).status == 200
        assert server.ask("/health").status == 200


def test_a_failure_of_the_gpu_is_one_line_for_the_client_and_the_log(serving, tmp_path):
    faults = FAULTS.format(folder=str(tmp_path)).replace("OSError", "DeviceError")
    with serving(prelude=f"from treadle.errors import DeviceError{faults}") as server:
        (tmp_path / "fail").touch()
        response = server.ask(COMPLETE, {"prompt": "Go", "logit_bias": {"1": 1}})
        assert (response.status, response.json["error"]["message"]) == (500, "the device is lost")
        assert "the device is lost" in server.log and "Traceback" not in server.log


def test_sigterm_lets_a_reply_finish(serving, tmp_path):
    def is_refusing():
        try:
            return not server.ask("/health")
        except ConnectionError:
            return True

    with serving(prelude=FAULTS.format(folder=str(tmp_path))) as server:
        (tmp_path / "wait").touch()
        stream = server.client.completions.create(model="tiny", prompt="Go", stream=True)
        server.process.terminate()
        server.wait_until(is_refusing)
        (tmp_path / "wait").unlink()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(100) == 0


def test_slow_grammars_hold_up_nobody_and_stop_when_their_clients_leave(serving):
    prelude = "import treadle.sandbox.fork_server as f; f.LIMITS = f.LIMITS._replace(seconds=999)"
    chain = "".join(f'r{n} ::= "x" r{n + 1} | "y"\n' for n in range(20_000))
    count = min(32, os.cpu_count() + 4) + 1  # more than asyncio's own pool has threads
    with serving(prelude=prelude) as server:

        def compiling():
            with suppress(psutil.Error):
                children = psutil.Process(server.process.pid).children(recursive=True)
                return sum(each.nice() >= 10 for each in children)

        with ExitStack() as clients:
            for number in range(count):
                body = {"prompt": "Go", "grammar": f'root ::= r0\n{chain}r20000 ::= "{number}"'}
                clients.enter_context(closing(server.send(COMPLETE, body)))
            server.wait_until(lambda: compiling() == count)
            reply = server.ask(COMPLETE, {"prompt": "</think>", "regex": "yes"})
            assert reply.json["choices"][0]["text"] == "yes"
        server.wait_until(lambda: compiling() == 0)
        server.process.terminate()
        assert server.process.wait(100) == 0 and "Traceback" not in server.log
