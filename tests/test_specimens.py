"""What users have stored must open in every later release.

`specimens/1` has tiny random models and their sessions, as version 1 of each format wrote them.
`specimens/2` has sessions of version 2 for the same models, a model with a draft head, one with a
vision tower, and the names that any such tower may be read by.
Never write those again: a new version gets a folder of its own beside them.
"""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import families, rwkvs, seeing, tiny, vision

from treadle import LLM, TreadleError
from treadle.backends import backend_for
from treadle.graph.passes import changing_matrices
from treadle.load.description import ModelDescription
from treadle.load.draft_head import find_draft_head
from treadle.models import build_model
from treadle.models.config import Config
from treadle.options import LoadOptions
from treadle.runtime import Runtime
from treadle.session import _checksum

SPECIMENS = Path(__file__).parent / "specimens" / "1"
SESSIONS = SPECIMENS.with_name("2") / "sessions"
TOKENS, SAVED = [n * n % 31 for n in range(71)], 63
LOGITS = load_file(SPECIMENS / "logits.safetensors")  # of the tokens after those that were saved


@pytest.fixture
def load(monkeypatch):
    """With the weights as floats, or each of their many codings would need its kernels compiled."""

    def in_floats(*given):
        rule = changing_matrices(lambda matrix: tiny.stored(matrix.dequantize()))
        return build_model(*given).rewrite(rule)

    monkeypatch.setattr("treadle.load.description.build_model", in_floats)
    return lambda model, device="cpu", **options: LLM(
        SPECIMENS / model, device=device, chunk_size=80, prefix_cache=0, **options
    )


def read_session(path):
    with safe_open(path, "numpy") as file:
        return load_file(path), file.metadata()


def resumed(llm, path):
    """How many tokens came with their memory, and the logits after one more."""
    session = llm.session(path)
    assert session.tokens == TOKENS[:SAVED]
    cached = session.fork().generate(max_tokens=1).cached_tokens
    return cached, session.feed([TOKENS[SAVED]]).logits


@pytest.mark.parametrize("model", ["grouped", "exl3", "from_gguf"])
def test_a_converted_model_gives_its_logits(model):
    graph = ModelDescription(SPECIMENS / model, LoadOptions()).graph
    assert tiny.error(tiny.run_graph(graph, TOKENS, "reference")[SAVED:], LOGITS[model]) < 1e-4


def test_a_converted_draft_head_gives_its_logits():
    folder = SPECIMENS.with_name("2")
    head = find_draft_head(ModelDescription(folder / "with_head", LoadOptions())).head
    logits = tiny.run_graph(head.network.logits, TOKENS, "reference")
    assert tiny.error(logits[SAVED:], load_file(folder / "logits.safetensors")["with_head"]) < 1e-4


def test_a_converted_vision_tower_gives_its_rows():
    folder = SPECIMENS.with_name("2")
    tile = (np.arange(16 * 24 * 3) ** 2 % 251).astype(np.uint8).reshape(16, 24, 3)
    rows = seeing.finished(seeing.plan_of(folder / "with_tower").vision.encode([tile]))
    assert tiny.error(rows, load_file(folder / "rows.safetensors")["with_tower"]) < 1e-4


def test_a_converted_gguf_file_has_its_tokenizer():
    tokenizer, _ = ModelDescription(SPECIMENS / "from_gguf", LoadOptions()).load_tokenizer()
    assert tokenizer.encode_chat([{"role": "user", "content": "loom"}]) == [30, 3, 31, 18, 16]


def settings_read(monkeypatch):
    """A set that gets the name of each setting that is read from now on."""
    names, get = set(), Config.get

    def noted(config, name, *default):
        names.add(name)
        return get(config, name, *default)

    monkeypatch.setattr(Config, "get", noted)
    return names


def without_numbers(names):
    return {re.sub(r"\.\d+\.", ".N.", name) for name in names}


def names_read(folder, monkeypatch):
    """Of all families' tensors and settings, with N for a number."""
    names = settings_read(monkeypatch)
    sources = [rwkvs.write_pth(folder / f"{v}.pth", rwkvs.checkpoint(v)) for v in rwkvs.VERSIONS]
    for family in families.FAMILIES:
        families.model_of(family).save_pretrained(folder / family)
        sources.append(folder / family)
    for source in sources:
        names.update(ModelDescription(source, LoadOptions()).checkpoint.weights.taken)
    return without_numbers(names)


def tower_names_read(monkeypatch):
    """The same of all vision towers, with the names of the families themselves."""
    names = settings_read(monkeypatch)
    for path in vision.PROJECTOR_SPECIMENS.iterdir():
        tower = seeing.plan_of(path, image_tokens=70).tower
        tower.build()
        names.update(tower.checkpoint.weights.taken, [tower.checkpoint.config["model_type"]])
    return without_numbers(names)


def test_the_names_in_converted_towers_are_still_read(monkeypatch):
    listed = (SPECIMENS.with_name("2") / "names.txt").read_text().split()
    assert not set(listed) - tower_names_read(monkeypatch)


def test_the_names_in_converted_models_are_still_read(tmp_path, monkeypatch):
    """Such a folder is not translated, so renaming in `models/` and `formats/` would break it."""
    assert not set((SPECIMENS / "names.txt").read_text().split()) - names_read(
        tmp_path, monkeypatch
    )


@pytest.mark.parametrize(
    ("model", "device", "cache_bits", "tolerance"),
    [
        ("grouped", "cpu", 16, 0.06),
        ("exl3", "cpu", (6, 4), 0.1),
        ("llama.gguf", "cpu", 8, 0.03),
        ("grouped", "cuda", 8, 0.01),
        ("llama.gguf", "cuda", (16, 6), 0.01),
    ],
)
def test_a_session_goes_on(load, model, device, cache_bits, tolerance, monkeypatch):
    """If this fails because pages or states have changed, give `page_format` another name."""
    if device == "cuda":
        pytest.importorskip("triton")
    path = SESSIONS / f"{Path(model).stem}-{device}.safetensors"
    settings = read_session(path)[1]["settings"]
    if is_alike := f'"{backend_for(device).page_format}"' in settings:
        # The other settings may come to be spelled otherwise, which must not hide a change.
        monkeypatch.setattr(Runtime, "state_settings", lambda *_: settings)
    with load(model, device, cache_bits=cache_bits) as llm:
        cached, logits = resumed(llm, path)
    assert cached == SAVED * is_alike
    assert tiny.error(logits, LOGITS[model][0]) < tolerance


@pytest.mark.parametrize("name", sorted(path.name for path in SPECIMENS.glob("sessions/*")))
def test_a_session_of_version_1_opens_ready_with_its_tokens(load, name):
    model = name.partition("-")[0].replace("llama", "llama.gguf")
    with load(model) as llm:
        cached, logits = resumed(llm, SPECIMENS / "sessions" / name)
        np.testing.assert_array_equal(logits, llm.session().feed(TOKENS[: SAVED + 1]).logits)
    assert cached == SAVED


@pytest.mark.parametrize("change", ["page format", "pages", "state", "logits"])
def test_a_session_of_another_layout_is_recomputed(load, change, tmp_path):
    path = tmp_path / "session"
    with load("grouped") as llm:
        llm.session().feed(TOKENS[:SAVED]).save(path)
        _, expected = resumed(llm, path)
        tensors, metadata = read_session(path)
        if change == "page format":
            metadata["settings"] = metadata["settings"].replace("cpu-", "old-")
            tensors["pages"] = tensors["pages"][:, ::-1].copy()
        else:
            tensors[change] = tensors[change][..., 1:].copy()
        save_file(tensors, path, metadata | {"checksum": _checksum(tensors)})
        cached, logits = resumed(llm, path)
    assert cached == 0
    np.testing.assert_array_equal(logits, expected)


def test_a_later_session_is_refused(load, tmp_path):
    save_file({}, tmp_path / "session", {"format": "treadle-session", "version": "3"})
    with load("grouped") as llm, pytest.raises(TreadleError, match=r"version 3.*upgrade treadle"):
        llm.session(tmp_path / "session")


@pytest.mark.parametrize("method", ["grouped", "exl3", "yet to come"])
def test_a_later_model_is_refused(method, tmp_path):
    folder = shutil.copytree(SPECIMENS / "grouped", tmp_path / "model")
    settings = {"quant_method": method, "treadle_format": 3}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    with pytest.raises(TreadleError, match=r"version 3.*upgrade treadle"):
        LLM(folder)
