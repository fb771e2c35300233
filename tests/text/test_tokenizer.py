import ctypes
import platform
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from treadle.errors import TreadleError
from treadle.text.tokenizers.hf_tokenizers import PipelineVocabulary

SPM = ["spm/model", "spm/json", "spm/gguf"]
BYTE_LEVEL = ["smol/json", "smol/gguf", "gpt2/json", "gpt2/gguf"]
WORDS = [" ", "  ", "\n", "\t", "the", " hello", "'s", "3333", "+", "é", "🦙", "日本"]
# SmolLM2 has no token for some control and plane 4+ bytes, and "▁" means a space to SentencePiece.
CHARACTERS = st.characters(codec="utf-8", min_codepoint=32, max_codepoint=0x1FFFF).filter(
    lambda character: character != "▁"
)
SPECIALS = ["<s>", "</s>", "<think>", "<|im_start|>", "<|endoftext|>"]
plain_texts = st.lists(st.sampled_from(WORDS) | CHARACTERS).map("".join)
texts = st.lists(st.sampled_from(WORDS + SPECIALS) | CHARACTERS).map("".join)
repeatable = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def originals(smol_folder, gpt2_folder):
    folders = {"smol": smol_folder, "gpt2": gpt2_folder}
    return {
        name: tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        for name, folder in folders.items()
    }


@pytest.mark.parametrize("name", BYTE_LEVEL)
@repeatable
@given(text=texts)
@example(text="What is 3333+777?  1\n\n2")
def test_byte_level_ids_equal_the_original(ours, originals, name, text):
    assert ours[name].encode(text) == originals[name[:4]].encode(text).ids


@pytest.mark.parametrize("name", BYTE_LEVEL)
@repeatable
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151)))
def test_any_ids_decode_as_in_transformers(ours, judges, name, ids):
    assert ours[name].decode(ids) == judges[name[:4]].decode(ids)
    assert ours[name].decode(ids, special=False) == judges[name[:4]].decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize("name", SPM)
@repeatable
@given(text=plain_texts)
@example(text=" What is 3333+777?")
def test_ids_equal_sentencepiece(ours, spm_model, name, text):
    judge = sentencepiece.SentencePieceProcessor(model_proto=spm_model)
    assert ours[name].encode(text) == judge.encode(text, add_bos=True)


@pytest.mark.parametrize("name", SPM)
@repeatable
@given(text=texts.map(str.lstrip))
@example(text="the</s>the</s> the<think>the")
def test_added_tokens_are_found_as_in_transformers(ours, judges, name, text):
    ids = judges["spm"].encode(text, add_special_tokens=False)
    assert ours[name].encode(text, add_bos=False) == ids
    assert ours[name].decode(ids, special=False) == judges["spm"].decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize("name", BYTE_LEVEL + SPM)
@repeatable
@given(text=texts)
def test_text_round_trips(ours, name, text):
    assert ours[name].decode(ours[name].encode(text, add_bos=False)) == text


@pytest.mark.parametrize("name", SPM)
def test_an_expected_bos_comes_once(ours, name):
    tokenizer = ours[name]
    assert tokenizer.encode("") == [1]
    assert tokenizer.encode("<s>the").count(1) == 1
    assert tokenizer.encode("<s>the", add_bos=True).count(1) == 1
    assert 1 not in tokenizer.encode("the", add_bos=False)


def test_a_bos_can_be_asked_for(ours):
    assert ours["smol/gguf"].encode("", add_bos=True) == [1]
    assert ours["gpt2/json"].encode("", add_bos=True) == [50256]
    with pytest.raises(TreadleError, match="no BOS"):
        ours["gpt2/gguf"].encode("", add_bos=True)


@pytest.mark.parametrize("name", BYTE_LEVEL + SPM)
def test_size_bounds_the_ids(ours, judges, name):
    tokenizer = ours[name]
    assert tokenizer.size == len(judges[name.split("/")[0]])
    assert tokenizer.decode(np.array([tokenizer.size - 1]))
    for token in -1, tokenizer.size, 1.0, "1":
        with pytest.raises(TreadleError, match="not a token id"):
            tokenizer.decode([token])


@pytest.mark.parametrize("name", ["smol/json", "spm/model"])
@pytest.mark.parametrize("text", [None, b"bytes", ["a"], "half \ud83e"])
def test_what_is_not_text_is_refused(ours, name, text):
    with pytest.raises(TreadleError, match="cannot tokenize"):
        ours[name].encode(text)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc what is allocated")
def test_a_dropped_vocabulary_keeps_no_words():
    class Heap(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    heap = ctypes.CDLL(None).mallinfo2
    heap.restype, used = Heap, []
    for _ in range(3):
        pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({str(n): n for n in range(10)}, []))
        vocabulary = PipelineVocabulary(pipeline, 10)
        for word in range(5000):
            vocabulary.encode(str(word))
        del pipeline, vocabulary
        used.append(heap().counts[7])
    assert used[2] - used[0] < 200_000


def test_plain_use_imports_nothing_heavy(smol_folder):
    script = (
        "import pathlib, sys, treadle.text.tokenizers.from_folder as reading;"
        "reading.tokenizer_from_folder(pathlib.Path(sys.argv[1])).encode('a');"
        "print(*{'jinja2', 'sentencepiece', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, smol_folder]).split() == []
