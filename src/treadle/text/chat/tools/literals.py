"""Reading values in JSON, in Python or in Gemma's notation, and writing them as JSON meanwhile."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from treadle.text.chat.tools.cursor import QUOTES, Cursor, Marks, Reading, Span, Write, finished
from treadle.text.chat.tools.formats import to_json
from treadle.text.chat.tools.schemas import (
    JSON_TYPES,
    Schema,
    branches_within,
    is_text,
    properties_of,
    values_of,
)

MAX_DEPTH = 64
WORD = re.compile(rb"[\w.+-]*")
_BARE = re.compile(rb"""[^][(){}<",\n]*""")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}


class Literals:
    """Reads values at a cursor. Each is given the branches of its schema, for bare strings."""

    def __init__(
        self, cursor: Cursor, write: Write, quote: str | None = None, is_json: bool = True
    ) -> None:
        """`quote` is around strings that have no escapes, in a notation with such."""
        self._cursor, self._write, self._quote, self._is_json = cursor, write, quote, is_json
        self.on_value: Callable[[], None] = lambda: None  # called as each member's value begins
        self.was_bare = False  # the last value, a string without quotes
        self._depth = 0

    def value(
        self, branches: list[Schema], is_end: Callable[[], Reading[bool]] | None = None
    ) -> Reading[None]:
        """`is_end` says whether a quote ends the string, where quotes may be left unescaped."""
        cursor, self.was_bare = self._cursor, False
        yield from cursor.space()
        if self._quote and (yield from cursor.take(self._quote)):
            yield from self._verbatim(self._quote)
        elif (first := (yield from cursor.peek())) in QUOTES:
            yield from self._string(first, is_end)
        elif first in ("[", "{"):
            self._depth += 1
            if self._depth > MAX_DEPTH:
                raise ValueError("nested too deeply")
            yield from self._items(branches) if first == "[" else self.members(branches)
            self._write("]" if first == "[" else "}")
            self._depth, self.was_bare = self._depth - 1, False
        else:
            yield from self._bare(branches)

    def members(self, branches: list[Schema]) -> Reading[None]:
        """An object, of which it writes all but the last brace."""
        cursor, comma = self._cursor, ""
        if not (yield from cursor.skip("{")):
            raise ValueError("expected an object")
        self._write("{")
        while not (yield from cursor.skip("}")):
            name = yield from self._key()
            if comma and self.was_bare and not any(name in properties_of(b) for b in branches):
                raise ValueError("the comma may be part of the bare string before it")
            self._write(f"{comma}{to_json(name)}: ")
            self.on_value()
            yield from self.value(branches_within(branches, name))
            comma = ", "
            if not (yield from cursor.skip(",")):
                gap = yield from cursor.space()
                if (yield from cursor.peek()) not in ("}", *(QUOTES if gap else ())):
                    raise ValueError("expected a comma")

    def text(self) -> Reading[str]:
        """A quoted string, which is not written."""
        parts: list[str] = []
        yield from Literals(self._cursor, parts.append, self._quote).value([])
        if not isinstance(text := json.loads("".join(parts)), str):
            raise ValueError("expected a string")
        return text

    def _key(self) -> Reading[str]:
        cursor, start = self._cursor, self._cursor.at
        is_quoted = yield from cursor.skip(*QUOTES, self._quote or '"')
        cursor.at = start
        name = yield from self.text() if is_quoted else cursor.name()
        if not (name or is_quoted) or not (yield from cursor.skip(":")):
            raise ValueError("expected a key")
        return name

    def _items(self, branches: list[Schema]) -> Reading[None]:
        cursor, comma, items = self._cursor, "", branches_within(branches, None)
        cursor.step()
        self._write("[")
        while not (yield from cursor.skip("]")):
            self._write(comma)
            yield from self.value(items)
            comma = ", "
            if not (yield from cursor.skip(",")) and (yield from cursor.peek_past_space()) != "]":
                raise ValueError("expected a comma")

    def _bare(self, branches: list[Schema]) -> Reading[None]:
        """A number or the like; or a string that lacks its quotes, if the schema wants one."""
        cursor, start = self._cursor, self._cursor.at
        word = yield from cursor.run(WORD)
        scalar = as_scalar(word)
        if any(map(is_text, branches)):
            is_more = bool((yield from cursor.run(_BARE)).strip())
            is_number = word[-1:].isdigit() and all(map(is_text, branches)) and not self._is_json
            if is_more or is_number or (word and not scalar):
                text = cursor.text(start).strip()
                if (yield from cursor.peek()) not in tuple(",)]}\n") or text.endswith("'"):
                    raise ValueError("a bare string has no clear end")
                self.was_bare, scalar = True, to_json(text)
        if not scalar:
            raise ValueError("expected a value")
        self._write(scalar)

    def _verbatim(self, quote: str) -> Reading[None]:
        self._write('"')
        if not (yield from self._cursor.scan(Marks.of(quote), Span(self._cursor, self.escaped))):
            raise ValueError("a string is left open")
        yield from self._cursor.take(quote)
        self._write('"')

    def _string(self, quote: str, is_end: Callable[[], Reading[bool]] | None) -> Reading[None]:
        cursor, marks = self._cursor, Marks.of(quote, "\\")
        cursor.step()
        self._write('"')
        span, has_control, has_stray = Span(cursor, self.escaped), False, False
        while (yield from cursor.scan(marks, span)):
            if (yield from cursor.take(quote)):
                if is_end is None or (yield from is_end()):
                    if has_control and has_stray:  # such as C:\dir\new
                        raise ValueError("backslashes are escaped in part")
                    self._write('"')
                    return
            else:
                cursor.step()
                if character := (yield from self._escape(quote == "'" or not self._is_json)):
                    self.escaped(character)
                    span.drop()
                has_stray |= not character  # it stands for itself, as in a regular expression
                has_control |= character in _CONTROLS.values()
        raise ValueError("a string is left open")

    def _escape(self, is_python: bool) -> Reading[str]:
        """What follows a backslash stands for, or "" if that is no escape."""
        cursor = self._cursor
        letter = yield from cursor.peek()
        if letter in _CONTROLS or letter in (*QUOTES, "\\", "/"):
            cursor.step()
            return _CONTROLS.get(letter, letter)
        if letter != "u" and not (is_python and letter in _HEX_DIGITS):
            return ""
        cursor.step()
        code = yield from self._hex(_HEX_DIGITS[letter])
        if code in range(0xD800, 0xDC00) and (yield from cursor.take("\\u")):
            pair = chr(code) + chr((yield from self._hex(4)))
            return pair.encode("utf-16", "surrogatepass").decode("utf-16")
        return chr(min(code, 0x110000)).encode().decode()  # refuses half of a surrogate pair

    def _hex(self, digits: int) -> Reading[int]:
        code = 0
        for _ in range(digits):
            code = 16 * code + int((yield from self._cursor.peek()), 16)
            self._cursor.step()
        return code

    def escaped(self, text: str) -> None:
        """Write a part of a string."""
        self._write(to_json(text)[1:-1])


def as_scalar(word: str) -> str:
    """The JSON of a number, a boolean or null; or "" if the word is none that clients can parse."""
    word = _PYTHON_WORDS.get(word, word)
    with suppress(ValueError):
        return json.dumps(json.loads(word), allow_nan=False) if _SCALAR.fullmatch(word) else ""
    return ""


def typed(text: str, branches: list[Schema]) -> Any:
    """The value of a bare text. With no quotes, only the schema tells the string 5 from 5."""
    cursor, parts = Cursor.over(text), list[str]()
    with suppress(ValueError):
        finished(Literals(cursor, parts.append).value([]))
        value = json.loads("".join(parts))
        if not finished(cursor.peek_past_space()) and not isinstance(value, str):
            kinds = JSON_TYPES[type(value)]
            fits = any(each.get("type") in kinds or value in values_of(each) for each in branches)
            if fits or not any(map(is_text, branches)):
                return value
    return text
