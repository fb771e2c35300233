import pytest
from tokenizers.pre_tokenizers import ByteLevel

from treadle.errors import TreadleError
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

BYTES = sorted(ByteLevel.alphabet())


def ggml(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def byte_level(pre, words=(), merges=()):
    return ggml(model="gpt2", pre=pre, tokens=[*BYTES, *words], merges=list(merges))


def cut(tokenizer, text):
    return [tokenizer.decode([token]) for token in tokenizer.encode(text)]


@pytest.mark.parametrize("metadata", [{}, ggml(model="none"), ggml(model="no_vocab")])
def test_a_file_may_have_no_vocabulary(metadata):
    assert tokenizer_from_gguf(metadata) is None


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["3333", "aB", "e", "\ufffd", "\ufffd"]),
        ("smollm", [*"3333", "aB", "e", "\ufffd", "\ufffd"]),
        ("llama-bpe", ["333", "3", "aB", "e", "\ufffd", "\ufffd"]),
        ("glm4", ["333", "3", "aB", "e", "\ufffd", "\ufffd"]),
        ("deepseek-v3", ["33", "3", "3", "aB", "e", "\ufffd", "\ufffd"]),
        ("dbrx", ["33", "3", "3", "aB", "e", "\ufffd", "\ufffd"]),
        ("qwen2", [*"3333", "aB", "\ufffd", "\ufffd"]),
        ("tekken", [*"3333", "a", "B", "e", "\ufffd", "\ufffd"]),
        ("gpt-4o", ["333", "3", "a", "B", "e", "\ufffd", "\ufffd"]),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_way(pre, expected):
    metadata = byte_level(pre, ["33", "333", "3333", "aB"], ["3 3", "33 33", "a B"])
    assert cut(tokenizer_from_gguf(metadata), "3333aBe\u0301") == expected


def test_the_bos_follows_the_file_and_then_the_family():
    llama3 = byte_level("llama-bpe", ["<b>"]) | ggml(bos_token_id=256)
    assert tokenizer_from_gguf(llama3).encode("") == [256]
    assert tokenizer_from_gguf(llama3 | ggml(add_bos_token=False)).encode("") == []
    assert tokenizer_from_gguf(llama3 | ggml(pre="qwen2")).encode("") == []


def test_end_ids_are_the_named_and_the_well_known():
    words = ["<a>", "<b>", "<c>", "<|eot_id|>", "<|other|>", "<|im_end|>"]
    metadata = byte_level("llama-bpe", words) | ggml(
        token_type=[1] * 256 + [3] * 5 + [1], eos_token_id=256, eot_token_id=257, eom_token_id=258
    )
    assert tokenizer_from_gguf(metadata).end_ids == {256, 257, 258, 259}


@pytest.mark.parametrize("changes", [ggml(scores=None), ggml(token_type=None)])
def test_scores_and_types_are_optional(ours, spm_metadata, changes):
    text = "the other mother gathers 🦙</s>"
    assert tokenizer_from_gguf(spm_metadata | changes).encode(text) == ours["spm/gguf"].encode(text)


def test_odd_pieces_keep_the_ids_in_place():
    tokens = ["<unk>", "a", "a", "", "[PAD]", "b" * 200, "c"]
    metadata = ggml(
        model="llama", tokens=tokens, token_type=[3, 1, 1, 1, 2, 1, 1], add_space_prefix=False
    )
    tokenizer = tokenizer_from_gguf(metadata)
    assert tokenizer.encode("ac?") == [1, 6, 0]
    assert tokenizer.decode([5]) == tokens[5]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (ggml(model="plamo2"), "'plamo2'"),
        (ggml(model=7), "model"),
        (ggml(pre="novel"), "'novel'"),
        (ggml(pre=None), "'default'"),
        (ggml(tokens=[]), "tokens"),
        (ggml(tokens="abc"), "tokens"),
        (ggml(tokens=["a", 1]), "tokens"),
        (ggml(tokens=["\ud800"]), "damaged"),
        (ggml(token_type=[1]), "token_type"),
        (ggml(token_type=[9] * 256), "token_type"),
        (ggml(merges=["a b"]), "merges"),
        (ggml(merges=["a"]), "damaged"),
        (ggml(bos_token_id=256), "bos_token_id"),
        (ggml(eos_token_id=-1), "eos_token_id"),
        (ggml(eot_token_id=True), "eot_token_id"),
        (ggml(add_bos_token="no"), "add_bos_token"),
        (ggml(model="llama", scores=[0.0]), "scores"),
        (ggml(model="llama", scores=[float("nan")] * 256), "scores"),
        (ggml(model="llama"), "damaged"),
        ({"tokenizer.chat_template": 1}, "chat_template"),
    ],
)
def test_bad_metadata_is_refused(changes, cause):
    with pytest.raises(TreadleError, match=cause):
        tokenizer_from_gguf(byte_level("gpt-2") | changes)


def test_the_end_of_a_harmony_message_does_not_end_the_reply(spm_metadata):
    def end_tokens(*tags):
        more = {"tokens": tags, "scores": [0.0] * len(tags), "token_type": [3] * len(tags)}
        keys = {f"tokenizer.ggml.{key}": values for key, values in more.items()}
        extended = {key: [*spm_metadata[key], *values] for key, values in keys.items()}
        tokenizer = tokenizer_from_gguf(spm_metadata | extended)
        return {tokenizer.decode([token]) for token in tokenizer.end_ids}

    assert end_tokens("<|end|>") == {"</s>", "<|end|>"}
    assert end_tokens("<|end|>", "<|channel|>", "<|call|>") == {"</s>", "<|call|>"}
