import json
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer

from treadle.errors import TreadleError
from treadle.text.tokenizers.from_folder import tokenizer_from_folder


def write_config(folder, **config):
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_a_folder_may_have_no_tokenizer(tmp_path):
    assert tokenizer_from_folder(tmp_path) is None


def test_the_eos_ends_a_reply(ours):
    assert ours["smol/json"].end_ids == ours["spm/model"].end_ids == {2}


def test_stored_truncation_padding_and_eos_do_not_apply(ours, llama_json_folder, tmp_path):
    stored = tokenizers.Tokenizer.from_file(str(llama_json_folder / "tokenizer.json"))
    stored.enable_truncation(4)
    stored.enable_padding(length=64, direction="left")
    stored.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    stored.save(str(tmp_path / "tokenizer.json"))
    text = "the weaver presses the treadle again and again"
    assert tokenizer_from_folder(tmp_path).encode(text) == ours["spm/model"].encode(text)


def test_a_word_level_vocabulary_with_gaps(tmp_path):
    stored = tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 0, "y": 1, "z": 5}))
    stored.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    stored.save(str(tmp_path / "tokenizer.json"))
    tokenizer = tokenizer_from_folder(tmp_path)
    assert tokenizer.size == 6
    assert tokenizer.decode([0, 3, 5]) == stored.decode([0, 3, 5]) == "x z"
    with pytest.raises(TreadleError, match="cannot tokenize"):
        tokenizer.encode("w")


def test_a_bare_sentencepiece_model_names_its_own_tokens(spm_model, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(spm_model)
    tokenizer = tokenizer_from_folder(tmp_path)
    assert (tokenizer.encode("</s>"), tokenizer.end_ids) == ([1, 2], {2})


def test_the_older_files_add_tokens(spm_model, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(spm_model)
    (tmp_path / "added_tokens.json").write_text('{"<end>": 380, "<end>s": 383}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<end>"}}')
    write_config(tmp_path, add_bos_token=False)
    tokenizer = tokenizer_from_folder(tmp_path)
    assert tokenizer.encode("<end>s<end>") == [383, 380]
    assert tokenizer.decode([380, 381, 383], special=False) == "<end>s"
    assert (tokenizer.size, tokenizer.end_ids) == (384, {380})


@pytest.mark.parametrize("legacy", [False, True])
def test_spaces_around_added_tokens_follow_transformers(spm_model, tmp_path, legacy):
    (tmp_path / "tokenizer.model").write_bytes(spm_model)
    added = {"380": {"content": "<x>", "lstrip": True, "rstrip": True, "special": True}}
    write_config(
        tmp_path, tokenizer_class="LlamaTokenizer", legacy=legacy, added_tokens_decoder=added
    )
    text = "the \n<x>  the</s>the</s> the</s>"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert tokenizer_from_folder(tmp_path).encode(text, add_bos=False) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.model", b""),
        ("tokenizer.model", b"\x0a\xff\xff"),
        ("tokenizer.json", b'{"model": '),
        ("tokenizer.json", b"{}"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"eos_token": 5}'),
        ("tokenizer_config.json", b'{"add_bos_token": "yes"}'),
        ("tokenizer_config.json", b'{"chat_template": ["a"]}'),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"-1": {"content": "a"}}}'),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_damaged_file_is_refused(spm_folder, tmp_path, name, content):
    shutil.copytree(spm_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TreadleError, match=tmp_path.name):
        tokenizer_from_folder(tmp_path)


def test_files_saved_by_an_editor_give_the_same_chat(smol_folder, tmp_path):
    template = "{% for m in messages %}\n<|im_start|>{{ m.content }}é\n{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (smol_folder / name).read_text("utf-8")
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    tokenizer = tokenizer_from_folder(tmp_path)
    ids = tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    assert tokenizer.decode(ids) == "<|im_start|>Hié\n"


def test_a_template_is_found_wherever_transformers_keeps_one(spm_model, tmp_path):
    """Each place outranks those before it. The first two are read by processors alone."""
    (tmp_path / "tokenizer.model").write_bytes(spm_model)
    (tmp_path / "additional_chat_templates").mkdir()
    for name in (
        "chat_template.json",
        "processor_config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "additional_chat_templates/default.jinja",
    ):
        content = {"chat_template": name, "tokenizer_class": "LlamaTokenizer"}
        (tmp_path / name).write_text(json.dumps(content) if name.endswith(".json") else name)
        assert tokenizer_from_folder(tmp_path).chat.default == name
        if (tmp_path / "tokenizer_config.json").exists():
            assert AutoTokenizer.from_pretrained(tmp_path).get_chat_template() == name


def test_a_template_file_replaces_the_configs_template_for_tools(spm_model, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(spm_model)
    templates = {"default": "plain", "tool_use": "tools"}
    write_config(tmp_path, tokenizer_class="LlamaTokenizer", chat_template=templates)
    assert tokenizer_from_folder(tmp_path).chat.source(has_tools=True) == "tools"
    (tmp_path / "chat_template.jinja").write_text("newer")
    expected = AutoTokenizer.from_pretrained(tmp_path).get_chat_template(tools=[{}])
    assert tokenizer_from_folder(tmp_path).chat.source(has_tools=True) == expected == "newer"
