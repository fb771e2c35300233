"""The messages that a client sends, and their content blocks."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from treadle.server.apis.translation import OR_STRING, Part, Transcript, unpack_reasoning
from treadle.server.bodies.base import Body, Items, by_type
from treadle.server.bodies.chat import ImagePart


class Text(Body):
    text: str

    @property
    def parts(self) -> list[Part]:
        return [self.text]


TextBlocks = Annotated[Items[Annotated[Text, by_type({"text": Text})]], OR_STRING]


class _Base64(Body):
    data: str


class Image(Body):
    """An image. Its bytes tell its format, whatever its `media_type` says."""

    source: Annotated[_Base64, by_type({"base64": _Base64})]

    @property
    def parts(self) -> list[Part]:
        return [ImagePart(image_url=f"data:;base64,{self.source.data}")]


class _Source(Body):
    data: str = ""
    content: Annotated[
        Items[Annotated[Text | Image, by_type({"text": Text, "image": Image})]], OR_STRING
    ] = Field([])


class Document(Body):
    """A document whose source is text, or blocks of text and images."""

    source: Annotated[_Source, by_type({"text": _Source, "content": _Source})]
    title: str = ""
    context: str = ""

    @property
    def parts(self) -> list[Part]:
        blocks = (part for block in self.source.content for part in block.parts)
        return [self.title, self.context, self.source.data, *blocks]


class SearchResult(Body):
    source: str
    title: str
    content: TextBlocks

    @property
    def parts(self) -> list[Part]:
        return [self.title, self.source, *(block.text for block in self.content)]


class ToolReference(Body):
    """What a search for tools has found. The model is shown all tools, deferred or not."""

    tool_name: str

    @property
    def parts(self) -> list[Part]:
        return [f"The tool {self.tool_name} is available."]


_Readable = Text | Image | Document | SearchResult | ToolReference
_READABLE: dict[str, type[Body]] = {
    "text": Text,
    "image": Image,
    "document": Document,
    "search_result": SearchResult,
    "tool_reference": ToolReference,
}


class Thinking(Body):
    thinking: str = ""
    signature: Annotated[str, AfterValidator(unpack_reasoning)] = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.reason(self.thinking or self.signature)


class ToolUse(Body):
    id: str
    name: str
    input: dict[str, Any] = Field({})

    def add_to(self, transcript: Transcript) -> None:
        transcript.call(self.id, self.name, self.input)


class ToolResult(Body):
    tool_use_id: str
    content: Annotated[Items[Annotated[_Readable, by_type(_READABLE)]], OR_STRING] = Field([])
    is_error: bool = False

    def add_to(self, transcript: Transcript) -> None:
        parts = [part for block in self.content for part in block.parts]
        transcript.result(self.tool_use_id, ["Error:", *parts] if self.is_error else parts)


_BLOCKS = _READABLE | {
    "thinking": Thinking,
    "redacted_thinking": Thinking,  # which only Anthropic can read
    "tool_use": ToolUse,
    "tool_result": ToolResult,
}
_Block = Annotated[_Readable | Thinking | ToolUse | ToolResult, by_type(_BLOCKS)]


class Message(Body):
    """One message, which becomes several if it holds the results of tools."""

    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[_Block], OR_STRING]

    def add_to(self, transcript: Transcript) -> None:
        run: Any
        for is_readable, run in groupby(self.content, lambda block: isinstance(block, _Readable)):
            if is_readable:
                transcript.say(self.role, [part for block in run for part in block.parts])
            else:
                for block in run:
                    block.add_to(transcript)
