"""Real server processes on loopback, with a tiny random model that has SmolLM2's tokenizer."""

import http.client
import json
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import tiny
from support.vision import tiny_vision_folder
from transformers import AutoTokenizer

from treadle import LLM

TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }} Call them in <tool_call> tags.<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking %}<think>
{% else %}<think></think>{% endif %}"""


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.wait_until(lambda: "Serving" in self.log or process.poll() is not None, seconds=600)
        assert process.poll() is None, self.log
        self.url, self.port = re.search(r"http://127.0.0.1:(\d+)", self.log).group(0, 1)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="sesame", max_retries=0)

    @property
    def log(self):
        return self._log.read_text()

    def send(self, path, body=None, headers=(), method=None):
        """The connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", int(self.port), timeout=100)
        content = json.dumps(body) if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, content, dict(headers))
        return connection

    def ask(self, path, body=None, headers=(), method=None):
        with closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        if response.headers["content-type"] == "application/json":
            response.json = json.loads(response.text, parse_constant=pytest.fail)
        return response

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"treadle_{name}", labels))

    def wait_for_sequences(self, running, waiting=0):
        counts = running, waiting
        self.wait_until(lambda: (self.metric("running"), self.metric("waiting")) == counts)

    @staticmethod
    def wait_until(condition, seconds=100):
        for _ in range(seconds * 50):
            if condition():
                return
            time.sleep(0.02)
        pytest.fail("it never came to that")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "tiny"
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    tiny.llama(vocab_size=len(tokenizer), max_position_embeddings=100_000).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def llm(model_folder):
    with LLM(model_folder, device="cpu", threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def serving(model_folder, tmp_path_factory):
    @contextmanager
    def serving(*flags, prelude="", model=model_folder):
        log = tmp_path_factory.mktemp("log") / "log"
        script = f"{prelude}\nimport sys, treadle.cli.main as m; sys.exit(m.main())"
        command = [sys.executable, "-c", script, "serve", "-m", model, "--port", 0]
        command += ["--device", "cpu", "--threads", 1, *flags]
        with ExitStack() as stack:
            file = stack.enter_context(log.open("w"))
            process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
            stack.enter_context(process)
            stack.callback(process.kill)
            yield Server(process, log)

    return serving


@pytest.fixture(scope="session")
def server(serving):
    with serving("--length", 1000) as server:  # not a whole number of pages
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def narrow_server(serving):
    """It runs one sequence at a time, and a long one goes on for longer than any test."""
    with serving("--max-batch", 1, "--chunk-size", 1, "--max-queue", 3) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def thinking(llm):
    """The template opens the reasoning. The model writes "Well", closes it, and writes "Yes"."""
    tokens = llm.tokenizer.encode("Well</think>Yes<|im_end|>")
    bias = dict(zip(tokens, (100, 80, 60, 40), strict=True))  # each is penalized once written
    return {"logit_bias": bias, "presence_penalty": 100, "reasoning_effort": "high"}


@pytest.fixture(scope="session")
def keyed_server(serving):
    with serving("--api-key", "sesame", "--length", 1000) as server:
        yield server


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    """A tiny model that takes images, and whose template shows calls."""
    folder = tiny_vision_folder("idefics3", tmp_path_factory.mktemp("seeing"))
    template = folder / "chat_template.jinja"
    calls = "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    template.write_text(template.read_text().replace("<|im_end|>", f"{calls}<|im_end|>"))
    return folder


@pytest.fixture(scope="session")
def seeing_llm(seeing_folder):
    with LLM(seeing_folder, device="cpu", threads=1) as llm:
        yield llm


@pytest.fixture(scope="session")
def seeing_server(serving, seeing_folder):
    with serving("--length", 1000, model=seeing_folder) as server:
        yield server
        assert "Traceback" not in server.log and "Warning" not in server.log
