"""Learning how a model spells its replies, by rendering made-up ones with its template."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from treadle.errors import HostError, SandboxError, TreadleError
from treadle.text.chat.reasoning import Reasoning, Tags
from treadle.text.chat.rendering import render
from treadle.text.chat.reply import ReplyFormat, Splitter
from treadle.text.chat.tools.deriving import (
    CHECKS,
    PROBE_IDS,
    PROBES,
    common_end,
    common_start,
    derive_calls,
)
from treadle.text.chat.tools.formats import HARMONY, HERMES, CallFormat, ToolCall, format_named_in
from treadle.text.chat.tools.patterns import pieces_of, split, tags_in

_QUESTION, _ANSWER, _THOUGHT = "zqquestion", "zqanswer", "zqthought"
_TYPES = {"zqa": "integer", "zqb": "integer", "zqc": "string", "zqd": "integer", "zqg": "boolean"}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "zq"} for name, kind in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "zq", "parameters": _PARAMETERS}}
    for name, _ in PROBES
]
# What templates ask a model to write around its answer, and do not render themselves.
_NAMED_WRAPPERS = {
    "[END FINAL RESPONSE]": ("", "[END FINAL RESPONSE]"),
    "<response></response>": ("<response>", "</response>"),
}
_LONGEST = 4000  # characters of a probe's reply; a template that writes more shows no format
_DUMP = re.compile(r"""["']role["']:""")  # of messages as data, which no model writes
_TEACHING = re.compile(r"call|invo[kc]|respon|reply|format|write", re.IGNORECASE)


class Prober:
    """Renders replies to one question, and compares them. Each rendering is made when needed."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source, self._named_tokens = source, named_tokens

    def reasoning_tags(self) -> Tags | None:
        """Those around the reasoning that the template renders, if it does."""
        thought = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), _THOUGHT)
        text = self._reply(content=_ANSWER, **thought)
        if _THOUGHT in text.partition(_ANSWER)[0]:
            before, _, between = text.partition(_ANSWER)[0].partition(_THOUGHT)
            plain = self._answer.partition(_ANSWER)[0]
            closer = between.removesuffix(common_end(between, plain)).strip()
            if not closer:  # an answer without reasoning has it too, and perhaps its own tag
                calling = self._calling(PROBES[:1], **thought).partition(_THOUGHT)[2]
                closer = common_start(between.strip(), calling.strip()) or between.strip()
        elif _THOUGHT in (text := self._calling(PROBES[:1], **thought)):  # only before calls
            before, _, between = text.partition(_THOUGHT)
            closer = "".join(pieces_of(between)[:1])
        else:
            return None
        if not (closer := closer.strip()):
            return None
        if opener := before.strip():
            return Tags(opener, closer, is_generic=self._header.rstrip().endswith(closer))
        # With no opener of its own, other text would be too easily mistaken for the closer.
        return Tags(self._opener_in_prompt(closer), closer) if tags_in(closer) else None

    def _opener_in_prompt(self, closer: str) -> str:
        if opener := self._prompt.removeprefix(self._header).partition(closer)[0].strip():
            return opener
        if closer not in self._answer:
            return ""
        header, opener = self._header.rstrip(), closer.replace("/", "")  # every reply has both
        return opener if header.endswith(opener) else "".join(split(header)[-3:]).lstrip()

    def reply_format(self, tags: Tags | None) -> ReplyFormat:
        """`tags` are those of the model's reasoning."""
        named = format_named_in(self._source)
        if named is HARMONY:
            return ReplyFormat(named, own_tags=named.tags)
        prefix, _, ending = self._after(tags, self._answer).partition(_ANSWER)
        preamble = self._after(tags, self._calling(PROBES[:1], content=_ANSWER))
        prefixes = [prefix, preamble.partition(_ANSWER)[0]]  # the second may be a call's instead
        for sign, (opener, closer) in _NAMED_WRAPPERS.items():
            if sign in self._source:
                prefixes, ending = [*prefixes, opener], closer + ending
        # Only a bare word keeps the whitespace after it, or it would match the start of others.
        trimmed = (each.strip() if tags_in(each) else each.lstrip() for each in prefixes)
        usable = dict.fromkeys(each for each in trimmed if each and "zq" not in each)
        format = ReplyFormat(None, tuple(usable), ending)
        calls = self._call_format(format, tags, named)
        own_tags = tags_in(" ".join([calls.markup if calls else "", *(tags or ())[:2]]))
        turn_tags = tags_in(self._render([], None)[-_LONGEST:] + ending)
        return format._replace(calls=calls, own_tags=own_tags - turn_tags)

    def _call_format(
        self, format: ReplyFormat, tags: Tags | None, named: CallFormat | None
    ) -> CallFormat | None:
        def calling(calls: list[ToolCall]) -> str:
            return self._after(tags, self._calling(calls))

        text = self._after(tags, self._probes)
        if PROBES[0].name not in text or "zqtext" not in text:
            return named or (None if self._has_own_calls(text) else HERMES)
        is_untagged = tags_in(text) <= tags_in(format.ending)
        if named and is_untagged and named.tags & tags_in(self._render([], _TOOLS)):
            return named  # the template teaches tags, and only leaves them out of its history
        checks = CHECKS if PROBES[1].name in text else CHECKS[:1]
        rendered, tools = calling(checks), {name: _PARAMETERS for name, _ in CHECKS}
        for candidate in filter(None, [derive_calls(text, format.ending, calling), named]):
            splitter = Splitter(Reasoning(), format._replace(calls=candidate), tools)
            if splitter.push(rendered, is_last=True).tool_calls == checks:
                return candidate
        return None

    def _has_own_calls(self, text: str) -> bool:
        """Whether the model has a format, though the template renders no call in full."""
        if "zq" in text or (self._probes == self._answer == "" and "tool_calls" in self._source):
            return not _DUMP.search(self._render([{"role": "assistant", "content": ""}], None))
        with_tools, without = (_TEACHING.findall(self._render([], t)) for t in (_TOOLS, None))
        return len(with_tools) > len(without)

    def _after(self, tags: Tags | None, reply: str) -> str:
        """A reply without its empty reasoning."""
        if tags is None:
            return reply
        lead = reply.partition("zq")[0]
        if tags.closer in lead:
            return reply[lead.rindex(tags.closer) + len(tags.closer) :]
        return reply.lstrip().removeprefix(tags.opener)

    @cached_property
    def _answer(self) -> str:
        return self._reply(content=_ANSWER)

    @cached_property
    def _probes(self) -> str:
        return self._calling(PROBES) or self._calling(PROBES[:1])

    def _calling(self, calls: list[ToolCall], **fields: str) -> str:
        replies = (self._reply(**message | fields) for message in _messages_making(calls))
        return next((reply for reply in replies if "zq" in reply), "")

    def _reply(self, **fields: Any) -> str:
        """What the model would have written, or "" if the template refuses the message."""
        text = self._turn([{"role": "assistant", "reasoning_content": "", **fields}])
        reply = text.removeprefix(common_start(text, self._header))
        return "" if _DUMP.search(text) else reply

    @cached_property
    def _prompt(self) -> str:
        return self._turn([], add_generation_prompt=True)

    @cached_property
    def _header(self) -> str:
        """What comes between the question and every reply."""
        message = {"role": "assistant", "content": _ANSWER, "reasoning_content": ""}
        replies = [self._turn([message]), self._turn([message | {"reasoning_content": _THOUGHT}])]
        replies += [self._turn([message | next(_messages_making(PROBES[:1]))])]
        shared = common_start(*(reply.partition("zq")[0] for reply in replies if reply))
        unthinking = self._turn([], add_generation_prompt=True, enable_thinking=False)
        header = common_start(shared, self._prompt, unthinking)
        # The prompt may lack the header, or have more before it.
        rest = shared.removeprefix(header)
        if role := re.match(r".*?assistant\W*?(\s+|$)", rest, re.DOTALL | re.IGNORECASE):
            return header + role[0]
        is_displaced = self._prompt == unthinking and self._prompt.endswith(rest)
        return shared if is_displaced else header

    def _turn(self, messages: list[dict[str, Any]], **variables: bool) -> str:
        """What follows the question."""
        text = self._render(messages, self._tools, **variables).rpartition(_QUESTION)[2]
        return text if len(text) <= _LONGEST else ""

    @cached_property
    def _tools(self) -> list[Any] | None:
        return _TOOLS if self._render([], _TOOLS) else None

    def _render(self, messages: list[dict[str, Any]], tools: Any, **variables: bool) -> str:
        context = {
            **self._named_tokens,
            "add_generation_prompt": False,
            "enable_thinking": True,
            "documents": None,
            **variables,
            "messages": [{"role": "user", "content": _QUESTION}, *messages],
            "tools": tools,
        }
        try:
            return render(self._source, context)
        except (HostError, SandboxError):  # which say nothing of what the template shows
            raise
        except TreadleError:
            return ""


def _messages_making(calls: list[ToolCall]) -> Iterator[dict[str, Any]]:
    """The usual form, and then that for templates which want text for arguments, and no content."""
    forms: list[tuple[str | None, Callable[[Any], Any]]] = [
        ("", dict),
        ("", json.dumps),
        (None, json.dumps),
    ]
    for content, encode in forms:
        functions = [{"name": name, "arguments": encode(arguments)} for name, arguments in calls]
        pairs = zip(PROBE_IDS, functions, strict=False)
        tool_calls = [{"id": id, "type": "function", "function": each} for id, each in pairs]
        yield {"content": content, "tool_calls": tool_calls}
