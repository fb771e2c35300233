"""What a chat template makes of a reply, and what the splitter reads back from that text."""

import json
import os
import random
import re

from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.rendering import render
from treadle.text.chat.reply import Reply, splitter_for
from treadle.text.chat.templates import ChatTemplates
from treadle.text.chat.tools.schemas import parameters_of

TEXT = {"type": "string"}
_EDIT = {"type": "object", "properties": {"line": {"type": "integer"}, "new": TEXT}}
_PROPERTIES = {
    "write": {"path": TEXT, "text": TEXT, "zip": TEXT},
    "tune": {
        "edits": {"type": "array", "items": _EDIT},
        "gain": {"type": "number"},
        "loud": {"type": "boolean"},
        "marks": {"type": "object", "additionalProperties": TEXT},
    },
    "wait": {},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {key: each | {"description": "It."} for key, each in listed.items()},
                "required": list(listed)[:1],
            },
        },
    }
    for name, listed in _PROPERTIES.items()
]
SCHEMAS = {tool["function"]["name"]: parameters_of(tool["function"]) for tool in TOOLS}

WRITE = (
    "write",
    {"path": "naïve/日本 🧵.py", "text": "if a < b:\n\n  f(a, {1})\n", "zip": "12345"},
)
TUNE = (
    "tune",
    {
        "edits": [{"line": 3, "new": "x, y]"}, {"line": -4, "new": "ü"}],
        "gain": -0.25,
        "loud": False,
        "marks": {"k": "v"},
    },
)
WAIT = ("wait", {})


def chat_of(source):
    return ChatTemplates(source, None, {"bos_token": "<s>", "eos_token": "</s>"})


def rendered(chat, calls=(), content="", reasoning="", encode=dict, tools=TOOLS, empty=""):
    """The prompt and the reply that a template makes of an assistant's message."""
    functions = [{"name": name, "arguments": encode(arguments)} for name, arguments in calls]
    message = {"role": "assistant", "content": content or empty, "reasoning_content": reasoning}
    if reasoning:
        message |= {"reasoning": reasoning, "thinking": reasoning}
    if calls:
        message["tool_calls"] = [
            {"id": f"abcdefgh{n}", "type": "function", "function": each}
            for n, each in enumerate(functions)
        ]
    question = {"role": "user", "content": "Go"}
    context = {**chat.named_tokens, "tools": tools, "enable_thinking": True}
    context["add_generation_prompt"] = False
    prompt = render(chat.default, context | {"messages": [question], "add_generation_prompt": True})
    whole = render(chat.default, context | {"messages": [question, message]})
    shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    reply = whole[len(shared) :]
    if (
        reasoning and reply.startswith(reasoning) and "</" not in prompt[len(shared) :]
    ):  # which only the prompt opens
        return prompt, reply
    return shared, reply


def read(chat, text, prompt="", is_cut=False, tools=SCHEMAS):
    """A reply, which has to be the same whole, a character at a time and in random chunks."""
    reasoning = Reasoning.following(chat.reasoning_tags, prompt.encode())
    rng = random.Random(text)
    cuts = sorted(rng.randrange(len(text) + 1) for _ in range(len(text) // 5))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole, *others = (
        _joined(splitter_for(reasoning, chat.replies, tools), each, is_cut)
        for each in ([text], chunks, list(text) or [""])
    )
    assert others == [whole, whole]
    return whole[0]


def _joined(splitter, chunks, is_cut):
    """The reply and its streamed calls, of which only those that are done may be valid JSON."""
    reply, streamed = Reply(), []
    for count, chunk in enumerate(chunks, start=1):
        is_last = count == len(chunks)
        new = splitter.push(chunk, is_last, is_last and is_cut)
        reply.reasoning += new.reasoning
        reply.text += new.text
        reply.tool_calls += new.tool_calls
        for number, name, arguments, status in new.call_deltas:
            if number == len(streamed):
                streamed.append((name, "", "open"))
            assert (number, name, "open") == (len(streamed) - 1, *streamed[-1][::2])
            streamed[-1] = name, streamed[-1][1] + arguments, status
    done = [(name, json.loads(text)) for name, text, status in streamed if status == "done"]
    assert done == reply.tool_calls
    assert all(
        status == "done" or (status == "broken" and not _is_json(text))
        for _, text, status in streamed
    )
    return reply, streamed


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def template(call, opener="", closer="", separator="", thought="<mull>%s</mull>", answer="%s"):
    """A chat template around the Jinja for a call of `f` with `args`."""
    return (
        "{% macro xml(v) %}{% if v is mapping %}{% for k, x in v.items() %}<@{{ k }}>{{ xml(x) }}"
        "</@{{ k }}>{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}"
        "{% for x in v %}<@item>{{ xml(x) }}</@item>{% endfor %}{% else %}{{ v | tojson }}"
        "{% endif %}{% endmacro %}{% macro lit(v) %}{% if v is string %}<q>{{ v }}<q>{% else %}"
        "{{ v | tojson }}{% endif %}{% endmacro %}"
        "{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + thought % "{{ m.reasoning_content }}" + "{% endif %}"
        "{% if m.content %}{% if m.role == 'assistant' %}" + answer % "{{ m.content }}"
        + "{% else %}{{ m.content }}{% endif %}{% endif %}"
        "{% if m.tool_calls %}" + opener + "{% for c in m.tool_calls %}"
        "{% set f, args = c.function.name, c.function.arguments %}" + call
        + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}" + closer + "{% endif %}"
        "</s>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
    )  # fmt: skip


def _each(pair, separator=""):
    last = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for k, v in args.items() %}" + pair + last + "{% endfor %}"


_JSON, _BARE, _BREAK = "{{ args | tojson }}", "{{ v if v is string else v | tojson }}", "{{ '\n' }}"
# One of each kind, with tags that no real model has.
TEMPLATES = {
    "object": template(
        '<do>\n{"name": "{{ f }}", "arguments": ' + _JSON + "}\n</do>", "", "", _BREAK
    ),
    "list": template(
        '{"n": {{ loop.index }}, "input": ' + _JSON + ', "tool": "{{ f }}"}',
        "[DO][",
        "][/DO]",
        ", ",
    ),
    "keyed": template('{"{{ f }}": ' + _JSON + "}", "<all>[", "]</all>", ", "),
    "untagged": template('{"name": "{{ f }}", "parameters": ' + _JSON + "}", separator="; "),
    "header": template(
        "<|one|>{{ c.id }}<|is|>fn.{{ f }}:{{ loop.index0 }}<|with|>" + _JSON + "<|one_end|>",
        "<|all|>",
        "<|all_end|>",
    ),
    "lines": template(
        "<do>\n<fn={{ f }}>\n" + _each("<arg={{ k }}>\n" + _BARE + "\n</arg>\n") + "</fn>\n</do>",
        separator=_BREAK,
    ),
    "key and value": template(
        "<do>{{ f }}" + _each("<key>{{ k }}</key><val>" + _BARE + "</val>") + "</do>"
    ),
    "typed": template(
        '<fn name="{{ f }}">\n'
        + _each(
            '<arg name="{{ k }}" raw="{{ "yes" if v is string else "no" }}">' + _BARE + "</arg>\n"
        )
        + "</fn>\n",
        "<all>\n",
        "</all>",
    ),
    "cdata": template(
        '<fn name="{{ f }}">'
        + _each(
            '<arg name="{{ k }}">{% if v is string and "<" in v %}<![CDATA[{{ v }}]]>'
            "{% else %}{{ v }}{% endif %}</arg>"
        )
        + "</fn>"
    ),
    "nested": template('<fn name="{{ f }}">{{ xml(args) }}</fn>', "<all>", "</all>"),
    "python": template(
        "{{ f }}(" + _each("{{ k }}={{ v | tojson }}", ", ") + ")", "<py>[", "]</py>", ", "
    ),
    "quote tag": template("<do>run:{{ f }}{ " + _each("{{ k }}:{{ lit(v) }}", ",") + "}</do>"),
    "messages": template(
        "<|msg|>{{ f }}<|json|>" + _JSON + "<|msg_end|>",
        thought="<|msg|><|mull|>%s<|msg_end|>",
        answer="<|msg|><|say|>%s<|msg_end|>",
    ),
}


def text_in(message):
    """The texts of a message in a request's body, a line for each."""
    content = message.for_template()["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
