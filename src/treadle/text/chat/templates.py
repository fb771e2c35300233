"""Chat templates: from a conversation to the prompt that a model was trained on."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.errors import TreadleError
from treadle.text.vocabulary import refusing

if TYPE_CHECKING:
    from treadle.text.chat.tools.formats import CallFormat


@dataclass(frozen=True)
class ChatTemplates:
    """A model's Jinja templates, for plain chats and for those with tools."""

    default: str | None
    tool_use: str | None
    # Variables such as `bos_token`, with the text that each stands for.
    named_tokens: Mapping[str, str]
    stops: tuple[str, ...] = ()  # what ends a reply, in a format with no token for that

    @cached_property
    def calls(self) -> "CallFormat":
        """How this model spells tool calls."""
        from treadle.text.chat.tools.formats import format_of  # Only chats pay for importing it.

        return format_of(self.tool_use or self.default or "")

    def source(self, has_tools: bool) -> str:
        if source := (has_tools and self.tool_use) or self.default:
            return source
        raise TreadleError(
            "this model has no chat template; give it a plain prompt, or use an instruct model"
        )

    def render(
        self,
        messages: Any,
        tools: Any,
        variables: Mapping[str, Any],
        guard: Callable[[Any], Any] = lambda data: data,
    ) -> str:
        """The prompt's text. `guard` may change the messages, tools and variables first."""
        messages, (tools, variables) = prepared(messages), _plain([tools, variables])
        if tools is not None and not _is_list_of_dicts(tools):
            raise TreadleError("tools must be a list of dicts; pass one JSON schema for each tool")
        source = self.source(has_tools=bool(tools))
        context = {
            **self.named_tokens,
            "add_generation_prompt": True,
            "documents": None,
            **guard(variables),
            "messages": list(map(guard, messages)),
            "tools": guard(tools) or None,
        }

        from treadle.text.chat.rendering import render  # Only chats pay for importing it.

        return render(source, context)

    def close(self) -> None:
        """End the processes that render templates, if any chat has started them."""
        if rendering := sys.modules.get("treadle.text.chat.rendering"):
            rendering.close_idle()


def prepared(messages: Any) -> list[dict[str, Any]]:
    """A checked copy, in the form that templates read."""
    if not (messages := _plain(messages)) or not _is_list_of_dicts(messages):
        raise TreadleError("messages must be a list of dicts; pass at least one")
    return [_prepare(message) for message in messages]


def _plain(data: Any) -> Any:
    """A copy as JSON data, since a template could call the methods of any other object."""
    with refusing("the chat is not JSON data", "use only dicts, lists, strings and numbers"):
        return json.loads(json.dumps(data))


def _is_list_of_dicts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _prepare(message: dict[str, Any]) -> dict[str, Any]:
    """Check a message, and bring it from the form that clients send to the one templates read."""
    message = {key: value for key, value in message.items() if value is not None}
    if not isinstance(message.get("role"), str):
        raise TreadleError('a message has no role; give it one, such as "user"')
    calls = message.get("tool_calls", [])
    if not _is_list_of_dicts(calls):
        raise TreadleError("a message's tool_calls are malformed; pass a list of dicts")
    content = message.get("content", "" if calls else None)
    if not isinstance(content, str | list | dict):
        raise TreadleError("a message has no usable content; give it a string or a list of parts")
    for call in calls:
        function = call.get("function", call)
        if not isinstance(function, dict):
            raise TreadleError("a tool call's function is malformed; give its name and arguments")
        if isinstance(arguments := function.get("arguments"), str):
            with refusing("a tool call's arguments are not JSON", "send a JSON object"):
                function["arguments"] = json.loads(arguments or "{}")
    return message
