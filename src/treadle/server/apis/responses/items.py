"""The items of a request's input."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from treadle.server.apis.responses.tools import INPUT, SEARCH, Tools, flat_name, offered
from treadle.server.apis.translation import OR_STRING, Part, Transcript, unpack_reasoning
from treadle.server.bodies.base import Body, Items, also, by_type
from treadle.server.bodies.chat import ImagePart


class _Text(Body):
    text: str = also("text", "refusal", default=...)


_TEXTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
_TEXT_TYPES: dict[str, type[Body]] = dict.fromkeys(_TEXTS, _Text)
_TextContent = Annotated[Items[Annotated[_Text, by_type(_TEXT_TYPES, "text")]], OR_STRING]
_Part = Annotated[_Text | ImagePart, by_type(_TEXT_TYPES | {"input_image": ImagePart}, "text")]
_Content = Annotated[Items[_Part], OR_STRING]


def _texts(content: list[_Text]) -> list[str]:
    return [part.text for part in content]


def _parts(content: list[_Text | ImagePart]) -> list[Part]:
    return [part.text if isinstance(part, _Text) else part for part in content]


class Item(Body):
    def add_to(self, transcript: Transcript) -> None:
        """Add what it says, if anything."""


class Message(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.say(self.role, _parts(self.content))


class Reasoning(Item):
    content: _TextContent = Field([])
    encrypted_content: Annotated[str, AfterValidator(unpack_reasoning)] = ""
    summary: _TextContent = Field([])

    def add_to(self, transcript: Transcript) -> None:
        whole = "\n".join(_texts(self.content)) or self.encrypted_content
        transcript.reason(whole or "\n".join(_texts(self.summary)))


class FunctionCall(Item):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] = "{}"

    def add_to(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class CustomCall(FunctionCall):
    input: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.call(self.call_id, flat_name(self.namespace, self.name), {INPUT: self.input})


class SearchCall(FunctionCall):
    name: str = SEARCH


class CallOutput(Item):
    call_id: str = ""
    output: _Content

    def add_to(self, transcript: Transcript) -> None:
        transcript.result(self.call_id, _parts(self.output))


class AdditionalTools(Item):
    tools: Tools


class SearchOutput(AdditionalTools):
    call_id: str

    def add_to(self, transcript: Transcript) -> None:
        names = ", ".join(tool.name for tool in offered(self.tools))
        transcript.result(self.call_id, [f"Tools found: {names or 'none'}"])


class Reference(Item):
    """Stands for an item of a stored response's output."""

    id: str


def _with_type(item: Any) -> Any:
    """A reference may be a bare id."""
    is_bare = isinstance(item, dict) and item.keys() == {"id"}
    return item | {"type": "item_reference"} if is_bare else item


_ITEMS: dict[str, type[Body]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    "tool_search_call": SearchCall,
    "tool_search_output": SearchOutput,
    "additional_tools": AdditionalTools,
    "item_reference": Reference,
}
AnyItem = Annotated[Item, by_type(_ITEMS, "message"), BeforeValidator(_with_type)]
