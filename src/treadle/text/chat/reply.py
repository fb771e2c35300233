"""The reasoning parser and tool call parser: a reply as reasoning, answer and calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.text.chat.reasoning import Reasoning, Tags
from treadle.text.chat.tools.cursor import Cursor, Marks, Reading, Span
from treadle.text.chat.tools.formats import HARMONY, HERMES, CallDelta, CallFormat, ToolCall
from treadle.text.chat.tools.markup import Markup, Opening
from treadle.text.chat.tools.parsing import CallParser
from treadle.text.chat.tools.patterns import atoms_of, before_placeholder, is_tag
from treadle.text.chat.tools.schemas import Tools
from treadle.text.chat.tools.tracking import CallTracker

_WORDLIKE = re.compile(rb"[\w-]")


@dataclass
class Reply:
    """All of a reply, or what is new in it."""

    reasoning: str = ""
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # The same calls as they are written. How they are cut up is no part of what the reply is.
    call_deltas: list[CallDelta] = field(default_factory=list, compare=False, repr=False)


class ReplyFormat(NamedTuple):
    """How a model spells its answers and its calls."""

    calls: CallFormat | None = HERMES  # None if that is not known
    prefixes: tuple[str, ...] = ()  # of which one comes before an answer
    ending: str = ""  # after one, up to the end of the turn
    own_tags: frozenset[str] = frozenset()  # of calls and reasoning, less those that frame turns

    def call_tracker(self, reasoning: Tags | None) -> CallTracker:
        """A tracker for the tags that only calls have, and no answer or reasoning."""
        if self.calls is None or self.calls is HARMONY:  # whose calls count as reasoning
            return CallTracker()
        markup = Markup(Cursor(), self.calls, {})
        shared = "\n".join([*self.prefixes, self.ending, *(reasoning or ())[:2]])
        openers, closers = (
            [tag for tag in map(before_placeholder, tags) if tag not in shared]
            for tags in (markup.head_tags, markup.closing_tags)
        )
        return CallTracker(tuple(openers), "".join(closers[-1:]))


class _Trimmer:
    """Collects text, and holds back space, which is dropped where it borders on a tag."""

    def __init__(self, is_after_tag: bool) -> None:
        self.is_after_tag, self.held = is_after_tag, list[str]()
        self._shown: list[str] = []

    def write(self, text: str) -> None:
        text = text.lstrip() if self.is_after_tag else text
        if shown := text.rstrip():
            self._shown += [*self.held, shown]
            self.is_after_tag, self.held = False, []
        self.held.append(text[len(shown) :])

    def take(self) -> str:
        text, self._shown = "".join(self._shown), []
        return text


def splitter_for(reasoning: Reasoning, format: ReplyFormat, tools: Tools) -> "Splitter":
    return (HarmonySplitter if format.calls is HARMONY else Splitter)(reasoning, format, tools)


class Splitter:
    """Splits a reply as it streams, in linear time, and the same way however it is cut up."""

    def __init__(self, reasoning: Reasoning, format: ReplyFormat, tools: Tools) -> None:
        self._reasoning, self._format, self._tools = reasoning, format, tools
        self._cursor = Cursor()
        self._markup = Markup(self._cursor, format.calls or HERMES, tools, format.ending)
        self._thoughts, self._answer = _Trimmer(True), _Trimmer(False)
        self._new, self._has_called = Reply(), False
        self._streaming: CallParser | None = None
        self._number = self._sent = 0  # of the call that streams, and of its parts
        # After a broken call, or between backticks, what looks like a call may only be quoted.
        self._is_after_broken = self._is_in_code = False
        self._lead_end = 0
        self._reading = self._reply()

    @property
    def markup(self) -> str:
        """Text with the special tokens that it has to be given. Others are no part of any text."""
        reasoning = self._reasoning
        tags = [each.opener + each.closer for each in (reasoning.tags, *reasoning.guesses)]
        calls = self._markup.format.markup if self._tools else ""
        return "\n".join([*tags, *self._format.prefixes, self._format.ending, calls])

    def resume(self, lead: str) -> None:
        """Begin with text that the prompt has. Of that, only an unfinished call is given back."""
        self._cursor.add(lead)
        self._lead_end, self._thoughts.is_after_tag = len(lead.encode()), not lead

    def push(self, text: str, is_last: bool = False, is_cut: bool = False) -> Reply:
        """What more text settles. `is_cut` says that a limit ended the reply, not the model."""
        self._cursor.add(text)
        self._cursor.is_over, self._cursor.is_cut = is_last, is_cut
        next(self._reading, None)
        self._send()
        new, self._new = self._new, Reply()
        new.reasoning, new.text = self._thoughts.take(), self._answer.take()
        if is_last and not self._has_called:
            new.text += "".join(self._answer.held)
        return new

    def _reply(self) -> Reading[None]:
        cursor, reasoning, tags = self._cursor, self._reasoning, self._reasoning.tags
        if reasoning.is_open:
            yield from self._in_reasoning(tags)
        elif tags.closer and not tags.opener:  # only the closer shows that there was any
            if (yield from cursor.scan(Marks.of(tags.closer))):
                self._thoughts.write(cursor.text(0))
            else:
                cursor.at = 0
        yield from self._any_reasoning([] if reasoning.phase == "answer" else reasoning.candidates)
        yield from self._in_answer()

    def _any_reasoning(self, candidates: list[Tags]) -> Reading[bool]:
        """Move past any blocks of reasoning and stray closers, as models repeat both."""
        cursor, start, closer = self._cursor, self._cursor.at, self._reasoning.tags.closer
        while True:
            for tags in candidates:
                if (yield from cursor.skip(tags.opener)):
                    self._thoughts.write("\n")
                    yield from self._in_reasoning(tags)
                    closer = tags.closer
                    break
            else:
                if not (closer and (yield from cursor.skip(closer))):
                    return cursor.at > start
                self._answer.is_after_tag = True

    def _in_reasoning(self, tags: Tags) -> Reading[None]:
        """Calls in it are drafts, unless they are its last ones and no answer follows it.

        So the text from such calls on is held back until that is known.
        """
        cursor, markup = self._cursor, self._markup
        if tags.label:
            yield from cursor.skip(tags.label)
        ends = [tags.closer, *filter(is_tag, self._format.prefixes)]
        marks = Marks.of(*ends, *(markup.tag_marks if self._tools else ()))
        span, has_calls = Span(cursor, self._thoughts.write, self._lead_end), False
        tried = 0  # how far broken calls have been read, which is not done twice
        while (yield from cursor.scan(marks, None if has_calls else span)):
            start = cursor.at
            if (yield from cursor.skip(*ends)):
                if has_calls and not (yield from cursor.peek_past_space()) and not cursor.is_cut:
                    cursor.end_at(start)
                    break
                span.flush(start)
                self._answer.is_after_tag = True
                return
            if start >= tried and (yield from self._skip_calls()):
                span.flush(start)
                has_calls = True
            else:  # a broken draft may have run over the closer
                tried, cursor.at = max(tried, cursor.at), start
                cursor.step()
        if has_calls and not cursor.is_cut:
            cursor.at = span.start
        else:
            span.flush()

    def _skip_calls(self) -> Reading[bool]:
        """Move past a run of calls; or, if there is none, as far as it took to see that."""
        cursor, end = self._cursor, None
        while (opening := (yield from self._markup.opening())) and (opening.has_tag or end):
            try:
                yield from CallParser(self._markup, opening).read()
            except ValueError:
                break
            end = cursor.at
        cursor.at = end or cursor.at
        return end is not None

    def _in_answer(self) -> Reading[None]:
        cursor, markup = self._cursor, self._markup
        if (yield from cursor.skip(*self._format.prefixes)):
            self._answer.is_after_tag = True
        firsts = [atoms_of(joint)[0] for joint in markup.joints]
        marks = Marks.of(*firsts, *(markup.marks if self._tools else ()))
        span, first = Span(cursor, self._say, self._lead_end), cursor.at
        if self._tools:
            yield from cursor.space()
            first = cursor.at
        while (yield from cursor.scan(marks, span)):
            start = cursor.at
            if (yield from self._at_mark(is_first=start == first)):
                span.drop()
            elif cursor.at == start:
                cursor.step()

    def _say(self, text: str) -> None:
        self._is_in_code ^= bool(text.count("`") % 2)
        self._answer.write(text)

    def _at_mark(self, is_first: bool) -> Reading[bool]:
        """Whether it has read markup or calls. What else it moves past is part of the answer."""
        cursor, markup, start = self._cursor, self._markup, self._cursor.at
        if _WORDLIKE.match(cursor.byte_before(start)) and (yield from cursor.peek()).isalnum():
            return False
        if has_joint := (yield from markup.any_of(markup.joints)):
            if not (yield from cursor.peek_past_space()):
                return True
            if self._format.prefixes and (yield from self._next_message()):
                return True
        if not self._tools or not (opening := (yield from markup.opening())):
            cursor.at = start
            return False
        is_lead = is_first and not has_joint and not markup.has_lead
        if not (yield from self._call(opening, is_first, is_lead)):
            return False
        while True:
            start = cursor.at
            if not (opening := (yield from markup.opening())):
                return True
            if not (yield from self._call(opening, is_first=True, is_expected=not markup.has_head)):
                self._say(cursor.text(max(start, self._lead_end)))
                return True

    def _next_message(self) -> Reading[bool]:
        """Move into a further answer or more reasoning, where each is a message of its own."""
        if (yield from self._cursor.skip(*self._format.prefixes)):
            return True
        if has_reasoned := (yield from self._any_reasoning(self._reasoning.candidates)):
            yield from self._cursor.skip(*self._format.prefixes)
        return has_reasoned

    def _call(self, opening: Opening, is_first: bool, is_expected: bool) -> Reading[bool]:
        """A call without its opener counts only if its place or its closer shows it to be one.

        `is_first` if no text is directly before it, and `is_expected` if it needs no opener there.
        """
        markup, parser = self._markup, CallParser(self._markup, opening)
        preceding = self._cursor.byte_before(opening.start)
        may_be_quoted = self._is_in_code or (self._is_after_broken and not opening.has_tag)
        if may_be_quoted and (preceding == b"`" or not opening.is_whole):
            return False
        is_marked = opening.is_whole or opening.has_tag or is_expected

        def read() -> Reading[ToolCall]:
            call = yield from parser.read()
            closing = parser.closing
            if not is_marked and not closing.has_tag:
                is_empty = not call.arguments and not closing.has_any
                has_shape = not (is_empty if markup.format.pairs else parser.lacks_arguments)
                is_in_place = is_first or not (markup.closing_tags or preceding == b" ")
                if not (has_shape and is_in_place and (yield from markup.is_at_boundary())):
                    raise ValueError("it may be part of the answer")
            return call

        start = self._cursor.at
        is_call = yield from self._emit(parser, read, is_streamed=is_marked)
        if not (is_call or parser.has_begun or markup.format.envelope):
            self._cursor.at = start  # a tool's name was only mentioned
        self._is_after_broken = not is_call and (self._is_after_broken or opening.has_tag)
        return is_call

    def _emit(
        self, parser: CallParser, read: Callable[[], Reading[ToolCall]], is_streamed: bool
    ) -> Reading[bool]:
        """Read a call into the reply, and say whether it was one."""
        self._streaming, self._sent = parser if is_streamed else None, 0
        try:
            call = yield from read()
        except ValueError:
            call = None
        self._streaming, rest = None, "".join(parser.parts[self._sent :])
        if call:
            self._new.tool_calls.append(call)
            self._new.call_deltas.append(CallDelta(self._number, call.name, rest + "}", "done"))
            self._has_called = True
        elif is_streamed and parser.has_begun:
            self._new.call_deltas.append(CallDelta(self._number, parser.name, rest, "broken"))
        else:
            return False
        self._number += 1
        return call is not None

    def _send(self) -> None:
        if (parser := self._streaming) and parser.has_begun:
            text, self._sent = "".join(parser.parts[self._sent :]), len(parser.parts)
            if text:
                self._new.call_deltas.append(CallDelta(self._number, parser.name, text))


class HarmonySplitter(Splitter):
    """The splitter for gpt-oss, whose messages each have a header that says whom they are for."""

    _STARTS, _END, _MESSAGE = ("<|channel|>", "<|start|>"), "<|end|>", "<|message|>"
    _RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
    _HEADER = re.compile(r"(\s|<\|\w+\|?>?|assistant|analysis|commentary|final|to=\S*|json)*")

    @property
    def markup(self) -> str:
        return "\n".join([*self._STARTS, self._END, HARMONY.markup])

    def _reply(self) -> Reading[None]:
        cursor, self._answer.is_after_tag = self._cursor, self._reasoning.phase != "answer"
        ends = Marks.of(*self._STARTS, self._END, "<|call|>", "<|return|>")
        while (yield from cursor.peek()):
            header = yield from self._header()
            recipient = self._RECIPIENT.search(header)
            is_thought = "analysis" in header and not recipient
            write = (self._thoughts if is_thought else self._answer).write
            span = Span(cursor, write, self._lead_end)
            if recipient and recipient[1] in self._tools:
                parser = CallParser(self._markup, Opening(cursor.at, recipient[1], True, True))
                if (yield from self._emit(parser, parser.read_arguments, is_streamed=True)):
                    span.drop()
            yield from cursor.scan(ends, span)
            yield from cursor.skip(self._END, "<|call|>", "<|return|>")

    def _header(self) -> Reading[str]:
        """Move to the text of a message. A constraint may have forced an answer with no header."""
        cursor, start = self._cursor, self._cursor.at
        if not (yield from cursor.skip(*self._STARTS, "to=")):
            return ""
        marks, part = Marks.of(self._MESSAGE, self._END, "{", *self._STARTS), start
        while (yield from cursor.scan(marks)):
            end = cursor.at
            if (yield from cursor.take(self._MESSAGE)):
                return cursor.text(start, end)
            is_header = self._match_header(cursor.text(part)) == cursor.text(part)
            if not (is_header and (yield from cursor.skip(*self._STARTS))):
                break
            part = end
        header = self._match_header(cursor.text(start))  # the model has left out the header's end
        cursor.at = start + len(header.encode())
        return header

    def _match_header(self, text: str) -> str:
        """As much of the start of a text as may be a header."""
        return match[0] if (match := self._HEADER.match(text)) else ""
