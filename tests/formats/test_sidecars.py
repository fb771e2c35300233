"""Telling a model from the other GGUF files that are published beside it."""

import gguf
import numpy as np
import pytest
from support import tiny

from treadle import LLM, TreadleError, read_matrix
from treadle.formats.file_selection import choose_files, choose_local_files

SIDECARS = [
    "mmproj-F16.gguf",
    "mmproj-m-Q8_0.gguf",
    "m.mmproj-f16.gguf",
    "m-mmproj-Q8_0.gguf",
    "m-vision-encoder-f16.gguf",
    "mtp-m-Q8_0.gguf",
    "MTP/m-F16-MTP.gguf",
    "m-Q8_0-MTP.gguf",
    "m-assistant.F16.gguf",
    "m-DRAFT-0.5B-Q8_0.gguf",
    "dflash-m-Q8_0.gguf",
    "eagle3-m-F16.gguf",
    "imatrix.gguf",
    "imatrix_m_Q8_0.gguf",
    "m-f16-imatrix.gguf",
    "m-Q8_0.imatrix.gguf",
    "m-F16-LoRA.gguf",
    "ggml-vocab-m.gguf",
    "m-F16-vocab.gguf",
]


@pytest.mark.parametrize("sidecar", SIDECARS)
def test_a_tag_never_picks_a_sidecar(sidecar):
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    names = [*parts, sidecar]
    assert choose_files("r", names) == choose_files("r", names, "Q8_0") == parts
    with pytest.raises(TreadleError, match="no model named like F16"):
        choose_files("r", [*names, "m-BF16.gguf"], "F16")
    assert choose_files("r", names, sidecar) == [sidecar]


@pytest.mark.parametrize(
    "model",
    ["m-MTP-{}.gguf", "m-{}-imatrix.gguf", "m-Imatrix-{}.gguf", "my-assistant-lora.{}.gguf"],
)
def test_a_models_own_name_may_have_such_words(model):
    names = [model.format("Q8_0"), model.format("Q4_K_M"), "mtp-m-Q8_0.gguf", "mmproj-Q8_0.gguf"]
    assert choose_files("r", names, "Q8_0") == names[:1]


def test_a_tag_with_such_a_word_asks_for_it():
    names = ["m-MTP-Q8_0.gguf", "m-Q8_0.gguf"]
    assert choose_files("r", names, "MTP-Q8_0") == names[:1]


def write(path, architecture, tensors, kind="model"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(kind)
    for name in tensors:
        writer.add_tensor(name, np.zeros((4, 4), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


WHOLE = ["token_embd.weight", "blk.0.attn_q.weight"]


@pytest.mark.parametrize("model", ["m.gguf", "m-imatrix.gguf", "mtp-m.gguf"])
def test_in_a_folder_the_headers_tell_whatever_the_names(tmp_path, model):
    write(tmp_path / model, "llama", WHOLE)
    assert choose_local_files(tmp_path) == [model]
    write(tmp_path / "a.gguf", "clip", ["v.patch_embd.weight"])
    write(tmp_path / "b.gguf", "llama", ["blk.0.attn_q.weight.counts"], "imatrix")
    write(tmp_path / "c.gguf", "llama", WHOLE, "adapter")
    write(tmp_path / "d.gguf", "llama", [])
    write(tmp_path / "e.gguf", "qwen35", ["token_embd.weight", "blk.24.nextn.eh_proj.weight"])
    write(tmp_path / "f.gguf", "gemma4-assistant", [*WHOLE, "nextn.pre_projection.weight"])
    (tmp_path / "mmproj.gguf").write_bytes(b"GGUF, cut short")
    assert choose_local_files(tmp_path) == [model]


def test_a_whole_model_is_passed_over_only_if_named_as_a_drafter(tmp_path):
    tiny.write_gguf(tmp_path / "m.gguf", tiny.llama(), split_max_tensors=12, small_first_shard=True)
    parts = sorted(path.name for path in tmp_path.iterdir())
    write(tmp_path / "m-draft.gguf", "llama", WHOLE)
    assert choose_local_files(tmp_path) == parts
    write(tmp_path / "my-assistant.gguf", "llama", WHOLE)
    with pytest.raises(TreadleError, match="several models"):
        choose_local_files(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "tensors", "kind", "message"),
    [
        ("clip", ["v.patch_embd.weight"], "model", "a multimodal projector"),
        ("clip", ["v.patch_embd.weight"], "mmproj", "a multimodal projector"),
        ("llama", ["blk.0.attn_q.weight.counts"], "imatrix", "an importance matrix"),
        ("llama", WHOLE, "adapter", "a LoRA adapter"),
        ("llama", WHOLE, "novel", "a GGUF file of the type 'novel'"),
        ("llama", [], "model", "a bare vocabulary"),
        ("eagle3", WHOLE, "model", "a draft head"),
        ("qwen35", ["token_embd.weight", "blk.24.nextn.enorm.weight"], "model", ".* first block"),
    ],
)
def test_a_sidecar_that_is_opened_says_what_it_is(tmp_path, architecture, tensors, kind, message):
    write(path := tmp_path / "mmproj.gguf", architecture, tensors, kind)
    for source in path, tmp_path:
        with pytest.raises(TreadleError, match=f"{path.name} is {message}, not a language model"):
            LLM(source)
    for name in tensors:
        assert read_matrix(path, name).shape == (4, 4)
