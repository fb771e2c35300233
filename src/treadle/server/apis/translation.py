"""What it takes to translate another API's request into a `ChatBody`."""

import base64
from collections.abc import Sequence
from typing import Any

from pydantic import BeforeValidator, ConfigDict

from treadle.server.bodies.base import MAX_BYTES_WITH_IMAGES, Body
from treadle.server.bodies.chat import ChatBody, ImagePart
from treadle.server.errors import unsupported
from treadle.server.work import Json

_PACKED = "treadle:"

Part = str | ImagePart  # of a message

# Lets a string stand for a list of parts.
OR_STRING = BeforeValidator(
    lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content
)


class TranslatedBody(Body):
    """A request in another API. Fields that it does not know are read as those of a chat."""

    model_config = ConfigDict(extra="allow")
    max_bytes = MAX_BYTES_WITH_IMAGES

    def _chat_body(self, **fields: Any) -> ChatBody:
        """A field that is None stays unset, for the server's defaults to fill."""
        given = {name: value for name, value in fields.items() if value is not None}
        chat = ChatBody.model_validate((self.model_extra or {}) | given)
        if chat.n > 1:
            raise unsupported("n above 1", "use /v1/chat/completions")
        return chat


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def pack_reasoning(text: str) -> str:
    """Reasoning for a field that clients send back unread. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Empty for what another server has packed."""
    if not packed.startswith(_PACKED):
        return ""
    return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()


class Transcript:
    """Builds a chat's messages. All that the assistant says in a row makes one."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    @property
    def messages(self) -> list[Json]:
        return [
            each | {"reasoning": "\n".join(each["reasoning"]) or None}
            if "reasoning" in each
            else each
            for each in self._messages
        ]

    def say(self, role: str, parts: Sequence[Part]) -> None:
        if role == "assistant":
            self._reply()["content"] += _content(parts)
        else:
            self._messages.append({"role": role, "content": _content(parts)})

    def reason(self, text: str) -> None:
        if text:
            self._reply()["reasoning"].append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._reply()["tool_calls"].append({"id": call_id, "function": function})

    def result(self, call_id: str, parts: Sequence[Part]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(parts)})

    def _reply(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            empty: Json = {"content": [], "reasoning": [], "tool_calls": []}
            self._messages.append({"role": "assistant", **empty})
        return self._messages[-1]


def _content(parts: Sequence[Part]) -> list[Json]:
    return [
        {"type": "text", "text": part} if isinstance(part, str) else part.for_template()
        for part in parts
        if part
    ]
