"""Reasoning and tool calls, in the spelling of each family."""

import re
from functools import cache

import pytest
from support.replies import TEMPLATES, rendered, template
from support.scripted import finish, noise, reciting, start

from treadle.errors import TreadleError
from treadle.text.chat.reply import Reply
from treadle.text.chat_turn import ChatTurn
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "maxLength": 5},
        "count": {"type": "integer", "minimum": 0, "maximum": 9},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    },
    "required": ["zip", "count"],
    "$defs": {"unit": {"enum": ["km", "1"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "wait", "description": ""}},
]
CALLS = [("find", {"zip": "02134", "count": 5, "unit": "1"}), ("wait", {})]
ARGUMENTS = '{"zip": "02134", "count": 5, "unit": "1"}'
FIND, WAIT = f'{{"name": "find", "arguments": {ARGUMENTS}}}', '{"name": "wait", "arguments": {}}'
GLM = (
    "<tool_call>find\n<arg_key>zip</arg_key>\n<arg_value>02134</arg_value>\n"
    "<arg_key>count</arg_key>\n<arg_value>5</arg_value>\n"
    "<arg_key>unit</arg_key>\n<arg_value>1</arg_value>\n</tool_call>\n<tool_call>wait\n</tool_call>"
)


def deepseek(text):
    return re.sub("<(.*?)>", lambda m: f"<\uff5ctool {m[1]}\uff5c>".replace(" ", "▁"), text)


# Each also serves as a template, which is known by what it spells.
REPLIES = {
    "hermes": f"<tool_call>\n{FIND}\n</tool_call>\n<tool_call>\n{WAIT}\n</tool_call>",
    "qwen": "<tool_call>\n<function=find>\n<parameter=zip>\n02134\n</parameter>\n"
    "<parameter=count>\n5\n</parameter>\n<parameter=unit>\n1\n</parameter>\n</function>\n"
    "</tool_call>\n<tool_call>\n<function=wait>\n</function>\n</tool_call>",
    "glm": GLM,
    "glm on one line": GLM.replace("\n", ""),
    "gemma": '<|tool_call>call:find{zip:<|"|>02134<|"|>,count:5,unit:<|"|>1<|"|>}<tool_call|>'
    "<|tool_call>call:wait{}<tool_call|>",
    "lfm": '<|tool_call_start|>[find(zip="02134", count=5, unit="1"), wait()]<|tool_call_end|>',
    "llama": f'{{"name": "find", "parameters": {ARGUMENTS}}}',
    "mistral": f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}[TOOL_CALLS]wait[ARGS]{{}}",
    "mistral list": f"[TOOL_CALLS][{FIND}, {WAIT}]",
    "nemotron": f"<TOOLCALL>[{FIND}, {WAIT}]</TOOLCALL>",
    "deepseek": deepseek(
        f"<calls begin><call begin>find<sep>{ARGUMENTS}<call end>"
        "<call begin>wait<sep>{}<call end><calls end>"
    ),
    "deepseek fenced": deepseek(
        f"<calls begin><call begin>function<sep>find\n```json\n{ARGUMENTS}\n```<call end>\n"
        "<call begin>function<sep>wait\n```json\n{}\n```<call end><calls end>"
    ),
    "harmony": f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}",
}
TAGS = {
    *re.findall(r"<[^<>=]+>|\[[A-Z_]+\]", " ".join(REPLIES.values()).replace("</parameter>", "")),
    *("<|start|>", "<|end|>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]", "[CALL_ID]"),
    *("<do>", "</do>", "<val>", "</val>", "<q>", "<|is|>", "<|msg|>", "<|msg_end|>", "/arg>"),
}


@pytest.fixture(scope="module", params=["special", "plain"])
def with_template(request, spm_metadata):
    """Families differ in whether their tags are special tokens."""

    def extended(key, more):
        return {f"tokenizer.ggml.{key}": [*spm_metadata[f"tokenizer.ggml.{key}"], *more]}

    metadata = (
        spm_metadata | extended("tokens", sorted(TAGS)) | extended("scores", [0.0] * len(TAGS))
    )
    # SentencePiece would take the mark in a plain one of DeepSeek's tags for a space.
    kinds = [3 if request.param == "special" or "▁" in tag else 4 for tag in sorted(TAGS)]
    metadata |= extended("token_type", kinds)
    return cache(lambda source: tokenizer_from_gguf(metadata | {"tokenizer.chat_template": source}))


@pytest.fixture
def family(with_template):
    def tokenizer(name, prompt_end="", knows=""):
        prompt_end = "<|start|>assistant" if name == "harmony" else prompt_end
        signs = REPLIES[name] + knows + "<|start_header_id|>" * (name == "llama")
        return with_template(f"{{# {signs} #}}{{{{ messages | tojson }}}}{prompt_end}")

    return tokenizer


def calls_of(name):
    return CALLS[:1] if name in ("llama", "harmony") else CALLS


def read(tokenizer, turn, text=None, model=None, **settings):
    """What a model's reply comes to, which has to be the same a piece at a time and all at once."""
    if model is None:
        reply = [*tokenizer.encode(text, continues=True), tokenizer.encode("</s>", False)[0]]
        model = reciting(tokenizer.size, turn.prompt, reply)
    pieces = finish(start(tokenizer, turn.prompt, 400, **settings), model)
    reader, joined = turn.reader(), Reply()
    for piece in pieces:
        new = reader.read([piece], is_last=piece is pieces[-1])
        joined.reasoning += new.reasoning
        joined.text += new.text
        joined.tool_calls += new.tool_calls
    assert repr(joined) == repr(turn.reader().read(pieces, is_last=True))  # which has the types
    return joined


@pytest.mark.parametrize("name", REPLIES)
def test_calls_keep_their_values_and_types(family, name):
    tokenizer = family(name)
    turn = ChatTurn(tokenizer, HELLO, TOOLS)
    # These nearly match, and so hold text back past a tag.
    reply = read(tokenizer, turn, REPLIES[name], stop=["4!", "\n!", "d!"])
    assert (
        reply == Reply(tool_calls=calls_of(name))
        and type(reply.tool_calls[0].arguments["count"]) is int
    )
    assert tokenizer.chat.calls.write(calls_of(name)) == REPLIES[name]


@pytest.mark.parametrize("name", REPLIES)
def test_a_listed_parameter_may_have_any_name(family, name):
    arguments = {"first name": 1, "filter[kind]": 2, "xml": 3, "xml:lang": 4}
    schema = {"properties": {key: {"type": "integer"} for key in arguments}}
    tools = [{"type": "function", "function": {"name": "find", "parameters": schema}}]
    tokenizer, calls = family(name), [("find", arguments)]
    reply = read(tokenizer, ChatTurn(tokenizer, HELLO, tools), tokenizer.chat.calls.write(calls))
    assert reply == Reply(tool_calls=calls)


@pytest.mark.parametrize("name", REPLIES)
def test_a_grammar_forces_calls_and_allows_the_familys_own(family, name):
    tokenizer = family(name)
    turn = ChatTurn(tokenizer, HELLO, TOOLS)
    grammar = turn.force_calls(None, True, None)
    own = REPLIES[name].removeprefix("<|channel|>commentary to=functions.")
    assert read(tokenizer, turn, own, grammar=grammar) == Reply(tool_calls=calls_of(name))
    for seed in range(2):
        turn = ChatTurn(tokenizer, HELLO, TOOLS)
        grammar = turn.force_calls("find", False, None)
        settings = {"grammar": grammar, "seed": seed, "temperature": 5}
        reply = read(tokenizer, turn, model=noise(tokenizer.size), **settings)
        [(called, arguments)] = reply.tool_calls
        assert (called, reply.text) == ("find", "")
        assert len(arguments.pop("zip")) <= 5 and arguments.pop("count") in range(10)
        assert arguments in ({}, {"unit": "km"}, {"unit": "1"}, {"unit": None})


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "hermes",
            '<tool_call>{"arguments":{"a":"</tool_call>\n"},"name":"find"}</tool_call>',
            "</tool_call>\n",
        ),
        ("hermes", '<tool_call>{"name": "find", "arguments": "{\\"a\\": 1}"}', 1),
        ("lfm", "<|tool_call_start|>[find(a=['it\\'s \"', True, None])]", ["it's \"", True, None]),
        ("gemma", '<|tool_call>call:find{a:{k:[<|"|>x,}<|"|>,-1.5]}}', {"k": ["x,}", -1.5]}),
        ("qwen", "<tool_call><function=find><parameter=a>\n x\n\n</parameter></function>", " x\n"),
        ("qwen", "<tool_call><function=find><parameter=a>\nTrue\n</parameter></function>", True),
        ("mistral", '[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{"a": "\\u00e9"}', "é"),
        ("harmony", ' to=functions.find<|channel|>commentary json<|message|>{"a": 1}', 1),
    ],
)
def test_other_spellings_are_read(family, name, text, arguments):
    reply = read(family(name), ChatTurn(family(name), HELLO, TOOLS), text)
    assert reply == Reply(tool_calls=[("find", {"a": arguments})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a <tool_ b \n"),
        ("hermes", 'So: <tool_call>{"name": "find", "argu'),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("llama", '{"name": "Ada", "age": 36}'),
    ],
)
def test_what_is_no_call_stays_in_the_answer(family, name, text):
    assert read(family(name), ChatTurn(family(name), HELLO, TOOLS), text) == Reply(text=text)


def test_a_call_may_quote_its_own_tags(family):
    text = (
        '<tool_call>{"name": "find", "arguments": {"a": "</tool_call>\\"</tool_call>"}}</tool_call>'
    )
    [call] = read(family("hermes"), ChatTurn(family("hermes"), HELLO, TOOLS), text).tool_calls
    assert call.arguments == {"a": '</tool_call>"</tool_call>'}


REASONING = [
    ("hermes", "<think>\n", "", "Hm, {so.\n</think>\n\n"),
    ("hermes", "", "</think>", "<think>\nHm, {so.</think>"),
    ("hermes", "<think>\n\n</think>\n\n", "", ""),
    ("mistral", "", "[/THINK]", "[THINK]Hm, {so.[/THINK]"),
    ("gemma", "", "<channel|>", "<|channel>thought\nHm, {so.\n<channel|>"),
    ("harmony", "", "", "<|channel|>analysis<|message|>Hm, {so.<|end|><|start|>assistant"),
]


@pytest.mark.parametrize(("name", "prompt_end", "knows", "thoughts"), REASONING)
def test_reasoning_comes_apart_from_answers_and_calls(family, name, prompt_end, knows, thoughts):
    tokenizer, reasoning = family(name, prompt_end, knows), "Hm, {so." if thoughts else ""
    turn = ChatTurn(tokenizer, HELLO, TOOLS)
    assert read(tokenizer, turn, thoughts + REPLIES[name]) == Reply(reasoning, "", calls_of(name))
    text = thoughts + "<|channel|>final<|message|>" * (name == "harmony") + "Oh no"
    assert read(tokenizer, turn, text) == Reply(reasoning, "Oh no")
    assert read(tokenizer, turn, text, json_schema={"const": 7}) == Reply(reasoning, "7")


def test_a_schema_leaves_the_choice_of_a_call(family):
    tokenizer = family("hermes")
    turn = ChatTurn(tokenizer, HELLO, TOOLS)
    grammar = turn.force_calls(None, True, {"const": 7})
    assert read(tokenizer, turn, REPLIES["hermes"], grammar=grammar) == Reply(tool_calls=CALLS)
    assert read(tokenizer, turn, "7 and", grammar=grammar) == Reply(text="7")
    with pytest.raises(TreadleError, match="tools and a schema"):
        ChatTurn(family("harmony"), HELLO, TOOLS).force_calls(None, True, {})


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in ("header", "typed") else pytest.param(kind, marks=pytest.mark.exhaustive)
        for kind in TEMPLATES
    ],
)
def test_a_grammar_forces_calls_in_a_derived_format(with_template, kind):
    tokenizer = with_template(TEMPLATES[kind])
    turn = ChatTurn(tokenizer, HELLO, TOOLS)
    own = rendered(tokenizer.chat, CALLS)[1].removesuffix("</s>")
    grammar = turn.force_calls(None, True, None)
    assert read(tokenizer, turn, own, grammar=grammar) == Reply(tool_calls=CALLS)
    settings = {"grammar": turn.force_calls("find", False, None), "seed": 0, "temperature": 5}
    [(name, arguments)] = read(tokenizer, turn, model=noise(tokenizer.size), **settings).tool_calls
    assert name == "find" and len(arguments["zip"]) <= 5 and arguments["count"] in range(10)


def test_tools_are_refused_if_their_calls_could_not_be_read(with_template):
    tokenizer = with_template(template("<do>{{ f }}</do>"))
    assert read(tokenizer, ChatTurn(tokenizer, HELLO), "Hi") == Reply(text="Hi")
    with pytest.raises(TreadleError, match="send no tools"):
        ChatTurn(tokenizer, HELLO, TOOLS)


def test_a_call_that_the_limit_cuts_off_is_not_returned(family):
    tokenizer, text = family("glm"), GLM.partition("<arg_key>unit")[0]
    turn = ChatTurn(tokenizer, HELLO, TOOLS)
    assert read(tokenizer, turn, text).tool_calls == [("find", {"zip": "02134", "count": 5})]
    tokens = tokenizer.encode(text, continues=True)
    model = reciting(tokenizer.size, turn.prompt, tokens)
    pieces = finish(start(tokenizer, turn.prompt, len(tokens)), model)
    assert turn.reader().read(pieces, is_last=True) == Reply(text=text)


def test_a_token_that_ends_the_turn_is_no_part_of_the_reply(with_template):
    tokenizer = with_template("{% for m in messages %}{{ m.content }}<|end|><|msg|>{% endfor %}")
    turn, stop = ChatTurn(tokenizer, HELLO), ["<|msg|>"]
    assert read(tokenizer, turn, "<think>Hm<|msg|>", stop=stop) == Reply(reasoning="Hm")


def test_a_grammar_gives_no_leave_to_reason_in_tags_that_are_only_guessed(family):
    tokenizer, text = family("hermes"), "<think>Hm.</think>7"
    turn = ChatTurn(tokenizer, HELLO)
    assert read(tokenizer, turn, text) == Reply("Hm.", "7")
    assert read(tokenizer, turn, text, json_schema={"const": 7}) == Reply(text="7")


def exchange(name, arguments):
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "Allston"}
    return [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def test_a_template_without_tools_is_taught_them(ours):
    tokenizer = ours["smol/json"]
    prompt = tokenizer.decode(ChatTurn(tokenizer, exchange("find", ARGUMENTS), TOOLS).prompt)
    system, _, assistant, result, _ = prompt.split("<|im_start|>")[1:]
    assert system.startswith("system") and '"maxLength": 5' in system and "<tool_call>" in system
    assert assistant == f"assistant\n<tool_call>\n{FIND}\n</tool_call><|im_end|>\n"
    assert result == "user\n<tool_response>\nAllston\n</tool_response><|im_end|>\n"


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes"),
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("HuggingFaceTB-SmolLM3-3B", "hermes"),
        ("google-gemma-2-2b-it", "hermes"),
        ("microsoft-Phi-3.5-mini-instruct", "hermes"),
        ("Qwen3-Coder", "qwen"),
        ("Qwen3.5-4B", "qwen"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen"),
        ("GLM-4.6", "glm"),
        ("GLM-4.7-Flash", "glm on one line"),
        ("google-gemma-4-31B-it", "gemma"),
        ("LFM2-8B-A1B", "lfm"),
        ("LFM2.5-Instruct", "lfm"),
        ("LFM2.5-8B-A1B", "lfm"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama"),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral list"),
        ("NVIDIA-Nemotron-Nano-v2", "nemotron"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek fenced"),
        ("openai-gpt-oss-120b", "harmony"),
    ],
)
def test_published_templates_get_their_format(llama_cpp, with_template, template, name):
    path = llama_cpp / "models" / "templates" / f"{template}.jinja"
    tokenizer = with_template(path.read_text("utf-8"))
    turn = ChatTurn(tokenizer, HELLO, TOOLS)
    assert read(tokenizer, turn, REPLIES[name]) == Reply(tool_calls=calls_of(name))
    prompt = tokenizer.decode(ChatTurn(tokenizer, exchange("find", ARGUMENTS), TOOLS).prompt)
    assert "wait" in prompt and prompt.count("02134") == prompt.count("Allston") == 1
