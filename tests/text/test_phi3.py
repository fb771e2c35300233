"""Phi-3's turn tokens swallow the whitespace after them, and the next word gets a space."""

import json
import shutil
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from treadle.formats import open_checkpoint
from treadle.quantize.output import small_files
from treadle.text.tokenizers.from_folder import tokenizer_from_folder
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

TEXT = "<s>\nthe<|im_start|>\n the other<think> \t\n</s>\nthe<s> the<s>the</s>"


@pytest.fixture(scope="module")
def phi3_folder(llama_json_folder, tmp_path_factory):
    """Laid out as Phi-3's is: Llama 2's tokenizer.json and class, with `rstrip` tokens."""
    folder = shutil.copytree(llama_json_folder, tmp_path_factory.mktemp("phi3") / "m")
    stored = json.loads((folder / "tokenizer.json").read_bytes())
    for entry in stored["added_tokens"]:
        entry["rstrip"] = entry["content"] not in ("<unk>", "<s>")
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    (folder / "added_tokens.json").write_text('{"<|im_start|>": 380, "<think>": 381}')
    (folder / "config.json").write_text('{"model_type": "phi3"}')
    return folder


@pytest.fixture(scope="module")
def expected(phi3_folder):
    return AutoTokenizer.from_pretrained(phi3_folder).encode(TEXT, add_special_tokens=False)


def test_a_folder_matches_transformers(phi3_folder, expected):
    assert tokenizer_from_folder(phi3_folder).encode(TEXT) == expected


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("phi3", "A fine-tune"), ("llama", "Phi-3-mini"), ("llama", "Phi 3.5"), ("llama", "myphi3")],
)
def test_a_gguf_matches_its_folder(spm_metadata, expected, architecture, name):
    metadata = spm_metadata | {"general.architecture": architecture, "general.name": name}
    assert tokenizer_from_gguf(metadata).encode(TEXT) == expected


def test_a_folder_converted_from_a_gguf_matches_too(spm_metadata, expected, folder):
    (folder / "gguf_tokenizer.json").write_text(json.dumps(spm_metadata))
    (folder / "config.json").write_text('{"model_type": "phi3"}')
    assert tokenizer_from_gguf(open_checkpoint(folder).vocabulary).encode(TEXT) == expected


def test_converting_keeps_the_name_that_tells_the_tokenizer(spm_metadata, expected):
    source = spm_metadata | {"general.architecture": "llama", "general.name": "Phi-3-mini"}
    files = small_files(SimpleNamespace(vocabulary=source, generation_config={}))
    assert tokenizer_from_gguf(json.loads(files["gguf_tokenizer.json"])).encode(TEXT) == expected


def test_other_vocabularies_keep_their_whitespace(spm_metadata, smol_metadata):
    text = "<|im_start|>\n the"
    phi4 = smol_metadata | {"general.architecture": "phi3", "general.name": "Phi 4"}
    for metadata in phi4, spm_metadata | {"general.name": "Dolphin 3"}:
        tokenizer = tokenizer_from_gguf(metadata)
        assert tokenizer.decode(tokenizer.encode(text, add_bos=False)) == text
