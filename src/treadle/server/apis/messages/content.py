"""The messages that a client sends, and their content blocks."""

from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from treadle.server.apis.translation import OR_STRING, Transcript, by_type, unpack_reasoning
from treadle.server.bodies.base import Body, Items


class Text(Body):
    text: str

    @property
    def texts(self) -> list[str]:
        return [self.text]


TextBlocks = Annotated[Items[Annotated[Text, by_type({"text": Text})]], OR_STRING]


class _Source(Body):
    data: str = ""
    content: TextBlocks = Field([])


class Document(Body):
    """A document whose source is text."""

    source: Annotated[_Source, by_type({"text": _Source, "content": _Source})]
    title: str = ""
    context: str = ""

    @property
    def texts(self) -> list[str]:
        blocks = (block.text for block in self.source.content)
        return [self.title, self.context, self.source.data, *blocks]


class SearchResult(Body):
    source: str
    title: str
    content: TextBlocks

    @property
    def texts(self) -> list[str]:
        return [self.title, self.source, *(block.text for block in self.content)]


class ToolReference(Body):
    """What a search for tools has found. The model is shown all tools, deferred or not."""

    tool_name: str

    @property
    def texts(self) -> list[str]:
        return [f"The tool {self.tool_name} is available."]


_Readable = Text | Document | SearchResult | ToolReference
_READABLE: dict[str, type[Body]] = {
    "text": Text,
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
        texts = [text for block in self.content for text in block.texts]
        transcript.result(self.tool_use_id, ["Error:", *texts] if self.is_error else texts)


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
                transcript.say(self.role, [text for block in run for text in block.texts])
            else:
                for block in run:
                    block.add_to(transcript)
