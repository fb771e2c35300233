import ctypes.util
import os
import shutil
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings
from support import interpreter, skips

from treadle import LLM
from treadle.backends.cpu.backend import CpuBackend
from treadle.engine.speculative.speculation import Speculation

if find_spec("triton") and not ctypes.util.find_library("cuda"):
    interpreter.turn_on()

from support import tiny

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's source, which holds published vocabularies and templates."""
    if "LLAMA_CPP" not in os.environ:
        pytest.skip(skips.NO_LLAMA_CPP)
    return Path(os.environ["LLAMA_CPP"])


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random model with no tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.llama().save_pretrained(folder)
    return folder


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(tiny_folder, tmp_path / "my modèle")


@pytest.fixture(scope="session")
def smol():
    with LLM(tiny.SMOL, device="cpu") as llm:
        yield llm


@pytest.fixture
def rows_run(monkeypatch):
    """How many tokens each of the CPU's steps has had."""
    counts, step = [], CpuBackend.step

    def counted(self, batch):
        counts.append(sum(len(segment.tokens) for segment in batch))
        return step(self, batch)

    monkeypatch.setattr(CpuBackend, "step", counted)
    return counts


@pytest.fixture
def wrong_decode(monkeypatch):
    """Makes the logits of the CPU's steps of one token 20% too large, and changes no other row."""
    step = CpuBackend.step

    def wrong(self, batch):
        return step(self, batch) * (1.2 if len(batch[0].tokens) == 1 else 1)

    monkeypatch.setattr(CpuBackend, "step", wrong)


def pytest_configure(config):
    config.pluginmanager.register(skips)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter is slow, so outside tests/cuda it is for the exhaustive run."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if parameters.get("device") == "cuda" and item.path.parent.name != "cuda":
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture
def eager(monkeypatch):
    """Drafts cost nothing, so the tests do not depend on the clock."""
    record = Speculation.record
    monkeypatch.setattr(Speculation, "record", lambda *given: record(*given[:-1], 1e3))
