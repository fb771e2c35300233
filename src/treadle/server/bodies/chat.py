"""The body of a request to /v1/chat/completions."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PlainValidator, SerializeAsAny, model_validator

from treadle.server.bodies.base import (
    MAX_BYTES_WITH_IMAGES,
    Body,
    Items,
    JsonSchema,
    also,
    by_type,
    refused,
)
from treadle.server.bodies.dialects import DialectBody
from treadle.server.bodies.generation import MAX_ALTERNATIVES, GenerationBody
from treadle.util.images import SEND_DATA_URL

MAX_TOOLS, MAX_MESSAGES = 512, 10_000

_VARIABLES = {"enable_thinking", "verbosity", "documents"}
_VARIABLES |= {"add_generation_prompt", "continue_final_message"}

# Templates and grammars put a name between their own delimiters.
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class TextPart(Body):
    text: str = also("text", "refusal", default=...)

    def for_template(self) -> dict[str, Any]:
        return {"type": "text", "text": self.text}


def _data_url(given: Any) -> str:
    url = given.get("url") if isinstance(given, dict) else given
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise ValueError(f"the server fetches no URL and reads no file; {SEND_DATA_URL}")
    return url


class ImagePart(Body):
    """An image, in a chat or in the Responses API. It is read once the model is known."""

    # It is left out of dumps, which count a prompt's characters.
    image_url: Annotated[str, PlainValidator(_data_url)] = Field(
        "", exclude=True, validate_default=True
    )

    def for_template(self) -> dict[str, Any]:
        return {"type": "image_url", "image_url": self.image_url}


_PARTS: dict[str, type[Body]] = {"text": TextPart, "image_url": ImagePart, "refusal": TextPart}
_PARTS |= {"input_text": TextPart, "output_text": TextPart}
_Part = Annotated[TextPart | ImagePart, by_type(_PARTS), SerializeAsAny()]


class NamedFunction(Body):
    name: FunctionName


class FunctionCall(Body):
    """A call in the history. It is taken however a model or a client has mangled it."""

    name: str = ""
    arguments: Any = None


class ToolCallBody(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_Part] | None = None
    refusal: str | None = Field(None, exclude=True)
    function_call: Annotated[Any, refused("use tools and tool_calls")] = Field(None, exclude=True)
    images: Annotated[Any, refused("send parts of the type image_url")] = Field(None, exclude=True)
    audio: Annotated[Any, refused("send text and images")] = Field(None, exclude=True)
    name: str | None = also("name", "tool_name")
    reasoning_content: str | None = also("reasoning_content", "reasoning", "thinking")
    tool_calls: Items[ToolCallBody] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise ValueError("the message has no content; give it a string or parts")
        return self

    def for_template(self) -> dict[str, Any]:
        parts = self.content or self.refusal or ""
        return self.model_dump(exclude={"content"}) | {
            "content": parts if isinstance(parts, str) else [p.for_template() for p in parts],
            "tool_calls": [call.model_dump() for call in self.tool_calls or []] or None,
        }


class Function(NamedFunction):
    description: str = ""
    parameters: JsonSchema = Field(default_factory=lambda: {"type": "object", "properties": {}})
    _sent: dict[str, Any]

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        """Templates print it, so its other fields and their order are part of the prompt."""
        function = validate(data)
        if function.parameters.get("type", "object") != "object":
            raise ValueError("a tool's parameters are no object; give them the type 'object'")
        function._sent = {key: value for key, value in data.items() if value is not None}
        return function


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        function = self.function._sent | {"parameters": self.function.parameters}
        return {"type": self.type, "function": function}


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: NamedFunction


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[NamedChoice] = Field(min_length=1, max_length=MAX_TOOLS)


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _not_arguments(variables: dict[str, Any]) -> dict[str, Any]:
    if taken := variables.keys() & {"self", "messages", "tools"}:
        raise ValueError(f"{min(taken)} is not a variable that can be set; leave it out")
    return variables


class Conversation(DialectBody):
    """The fields that go into the prompt."""

    max_bytes = MAX_BYTES_WITH_IMAGES

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    documents: Items[dict[str, str]] | None = None
    template_vars: Annotated[dict[str, Any], AfterValidator(_not_arguments)] = also(
        "chat_template_kwargs", "template_vars", default={}
    )
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @model_validator(mode="after")
    def _has_the_chosen_tool(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name; give each its own")
        if self.tool_choice == "required" and not names:  # here too, for /tokenize
            raise ValueError("tool_choice requires a call, but there are no tools; list some")
        if unknown := set(self._named_tools) - set(names):
            raise ValueError(f"tool_choice names {min(unknown)}, which is not among the tools")
        return self

    @property
    def characters(self) -> int:
        """About as many as the prompt will have."""
        return len(self.model_dump_json(include=set(Conversation.model_fields), exclude_unset=True))

    @property
    def chosen_tool(self) -> str | None:
        return self.tool_choice.function.name if isinstance(self.tool_choice, NamedChoice) else None

    @property
    def offered_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, AllowedChoice):
            return [tool for tool in self.tools if tool.function.name in self._named_tools]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def is_call_required(self) -> bool:
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
        return mode not in ("auto", "none")

    @property
    def _named_tools(self) -> list[str]:
        if isinstance(self.tool_choice, AllowedChoice):
            return [each.function.name for each in self.tool_choice.allowed_tools.tools]
        return [self.chosen_tool] if self.chosen_tool else []

    @property
    def variables(self) -> dict[str, Any]:
        """The template's variables: those that have a field of their own, and then the others."""
        variables = self.model_dump(include=_VARIABLES, exclude_none=True)
        if effort := self.reasoning_effort:
            variables.setdefault("enable_thinking", effort != "none")
            variables["reasoning_effort"] = effort
        return variables | self.template_vars

    @property
    def decides_thinking(self) -> bool:
        """Whether it turns thinking on or off, under Qwen's name for the switch or DeepSeek's."""
        return bool(self.variables.keys() & {"enable_thinking", "thinking"})


class ChatBody(Conversation, GenerationBody):
    """A conversation, and how to continue it."""

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] | None = None

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs; set that to true")
        if self.token_healing and self.continue_final_message:
            raise ValueError("token_healing does not work in a continued message; leave it out")
        return self
