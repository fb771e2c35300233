"""Draft heads. A wrongly wired one changes no output, so their logits are judged as they draft."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import heads, tiny
from support.breadth import by_default
from support.families import GGUF_SPECIMENS, model_of
from support.heads import DEPTH, GREEDY, HEAD_SPECIMENS, PROMPT, WRONG, forced_chains

from treadle import LLM, Sampling, TreadleError
from treadle.graph import draft_head
from treadle.load import draft_head as loading
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions

HYBRID = "qwen3_5_text"
TOLERANCES = {"reference": 2e-4, "cpu": 0.02, "cuda": 0.02}
small = partial(LLM, length=128, max_batch=12, threads=1)


@pytest.fixture
def unquantized(monkeypatch):
    monkeypatch.setattr(loading, "quantized_model", lambda network, *_, **__: network)


@pytest.fixture
def hybrid(tmp_path):
    return heads.with_mtp(HYBRID, tmp_path / "hybrid")


def status(model, **options):
    return LoadPlan(model, LoadOptions(device="cpu", **options)).head_status


def following(reply):
    """Drafts of which none, one, two or all three are right, by turns."""

    def choose(chain):
        done = len(chain.context) - len(PROMPT)
        right = reply[done + len(chain.tokens)]
        return right if len(chain.tokens) < (done + 1) % (DEPTH + 1) else (right + 1) % 203

    return choose


def check_chains(model, judge, device, max_tokens=12, **options):
    """Judge every step of the head in a reply, after a prompt that runs in several chunks."""
    with small(model, device=device, chunk_size=24, **options) as llm:
        forced_chains(llm, lambda chain: WRONG)
        reply = llm.generate(PROMPT, GREEDY, max_tokens=max_tokens).tokens
    with small(model, device=device, chunk_size=24, **options) as llm:
        chains = forced_chains(llm, following(reply))
        result = llm.generate(PROMPT, GREEDY, max_tokens=max_tokens)
    assert result.tokens == reply and result.accepted_drafts and len(chains) > 1
    for chain in chains:
        expected = judge(chain.context, chain.tokens[:-1])
        assert len(chain.tokens) == DEPTH
        assert tiny.error(np.array(chain.logits), expected) < TOLERANCES[device]


@pytest.mark.parametrize(
    ("name", "source", "device"),
    by_default(
        [
            *((name, source, "reference") for name in heads.MTP for source in ("folder", "gguf")),
            *((HYBRID, source, "reference") for source in ("whole gguf", "mixed", "file beside")),
            *((name, "folder", "cpu") for name in (HYBRID, "deepseek_v3")),
            (HYBRID, "folder", "cuda"),
        ],
        ("glm4_moe", "gguf", "reference"),
        ("deepseek_v3", "folder", "reference"),
        (HYBRID, "whole gguf", "reference"),
        (HYBRID, "folder", "cpu"),
    ),
)
def test_mtp_gives_the_logits_of_transformers(tmp_path, unquantized, name, source, device):
    folder, options = heads.with_mtp(name, tmp_path / "inside"), {}
    judge = heads.mtp_judge(folder)
    if source == "gguf":
        model = shutil.copy(GGUF_SPECIMENS / name / "m.gguf", tmp_path)
        shutil.copy(HEAD_SPECIMENS / name / "mtp-m.gguf", tmp_path)
    elif source == "whole gguf":
        model = HEAD_SPECIMENS / name / "whole.gguf"
    elif source == "mixed":  # the two formats store their norms differently
        model, options = GGUF_SPECIMENS / name, {"draft": HEAD_SPECIMENS / name / "mtp-m.gguf"}
    elif source == "file beside":
        model = shutil.copytree(GGUF_SPECIMENS / name, tmp_path / "beside")
        shutil.copy(HEAD_SPECIMENS / name / "mtp.safetensors", model)
    else:
        model = folder
    check_chains(model, judge, device, 8 if device == "cuda" else 12, **options)


@pytest.mark.parametrize(
    ("name", "file", "device"),
    by_default(
        [
            *((name, file, "reference") for name in heads.ASSISTANTS for file in ("", "mtp-m.gguf")),
            *((heads.ASSISTANTS[1], "", device) for device in ("cpu", "cuda")),
        ],
        (heads.ASSISTANTS[0], "mtp-m.gguf", "reference"),
        (heads.ASSISTANTS[1], "", "reference"),
    ),
)
def test_gemmas_assistant_gives_the_logits_of_transformers(unquantized, name, file, device):
    model, judge = GGUF_SPECIMENS / name, heads.assistant_judge(name)
    # In 30 tokens, the window leaves the first page.
    check_chains(model, judge, device, 8 if device == "cuda" else 30, draft=HEAD_SPECIMENS / name / file)


@pytest.mark.parametrize(
    ("name", "file", "device"),
    by_default(
        [
            *((name, file, "reference") for name in heads.EAGLES for file in ("", "m.gguf")),
            *(("eagle3", "", device) for device in ("cpu", "cuda")),
        ],
        ("eagle3", "", "reference"),
        ("eagle3-normed", "", "reference"),
        ("eagle3-normed", "m.gguf", "reference"),
    ),
)
def test_eagle_gives_the_logits_of_llama_cpp(unquantized, name, file, device):
    expected = np.load(HEAD_SPECIMENS / name / "logits.npy")
    with small(heads.EAGLE_MODEL, device=device, draft=HEAD_SPECIMENS / name / file) as llm:
        chains = forced_chains(llm, lambda chain: WRONG)
        llm.generate(PROMPT, GREEDY, max_tokens=DEPTH + 2)
    actual, is_listed = np.array(chains[0].logits), np.isfinite(expected[0])
    assert np.array_equal(np.isfinite(actual), np.isfinite(expected))
    assert tiny.error(actual[:, is_listed], expected[:, is_listed]) < 0.03  # it rounds to bfloat16
