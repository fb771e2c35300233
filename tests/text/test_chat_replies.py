"""How a chat's settings bind its reply: stop strings, the reasoning budget and prefills."""

from functools import cache

import pytest
from support.scripted import finish, generations, noise, reciting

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


def test_a_back_end_samples_until_the_budget_is_near(thinker):
    tokenizer = thinker("<think>")

    def needs_logits(budget):
        chat = Chat(tokenizer, HELLO, Sampling(reasoning_budget=budget))
        factory = generations(tokenizer, tokenizer.size)
        return factory.start(chat.turn.prompt, chat.sampling, 9999).sample_spec() is None

    assert needs_logits(5) and not needs_logits(500)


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
