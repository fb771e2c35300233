"""The assistant's next turn in a chat: its prompt, its grammar, and readers for its replies."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from treadle.errors import TreadleError
from treadle.text.chat.fitting import fit
from treadle.text.chat.history import History, Message
from treadle.text.chat.loose_schemas import checkable
from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.reply import Reply, Splitter, splitter_for
from treadle.text.chat.tools.formats import HARMONY
from treadle.text.chat.tools.schemas import Schema, parameters_of
from treadle.text.chat.tools.tracking import CallTracker
from treadle.text.stream import TextStream
from treadle.text.tokenizer import Tokenizer
from treadle.text.vocabulary import refusing

_SOME_TEXT = "."  # stands for a prefill, so that a reader knows that it is within a message
_SPACE_TAIL = 64  # tokens, enough for the whitespace that a prefill ends in


class _Piece(Protocol):
    @property
    def text(self) -> str: ...
    @property
    def token(self) -> int: ...
    @property
    def finish_reason(self) -> str | None: ...
    @property
    def stop_string(self) -> str | None: ...


class ChatTurn:
    """A conversation as a prompt for the assistant's next reply, and a reader for that reply."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Messages and tools are in OpenAI's form, and are made to fit the template."""
        self._tokenizer, self.calls = tokenizer, CallTracker()
        if tools:
            tokenizer.chat.check_calls()
            self.calls = tokenizer.chat.replies.call_tracker(tokenizer.chat.reasoning_tags)
        with refusing("a tool is malformed", "give each a type and a function with a name"):
            functions = [tool["function"] for tool in tools]
            self.tools = {function["name"]: parameters_of(function) for function in functions}
        self._lead = ""  # the start of the reply, which the prompt has already
        self._open_call = ""  # within which that ends
        with refusing("the chat cannot be read", "give text as the content of its messages"):
            images = tokenizer.chat_images()
            history = History.of(tokenizer.chat, messages, tools, variables or {}, images)
            self.prompt = fit(history, lambda each: tokenizer.encode_rendered(each.render, images))
        # Where the reply starts. The prompt's end tells that, unless it is within a message.
        self.reasoning: Reasoning | None = None
        if prefill := history.prefill:
            self._resume(prefill)

    def _resume(self, prefill: Message) -> None:
        """Start within the answer, the reasoning or a call."""
        chat = self._tokenizer.chat
        if text := str(prefill["content"]).strip():
            start = Reasoning.following(chat.reasoning_tags, b"").after(text.encode())
            if start.phase != "just closed" or not text.endswith(start.tags.closer):
                self.reasoning, self._lead = start if start.is_open else Reasoning(), _SOME_TEXT
            if not start.is_open and (call := self.calls.open_call(text)):
                end = self._tokenizer.decode(self.prompt[-_SPACE_TAIL:])  # a template may trim it
                self._open_call = call + end[len(end.rstrip()) :]
                self.calls = self.calls.after(call)
        elif "reasoning_content" in prefill and chat.reasoning_tags:
            header = "<|channel|>analysis<|message|>" if chat.replies.calls is HARMONY else ""
            self.reasoning, self._lead = Reasoning("open", chat.reasoning_tags), header + _SOME_TEXT

    def force_calls(
        self,
        name: str | None,
        is_parallel: bool,
        otherwise: Schema | None,
        loosen: Callable[[Schema], Schema] = checkable,
    ) -> str:
        """A grammar for calls of this tool or of any, or else for JSON that fits `otherwise`."""
        from treadle.text.chat.tools.forcing import call_grammar  # Few requests need it.

        tokenizer, format = self._tokenizer, self._tokenizer.chat.calls
        self._open_call = ""  # the grammar begins a call of its own
        if format is HARMONY:
            # Its reasoning runs up to the final answer, and would leave a call unconstrained.
            if otherwise is not None:
                raise TreadleError("this model cannot choose between tools and a schema; give one")
            if self.reasoning:
                raise TreadleError("this model cannot continue a message with a call; choose one")
            if not self._lead:
                self.prompt += tokenizer.encode(format.opener, continues=True)
            self._lead, format = format.opener, replace(format, opener="")
        tools = {each: loosen(self.tools[each]) for each in ([name] if name else self.tools)}
        special = tokenizer.special_in(format.markup)
        format = format.before(tag for tag in special if special[tag] in tokenizer.end_ids)
        return call_grammar(format, tools, special, is_parallel=is_parallel, otherwise=otherwise)

    def reader(self) -> "ReplyReader":
        tokenizer, stream = self._tokenizer, TextStream(self._tokenizer, self.prompt)
        splitter = splitter_for(
            self.reasoning or stream.reasoning, tokenizer.chat.replies, self.tools
        )
        splitter.resume(self._lead + self._open_call)
        special = tokenizer.special_in(splitter.markup).items()
        tags = {token: tag for tag, token in special if token not in tokenizer.end_ids}
        return ReplyReader(splitter, stream, tags, self._is_natural_end)

    def _is_natural_end(self, stop_string: str | None) -> bool:
        """Whether a reply that stopped is complete. Most stop strings cut it off, like a limit."""
        if stop_string is None or stop_string in self._tokenizer.chat.stops:
            return True
        return self.calls.has_closer(stop_string)


class ReplyReader:
    """Puts the tags that are special tokens back into the pieces' text, and splits that."""

    def __init__(
        self,
        splitter: Splitter,
        stream: TextStream,
        tags: Mapping[int, str],
        is_natural_end: Callable[[str | None], bool],
    ) -> None:
        self._splitter, self._stream, self._tags = splitter, stream, tags
        self._is_natural_end = is_natural_end
        self._has_stopped = False  # rather than been cut off
        # Pieces hold text back while it may be a stop string, so a tag waits for its place.
        self._waiting: deque[tuple[int, str]] = deque()
        self._written = self._read = 0

    def read(self, pieces: Sequence[_Piece], is_last: bool) -> Reply:
        if pieces and pieces[-1].finish_reason == "stop":
            self._has_stopped = self._is_natural_end(pieces[-1].stop_string)
        texts = (self._with_tags(piece) if self._tags else piece.text for piece in pieces)
        return self._splitter.push("".join(texts), is_last, is_last and not self._has_stopped)

    def _with_tags(self, piece: _Piece) -> str:
        self._written += len(self._stream.push(piece.token))
        if piece.token in self._tags and piece.finish_reason != "stop":  # an end token is no text
            self._waiting.append((self._written, self._tags[piece.token]))
        text, rest = "", piece.text
        self._read += len(rest)
        while self._waiting and self._waiting[0][0] <= self._read:
            place, tag = self._waiting.popleft()
            cut = max(0, len(rest) - (self._read - place))
            text, rest = text + rest[:cut] + tag, rest[cut:]
        return text + rest
