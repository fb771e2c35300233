"""The reasoning parser and tool call parser: a reply as reasoning, answer and calls."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from treadle.text.chat.reasoning import Reasoning
from treadle.text.chat.tools.formats import NAME, CallDelta, CallFormat, ToolCall
from treadle.text.chat.tools.parsing import Tools, parse_calls


@dataclass
class Reply:
    """All of a reply, or what is new in it."""

    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # The same calls as they are written. How they are cut up is no part of what the reply is.
    call_deltas: list[CallDelta] = field(default_factory=list, compare=False, repr=False)


class _Trimmer:
    """Holds back space, which is dropped where it borders on a tag."""

    def __init__(self, is_after_tag: bool) -> None:
        self._is_after_tag, self.held = is_after_tag, ""

    def push(self, text: str) -> str:
        text = text.lstrip() if self._is_after_tag else self.held + text
        shown = text.rstrip()
        self.held = text[len(shown) :]
        self._is_after_tag &= not shown
        return shown


class Splitter:
    """Splits a reply as it streams, the same way however it is cut up.

    Each state is a method that reads what it can, and says whether another should go on.
    """

    def __init__(self, reasoning: Reasoning, format: CallFormat, tools: Tools) -> None:
        self._format, self._tools = format, tools
        self._opener, self._closer = reasoning.opener.decode(), reasoning.closer.decode()
        self._label = reasoning.label
        self._unread, self._block, self._is_over = "", "", False
        self._waiting: list[str] = []
        self._awaited = ""
        self._new, self._calls = Reply(), 0
        self._thoughts, self._answer = _Trimmer(True), _Trimmer(False)
        states = {"open": self._at_label, "may open": self._before_reasoning}
        self._state: Callable[[], bool] = states.get(reasoning.phase, self._before_answer)

    @property
    def tags(self) -> Iterable[str]:
        """The special tokens that it has to be given. Others are no part of any text."""
        return {self._opener, self._closer, *(self._format.tags if self._tools else ())}

    def push(self, text: str, is_last: bool = False) -> Reply:
        self._waiting.append(text)
        if not is_last and not text.strip():  # it settles nothing, and a long run is read only once
            return Reply()
        self._unread += "".join(self._waiting)
        self._waiting, self._is_over = [], is_last
        while self._state():
            pass
        new, self._new = self._new, Reply()
        for name, arguments in new.tool_calls:
            text = json.dumps(arguments, ensure_ascii=False)
            new.call_deltas.append(CallDelta(self._calls, name, text, "done"))
            self._calls += 1
        if is_last and not self._calls:
            new.text += self._answer.held
        return new

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _starts_with(self, tag: str) -> bool | None:
        """Space aside. None while it is too early to say."""
        text = self._unread.lstrip()
        if text.startswith(tag):
            return True
        return None if tag.startswith(text) and not self._is_over else False

    def _until(self, tag: str) -> tuple[str, bool]:
        """Takes the text that is surely before the tag, and the tag too if that is there."""
        text, found, rest = self._unread.partition(tag) if tag else (self._unread, "", "")
        if not found and not self._is_over:
            size = next((n for n in range(len(tag) - 1, 0, -1) if text.endswith(tag[:n])), 0)
            text, rest = text[: len(text) - size], text[len(text) - size :]
        self._unread = rest
        return text, bool(found)

    def _before_reasoning(self) -> bool:
        if is_opened := self._starts_with(self._opener):
            self._until(self._opener)
            return self._enter(self._at_label)
        return is_opened is False and self._enter(self._before_answer)

    def _at_label(self) -> bool:
        if has_label := self._starts_with(self._label):
            self._unread = self._unread.lstrip().removeprefix(self._label)
        return has_label is not None and self._enter(self._in_reasoning)

    def _in_reasoning(self) -> bool:
        text, is_closed = self._until(self._closer)
        self._new.reasoning += self._thoughts.push(text)
        self._answer = _Trimmer(True)
        return is_closed and self._enter(self._before_answer)

    def _before_answer(self) -> bool:
        """In a format with no opener, a call is an object that fills the answer."""
        is_call = bool(self._tools) and not self._format.opener and self._starts_with("{")
        return is_call is not None and self._enter(self._in_block if is_call else self._in_answer)

    def _in_answer(self) -> bool:
        text, is_opened = self._until(self._format.opener if self._tools else "")
        self._new.text += self._answer.push(text)
        return is_opened and self._enter(self._in_block)

    def _in_block(self) -> bool:
        text, is_closed = self._until(self._format.closer)
        self._block += text
        if not is_closed and not self._is_over:
            return False
        calls, self._awaited = parse_calls(self._block, self._format, self._tools)
        if calls:
            self._new.tool_calls += calls
            self._block = ""
            return self._enter(self._in_answer)
        self._block += self._format.closer * is_closed
        return self._enter(self._in_string if is_closed and self._awaited else self._after_no_call)

    def _in_string(self) -> bool:
        """The closer was part of it, as is any other before its end."""
        text, is_ended = self._until(self._awaited)
        self._block += text + self._awaited * is_ended
        if is_ended:
            return self._enter(self._in_block)
        return self._is_over and self._enter(self._after_no_call)

    def _after_no_call(self) -> bool:
        """A later one may have begun within the block."""
        opener, block, self._block = self._format.opener, self._block, ""
        text, found, rest = block.partition(opener) if opener else (block, "", "")
        self._new.text += self._answer.push(opener + text)
        self._unread = found + rest + self._unread
        return self._enter(self._in_answer)


class HarmonySplitter(Splitter):
    """The splitter for gpt-oss, whose messages each have a header that says whom they are for."""

    def __init__(self, reasoning: Reasoning, format: CallFormat, tools: Tools) -> None:
        super().__init__(reasoning, format, tools)
        self._header, self._answer, self._state = "", _Trimmer(True), self._before_header

    @property
    def tags(self) -> Iterable[str]:
        return {"<|start|>", "<|end|>", *self._format.tags}

    def _before_header(self) -> bool:
        """A constraint may have forced an answer with none."""
        starts = [self._starts_with(tag) for tag in ("<|channel|>", "<|start|>", "to=")]
        if any(starts):
            return self._enter(self._in_header)
        return None not in starts and self._enter(self._in_message)

    def _in_header(self) -> bool:
        text, is_complete = self._until("<|message|>")
        self._header += text
        return is_complete and self._enter(self._in_message)

    def _in_message(self) -> bool:
        text, is_closed = self._until("<|end|>")
        if recipient := re.search(r"to=(?:functions\.)?([\w.-]+)", self._header):
            self._block += text
            if is_closed or self._is_over:
                self._call(recipient[1])
        elif "analysis" in self._header:
            self._new.reasoning += self._thoughts.push(text)
        else:
            self._new.text += self._answer.push(text)
        if is_closed:
            self._header = self._block = ""
        return is_closed and self._enter(self._before_header)

    def _call(self, name: str) -> None:
        block = self._format.head.replace(NAME, name) + self._block
        self._new.tool_calls += (calls := parse_calls(block, self._format, self._tools).calls)
        self._new.text += self._answer.push("" if calls else self._block)
