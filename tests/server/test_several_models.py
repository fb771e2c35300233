"""A server with two models, of which one fits in its memory at a time."""

import json
import shutil
import socket
from contextlib import closing, contextmanager
from dataclasses import replace

import anthropic
import openai
import psutil
import pytest
from support import tiny
from support.families import GGUF_SPECIMENS

from treadle import LLM, Sampling
from treadle.cli.main import main
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.server.models.catalog import Catalog
from treadle.server.models.hosted import HostedModel

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of completions

COMPLETE = "/v1/completions"
GREEDY = {"prompt": "Go", "max_tokens": 8, "temperature": 0}
ENDLESS = {"prompt": "Go", "max_tokens": 99_000, "ignore_eos": True, "stream": True}
# A load waits for as long as a file exists, and a socket is soon full.
PRELUDE = """
import pathlib, socket, time
import treadle.server.listening as listening, treadle.server.responding as responding
from treadle.server.models.hosted import HostedModel
responding.MAX_SILENCE, listening.MAX_STALL_SECONDS, load = 0.2, 1, HostedModel.load
def held_up(self, share):
    while pathlib.Path({gate!r}).exists():
        time.sleep(0.01)
    load(self, share)
def narrow(*address, listen=listening.listen):
    (listener := listen(*address)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return listener
HostedModel.load, listening.listen = held_up, narrow
"""


@pytest.fixture(scope="module")
def other_folder(model_folder, tmp_path_factory):
    folder = shutil.copytree(model_folder, tmp_path_factory.mktemp("several") / "other")
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    sizes = {"hidden_size": 128, "max_position_embeddings": 512, "vocab_size": vocabulary}
    tiny.llama(**sizes).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "closed"


@pytest.fixture(scope="module")
def both(serving, other_folder, gate):
    flags = "-m", other_folder, "--alias", "gpt-4o=other", "--memory", 0.25
    with serving(*flags, prelude=PRELUDE.format(gate=str(gate))) as server:
        yield server
        assert "Traceback" not in server.log


def loaded(server):
    return [name for name in ("tiny", "other") if server.metric("model_is_loaded", model=name)]


def answer(server, model):
    response = server.ask(COMPLETE, GREEDY | {"model": model})
    assert response.status == 200, response.text
    return response.json["model"], response.json["choices"][0]["text"]


@contextmanager
def moved_away(path):
    away = path.rename(path.with_name("away"))
    try:
        yield
    finally:
        away.rename(path)


def test_both_clients_list_the_models_before_they_are_loaded(both):
    listed = [(each.id, each.max_model_len) for each in both.client.models.list()]
    assert listed == [("tiny", 100_000), ("other", 512), ("gpt-4o", 512)]
    client = anthropic.Anthropic(base_url=both.url, api_key="any", _strict_response_validation=True)
    assert [(each.id, each.max_input_tokens) for each in client.models.list()] == listed
    assert client.models.retrieve("gpt-4o").display_name == "gpt-4o"


def test_each_name_gets_its_own_model(both, llm, other_folder):
    greedy = Sampling(temperature=0)
    with LLM(other_folder, device="cpu", threads=1) as other:
        ours, theirs = (each.generate("Go", greedy, max_tokens=8).text for each in (llm, other))
    assert ours != theirs
    for name in "other", "gpt-4o":
        assert answer(both, name) == (name, theirs) and loaded(both) == ["other"]
    assert answer(both, str(other_folder)) == ("other", theirs)
    assert answer(both, None) == ("tiny", ours) and loaded(both) == ["tiny"]


def test_a_request_names_only_what_the_server_was_given(both, other_folder):
    for name in "gpt-5", tiny.SMOL, f"{other_folder}/.":
        with pytest.raises(openai.NotFoundError, match="use tiny, other, gpt-4o"):
            both.client.completions.create(model=name, prompt="Go")
    assert both.ask("/tokenize", {"model": "gpt-5", "prompt": "Go"}).status == 404


def test_tokenizing_goes_by_the_model_too(both):
    body = {"prompt": "a" * 40_000}  # too long for the other model's length
    statuses = [both.ask("/tokenize", body | {"model": each}).status for each in ("other", "tiny")]
    assert statuses == [400, 200]


def test_a_running_request_keeps_its_model_and_later_ones_wait_their_turn(both):
    running = both.send(COMPLETE, ENDLESS | {"stream": False, "logprobs": 0})
    with closing(running):
        both.wait_for_sequences(running=1)
        second = both.send(COMPLETE, GREEDY | {"model": "other"})
        both.wait_until(lambda: "other waits for tiny" in both.log)
        third = both.send(COMPLETE, GREEDY | {"model": "tiny"})
        both.wait_until(lambda: both.metric("model_waiting", model="tiny"))
        assert loaded(both) == ["tiny"] and both.metric("running") == 1
    with closing(second), closing(third):
        assert [each.getresponse().status for each in (second, third)] == [200, 200]


def test_a_client_that_stops_reading_does_not_keep_others_waiting(both):
    body = json.dumps(ENDLESS | {"logprobs": 20})
    head = f"POST {COMPLETE} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", both.port)) as stalled:
        stalled.sendall((head + body).encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert answer(both, "other")


def test_a_stream_speaks_and_the_server_answers_while_a_model_loads(both, gate):
    answer(both, "tiny")
    gate.touch()
    with closing(both.send(COMPLETE, GREEDY | {"model": "other", "stream": True})) as connection:
        try:
            response = connection.getresponse()
            assert response.status == 200 and response.readline().strip()
            both.wait_until(lambda: loaded(both) == [])
            assert [both.ask(path).status for path in ("/health", "/v1/models", "/")] == [200] * 3
        finally:
            gate.unlink()
        assert b'"finish_reason":"length"' in response.read()


def test_a_failed_load_harms_no_other_model(both, other_folder):
    before = answer(both, "tiny")
    with moved_away(other_folder):
        response = both.ask(COMPLETE, GREEDY | {"model": "other"})
    assert response.status == 503 and "there is no model at" in response.json["error"]["message"]
    assert loaded(both) == ["tiny"] and both.ask("/health").status == 200
    assert answer(both, "tiny") == before and answer(both, "other")


def test_an_idle_model_gives_its_memory_and_processes_back(serving):
    with serving("--unload-after", 0, "--length", 1000) as server:
        process, chat = psutil.Process(server.process.pid), [{"role": "user", "content": "Hi"}]

        def unloaded(count):
            server.wait_until(lambda: server.log.count("Unloaded tiny, as it is idle") == count)
            assert process.children() == []
            return process.memory_info().rss

        sizes = [unloaded(1)]
        for count in 2, 3, 4:
            body = {"messages": chat, "regex": "yes"}
            assert server.ask("/v1/chat/completions", body).status == 200
            sizes.append(unloaded(count))
    assert sizes[-1] - sizes[1] < 25e6  # the weights of one load


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "/no/such/folder"], "there is no model at"),
        (["-m", "OTHER", "--memory", "0.05"], "raise --memory"),
        (["-m", "OTHER", "-m", "OTHER"], "a model twice"),
        (["-m", "OTHER", "--lora", "a=b"], "fits one model"),
        (["-m", "OTHER", "--alias", "tiny=other"], "'tiny' names two"),
        (["--alias", "a=other"], "which no -m gives; use tiny"),
        (["--unload-after", "-1"], "--unload-after"),
    ],
)
def test_a_mistake_is_refused_before_anything_loads(
    model_folder, other_folder, flags, cause, capsys
):
    flags = [str(other_folder) if each == "OTHER" else each for each in flags]
    assert main(["serve", "--port", "0", "--device", "cpu", "-m", str(model_folder), *flags]) == 1
    log = capsys.readouterr().err
    assert cause in log and "Loading" not in log


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_a_model_wants_the_least_that_keeps_its_length(family):
    """With a plain cache, a sliding window or recurrent states."""
    path = GGUF_SPECIMENS / family / "m.gguf"
    options = LoadOptions(device="cpu")
    (model := HostedModel(family, path, options)).measure()
    exact, less = (
        LoadPlan(path, replace(options, memory=size / 1e9))
        for size in (model.wanted_bytes, model.wanted_bytes - 1)
    )
    assert exact.fits and exact.resources.length == model.length
    assert not less.fits or less.resources.length < model.length


def test_folders_of_the_same_name_are_told_apart_by_their_paths(tmp_path):
    for each in (paths := [tmp_path / "a/model", tmp_path / "b/model", tmp_path / "c"]):
        each.mkdir(parents=True)
    catalog = Catalog([*map(str, paths), "some/hub-id"], [], LoadOptions())
    assert catalog.names == [*map(str, paths[:2]), "c", "some/hub-id"]


@pytest.mark.parametrize("command", ["generate", "chat", "bench", "info"])
def test_other_commands_refuse_a_second_model(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "-m", "a", "--model", "b"])
    assert f"{command} takes one model" in capsys.readouterr().err
