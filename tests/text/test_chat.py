import copy
import json
import shutil

import pytest

from treadle.errors import TreadleError
from treadle.text.tokenizers.from_folder import tokenizer_from_folder
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = [
    {"role": "system", "content": " Be brief."},
    {"role": "user", "content": "What is 3333+777? 🦙"},
    {"role": "assistant", "content": "4110\n"},
    *HELLO,
]
TOOLS = [{"type": "function", "function": {"name": "zip", "description": "<é> & 'x'"}}]
DIALECT = """{{ bos_token }}{{ strftime_now('%Y') | length }} {{ mood }}
  {% if tools is not none %}
{{ tools | tojson }}{{ tools | tojson(indent=2, ensure_ascii=True, sort_keys=True) }}
  {% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message.content }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}
    {% if loop.index > 4 %}{% break %}{% endif %}
{% endfor %}
"""


def calling(arguments):
    call = {"type": "function", "function": {"name": "zip", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def judged(judge, messages, **options):
    return judge.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


@pytest.fixture
def with_template(spm_metadata):
    return lambda source: tokenizer_from_gguf(spm_metadata | {"tokenizer.chat_template": source})


@pytest.mark.parametrize("name", ["smol/json", "smol/gguf", "spm/model", "spm/json", "spm/gguf"])
@pytest.mark.parametrize("messages", [HELLO, CHAT])
def test_ids_equal_transformers(ours, judges, name, messages):
    assert ours[name].encode_chat(messages) == judged(judges[name.split("/")[0]], messages)


@pytest.mark.parametrize("tools", [None, [], TOOLS])
def test_the_dialect_is_that_of_transformers(with_template, judges, tools):
    arguments = {"zip": "02134", "count": 5}
    sent = [*CHAT, calling(json.dumps(arguments)), *HELLO]
    untouched = copy.deepcopy(sent)
    expected = judged(
        judges["spm"],
        [*CHAT, calling(arguments), *HELLO],
        chat_template=DIALECT,
        tools=tools or None,
        mood="calm",
    )
    assert with_template(DIALECT).encode_chat(sent, tools, mood="calm") == expected
    assert sent == untouched


def test_the_template_is_chosen_by_tools_and_files_come_first(spm_folder, tmp_path):
    def prompts():
        tokenizer = tokenizer_from_folder(tmp_path)
        return [tokenizer.decode(tokenizer.encode_chat(HELLO, tools)) for tools in ([], TOOLS)]

    shutil.copy(spm_folder / "tokenizer.model", tmp_path)
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert prompts() == ["plain", "tools"]
    (tmp_path / "chat_template.jinja").write_text("file")
    assert prompts()[0] == "file"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 + messages }}", "failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_is_refused(with_template, source, cause):
    with pytest.raises(TreadleError, match=cause):
        with_template(source).encode_chat(HELLO)


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ([], None, "messages"),
        ("Hello", None, "messages"),
        (["Hello"], None, "messages"),
        ([{"content": "Hello"}], None, "role"),
        ([{"role": "user"}], None, "content"),
        ([{"role": "user", "content": 5}], None, "content"),
        ([{"role": "user", "content": object()}], None, "not JSON data"),
        ([{"role": "user", "content": "\ud800"}], None, "surrogate"),
        ([{"role": "assistant", "tool_calls": "zip"}], None, "tool_calls"),
        ([{"role": "assistant", "tool_calls": [{"function": 1}]}], None, "function"),
        ([calling("{")], None, "arguments"),
        (HELLO, ["zip"], "tools"),
    ],
)
def test_a_malformed_chat_is_refused(ours, messages, tools, cause):
    with pytest.raises(TreadleError, match=cause):
        ours["spm/gguf"].encode_chat(messages, tools)
