"""Parsing one tool call while it is being written."""

import json
from typing import Any

from treadle.text.chat.tools.cursor import QUOTES, Cursor, Reading, finished
from treadle.text.chat.tools.formats import Envelope, Pairs, ToolCall
from treadle.text.chat.tools.literals import Literals
from treadle.text.chat.tools.markup import Closing, Markup, Opening
from treadle.text.chat.tools.pairs import PairReader
from treadle.text.chat.tools.patterns import NAME
from treadle.text.chat.tools.schemas import properties_of, required_of


class CallParser:
    """Reads the rest of a call whose opening has been read, and writes its arguments as JSON.

    It reads a model's usual slips. If one leaves the arguments in doubt, it raises ValueError.
    """

    def __init__(self, markup: Markup, opening: Opening) -> None:
        self._markup, self._cursor, self._opening = markup, markup.cursor, opening
        self.name = opening.name
        self.parts: list[str] = []  # of the arguments, which lack their last brace until the end
        self.has_begun = False  # the tool is known, and so is the name of an argument
        self.lacks_arguments = False  # it has not even empty ones
        self.closing = Closing(False, False, False)
        self._has_slip = False  # one that may have cost an argument

    def read(self) -> Reading[ToolCall]:
        format = self._markup.format
        if format.envelope:
            yield from self._envelope(format.envelope)
            yield from self._close()
        elif format.pairs:
            yield from self._pairs(format.pairs)
        elif (yield from self._cursor.peek_past_space()) in ("{", *QUOTES):
            yield from self._arguments()
            yield from self._close()
        else:
            self._omit_arguments()
            yield from self._close()
            if not (self._opening.has_tag and self.closing.has_tag):
                raise ValueError("expected arguments")
        return self._call()

    def read_arguments(self) -> Reading[ToolCall]:
        """Read a JSON object with no markup after it."""
        yield from self._arguments()
        yield from self._cursor.skip("}")  # one too many
        yield from self._cursor.space()
        if (yield from self._cursor.peek()) not in ("", "<"):
            raise ValueError("the arguments may go on")
        return self._call()

    def _call(self) -> ToolCall:
        arguments = json.loads("".join(self.parts) + "}", object_pairs_hook=_unambiguous)
        if self._has_slip and not required_of(self._markup.tools[self.name]) <= arguments.keys():
            raise ValueError("the slip may have cost an argument")
        return ToolCall(self.name, arguments)

    def _begin(self) -> None:
        self.has_begun = bool(self.name)

    def _omit_arguments(self) -> None:
        self.parts.append("{")
        self._has_slip = self.lacks_arguments = True

    def _arguments(self) -> Reading[None]:
        cursor, schema = self._cursor, [self._markup.tools.get(self.name, {})]
        literals = Literals(cursor, self.parts.append)
        if (yield from cursor.peek_past_space()) in QUOTES:  # JSON within a string, as in the API
            inner = Cursor.over((yield from literals.text()).strip() or "{}")
            finished(Literals(inner, self.parts.append).members(schema))
            if finished(inner.peek()):
                raise ValueError("expected one object")
        elif (yield from cursor.skip("null")):
            self._omit_arguments()
        else:
            literals.on_value = self._begin
            yield from literals.members(schema)

    def _envelope(self, envelope: Envelope) -> Reading[None]:
        cursor, markup = self._cursor, self._markup
        yield from cursor.skip("{")
        while found := (yield from cursor.match(f"{NAME}:")):
            if found[NAME] in envelope.name_keys:
                name = yield from cursor.name(markup.odd_tools)
                if name not in markup.tools or self.name not in ("", name):
                    raise ValueError("not a call of a listed tool")
                self.name = name
            elif found[NAME] in envelope.argument_keys and not self.parts:
                yield from self._arguments()
            elif found[NAME] in envelope.other_keys - envelope.argument_keys:
                self._has_slip = True  # as a parameter of that name may have strayed here
                yield from Literals(cursor, len).value([])
            else:
                raise ValueError("an argument may be outside the arguments")
            yield from cursor.skip(",")
        is_closed = yield from cursor.skip("}")
        self._has_slip |= not is_closed
        if not self.name or not (self.parts or is_closed):
            raise ValueError("expected a name and arguments")
        if not self.parts:
            self._omit_arguments()
        elif not is_closed:  # the missing brace may be that of the arguments
            unlisted = self._call().arguments.keys() - properties_of(markup.tools[self.name])
            if unlisted & (envelope.other_keys - envelope.argument_keys):
                raise ValueError("the arguments may have swallowed a key of the call")

    def _pairs(self, pairs: Pairs) -> Reading[None]:
        reader = PairReader(self._markup, pairs, self.name, self.parts.append)
        yield from reader.read(self._begin)
        yield from self._close()
        if not self.closing.is_whole and (yield from reader.is_before_expected_pair()):
            raise ValueError("the arguments go on after a stray closer")
        self._has_slip |= reader.has_slip or not self.closing.has_any
        if not self.closing.has_any:  # so more pairs may have been meant to follow
            is_complete = reader.is_closed if reader.names else self._opening.has_tag
            is_boundary = yield from self._markup.is_at_boundary()
            if not is_complete or not is_boundary or (yield from self._cursor.is_at_cut()):
                raise ValueError("the call is left open")

    def _close(self) -> Reading[None]:
        """Without a closing tag, what follows must not look like more of the arguments."""
        cursor = self._cursor
        self.closing = yield from self._markup.closing(self.name)
        if not self.closing.has_tag and not (yield from self._markup.is_at_boundary()):
            following = yield from cursor.peek_past_space()
            is_apart = (yield from cursor.peek()).isspace()
            if following in "\"',:)]}" or not (
                is_apart or following.isupper() or following in "<["
            ):
                raise ValueError("the arguments may go on")


def _unambiguous(members: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(members)
    if len(merged) < len(members) and any(merged[key] != value for key, value in members):
        raise ValueError("a key has two values")
    return merged
