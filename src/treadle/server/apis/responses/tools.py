"""The tools of a request. The model sees each as a function with a name of its own."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from treadle.server.apis.translation import function_tool
from treadle.server.bodies.base import Body, Items, JsonSchema, by_type
from treadle.server.bodies.chat import MAX_TOOLS, FunctionName
from treadle.server.work import Json

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]

INPUT = "input"  # the one parameter of a custom tool
SEARCH = "tool_search"


def flat_name(namespace: str | None, name: str) -> str:
    """The name that the model knows. A dot would not do where calls are written in Python."""
    return name if namespace in (None, "", "functions") else f"{namespace}__{name}"


class Function(Body):
    CALL: ClassVar[CallType] = "function_call"

    name: FunctionName
    description: str = ""
    parameters: JsonSchema | None = None


class _InputFormat(Body):
    syntax: str = ""
    definition: str = ""


class Custom(Function):
    """A tool that takes free text. Its grammar is shown to the model, and not enforced."""

    CALL = "custom_tool_call"

    format: _InputFormat = _InputFormat()

    @model_validator(mode="after")
    def _takes_text(self) -> Self:
        about = "The tool's whole input, as plain text."
        if self.format.definition:
            about += f" It has to fit this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {INPUT: {"type": "string", "description": about}}
        self.parameters = {"type": "object", "properties": properties, "required": [INPUT]}
        return self


class ToolSearch(Function):
    """A search for more tools, which the client runs."""

    CALL = "tool_search_call"

    name: FunctionName = SEARCH
    execution: Literal["client"]


class Namespace(Body):
    name: FunctionName
    description: str = ""
    tools: Items[Annotated[Function, by_type({"function": Function, "custom": Custom})]] = Field(
        max_length=MAX_TOOLS
    )


class CachedWebSearch(Body):
    """A search of stored pages only, which Codex always lists. There are none, so it is unused."""

    external_web_access: bool = True

    @model_validator(mode="after")
    def _is_offline(self) -> Self:
        if self.external_web_access:
            raise ValueError(
                "web_search is not supported, as the server fetches nothing; leave it out "
                '(in Codex, set web_search = "disabled")'
            )
        return self


_TOOLS: dict[str, type[Body]] = {
    "function": Function,
    "custom": Custom,
    "namespace": Namespace,
    "tool_search": ToolSearch,
    "web_search": CachedWebSearch,
}
Tool = Annotated[Function | Namespace | CachedWebSearch, by_type(_TOOLS)]
Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


class Offered(NamedTuple):
    """A tool that the model may call."""

    function: Function
    namespace: str | None = None
    preface: str = ""  # its namespace's description, if it is the first in that

    @property
    def name(self) -> str:
        return flat_name(self.namespace, self.function.name)

    def for_chat(self) -> Json:
        description = "\n".join(filter(None, [self.preface, self.function.description]))
        return function_tool(self.name, description or None, self.function.parameters)


def offered(tools: Iterable[Tool]) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, Function):
            yield Offered(tool)
        elif isinstance(tool, Namespace):
            for place, member in enumerate(tool.tools):
                yield Offered(member, tool.name, "" if place else tool.description)
