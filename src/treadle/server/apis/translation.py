"""What it takes to translate another API's request into a `ChatBody`."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BeforeValidator, ConfigDict, PlainValidator

from treadle.server.bodies.base import Body
from treadle.server.bodies.chat import ChatBody
from treadle.server.errors import unsupported
from treadle.server.work import Json

_PACKED = "treadle:"

# Lets a string stand for a list of parts.
OR_STRING = BeforeValidator(
    lambda content: [{"type": "text", "text": content}] if isinstance(content, str) else content
)


class TranslatedBody(Body):
    """A request in another API. Fields that it does not know are read as those of a chat."""

    model_config = ConfigDict(extra="allow")

    def _chat_body(self, **fields: Any) -> ChatBody:
        """A field that is None stays unset, for the server's defaults to fill."""
        given = {name: value for name, value in fields.items() if value is not None}
        chat = ChatBody.model_validate((self.model_extra or {}) | given)
        if chat.n > 1:
            raise unsupported("n above 1", "use /v1/chat/completions")
        return chat


def by_type(kinds: Mapping[str, type[Body]], usual: str | None = None) -> PlainValidator:
    """A validator that reads an object as its `type` says, and refuses other types by name."""

    def validate(data: Any) -> Body:
        if not isinstance(data, dict):
            raise ValueError("this is no object; send one with a type")
        kind = data.get("type") or usual
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(f"the type {kind!r:.60} is not supported; use {', '.join(kinds)}")
        return kinds[kind].model_validate(data)

    return PlainValidator(validate)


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

    def say(self, role: str, texts: Sequence[str]) -> None:
        if role == "assistant":
            self._reply()["content"] += _parts(texts)
        else:
            self._messages.append({"role": role, "content": _parts(texts)})

    def reason(self, text: str) -> None:
        if text:
            self._reply()["reasoning"].append(text)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        self._reply()["tool_calls"].append({"id": call_id, "function": function})

    def result(self, call_id: str, texts: Sequence[str]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(texts)})

    def _reply(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            empty: Json = {"content": [], "reasoning": [], "tool_calls": []}
            self._messages.append({"role": "assistant", **empty})
        return self._messages[-1]


def _parts(texts: Sequence[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]
