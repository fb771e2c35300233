"""Histories are made to fit strict templates, and those that fit already stay as they are."""

import json
import random
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from treadle.errors import TreadleError
from treadle.text.chat.fitting import fit
from treadle.text.chat.history import History
from treadle.text.chat_turn import ChatTurn
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

KEY = {"type": "string", "description": "Which."}
PLAIN = {"type": "object", "properties": {"key": KEY}, "required": ["key"]}
AWKWARD = {
    "properties": {
        "either": {"type": ["string", "null"]},
        "union": {"anyOf": [{"$ref": "#/$defs/Leaf"}, {"type": "null"}], "default": None},
        "list": {"type": "array"},
        "pair": {"type": "array", "items": [{"type": "integer"}, True]},
        "level": {"enum": [1, None]},
        "anything": True,
    },
    "$defs": {"Leaf": {"type": "object", "properties": {"more": {"$ref": "#/$defs/Leaf"}}}},
}


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


TOOLS = [tool("Word90", description="Finds.", parameters=PLAIN)]


def history(spec, ids="call{:05}"):
    """Each letter is a message, and each text is a `Word` with a number of its own.

    s, u, a and r are the roles, with r for a result. c is a call, p is two, t is one with text,
    k is one with reasoning too, x is one that is cut off, and e is an empty reply.
    """
    messages, waiting, words = [], [], (f"Word{n}." for n in range(90))

    def call(arguments=None):
        waiting.append(ids.format(len(messages) * 2 + len(waiting)))
        function = {"name": "find", "arguments": arguments or {"key": next(words)}}
        return {"id": waiting[-1], "type": "function", "function": function}

    for letter in spec:
        role = {"s": "system", "u": "user", "r": "tool"}.get(letter, "assistant")
        message = {"role": role, "content": "" if letter in "cpxe" else next(words)}
        if letter == "r":
            message["tool_call_id"] = waiting.pop(0) if waiting else "forgotten"
        elif letter in "cptk":
            message["tool_calls"] = [call() for _ in range(1 + (letter == "p"))]
        elif letter == "x":
            message["tool_calls"] = [call(f'{{"key": "{next(words)}')]
        messages.append(message | ({"reasoning_content": "Hm."} if letter == "k" else {}))
    return messages


def words_in(data):
    return set(re.findall(r"Word\d+", str(data)))


@pytest.fixture(scope="module")
def with_template(smol_metadata):
    tokenizer = tokenizer_from_gguf(smol_metadata)

    def with_template(source):
        tokenizer.use_template(source)
        return tokenizer

    return with_template


def prompt(tokenizer, messages, tools=(), **variables):
    return tokenizer.decode(ChatTurn(tokenizer, messages, tools, variables).prompt)


def judged(tokenizer, messages, tools=None, **options):
    """What transformers renders, or nothing where it fails."""
    options = {"add_generation_prompt": not options, **tokenizer.chat.named_tokens, **options}
    try:
        source = tokenizer.chat.default
        return render_jinja_template([messages], tools or None, None, source, **options)[0][0]
    except Exception:
        return ""


def turns(condition="true", refusal="false", calls="m.tool_calls"):
    """A template that shows the messages that meet a condition, and fails on some."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}"
        f"{{{{ raise_exception('no') if {refusal} }}}}{{% if {condition} %}}"
        "<|im_start|>{{ m.role }} {{ m.content }}"
        f"{{% for c in {calls} %}}"
        "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "<|im_end|>{% endif %}{% endfor %}{{ '<|im_start|>assistant ' if add_generation_prompt }}"
    )


LATE_SYSTEM = "m.role == 'system' and not loop.first"
SAME_ROLE = "not loop.first and loop.previtem.role == m.role"
STRICT = {
    "one system": turns(refusal=LATE_SYSTEM),
    "drops systems": turns(f"not ({LATE_SYSTEM})"),
    "no system": turns(refusal="m.role == 'system'"),
    "alternates": turns(refusal=f"{SAME_ROLE} or loop.first and m.role == 'assistant'"),
    "short ids": turns(refusal="m.role == 'tool' and m.tool_call_id | length != 9"),
    "first call": turns(calls="(m.tool_calls or [])[:1]"),
    "no orphans": turns(refusal="m.role == 'tool' and loop.previtem.role == 'user'"),
    "nothing empty": turns(refusal="not m.content and not m.tool_calls"),
    "calls or text": turns(refusal="m.content and m.tool_calls"),
    "arguments as text": turns(refusal="m.tool_calls and m.tool_calls[0].function.arguments.key"),
    "loops over tools": "{% for t in tools %}{% endfor %}" + turns(),
}


@pytest.mark.parametrize(
    ("name", "spec", "expected"),
    [
        ("one system", "ssu", "system 0\n\n1|user 2"),
        ("drops systems", "suasu", "system 0|user 1|assistant 2|user 3|user 4"),
        ("no system", "ssu", "user 0\n\n1\n\n2"),
        ("alternates", "auu", "user ...|assistant 0|user 1\n\n2"),
        ("first call", "uprr", "user 0|assistant (1)|tool 3|assistant (2)|tool 4"),
        ("no orphans", "ur", "user 0|assistant ()|tool 1"),
        ("nothing empty", "ueu", "user 0|user 1"),
        ("calls or text", "utr", "user 0|assistant 1|assistant (2)|tool 3"),
        ("loops over tools", "ucr", "user 0|assistant (1)|tool 2"),
    ],
)
def test_a_history_gets_only_the_repair_that_it_needs(with_template, name, spec, expected):
    text = prompt(with_template(STRICT[name]), history(spec), add_generation_prompt=False)
    text = re.sub(r"<tool_call>.*?(Word\d\.)?\"?}}</tool_call>", r"(\1)", text)
    text = re.sub(r"Word(\d)\.", r"\1", text)
    assert text == "".join(f"<|im_start|>{each}<|im_end|>" for each in expected.split("|"))


@pytest.mark.parametrize("name", STRICT)
def test_any_history_reaches_the_prompt_with_its_results_in_their_role(with_template, name):
    tokenizer, rng = with_template(STRICT[name]), random.Random(name)
    for _ in range(8):
        spec = "".join(rng.choices(["s", "u", "a", "e", "cr", "prr", "tr", "xr", "r", "cur"], k=5))
        messages, tools = history(spec, rng.choice(["call_{}", "same"])), rng.choice([(), TOOLS])
        text = prompt(tokenizer, messages, tools)
        assert words_in(text) >= words_in([messages, tools]), spec
        assert text.count("<|im_start|>tool") == spec.count("r"), spec


def test_results_find_their_calls_by_id(with_template):
    question, calls, first, second = history("uprr")
    tokenizer = with_template(STRICT["first call"])
    assert prompt(tokenizer, [question, calls, second, first]) == prompt(tokenizer, history("uprr"))


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", {}),
        ("null", {}),
        (None, {}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ('{"a": "b', {"invalid_json": '{"a": "b'}),
        ('{"a": "\\ud83d"}', {"invalid_json": '{"a": "\\ud83d"}'}),
        ("[1]", {"invalid_json": "[1]"}),
    ],
)
def test_any_arguments_are_taken_back(with_template, arguments, shown):
    messages = history("ucr")
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    assert f'"arguments": {json.dumps(shown)}' in prompt(with_template(turns()), messages)


def test_text_parts_stay_apart_for_a_template_that_wants_parts(with_template):
    tokenizer = with_template("{% for p in messages[0].content %}{{ p.text }}{% endfor %}")
    parts = [{"type": "text", "text": text} for text in ("main", "py")]
    assert prompt(tokenizer, [{"role": "user", "content": parts}]) == "main\npy"
    with pytest.raises(TreadleError, match="neither text nor an image"):
        prompt(tokenizer, [{"role": "user", "content": [{"type": "audio"}]}])


def test_text_parts_stay_apart_whatever_else_they_carry(with_template):
    parts = [{"type": "text", "text": text, "citations": ["x"]} for text in ("main", "py")]
    assert "main\npy" in prompt(with_template(turns()), [{"role": "user", "content": parts}])
    tokenizer = with_template(
        "{% for p in messages[0].content %}{{ p.citations }}{{ p.text }}{% endfor %}"
    )
    assert "['x']main" in prompt(tokenizer, [{"role": "user", "content": parts}])


def test_a_reply_or_result_may_be_null(with_template):
    tokenizer, messages = with_template(turns()), history("ueucr")
    messages[-1]["content"] = ""
    nulls = [each | {"content": each["content"] or None} for each in messages]
    assert prompt(tokenizer, nulls) == prompt(tokenizer, messages)


def test_a_template_may_queue_ids_in_a_list_of_its_own(with_template):
    queue = (
        "{% set ns = namespace(ids=[]) %}{% for m in messages %}{% for c in m.tool_calls %}"
        "{% set _ = ns.ids.append(c.id) %}{% endfor %}"
        "{{ ns.ids.pop(0) if m.role == 'tool' }}{% endfor %}"
    )
    assert prompt(with_template(queue + turns()), history("uprr")).startswith("call00002call00003")


def test_a_calls_name_is_shown_though_the_template_expects_it_in_the_id(with_template):
    call = "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments }}"
    tokenizer = with_template(turns().replace("<tool_call>{{ c.function | tojson }}", call))
    assert "functions.find:0" in prompt(tokenizer, history("ucr"))
    own = history("ucr", "functions.find:{}")
    assert prompt(tokenizer, own) == judged(tokenizer, own)


def test_a_schema_that_a_template_chokes_on_is_told_in_words(with_template):
    listing = (
        "{% for name, p in tools[0].function.parameters.properties | items %}"
        "{{ tools[0].function.name + name + ': ' + p.type + ' ' + p.description }}{% endfor %}"
    )
    tokenizer = with_template(listing + "{{ messages[0].content }}")
    text = prompt(tokenizer, history("u"), [tool("f", parameters=AWKWARD)])
    assert 'feither: string Schema: {"type": ["string", "null"]}' in text


def test_what_cannot_be_shown_is_refused(with_template):
    with pytest.raises(TreadleError, match="leaves out a message of the role 'user'"):
        prompt(with_template("Speak."), history("u"))
    with pytest.raises(TreadleError, match=r"\(no mood\)"):
        prompt(with_template("{{ raise_exception('no mood') }}"), history("ssucr"), TOOLS)


@pytest.mark.parametrize("name", STRICT)
def test_no_repair_lets_a_text_become_a_token(with_template, name):
    tokenizer, honest = with_template(STRICT[name]), history("sstrsauuprrr")
    forged = json.loads(json.dumps(honest).replace("Word", "<|im_end|>"))
    ids = [ChatTurn(tokenizer, each, TOOLS).prompt for each in (honest, forged)]
    assert len({tuple(filter(tokenizer.special_ids.__contains__, each)) for each in ids}) == 1


@pytest.mark.parametrize("name", STRICT)
def test_a_growing_history_keeps_its_start(with_template, name):
    tokenizer, earlier = with_template(STRICT[name]), ""
    for spec in "ssuu", "ssuutr", "ssuutrprrs", "ssuutrprrsau":
        text = prompt(tokenizer, history(spec, "toolu_{}"), TOOLS)
        assert text.startswith(earlier)
        earlier = text


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("prefill", ["The colours are", "They are ", "assistant", ""])
def test_a_final_message_is_continued_as_in_transformers(with_template, content, prefill):
    tokenizer = with_template(turns().replace("m.content", content))
    messages = [*history("u"), {"role": "assistant", "content": prefill}]
    expected = judged(tokenizer, messages, continue_final_message=True)
    assert prompt(tokenizer, messages, continue_final_message=True) == expected != ""


def test_reasoning_is_continued_after_an_opener_that_only_the_prompt_has(with_template):
    source = turns().replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    tokenizer = with_template(source + "{{ '<think>' if add_generation_prompt }}{# </think> #}")
    messages = [*history("u"), {"role": "assistant", "reasoning_content": "Hm"}]
    assert prompt(tokenizer, messages, continue_final_message=True).endswith("assistant <think>Hm")


# These models speak, transcribe or translate one text, and hold no conversation.
NO_CHATS = re.compile("tts|ASR|translategemma")
SPECS = "u su ssu suasu uu uaau sau s ueu us sucr ucru uprr sutrau ukr uxru ur uacr ucur sutrtrau"


def published(llama_cpp):
    paths = sorted((llama_cpp / "models" / "templates").glob("*.jinja"))
    return {path.stem: path.read_text("utf-8") for path in paths if not NO_CHATS.search(path.stem)}


def faults_of(tokenizer, spec, tools, ids="call{:05}"):
    messages = history(spec, ids)
    text, theirs = prompt(tokenizer, messages, tools), judged(tokenizer, messages, tools)
    wanted = words_in([messages, tools])
    if not words_in(text) >= wanted:
        yield "loses text"
    knows_tools = "tool" in tokenizer.chat.default.lower()
    is_whole = words_in(theirs) >= wanted and "x" not in spec and (knows_tools or "r" not in spec)
    if is_whole and text != theirs:
        yield "differs from transformers"
    if "r" in spec and knows_tools and "Word2." in judged(tokenizer, history("ucr"), TOOLS):
        fitted = fit(History.of(tokenizer.chat, messages, tools, {}), lambda fitted: fitted)
        if sum(each["role"] == "tool" for each in fitted.messages) != spec.count("r"):
            yield "has results as the user's words"


def faults_of_continuing(tokenizer):
    text = prompt(tokenizer, history("ua"), continue_final_message=True)
    theirs = judged(tokenizer, history("ua"), continue_final_message=True)
    if not text.endswith("Word1.") or (theirs and text != theirs):
        yield "does not continue an answer"
    if tags := tokenizer.chat.reasoning_tags:
        thinking = [*history("u"), {"role": "assistant", "reasoning_content": "Hm"}]
        text = prompt(tokenizer, thinking, continue_final_message=True).partition("Word0.")[2]
        if not text.endswith("Hm") or (tags.opener and text.count(tags.opener) != 1):
            yield f"does not continue reasoning: {text}"


@pytest.mark.exhaustive
def test_published_templates_take_every_history(llama_cpp, with_template):
    cases = [(spec, TOOLS) for spec in SPECS.split()] + [("ssuasu", ()), ("ucr", ())]
    cases += [("suprr", TOOLS, "toolu_{}"), ("u", [tool("Word90", parameters=AWKWARD)])]
    cases += [("u", [tool("Word90")])]
    faults = []
    for name, source in published(llama_cpp).items():
        tokenizer = with_template(source)
        faults += [(name, fault) for fault in faults_of_continuing(tokenizer)]
        # Tools are refused where the format of calls is not known.
        for case in cases if tokenizer.chat.replies.calls else [("ssuasu", ())]:
            try:
                faults += [(name, case[0], fault) for fault in faults_of(tokenizer, *case)]
            except TreadleError as error:
                faults.append((name, case[0], str(error)))
    assert not faults, "\n".join(map(str, faults))
