"""The body of a request to /v1/responses, and its translation into a chat."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from treadle.server.apis.responses.items import AdditionalTools, AnyItem, Reference
from treadle.server.apis.responses.store import ResponseStore
from treadle.server.apis.responses.tools import Offered, Tools, flat_name, offered
from treadle.server.apis.translation import (
    Transcript,
    TranslatedBody,
    function_choice,
)
from treadle.server.bodies.base import (
    MAX_BYTES_WITH_IMAGES,
    Body,
    Items,
    JsonSchema,
    also,
    by_type,
    refused,
)
from treadle.server.bodies.chat import MAX_MESSAGES, MAX_TOOLS, ChatBody
from treadle.server.errors import TOO_LONG, ApiError
from treadle.server.work import Json, compact_json

_MAX_CONVERSATION = MAX_BYTES_WITH_IMAGES  # with the stored items that a request names
_ITEM: TypeAdapter[AnyItem] = TypeAdapter(AnyItem)


class NamedChoice(Body):
    name: str
    namespace: str | None = None

    def for_chat(self) -> Json:
        return function_choice(flat_name(self.namespace, self.name))


_NAMED: dict[str, type[Body]] = {"function": NamedChoice, "custom": NamedChoice}


class AllowedChoice(Body):
    mode: Literal["auto", "required"]
    tools: Items[Annotated[NamedChoice, by_type(_NAMED)]] = Field(max_length=MAX_TOOLS)

    def for_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": "allowed_tools", "allowed_tools": allowed}


class Mode(Body):
    type: str

    def for_chat(self) -> str:
        return self.type


def _as_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


_CHOICES = dict.fromkeys(["auto", "none", "required"], Mode) | _NAMED
_Choice = Annotated[
    Mode | NamedChoice | AllowedChoice,
    by_type(_CHOICES | {"allowed_tools": AllowedChoice}),
    BeforeValidator(_as_object),
]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    definition: JsonSchema | None = also("schema")

    def for_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.definition}}


class TextConfig(Body):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningConfig(Body):
    effort: str | None = None
    summary: str | None = also("summary", "generate_summary")


class ResponsesBody(TranslatedBody):
    """New input for a conversation, and how to continue that."""

    input: Items[AnyItem] = Field([], max_length=MAX_MESSAGES)
    instructions: str = ""
    previous_response_id: str | None = None
    tools: Tools = Field([])
    tool_choice: _Choice = Mode(type="auto")
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: int | None = Field(None, ge=0)
    top_logprobs: int = 0
    include: Items[str] = Field([])
    store: bool = True
    metadata: dict[str, Any] = Field({})
    truncation: Literal["auto", "disabled"] = "disabled"
    background: Annotated[Any, refused("stream the response instead")] = None
    conversation: Annotated[Any, refused("use previous_response_id")] = None
    prompt: Annotated[Any, refused("send instructions and input")] = None
    context_management: Annotated[Any, refused("shorten the input in the client")] = None
    moderation: Annotated[Any, refused("leave it out")] = None
    _sent: Json

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        """The response repeats some fields, and the store keeps the input."""
        if isinstance(data, dict) and isinstance(data.get("input"), str):
            data = data | {"input": [{"role": "user", "content": data["input"]}]}
        body = validate(data)
        body._sent = {name: value for name, value in data.items() if value is not None}
        return body

    def _repeated(self) -> Json:
        """The fields that a response gives back as they came, less the numbers that JSON lacks."""
        usual: Json = {
            "instructions": None,
            "previous_response_id": None,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "text": {"format": {"type": "text"}},
            "reasoning": {"effort": None, "summary": None},
            "max_output_tokens": None,
            "top_logprobs": 0,
            "store": True,
            "metadata": {},
            "truncation": "disabled",
        }
        sent = {name: self._sent.get(name, value) for name, value in usual.items()}
        return dict(json.loads(compact_json(sent), parse_constant=lambda _: None))

    def translated(self, store: ResponseStore) -> "Translation":
        inputs = self._conversation(store)
        transcript, added = Transcript(), dict[str, Offered]()
        if self.instructions:
            transcript.say("system", [self.instructions])
        for item in map(_ITEM.validate_json, inputs):
            item.add_to(transcript)
            if isinstance(item, AdditionalTools):
                added |= {tool.name: tool for tool in offered(item.tools)}
        if not (messages := transcript.messages):
            raise ApiError(400, "there is no input; send a string or items", param="input")
        tools = [added.pop(tool.name, tool) for tool in offered(self.tools)]
        tools += added.values()
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        chat = self._chat_body(
            messages=messages,
            tools=[tool.for_chat() for tool in tools],
            tool_choice=self.tool_choice.for_chat(),
            response_format=self.text.format and self.text.format.for_chat(),
            verbosity=self.text.verbosity,
            reasoning=self._sent.get("reasoning"),
            max_tokens=self.max_output_tokens,
            logprobs=True if wants_logprobs else None,
            top_logprobs=self.top_logprobs,
        )
        return Translation(
            self, chat, {tool.name: tool for tool in tools}, inputs, self._repeated()
        )

    def _conversation(self, store: ResponseStore) -> list[str]:
        """All items so far, as JSON."""
        previous = self.previous_response_id
        items = store.get(previous, "previous_response_id").items if previous else []
        for item, sent in zip(self.input, self._sent.get("input", []), strict=True):
            items.append(store.item(item.id) if isinstance(item, Reference) else compact_json(sent))
        if sum(map(len, items)) > _MAX_CONVERSATION:
            message = f"the conversation is too long (over {_MAX_CONVERSATION} bytes); start anew"
            raise ApiError(400, message, code=TOO_LONG, param="input")
        return items


class Translation(NamedTuple):
    """A request as a chat, with what it takes to build the response and to store it."""

    body: ResponsesBody
    chat: ChatBody
    tools: dict[str, Offered]  # by the names that the model knows
    inputs: list[str]  # the whole conversation's items, as JSON
    repeated: Json
