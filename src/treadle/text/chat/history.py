"""A chat's history in one standard form, whichever of many a client has sent."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import TreadleError
from treadle.text.chat.images import NO_IMAGES, ChatImages
from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.templates import ChatTemplates, Guard, as_plain, prepared, unguarded

Message = dict[str, Any]

_LOOKUP = re.compile(r"""(?<=[.'"])\w+""")  # a key, as a template may ask for it


@dataclass(frozen=True)
class History:
    """Messages, tools and variables, as a template is to get them."""

    chat: ChatTemplates
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: Mapping[str, Any]
    thoughts: str = ""  # with which the reply begins, after all that the template renders
    images: ChatImages = NO_IMAGES  # whose marks are in the messages' texts
    has_image_parts: bool = True  # for the template, which otherwise gets the marks as text

    @classmethod
    def of(
        cls,
        chat: ChatTemplates,
        messages: Any,
        tools: Any,
        variables: Mapping[str, Any],
        images: ChatImages = NO_IMAGES,
    ) -> "History":
        """From any of the forms that clients send."""
        checked = prepared(images.marked(messages), _lenient_arguments)
        source = chat.source(bool(tools))
        standard = [_standard(message, source) for message in checked]
        if "enable_thinking" in variables and "enable_thinking" not in source:
            variables = {"thinking": variables["enable_thinking"], **variables}  # as DeepSeek says
        return cls(chat, standard, as_plain(tools) or None, variables, images=images)

    @property
    def prefill(self) -> Message | None:
        """The last message, if the reply is to continue it."""
        return self.messages[-1] if self.variables.get("continue_final_message") else None

    @property
    def open_thoughts(self) -> str:
        """The reasoning that the reply is to continue, if the prefill has nothing else."""
        last = self.prefill
        if not last or last["content"] or "tool_calls" in last:
            return ""
        return str(last.get("reasoning_content", ""))

    def render(self, guard: Guard = unguarded) -> str:
        def render(messages: list[Message]) -> str:
            return self.chat.render_as_given(messages, self.tools, self.variables, guard)

        text = self.images.render(render, self.messages, self.has_image_parts)
        if not (self.thoughts and (tags := self.chat.reasoning_tags)):
            return text
        is_open = Reasoning.following(tags, text.encode()).is_open
        return text + ("" if is_open else tags.opener + tags.label) + str(guard(self.thoughts))

    def with_messages(self, messages: Iterable[Message]) -> "History":
        return replace(self, messages=list(messages))

    def with_functions(self, change: Callable[[Message], Message]) -> "History":
        """With the definition of each tool changed."""
        tools = self.tools and [{**t, "function": change(t["function"])} for t in self.tools]
        return replace(self, tools=tools)

    def with_calls(self, change: Callable[[Message], Message]) -> "History":
        """With each call changed."""
        return self.with_messages(
            {**each, "tool_calls": list(map(change, calls))}
            if (calls := each.get("tool_calls"))
            else each
            for each in self.messages
        )


def _standard(message: Message, source: str) -> Message:
    content = _joined_parts(message.get("content", ""), message["role"], source)
    message = {**message, "content": content}
    if message["role"] == "developer":
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_standard_call, calls))
    return message


def _joined_parts(content: Any, role: str, source: str) -> Any:
    """Templates would glue text parts together. Parts stay only for settings that one reads."""
    if not isinstance(content, list):
        return content
    if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        settings = {key for part in content for key in part if part[key]} - {"type", "text"}
        is_read = bool(settings) and not settings.isdisjoint(_LOOKUP.findall(source))
        return content if is_read else "\n".join(part["text"] for part in content)
    if role == "tool":
        return as_text(content)
    raise TreadleError(
        "a message has a part that is neither text nor an image; "
        "send {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}"
    )


def _standard_call(call: Message) -> Message:
    function = call.get("function", call)
    if not isinstance(function.get("name"), str):
        raise TreadleError("a tool call has no name; give its name and arguments")
    others = {key: call[key] for key in call if key not in ("name", "arguments")}
    function = {"name": function["name"], "arguments": function.get("arguments")}
    return others | {"type": "function", "function": function}


def _lenient_arguments(arguments: Any) -> Any:
    """A call that was cut off must not end its chat for good, nor pass for a whole one."""
    value = arguments
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):  # some clients encode them twice
            value = json.loads(value.strip() or "null")
        as_text(value).encode()  # an escape may have been half of a character
        if value is None or isinstance(value, dict):
            return value or {}
    return {"invalid_json": as_text(arguments)}


def as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
