"""How a chat's settings bind its reply: stop strings, the reasoning budget and prefills."""

import json
from functools import cache

import pytest
from support.replies import TEMPLATES, TOOLS, WAIT, chat_of
from support.scripted import finish, generations, noise, reciting, start, text_of

from treadle import Sampling
from treadle.engine.chat import Chat, ToolChoice
from treadle.text.chat.reply import Reply
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf

HELLO = [{"role": "user", "content": "Hello"}]
TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if SHOWN %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\nOPENER{% endif %}"
)


@pytest.fixture(scope="module")
def thinker(spm_metadata):
    """Its opening tag is one token, and its closing tag several."""

    @cache
    def thinker(opener="", shown="m.reasoning_content"):
        source = TURNS.replace("OPENER", opener).replace("SHOWN", shown)
        return tokenizer_from_gguf(spm_metadata | {"tokenizer.chat_template": source})

    return thinker


def run(tokenizer, chat, *texts, max_tokens=100):
    """The reply and its pieces. Without texts to write, the model writes noise."""
    replies = [tokenizer.encode(text + "</s>", continues=True) for text in texts]
    prompt, size = chat.turn.prompt, tokenizer.size
    model = reciting(size, prompt, *replies) if texts else noise(size)
    pieces = finish(generations(tokenizer, size).start(prompt, chat.sampling, max_tokens), model)
    return chat.turn.reader().read(pieces, is_last=True), pieces


@pytest.mark.parametrize(("opener", "start"), [("<think>", ""), ("", "<think>")])
@pytest.mark.parametrize("stop", ["Q:", "\n", "think", "\nQ"])
def test_a_stop_string_binds_only_the_answer(thinker, opener, start, stop):
    chat = Chat(thinker(opener), HELLO, Sampling(stop=stop))
    reply, pieces = run(thinker(opener), chat, f"{start}A{stop}B</think>\n\nFour{stop}more")
    assert (reply, pieces[-1].stop_string) == (Reply(f"A{stop}B", "Four"), stop)


def test_reasoning_that_is_begun_again_is_still_reasoning(thinker):
    tokenizer, text = thinker("<think>"), "1</think>\n<think>2Q3456</think>AQ"
    reply, _ = run(tokenizer, Chat(tokenizer, HELLO, Sampling(stop="Q")), text)
    assert reply == Reply("1\n2Q3456", "A")
    budget = len(tokenizer.encode(text.partition("4")[0], continues=True))
    chat = Chat(tokenizer, HELLO, Sampling(reasoning_budget=budget))
    closed = text.partition("4")[0] + "</think>"
    assert run(tokenizer, chat, text, closed + "<think>", closed + "B")[0] == Reply("1\n2Q3", "B")


def test_a_plain_prompt_opens_no_reasoning_with_another_models_tag(thinker):
    tokenizer = thinker()
    prompt = tokenizer.encode("<thought>")
    replies = [tokenizer.encode(text, continues=True) for text in ("xy", "ab")]
    model = reciting(tokenizer.size, prompt, *replies)
    assert text_of(finish(start(tokenizer, prompt, regex="ab"), model)) == "ab"


WRITE = ("write", {"path": "a Q", "text": "b\n\nc"})


@pytest.fixture(scope="module")
def caller(smol_metadata):
    """Gives a chat with tools, and the text of a call, for a kind of format."""
    tokenizer = tokenizer_from_gguf(smol_metadata)

    def caller(kind, stop=(), prefill=None):
        tokenizer.use_template(TEMPLATES[kind].replace("</s>", "<|im_end|>"))
        messages = HELLO + [{"role": "assistant", "content": prefill}] * bool(prefill)
        variables = {"continue_final_message": bool(prefill)}
        chat = Chat(tokenizer, messages, Sampling(stop=stop), TOOLS, None, variables)
        return lambda text: run(tokenizer, chat, text + "<|im_end|>", max_tokens=300)[0]

    return caller


def written(kind, *calls):
    return chat_of(TEMPLATES[kind]).calls.write(calls)


@pytest.mark.parametrize("kind", ["object", "lines", "header", "python", "messages"])
def test_a_stop_string_cuts_no_call_in_two(caller, kind):
    reply_to, calls = caller(kind, ["Q", "\n"]), [WRITE, WAIT]
    assert reply_to(written(kind, *calls)) == Reply(tool_calls=calls)
    assert reply_to("<|msg|><|say|>" * (kind == "messages") + "AQB").text == "A"


def test_a_stop_string_with_a_tag_is_meant_for_calls(caller):
    text = written("key and value", WRITE, WAIT)
    assert caller("key and value", "</do>")(text) == Reply(tool_calls=[WRITE])
    assert caller("key and value", ["<do>!", "<key>text"])(text).tool_calls == []
    assert caller("key and value", "Q")(text + "AQB") == Reply("", "A", [WRITE, WAIT])


@pytest.mark.parametrize("kind", ["object", "lines", "python"])
@pytest.mark.parametrize("rest", ["write", "path", "Q", "c"])
def test_a_prefill_may_end_inside_a_call(caller, kind, rest):
    text = written(kind, WRITE)
    cut = text.rindex(rest)
    reply_to = caller(kind, "Q", "So. " + text[:cut])
    reply = reply_to(text[cut:])
    assert reply == Reply(tool_calls=[WRITE])
    assert json.loads("".join(each.arguments for each in reply.call_deltas)) == WRITE[1]
    assert reply_to("No") == Reply(text="No")


def test_a_stop_string_may_be_kept(thinker):
    chat = Chat(thinker(), HELLO, Sampling(stop=["ll", "hell"], include_stop=True))
    assert run(thinker(), chat, "Oh hello there")[0].text == "Oh hell"


@pytest.mark.parametrize(
    ("budget", "thoughts", "answer"), [(0, "", "No"), (3, "123", "Yes"), (50, "123456", "Long")]
)
def test_reasoning_ends_with_its_budget(thinker, budget, thoughts, answer):
    tokenizer = thinker("<think>")
    chat = Chat(tokenizer, HELLO, Sampling(reasoning_budget=budget))
    texts = "123456</think>Long", "123</think>Yes", "</think>No"
    assert run(tokenizer, chat, *texts)[0] == Reply(thoughts, answer)


def test_gpt_oss_does_not_reason_again_once_its_budget_is_spent(smol_metadata):
    tags = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
    more = {"tokenizer.ggml.tokens": tags, "tokenizer.ggml.token_type": [3] * len(tags)}
    metadata = smol_metadata | {key: smol_metadata[key] + more[key] for key in more}
    source = "{# <|channel|><|message|> #}{{ messages }}<|start|>assistant"
    tokenizer = tokenizer_from_gguf(metadata | {"tokenizer.chat_template": source})
    thought, next_message = "<|channel|>analysis<|message|>1", "<|end|><|start|>assistant"
    start, answer = thought + next_message, "<|channel|>final<|message|>A<|im_end|>"
    chat = Chat(tokenizer, HELLO, Sampling(reasoning_budget=4))
    reply, _ = run(tokenizer, chat, thought + "23", start + thought, start + answer)
    assert reply == Reply("1", "A")


def test_a_back_end_samples_until_the_budget_is_spent(thinker):
    tokenizer = thinker("<think>")

    def needs_logits(budget):
        chat = Chat(tokenizer, HELLO, Sampling(reasoning_budget=budget))
        factory = generations(tokenizer, tokenizer.size)
        return not factory.start(chat.turn.prompt, chat.sampling, 9999).sample_specs()

    assert needs_logits(0) and not needs_logits(1)


def test_thinking_is_off_even_where_the_template_has_no_switch(thinker):
    chat = Chat(thinker(), HELLO, variables={"enable_thinking": False})
    assert run(thinker(), chat, "<think>Hm</think>A", "<think></think>B")[0] == Reply("", "B")


def forced(tokenizer, schema):
    parameters = {"properties": {"to": schema}, "required": ["to"]}
    tools = [{"type": "function", "function": {"name": "send", "parameters": parameters}}]
    return Chat(tokenizer, HELLO, None, tools, ToolChoice(True, "send"))


def test_a_forced_call_cannot_spend_all_its_tokens_thinking(thinker):
    tokenizer = thinker("<think>")
    reply, pieces = run(tokenizer, forced(tokenizer, {"const": 1}), max_tokens=200)
    assert reply.tool_calls == [("send", {"to": 1})]
    assert all(piece.is_reasoning for piece in pieces[:100])


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[a-z]+$", "maxLength": 2}, "ab"),
        ({"anyOf": [{"type": "string", "pattern": r"\b(a)\1?"}]}, "abc"),
        ({"type": "string", "pattern": r"[\p{Nonsense}"}, "abc"),
        ({"$ref": "#/$defs/missing"}, "abc"),
    ],
)
def test_a_forced_call_lets_be_what_no_grammar_can_check(thinker, schema, value):
    calls = (f'{{"name": "send", "arguments": {{"to": "{to}"}}}}' for to in ("abc", "ab"))
    texts = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    reply, _ = run(thinker(), forced(thinker(), schema), *texts)
    assert reply.tool_calls == [("send", {"to": value})]


@pytest.mark.parametrize("shown", ["m.reasoning_content", "false"])
@pytest.mark.parametrize(
    ("start", "end", "text", "expected"),
    [
        ({"content": "It is"}, "It is", " <think>4", Reply("", " <think>4")),
        ({"content": "<think>So"}, "<think>So", " far</think>4", Reply(" far", "4")),
        ({"content": "<think>So</think>It"}, "</think>It", " is", Reply("", " is")),
        ({"reasoning_content": "So"}, "<think>So", " far</think>4", Reply(" far", "4")),
    ],
)
def test_a_reply_goes_on_from_where_its_prefill_stands(thinker, shown, start, end, text, expected):
    tokenizer, messages = thinker("", shown), [*HELLO, {"role": "assistant", **start}]
    chat = Chat(
        tokenizer, messages, Sampling(stop="far"), (), None, {"continue_final_message": True}
    )
    reply, pieces = run(tokenizer, chat, text)
    assert tokenizer.decode(chat.turn.prompt).endswith(end) and reply == expected
    assert pieces[0].is_reasoning == bool(expected.reasoning)
