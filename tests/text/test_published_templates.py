"""Every template that llama.cpp keeps has its own calls and reasoning read back, or is refused."""

import json
import re
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from support.replies import TUNE, WAIT, WRITE, chat_of, read, rendered

from treadle.errors import TreadleError

pytestmark = pytest.mark.exhaustive

# What no model writes: the end tokens that only follow calls or are no tags, the turns that some
# templates add after them, and headers that are in the prompt or in the middle of a message.
UNWRITTEN = re.compile(
    r"<\|(tool_response|eom_id\||call\||return\|)>$|\[e~\[\n$"
    r"|<.end▁of▁sentence.>.*|(?<=```)\n<\|START_OF_TURN.*|^<\|CHATBOT_TOKEN\|>"
    r"|<SPECIAL_12>\n<SPECIAL_11>Assistant",
    re.DOTALL,
)
THOUGHT = "Is 2 < 3?\n\nOui, {so."


def render_somehow(chat, calls, *texts):
    """Some templates take arguments only as text, calls only without content, or no tools."""
    as_text = {"encode": partial(json.dumps, ensure_ascii=False)}
    for how in {}, as_text, as_text | {"empty": None}, {"tools": None}:
        with suppress(TreadleError):
            prompt, reply = rendered(chat, calls, *texts, **how)
            if not calls or calls[0][0] in reply:
                return prompt, UNWRITTEN.sub("", reply)
    return "", ""


def check_calls(chat):
    """Whether the template renders calls, which are then read back."""
    _, reply = render_somehow(chat, [WRITE])
    if "12345" not in reply:
        return False
    closers = [tag for tag in sorted(chat.calls.tags) if re.search("/|end|suffix", tag, re.I)]
    quoting = ("write", {"path": "a", "text": "".join(f"see {tag} and " for tag in closers) + "so"})
    for calls, content in [
        ([WRITE], ""),
        ([TUNE], "I will look."),
        ([WAIT], ""),
        ([quoting], ""),
        ([WAIT, WRITE, TUNE], ""),
    ]:
        prompt, reply = render_somehow(chat, calls, content)
        if content and content in reply:
            tracker = chat.replies.call_tracker(chat.reasoning_tags)
            assert not tracker.after(reply.partition(content)[0]).is_open, reply
        shown = [call for call in calls if call[0] in reply]  # some show only one, or refuse more
        got = read(chat, reply, prompt)
        assert json.dumps(got.tool_calls, sort_keys=True) == json.dumps(shown, sort_keys=True), (
            reply
        )
        assert (got.reasoning + got.text).strip() == (content if content in reply else ""), reply
    return True


def check_reasoning(chat):
    """Whether the template renders reasoning, which is then read back."""
    is_shown = False
    for calls, content in ([], "Yes."), ([WRITE], ""):
        prompt, reply = render_somehow(chat, calls, content, THOUGHT)
        if THOUGHT in reply:
            got, is_shown = read(chat, reply, prompt), True
            calls = calls if "12345" in reply else []
            assert (got.reasoning, got.text.strip(), got.tool_calls) == (THOUGHT, content, calls)
    return is_shown


def test_calls_and_reasoning_are_read_back_or_refused(llama_cpp):
    outcomes, failures = {}, []
    for path in sorted((llama_cpp / "models" / "templates").glob("*.jinja")):
        chat = chat_of(path.read_text("utf-8"))
        if chat.replies.calls is None:
            with pytest.raises(TreadleError, match="tool calls"):
                chat.calls.write([])
            outcomes[path.stem] = "refused"
            continue
        try:
            checks = {"calls": check_calls(chat), "reasoning": check_reasoning(chat)}
            outcomes[path.stem] = " and ".join(filter(checks.get, checks)) or "renders neither"
        except AssertionError as error:
            failures.append(f"{path.stem}: {str(error)[:900]}")
    counts = Counter(outcomes.values())
    print(counts, [name for name in outcomes if outcomes[name] in ("refused", "renders neither")])
    assert not failures, "\n\n".join(failures)
    assert len(outcomes) - counts["refused"] - counts["renders neither"] >= 65
