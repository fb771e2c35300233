"""The body of a request to /v1/messages, and its translation into a chat."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from treadle.server.apis.messages.content import Message, TextBlocks
from treadle.server.apis.translation import (
    Transcript,
    TranslatedBody,
    function_choice,
    function_tool,
)
from treadle.server.bodies.base import Body, Items, JsonSchema, also, by_type, refused
from treadle.server.bodies.chat import MAX_MESSAGES, MAX_TOOLS, ChatBody, FunctionName
from treadle.server.errors import NO_THREAD, ApiError
from treadle.server.work import Json

# Claude Code starts its system prompt with this. It can differ in each request, which would leave
# the prefix cache nothing to reuse.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\n]*;)*\n?")


class Tool(Body):
    name: FunctionName
    description: str = ""
    input_schema: JsonSchema | None = None
    input_examples: Items[dict[str, Any]] = Field([])

    def for_chat(self) -> Json:
        examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
        description = "\nExample: ".join([self.description, *examples])
        return function_tool(self.name, description or None, self.input_schema)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("no tool is named; give its name")
        return self

    def for_chat(self) -> str | Json:
        if self.type == "tool":
            return function_choice(self.name)
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: JsonSchema = also("schema", default=...)

    def for_chat(self) -> Json:
        return {"type": "json_schema", "json_schema": {"schema": self.definition}}


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class ContextEdit(Body):
    """The one edit that changes nothing, which Claude Code asks for."""

    keep: Any = None

    @model_validator(mode="after")
    def _keeps_all(self) -> Self:
        if self.keep not in ("all", {"type": "all"}):
            raise ValueError("the server clears nothing; set keep to 'all'")
        return self


class ContextManagement(Body):
    edits: Items[Annotated[ContextEdit, by_type({"clear_thinking_20251015": ContextEdit})]] = Field(
        []
    )


class Thread(Body):
    """A conversation for the server to hold. None is held, so clients send all of it again."""

    type: Literal["create", "continue"]

    @model_validator(mode="after")
    def _is_new(self) -> Self:
        if self.type == "continue":
            raise ApiError(404, "the server keeps no thread; send all messages", code=NO_THREAD)
        return self


class MessagesBody(TranslatedBody):
    """A conversation in Anthropic's form, and how to continue it."""

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: TextBlocks = Field([])
    tools: Items[Annotated[Tool, by_type({"custom": Tool}, "custom")]] = Field(
        [], max_length=MAX_TOOLS
    )
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    stop_sequences: Items[str] | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of `output_config.format`
    context_management: ContextManagement | None = None
    mcp_servers: Annotated[Any, refused("run the tools in the client")] = None
    container: Annotated[Any, refused("run the tools in the client")] = None
    compaction: Annotated[Any, refused("shorten the messages in the client")] = None
    logprobs: Annotated[Any, refused("use /v1/chat/completions")] = None
    thread: Thread | None = None

    @property
    def shows_thinking(self) -> bool:
        return not self.thinking or self.thinking.display != "omitted"

    def for_chat(self) -> ChatBody:
        messages, is_prefilled = self._messages()
        format = self.output_config.format or self.output_format
        chat = self._chat_body(
            messages=messages,
            continue_final_message=is_prefilled or None,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=False if self.tool_choice.disable_parallel_tool_use else None,
            stop=self.stop_sequences,
            response_format=format and format.for_chat(),
            enable_thinking=self.thinking and self.thinking.is_on,
            reasoning_budget=self.thinking and self.thinking.budget_tokens,
        )
        if effort := self.output_config.effort:  # as the field, it would also turn thinking on
            chat.template_vars = {"reasoning_effort": effort} | chat.template_vars
        return chat

    def _messages(self) -> tuple[list[Json], bool]:
        """The chat's messages, and whether the last is the start of the reply."""
        transcript = Transcript()
        if any(system := [_BILLING_HEADER.sub("", block.text) for block in self.system]):
            transcript.say("system", system)
        for message in self.messages:
            message.add_to(transcript)
        match messages := transcript.messages:
            case [*earlier, {"role": "assistant", "tool_calls": []} as last]:
                is_begun = last["content"] or last["reasoning"]
                return (messages, True) if is_begun else (earlier, False)
        return messages, False


def thinking_only_if_asked(body: ChatBody) -> ChatBody:
    """Anthropic's default, for a body that has the server's own. Its clients expect text first."""
    if body.decides_thinking:
        return body
    return body.model_copy(update={"enable_thinking": False})
