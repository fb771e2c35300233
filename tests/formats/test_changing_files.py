"""A load gives one whole model or an error, whatever happens to its files meanwhile."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import changes, rwkvs, tiny
from support.breadth import by_default

from treadle import LLM, TreadleError, read_matrix
from treadle.formats import open_checkpoint
from treadle.formats.gguf import header
from treadle.load.plan import LoadPlan
from treadle.options import LoadOptions
from treadle.runtime import load_backend

CHANGES = [*changes.OF_THE_NAME, *changes.IN_PLACE]
WRITERS = {
    "m.gguf": lambda path: tiny.write_gguf(path, tiny.llama()),
    "m.pth": lambda path: rwkvs.write_pth(path, rwkvs.checkpoint("6", layers=1)),
    "m.bin": lambda path: rwkvs.write_bin(path, rwkvs.checkpoint("6", layers=1)),
    "model.safetensors": lambda path: tiny.llama().save_pretrained(path.parent),
}


def zeros_for(path):
    return bytes(path.stat().st_size)


@pytest.mark.parametrize("is_direct", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", WRITERS)
def test_a_read_gives_the_bytes_that_were_opened_or_fails(tmp_path, name, change, is_direct):
    WRITERS[name](path := tmp_path / name)
    span, content = open_checkpoint(path).stored[0], path.read_bytes()
    span.is_direct = is_direct
    change(path, zeros_for(path))
    if change in changes.IN_PLACE:
        with pytest.raises(TreadleError, match=f"{name} changed while"):
            span.read(0, span.size)
    else:
        assert span.read(0, span.size).tobytes() == content[span.offset :][: span.size]


@pytest.mark.parametrize("change", [changes.replace, changes.rewrite])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "model-00002-*.safetensors",
        "adapter_config.json",
        "adapter_model.safetensors",
    ],
)
def test_a_load_is_refused_if_any_of_its_files_changes(tmp_path, name, change):
    tiny.llama().save_pretrained(tmp_path, max_shard_size="150KB")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    sides = {"A": np.ones((2, 64), "f4"), "B": np.ones((64, 2), "f4")}
    factors = {f"model.layers.0.self_attn.q_proj.lora_{n}.weight": m for n, m in sides.items()}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    plan = LoadPlan(tmp_path, LoadOptions(device="reference", lora=tmp_path))
    [path] = tmp_path.glob(name)
    change(path, zeros_for(path))
    with pytest.raises(TreadleError, match=f"{path.name} changed while"):
        load_backend(plan)


def test_other_files_beside_a_model_may_change(folder):
    (folder / "notes.txt").write_text("before")
    plan = LoadPlan(folder, LoadOptions(device="reference"))
    (folder / "notes.txt").write_text("and after")
    assert load_backend(plan).is_intact


def test_a_gguf_that_is_cut_short_while_its_header_is_read_is_refused(tmp_path, monkeypatch):
    path, numbers = tiny.write_gguf(tmp_path / "m.gguf", tiny.llama()), header._Cursor.numbers
    monkeypatch.setattr(
        header._Cursor, "numbers", lambda *given: (path.write_bytes(b""), numbers(*given))[1]
    )
    with pytest.raises(TreadleError, match="changed while"):
        LLM(path)


def test_a_gguf_header_may_be_read_in_pieces_of_any_size(tmp_path, monkeypatch):
    words = ["w" * length for length in range(1, 40)]
    path = tmp_path / "m.gguf"
    tiny.write_gguf(path, tiny.llama(), extra=lambda writer: writer.add_array("words", words))
    expected = read_matrix(path, "output").dequantize()
    for size in range(1, 200, 7):
        monkeypatch.setattr(header, "_FIRST_READ", size)
        assert header.read_header(path)[0]["words"] == words
        np.testing.assert_array_equal(read_matrix(path, "output").dequantize(), expected)


@pytest.mark.parametrize("differs", by_default([False, True], True))
def test_a_worker_with_its_own_copy_must_have_the_same_bytes(folder, tmp_path, differs):
    """As on another host."""
    plan = LoadPlan(folder, LoadOptions(device="cpu", tensor_parallel=2, threads=1))
    plan.path = shutil.copytree(folder, tmp_path / "copy")
    if not differs:
        backend = load_backend(plan)
        assert backend.is_intact
        return backend.close()
    path = plan.path / "model.safetensors"
    changes.replace(path, changes.late_change(path))
    with pytest.raises(TreadleError, match="rank 1 has another model"):
        load_backend(plan)
