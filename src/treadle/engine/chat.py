"""A chat request: the one place where messages, tools and sampling are put together."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from treadle.engine.generation import Piece
from treadle.engine.job import Result
from treadle.engine.sampling.params import Sampling, checked
from treadle.errors import TreadleError
from treadle.text.chat.loose_schemas import structure_of
from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.tools.formats import CallDelta, ToolCall
from treadle.text.chat.tools.tracking import CallTracker
from treadle.text.chat_turn import ChatTurn
from treadle.text.stream import ReplyStream, TextStream
from treadle.text.tokenizer import Tokenizer
from treadle.text.vocabulary import refusing

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]  # as OpenAI's API lists them


@dataclass(frozen=True)
class ChatResult(Result):
    """The assistant's reply. `text` is its answer alone, while `tokens` has all of it."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class ChatPiece(Piece):
    """One token of the assistant's reply, with the answer, reasoning and calls that it settles."""

    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    call_deltas: list[CallDelta] = field(default_factory=list)


class ToolChoice(NamedTuple):
    """Which calls a reply may make."""

    is_required: bool = False
    name: str | None = None  # of the one tool that it has to call
    is_parallel: bool = True

    @classmethod
    def of(cls, choice: object) -> "ToolChoice":
        """From `tool_choice` as OpenAI's API has it."""
        match choice:
            case "auto" | "none" | "required" | None:
                return cls(choice == "required")
            case {"function": {"name": str(name)}}:
                return cls(True, name)
        raise TreadleError(f"tool_choice is {choice!r:.60}; use auto, none, required or a function")


@dataclass(frozen=True, kw_only=True)
class ChatSampling(Sampling):
    """The sampling of a chat's reply."""

    reasoning: Reasoning | None = None  # where the reply starts, if it continues a message
    calls: CallTracker | None = None  # for those that no stop string may cut in two
    # Makes the grammar for forced calls again, should the tools' schemas be too much for the first.
    looser_grammar: Callable[[], str] | None = None

    def text_stream(self, tokenizer: Tokenizer, prompt: list[int], healing: bool) -> TextStream:
        stream = ReplyStream(tokenizer, prompt, self.stop, healing, self.include_stop)
        stream.reasoning = self.reasoning or stream.reasoning
        stream.calls = self.calls or stream.calls
        return stream


class Chat:
    """A conversation, ready to be continued: its `turn` has the prompt, and reads the replies."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Messages,
        sampling: Sampling | None = None,
        tools: Tools = (),
        choice: ToolChoice | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        sampling, choice = checked(sampling), choice or ToolChoice()
        self.turn = ChatTurn(tokenizer, messages, tools, variables)
        # A prompt that ends where a turn begins has no token to heal.
        changes: dict[str, Any] = {
            "stop": (*sampling.stop, *tokenizer.chat.stops),
            "token_healing": False,
            "reasoning": self.turn.reasoning,
        }
        if not any(map(self.turn.calls.has_tag, sampling.stop)):  # else it is meant for calls
            changes["calls"] = self.turn.calls
        if (variables or {}).get("enable_thinking") is False:
            changes["reasoning_budget"] = 0  # for a model whose template has no such switch
        if choice.is_required and not tools:
            raise TreadleError("tool_choice requires a call, but there are no tools; list some")
        if choice.name and choice.name not in self.turn.tools:
            raise TreadleError(f"tool_choice names {choice.name}, which is not among the tools")
        if tools and (choice.is_required or sampling.json_schema is not None):
            with refusing("the json_schema cannot be used", "correct it"):
                otherwise = None if choice.is_required else json.loads(str(sampling.json_schema))
            is_parallel = choice.is_parallel and not choice.name
            force_calls = partial(self.turn.force_calls, choice.name, is_parallel, otherwise)
            changes["looser_grammar"] = partial(force_calls, loosen=structure_of)
            # A stop string would cut a call in two.
            changes |= {"json_schema": None, "regex": None, "grammar": force_calls(), "stop": ()}
        self.sampling = ChatSampling(**vars(sampling) | changes)
