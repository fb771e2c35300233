"""Formats of calls and reasoning are derived from templates, and read as models write them."""

import json
import random
import re

import pytest
from support.replies import SCHEMAS, TEMPLATES, TUNE, WAIT, WRITE, chat_of, read, rendered, template

from treadle.errors import TreadleError
from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.reply import Reply, splitter_for
from treadle.text.chat.tools.cursor import Cursor
from treadle.text.chat.tools.patterns import tags_in

CHATS = {kind: chat_of(source) for kind, source in TEMPLATES.items()}
every_kind = pytest.mark.parametrize("kind", CHATS)


def written(kind, *calls, **fields):
    return rendered(CHATS[kind], calls, **fields)[1].removesuffix("</s>")


def calls_in(kind, text, **options):
    return read(CHATS[kind], text, **options).tool_calls


def writing(text):
    return "write", {"path": "a", "text": text}


@every_kind
def test_what_a_template_writes_is_read_back(kind):
    for calls, content, reasoning in [
        ([WRITE, WAIT, TUNE], "", ""),
        ([TUNE], "I will {look}.", "Is 2 < 3?"),
        ([], "I could write, or wait", "Hm."),
    ]:
        text = written(kind, *calls, content=content, reasoning=reasoning)
        assert json.dumps(vars(read(CHATS[kind], text))) == json.dumps(
            vars(Reply(reasoning, content, calls))
        )


@every_kind
def test_a_format_reads_what_it_writes(kind):
    calls = [WRITE, TUNE, WAIT]
    assert read(CHATS[kind], CHATS[kind].calls.write(calls)) == Reply(tool_calls=calls)


@pytest.mark.parametrize("kind", sorted(CHATS.keys() - {"list"}))  # whose name comes last
def test_arguments_stream_as_they_are_written(kind):
    for call in writing("long " * 60), ("tune", {"edits": [{"new": "a"}] * 30}):
        splitter, text = (
            splitter_for(Reasoning(), CHATS[kind].replies, SCHEMAS),
            written(kind, call),
        )
        deltas = splitter.push(text[: len(text) * 2 // 3]).call_deltas
        sent, whole = "".join(each.arguments for each in deltas), json.dumps(call[1])
        assert whole.startswith(sent) and len(sent) > len(whole) // 2


@every_kind
def test_a_call_that_is_cut_off_is_never_returned_in_part(kind):
    calls = [("write", {"path": "a</do>", "text": "b"}), ("tune", {"edits": [], "gain": 12})]
    text = written(kind, *calls)
    for size in range(len(text)):
        splitter = splitter_for(Reasoning(), CHATS[kind].replies, SCHEMAS)
        got = splitter.push(text[:size], is_last=True, is_cut=True).tool_calls
        assert got == calls[: len(got)], text[:size]


@every_kind
def test_a_dropped_tag_never_changes_the_arguments(kind):
    text, read_back = written(kind, WRITE, content="So."), 0
    places = [
        (at, tag)
        for tag in CHATS[kind].calls.tags
        for at in range(len(text))
        if text.startswith(tag, at) and tag.endswith((">", "]"))
    ]
    for at, tag in places:
        got = calls_in(kind, text[:at] + text[at + len(tag) :])
        assert got in ([], [WRITE]), (at, tag)
        read_back += bool(got)
    assert read_back or not places


@pytest.mark.parametrize("kind", sorted(CHATS.keys() - {"untagged", "messages", "cdata"}))
def test_a_missing_opener_or_closer_is_read(kind):
    text, tags = written(kind, WRITE), tags_in(TEMPLATES[kind])
    opener = max((tag for tag in tags if text.startswith(tag)), key=len)
    closer = max((tag for tag in tags if text.endswith(tag)), key=len)
    for slipped in text.removeprefix(opener), text.removesuffix(closer):
        assert read(CHATS[kind], f"Let me see.\n\n{slipped}") == Reply("", "Let me see.", [WRITE])


@pytest.mark.parametrize("kind", sorted(CHATS.keys() - {"quote tag"}))
def test_closing_tags_may_be_inside_an_argument(kind):
    call = written(kind, ("write", {"path": "b"}))
    closers = sorted(tag for tag in tags_in(call) if "/" in tag or "end" in tag)
    texts = [f"a {tag} b" for tag in closers] + [f"a\n{tag}" for tag in closers]
    for text in [*texts, f"So:\n{call}\nand on", call[call.rindex("b") :] + " ends it"]:
        calls = [writing(text), WAIT]
        assert read(CHATS[kind], written(kind, *calls)) == Reply(tool_calls=calls), text


@pytest.mark.parametrize("kind", sorted(CHATS.keys() - {"untagged", "messages"}))
def test_a_call_in_reasoning_counts_only_if_no_answer_follows(kind):
    chat, call, draft = CHATS[kind], written(kind, writing("</mull>")), written(kind, WAIT)
    made = Reply("Hm.", "", [writing("</mull>")])
    assert read(chat, f"<mull>Hm.\n{call}") == read(chat, f"<mull>Hm.\n{call}</mull>\n") == made
    assert read(chat, f"<mull>{draft} or\n{call}") == Reply(f"{draft} or", "", made.tool_calls)
    assert read(chat, f"<mull>{draft}</mull>No.") == Reply(draft, "No.")
    assert read(chat, f"<mull>{draft} or", is_cut=True) == Reply(f"{draft} or")
    half = call.partition("</mull>")[0]
    assert read(chat, f"<mull>{half}</mull>{draft}") == Reply(half.strip(), "", [WAIT])


@every_kind
def test_any_text_is_split_alike_however_it_is_cut(kind):
    """`read` compares the cuttings, and the streamed calls with the whole ones."""
    rng, text = random.Random(kind), written(kind, writing("x\ny"), WAIT, reasoning="Hm")
    for _ in range(25):
        start, end, other = sorted(rng.randrange(len(text)) for _ in range(3))
        damaged = rng.choice(
            [text[:start] + text[end:], text[:other] + text[start:end] + text[other:]]
        )
        reply = read(CHATS[kind], damaged, is_cut=rng.random() < 0.3)
        assert all(name in SCHEMAS for name, _ in reply.tool_calls)


# Here the prompt ends in the tag that also closes reasoning.
HEADLESS = (
    re.sub("<turn>.*?\n", "", TEMPLATES["messages"])
    .replace("{% else %}{{ m.content }}", "{% else %}{{ m.content }}<|msg_end|>")
    .replace("</s>", "")
)
A_B = {"path": "a", "text": "b"}
OBJECT = '<do>{"name": "write", "arguments": %s</do>'
LINES = "<do>\n<fn=write>\n%s</fn>\n</do>"


@pytest.mark.parametrize(
    ("kind", "text", "arguments"),
    [
        ("lines", LINES % "<arg=path>\na\n<arg=text>\nb\n</arg>\n", A_B),
        ("lines", LINES % "<arg=path>\na\n\n<arg=text>\nb\n", A_B),
        ("lines", LINES % '<arg="path">a</arg><arg=text>b</arg>', A_B),
        ("lines", LINES % "<arg=path>\nuse <arg=text> so\n</arg>\n", {"path": "use <arg=text> so"}),
        ("lines", LINES % "<arg=path>\na\n<arg=odd>\nb\n</arg>\n", None),
        ("lines", LINES % "<arg=path>\na\n</arg>\n<args=text>\nb\n</arg>\n", None),
        ("lines", LINES % "<arg=path>\na\n</arg>, \n<arg=text>\nb\n</arg>\n", None),
        ("lines", LINES % "<arg=path>\na\n</arg>\n<arg=path>\nb\n</arg>\n", None),
        ("lines", "<do><fn=write><arg=path>a</arg><arg=text>b</arg>", A_B),
        ("lines", "<do><fn=write><arg=text>b</arg>", None),
        ("lines", "<do><fn=write><arg=path>a", None),
        ("lines", LINES % "<arg=path>\na\n</path>\n<arg=text>\nb\n</arg>\n", None),
        ("lines", LINES % "<arg=path>\na\n</argument>\n", None),
        ("lines", LINES % "<arg=path>\n<b>a</b>\n", {"path": "<b>a</b>"}),
        ("lines", "Write `<fn=write><arg=path>a</arg></fn>` to do so.", None),
        ("key and value", "<do>write<key>path</key><val>a<key>text</key><val>b</do>", A_B),
        ("key and value", "<do>write\n<key>path</key>\n<val>\na\n</val>\n</do>", {"path": "a"}),
        ("key and value", "I have to wait", None),
        ("object", OBJECT % '{"path": a, text: b}}', A_B),
        ("object", OBJECT % "{'path': 'a', 'text': 'b',}}}", A_B),
        ("object", OBJECT % '{"path": "a" "text": "b"}', A_B),
        ("object", OBJECT % r'{"path": "\d+\ud83e\uddf5"}}', {"path": r"\d+🧵"}),
        ("object", OBJECT % r'{"path": "C:\dir\new"}}', None),
        ("object", OBJECT % '{"path": "a"}, "text": "b"}', None),
        ("object", OBJECT % '{"path": "a"}}, "text": "b"}', None),
        ("object", OBJECT % '{"path": "say "a" now"}}', None),
        ("object", OBJECT % '{"path": a, then: b}}', None),
        ("object", OBJECT % ('{"path": ' + "[" * 5000), None),
        ("object", '<do>{"name": "write", "path": "a"}</do>', None),
        ("object", '{"name": "write", "arguments": {"path": "a", "text": "b"}}', A_B),
        ("object", 'You might send {"name": "write", "arguments": {"path": "a"}}', None),
        ("object", '<do>{"name": "x", "arguments": {"name": "wait", "arguments": {}}}</do>', None),
        ("list", '[DO]{"tool": "write", "input": {"path": "a", "text": "b"}}', A_B),
        ("header", '<|one|>x<|is|>write<|with|>{"path": "a"}, "text": "b"}<|one_end|>', None),
        (
            "quote tag",
            "<do>run:write{path:a b/c.txt,zip:007}</do>",
            {"path": "a b/c.txt", "zip": "007"},
        ),
        ("quote tag", '<do>run:write{"path":"a",text:<q>b<q>}</do>', A_B),
        ("quote tag", "<do>run:write{path:<q>a,text:<q>b<q>}</do>", None),
        ("python", '<py>[write(path="print("a")")]</py>', {"path": 'print("a")'}),
        ("python", "<py>write(path=a, text='b')", A_B),
        ("python", '<py>[write(path="a, text="b")]</py>', None),
        ("python", '<py>[write("a")]</py>', None),
        ("python", "<py>[write(path=a')]</py>", None),
        ("python", '<py>[write(path="a"], text="b")]</py>', None),
        ("list", '[DO][{"tool": "write", "input": {"path": "a", "n": 1}][/DO]', None),
        ("list", '{"tool": "wait"}', None),
        ("untagged", 'You might send {"name": "write", "parameters": {"path": "a"}}', None),
        ("object", f"""Say `{OBJECT % '{"path": "a"}}'}` to do so.""", None),
        ("key and value", "<do>tune<key>edits</key><val><val>[]</val></do>", None),
        ("key and value", "<do>tune<key>gain</key><val>2</val></val></do>", None),
    ],
)
def test_slips_are_read_unless_they_leave_the_arguments_in_doubt(kind, text, arguments):
    wanted = Reply(tool_calls=[("write", arguments)]) if arguments else Reply(text=text)
    assert read(CHATS[kind], text) == wanted


def test_a_call_may_begin_with_its_name_and_repeat_it():
    chat = chat_of(template('{{ f }}<|json|>{"name": "{{ f }}", "args": {{ args | tojson }}}'))
    call = 'wait<|json|>{"name": "%s", "args": {}}'
    assert read(chat, call % "wait") == Reply(tool_calls=[WAIT])
    assert read(chat, call % "tune") == Reply(text=call % "tune")


def test_text_and_further_calls_may_follow_a_call():
    for kind in "object", "lines", "python":
        text = f"{written(kind, WRITE)}\nAnd:\n{written(kind, TUNE)} Done."
        reply = read(CHATS[kind], text)
        assert (reply.tool_calls, reply.text.split()) == ([WRITE, TUNE], ["And:", "Done."])


@every_kind
def test_the_work_grows_only_as_the_text_does(kind, monkeypatch):
    """For a model that repeats the start of a call, in its answer and in its reasoning."""
    steps, scan = [], Cursor.scan
    monkeypatch.setattr(Cursor, "scan", lambda *args: steps.append(1) or scan(*args))
    call = written(kind, writing("zzz"))

    def work(text):
        steps.clear()
        splitter_for(
            Reasoning.following(CHATS[kind].reasoning_tags, b""), CHATS[kind].replies, SCHEMAS
        ).push(text, True)
        return len(steps)

    for lead in "", "<mull>":
        for part in call.partition("zzz")[0], call + " so ":
            assert work(lead + part * 40) <= 5 * work(lead + part * 10)


@pytest.mark.parametrize(
    "source",
    [
        template("do {{ f }}\n{% for k, v in args.items() %}{{ k }}: {{ v }}\n{% endfor %}"),
        template(
            "<tool_call>{{ f }}{% for k, v in args.items() %}<a={{ k }}>{{ v | e }}</a>{% endfor %}"
        ),
        template("<do>{{ f }}</do>"),
        "{% if tools %}To call one, write !name: {{ tools }}{% endif %}{{ messages[0].content }}",
    ],
)
def test_a_format_that_cannot_be_read_is_refused(source):
    with pytest.raises(TreadleError, match="format of tool calls"):
        chat_of(source).calls.write([])


@pytest.mark.parametrize(
    ("source", "prompt", "text"),
    [
        ("{{ messages[0].content }}", "", "<think>Hm.</think>Yes."),
        ("{{ messages[0].content }}", "", "\n[THINK]Hm.[/THINK]Yes."),
        ("{# <channel|> #}", "<|channel>thought\n", "Hm.\n<channel|>Yes."),
        (
            template("", thought="<x:think>%s</x:think>"),
            "<x:think_fast>\n",
            "Hm.</x:think_fast>Yes.",
        ),
        (template("", thought="%s<said>"), "", "Hm.<said>Yes."),
        (TEMPLATES["object"], "", "<mull>Hm.</mull>Yes."),
        (TEMPLATES["object"], "<turn>assistant\n<mull>", "Hm.</mull>Yes."),
        (HEADLESS, "Go<|msg_end|>", "<|msg|><|mull|>Hm.<|msg_end|><|msg|><|say|>Yes."),
    ],
)
def test_reasoning_is_found(source, prompt, text):
    chat = chat_of(source)
    assert read(chat, text, prompt, tools={}) == Reply("Hm.", "Yes.")
    reasoning = Reasoning.following(chat.reasoning_tags, prompt.encode())
    for character in text.partition("Hm")[0] + "Hm":  # as the engine follows it
        reasoning = reasoning.after(character.encode())
    assert reasoning.is_open == ("<said>" not in text)


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        (
            '<|channel|>analysis<|message|>Hm.<|channel|>analysis to=write<|message|>{"path": a}',
            Reply("Hm.", "", [("write", {"path": "a"})]),
        ),
        ("<|channel|>commentary to=functions.wait json{}", Reply(tool_calls=[WAIT])),
        ("<|channel|>commentary to=functions.odd<|message|>{}", Reply(text="{}")),
        ('<|channel|>commentary to=wait<|message|>{}, "a": 1}', Reply(text='{}, "a": 1}')),
        ("<|channel|>final Yes.", Reply(text="Yes.")),
        ("<|channel|>analysis Hm.<|channel|>final<|message|>Yes.", Reply("Hm.", "Yes.")),
        ("to=wait<|channel|>commentary<|channel|>json<|message|>{}", Reply(tool_calls=[WAIT])),
    ],
)
def test_slips_of_gpt_oss_are_read(text, reply):
    assert read(chat_of("{# <|channel|><|message|> #}"), text, "<|start|>assistant") == reply


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning"),
    [
        ("", "<think>Hm.</think>\n</think>\nYes.", "Hm."),
        ("<think>", "Hm.</think>\n<think>So.</think></think>Yes.", "Hm.\nSo."),
        ("<think></think>", "</think>\nYes.", ""),
    ],
)
def test_repeated_tags_of_reasoning_stay_out_of_the_answer(prompt, text, reasoning):
    assert read(chat_of("{{ messages[0].content }}"), text, prompt) == Reply(reasoning, "Yes.")


def test_gpt_oss_is_cut_short_only_within_its_analysis():
    reasoning, endings = Reasoning.following(None, b"<|start|>assistant"), []
    for (
        token
    ) in b"<|channel|> analysis <|message|> Hm <|end|> <|channel|> commentary <|message|>".split():
        reasoning = reasoning.after(token)
        endings.append(reasoning.ending)
    assert endings == ["", "", *2 * ["<|end|><|start|>assistant"], "", "", "", ""]
