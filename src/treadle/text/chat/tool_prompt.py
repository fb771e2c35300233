"""Writing tools, calls and results into the messages, for a template that leaves them out."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from treadle.errors import HostError, SandboxError, TreadleError
from treadle.text.chat.templates import ChatTemplates, prepared
from treadle.text.chat.tools.formats import ToolCall
from treadle.text.vocabulary import refusing

Message = Mapping[str, Any]

_PROBE = "probe0000"  # as long as Mistral wants the id of a call


class _Shown(NamedTuple):
    """What a template puts in its prompt."""

    system: bool
    tools: bool
    calls: bool
    results: bool


def with_tools_written_out(
    chat: ChatTemplates, messages: Sequence[Message], tools: Sequence[Message]
) -> list[Message]:
    """The messages, with any tools, calls and results that the template ignores put in as text."""
    copies = prepared(messages)
    if not tools and not any(each.get("tool_calls") or each["role"] == "tool" for each in copies):
        return [*copies]
    shown = _shown_by(chat.source(has_tools=bool(tools)), tuple(chat.named_tokens.items()))
    result: list[Message] = []
    for message in copies:
        if message.get("tool_calls") and not shown.calls:
            functions = [call.get("function", call) for call in message.pop("tool_calls")]
            with refusing("a tool call is malformed", "give its name, and an object of arguments"):
                text = chat.calls.write([ToolCall(f["name"], f["arguments"]) for f in functions])
            message["content"] = _joined(message.get("content"), text)
        elif message["role"] == "tool" and not shown.results:
            text = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier = result.pop()["content"] if result and result[-1]["role"] == "user" else None
            message = {"role": "user", "content": _joined(earlier, text)}
        result.append(message)
    if tools and not shown.tools:
        if shown.system and result[0]["role"] != "system":
            result.insert(0, {"role": "system"})
        text = _joined(_instructions(chat, tools), result[0].get("content"))
        result[0] = {**result[0], "content": text}
    return result


def _instructions(chat: ChatTemplates, tools: Sequence[Message]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = chat.calls.write([ToolCall("function_name", {"parameter_name": "value"})])
    return f"You can call these functions:\n{listed}\n\nTo call one, reply like this:\n{example}"


def _joined(*paragraphs: str | None) -> str:
    return "\n\n".join(filter(None, paragraphs))


@lru_cache(maxsize=8)
def _shown_by(source: str, named_tokens: tuple[tuple[str, str], ...]) -> _Shown:
    chat = ChatTemplates(source, None, dict(named_tokens))

    def shows(*messages: Message, tools: Sequence[Message] | None = None) -> bool:
        try:
            return "Visible" in chat.render(messages, tools, {})
        except (HostError, SandboxError):  # which say nothing of what the template shows
            raise
        except TreadleError:
            return False

    def calling(name: str) -> Message:
        call = {"id": _PROBE, "type": "function", "function": {"name": name, "arguments": {}}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def answering(content: str) -> Message:
        return {"role": "tool", "tool_call_id": _PROBE, "content": content}

    question = {"role": "user", "content": "Hello"}
    parameters = {"type": "object", "properties": {}}
    function = {"name": "Visible", "description": "", "parameters": parameters}
    # Many templates would print any role, though their model has never seen this one.
    has_role = "'tool'" in source or '"tool"' in source or "tools" in source
    return _Shown(
        system=shows({"role": "system", "content": "Visible"}, question),
        tools=shows(question, tools=[{"type": "function", "function": function}]),
        calls=shows(question, calling("Visible"), answering("5")),
        results=has_role and shows(question, calling("add"), answering("Visible")),
    )
