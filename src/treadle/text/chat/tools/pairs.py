"""Reading arguments that are spelled one by one, and writing them as JSON meanwhile."""

import re
from collections.abc import Callable
from typing import Literal

from treadle.text.chat.tools.cursor import Marks, Reading, Span, Write, odd_among
from treadle.text.chat.tools.formats import CDATA, Pairs, to_json
from treadle.text.chat.tools.literals import MAX_DEPTH, WORD, Literals, as_scalar, typed
from treadle.text.chat.tools.markup import Markup
from treadle.text.chat.tools.patterns import KIND, MINIMAX_TOKEN, NAME, atoms_of, tags_in
from treadle.text.chat.tools.schemas import (
    Schema,
    allows_text,
    branches_of,
    branches_within,
    is_text,
    properties_of,
)

# What follows a place where a value might end: the head of a parameter that the call still lacks,
# that of another, the end of the call, the same with prose after it, or none of these.
Sequel = Literal["expected pair", "pair", "end", "end and prose", "part of an end", "text"]


class PairReader:
    """Reads the pairs of one call."""

    def __init__(self, markup: Markup, pairs: Pairs, name: str, write: Write) -> None:
        self.markup, self.pairs, self.cursor, self._write = markup, pairs, markup.cursor, write
        self._name, self._parameters = name, markup.tools[name]
        self._listed = properties_of(self._parameters)
        self._odd_names = odd_among(self._listed)
        self._literals = Literals(self.cursor, write, pairs.quote, is_json=False)
        self.names: set[str] = set()  # those read so far
        self.is_closed = True  # the last pair had its tail
        self.has_left_open = False  # a bare value had none
        self.has_slip = False  # one that may have cost an argument
        self.is_padded = pairs.head.endswith("\n")  # bare values are on lines of their own

    def read(self, on_value: Callable[[], None]) -> Reading[None]:
        """Write all of the object but its last brace. `on_value` is called as each value begins."""
        cursor, pairs = self.cursor, self.pairs
        self._write("{")
        # A model that breaks lines where its template does not also breaks them around values.
        if "\n" in (yield from cursor.space()):
            self.is_padded |= not self.markup.format.head.endswith("\n")
        while head := (yield from self.head()):
            name = head[NAME]
            if self._literals.was_bare and name not in self._listed:
                raise ValueError("the separator may be part of the bare string before it")
            self._write(f"{', ' * bool(self.names)}{to_json(name)}: ")
            self.names.add(name)
            on_value()
            branches = branches_of(self._parameters, name)
            if pairs.quote == "":
                yield from self._bare(name, self._narrowed(branches, head.get(KIND)))
            else:
                yield from self._literals.value(
                    branches, None if pairs.tail else self._is_last_quote
                )
                self.is_closed = yield from cursor.passes(pairs.tail.replace(NAME, name))
            yield from cursor.match(pairs.separator)

    def head(self) -> Reading[dict[str, str] | None]:
        return self.cursor.match(self.pairs.head, self._odd_names)

    def is_expected(self, name: str) -> bool:
        return name not in self.names and (name in self._listed or not self._listed)

    def sequel(self) -> Reading[Sequel]:
        """What follows a value. It moves past any markup that would end the call."""
        cursor, start = self.cursor, self.cursor.at
        yield from cursor.match(self.pairs.separator)
        head = yield from self.head()
        cursor.at = start
        if head:
            return "expected pair" if self.is_expected(head[NAME]) else "pair"
        closing = yield from self.markup.closing(self._name)
        if (yield from self.markup.is_at_boundary()):
            return "end"
        if closing.has_tag:
            return "end and prose" if closing.is_whole else "part of an end"
        cursor.at = start
        return "text"

    def is_before_expected_pair(self) -> Reading[bool]:
        return (yield from self._peek_sequel()) == "expected pair"

    def is_before_misspelt_head(self) -> Reading[bool]:
        """Whether the next line or so names a parameter that the call lacks, as a head would."""
        start, _, end = self.pairs.head.partition(NAME)
        lead, following = atoms_of(start or " ")[:1], re.escape("".join(atoms_of(end)[:1]))
        line = (yield from self.cursor.ahead(len(start) + 64)).lstrip().partition("\n")[0]
        names = re.findall(rf"([\w-]+)\s*{following}", line)
        is_named = any(name in self._listed and name not in self.names for name in names)
        return is_named or any(len(atom) > 1 and line.startswith(atom[:4]) for atom in lead)

    def _peek_sequel(self) -> Reading[Sequel]:
        start = self.cursor.at
        sequel = yield from self.sequel()
        self.cursor.at = start
        return sequel

    def _is_before_markup(self) -> Reading[bool]:
        return (yield from self._peek_sequel()) != "text"

    def _is_last_quote(self) -> Reading[bool]:
        """Templates that write calls as Python's do not escape the quotes in a string."""
        cursor, start = self.cursor, self.cursor.at
        is_last = yield from self._is_before_markup()
        if not is_last and cursor.byte_before(start - 1) == self.pairs.head[-1:].encode():
            raise ValueError("this quote may begin the next value")
        self.has_slip |= not is_last
        return is_last

    def _narrowed(self, branches: list[Schema], kind: str | None) -> list[Schema]:
        """The branches that agree with the type which the head names, if any do."""
        if kind is None:
            return branches
        if kind != self.pairs.kinds["string"]:
            return [each for each in branches if not is_text(each)] or branches
        return [{"type": "string"}] if any(map(allows_text, branches)) else branches

    def _bare(self, name: str, branches: list[Schema]) -> Reading[None]:
        """A value without quotes. It is held back only while its type is in doubt."""
        cursor, start = self.cursor, self.cursor.at
        tail = self.pairs.tail.replace(NAME, name)
        if self.pairs.has_cdata and (yield from cursor.skip(CDATA[0])):
            return (yield from self._cdata(tail))
        if self.pairs.is_nested and not all(map(is_text, branches)):
            return (yield from self._nested(name, branches, 0))
        first = yield from cursor.peek_past_space()
        is_structure = first in ("[", "{")
        if is_structure and all(
            each.get("type") in ("array", "object", "null") for each in branches
        ):
            yield from self._literals.value(branches)
            self.is_closed = yield from cursor.passes(tail)
            return None
        yield from cursor.space()
        is_scalar = bool(as_scalar((yield from cursor.run(WORD))))
        cursor.at = start
        text = BareText(self, name)
        may_be_text = any(map(allows_text, branches))
        if all(map(is_text, branches)) or (may_be_text and not (is_structure or is_scalar)):
            return (yield from self._text(text))
        parts: list[str] = []
        yield from text.read(parts.append)
        value = typed("".join(parts), branches)
        if isinstance(value, str) and not may_be_text and tags_in(value) & self.markup.format.tags:
            raise ValueError("a value that cannot be a string has stray markup")
        self._write(to_json(value))
        return None

    def _text(self, text: "BareText") -> Reading[None]:
        self._write('"')
        yield from text.read(self._literals.escaped)
        self._write('"')

    def _cdata(self, tail: str) -> Reading[None]:
        cursor = self.cursor
        span = Span(cursor, self._literals.escaped)
        self._write('"')
        while (yield from cursor.scan(Marks.of(CDATA[1]), span)):
            yield from cursor.take(CDATA[1])
            self.is_closed = yield from cursor.passes(tail)
            if self.is_closed or (yield from self._is_before_markup()):
                self._write('"')
                return
        raise ValueError("a value is left open")

    def _nested(self, name: str, branches: list[Schema], depth: int) -> Reading[None]:
        """A value whose members or items are pairs themselves, with its tail."""
        cursor, start, tail = self.cursor, self.cursor.at, self.pairs.tail.replace(NAME, name)
        types = [each.get("type") for each in branches]
        if not all(map(is_text, branches)) and (head := (yield from self.head())):
            if depth > MAX_DEPTH:
                raise ValueError("nested too deeply")
            is_array, comma = head[NAME] == "item" and "object" not in types, ""
            self._write("[" if is_array else "{")
            while head:
                inner = head[NAME]
                self._write(comma if is_array else f"{comma}{to_json(inner)}: ")
                within = branches_within(branches, None if is_array else inner)
                yield from self._nested(inner, within, depth + 1)
                head, comma = (yield from self.head()), ", "
            self._write("]" if is_array else "}")
        else:
            yield from cursor.scan(Marks.of(tail.strip()))
            empty = "[]" * ("array" in types) or "{}" * ("object" in types)
            if atoms_of(self.pairs.head)[0] in (text := cursor.text(start)):
                raise ValueError("a pair is left open")
            self._write(to_json(typed(text or empty, branches)))
        if not (yield from cursor.passes(tail)):
            raise ValueError("a pair is left open")


class BareText:
    """Finds where a string without quotes ends, though it may hold tags or lack its tail.

    A tail ends it only if more markup follows. So does the head of a parameter that the call still
    lacks, or the end of the call, as the model has then left out the tail. Where the text could be
    read in two ways, it raises ValueError rather than guess.
    """

    def __init__(self, reader: PairReader, name: str) -> None:
        self._reader, self._cursor, self._name = reader, reader.cursor, name
        self._tail, self._is_padded = reader.pairs.tail.replace(NAME, name), False
        self._head = atoms_of(reader.pairs.head)[0]
        # For each pair that the text itself opens: whether a real one could begin there.
        self._opened: list[bool] = []
        self._has_pair_tags = self._quotes_call = False
        # An end with prose after it. That is the real one unless another follows.
        self._doubt: tuple[int, int, Sequel] | None = None
        self._write: Write = len
        self._last = ""  # the end of what has been read
        self._breaks, self._has_lines = "", False  # held back, as the last ones may be padding

    def read(self, write: Write) -> Reading[None]:
        cursor, markup, self._write = self._cursor, self._reader.markup, write
        self._is_padded = self._reader.is_padded and (yield from cursor.take("\n"))
        pieces = [self._tail, self._head, *markup.opening_tags, *markup.closing_tags]
        marks = Marks.of(*(atoms_of(piece)[0] for piece in pieces))
        span, end = Span(cursor, self._hold_breaks), None
        while not end and (yield from cursor.scan(marks, None if self._doubt else span)):
            end = yield from self._at_mark()
        if not end:
            if not self._doubt or (cursor.is_cut and self._doubt[2] == "part of an end"):
                raise ValueError("a value is left open")
            end = self._doubt[:2]
        span.flush(end[0])
        cursor.at = end[1]
        reader, is_closed = self._reader, end[1] > end[0]
        if self._has_pair_tags and reader.has_left_open:
            raise ValueError("the value that seemed left open may have quoted this one")
        if not is_closed and self._ends_in_misspelt_tail():
            raise ValueError("the end of the value may be markup")
        reader.is_closed = is_closed
        reader.has_left_open |= not is_closed
        reader.has_slip |= self._has_pair_tags or not is_closed
        write(self._without_padding(is_closed))

    def _at_mark(self) -> Reading[tuple[int, int] | None]:
        """Where the text and its tail end, if that is now known. Else it moves past the mark."""
        cursor, reader, start = self._cursor, self._reader, self._cursor.at
        is_placed = not self._is_padded or cursor.byte_before(start) == b"\n"
        if (yield from cursor.passes(self._tail)):
            return (yield from self._at_tail(start, is_placed))
        if head := (yield from reader.head()):
            is_placed |= (yield from cursor.peek()) == "\n"
            return self._at_head(start, head[NAME], is_placed)
        if not self._has_pair_tags and not self._quotes_call:
            sequel = yield from reader.sequel()
            if cursor.at > start and sequel == "end" and not (yield from cursor.is_at_cut()):
                return start, start
            if sequel == "end and prose":
                self._doubt = start, start, "part of an end"
            if cursor.at > start:
                return None
        if (yield from reader.markup.any_of(reader.markup.opening_tags)):
            if self._doubt and not self._quotes_call:
                return self._doubt[:2]
            self._quotes_call = True
        else:
            cursor.step()
        return None

    def _at_tail(self, start: int, is_placed: bool) -> Reading[tuple[int, int] | None]:
        end = self._cursor.at
        sequel = yield from self._reader.sequel()
        self._doubt = None
        if self._opened and (self._quotes_call or sequel not in ("expected pair", "end")):
            self._opened.pop()
        elif any(self._opened):
            raise ValueError("the text may have swallowed a parameter")
        elif sequel in ("expected pair", "pair", "end"):
            return start, end
        elif sequel != "text":
            self._doubt = start, end, sequel
        elif is_placed and (yield from self._reader.is_before_misspelt_head()):
            raise ValueError("the next parameter may be misspelt")
        self._has_pair_tags = True
        return None

    def _at_head(self, start: int, name: str, is_placed: bool) -> tuple[int, int] | None:
        is_expected = self._reader.is_expected(name)
        if self._head == "<":  # any element of HTML looks like a head
            if not is_expected and name != self._name:
                return None
        elif is_expected and is_placed and not self._quotes_call:
            if self._has_pair_tags:
                raise ValueError("the text may have swallowed a tail")
            return start, start
        if NAME not in self._reader.pairs.tail or name == self._name:  # else it has its own tail
            self._opened.append(is_placed)
        self._has_pair_tags = True
        return None

    def _ends_in_misspelt_tail(self) -> bool:
        atoms = [atom for atom in atoms_of(self._tail) if len(atom) > 1]
        last, closing = self._last.rstrip(), "".join(self._last.rstrip().rpartition("</")[1:])
        is_alike = closing.startswith((self._tail.strip()[:4], f"</{self._name}>"))
        return (is_alike and "\n" not in closing) or last.endswith((*atoms, MINIMAX_TOKEN))

    def _hold_breaks(self, text: str) -> None:
        self._last = (self._last + text)[-80:]
        text = self._breaks + text
        cut = max(len(text.rstrip("\n")), len(text) - 3)
        self._has_lines |= "\n" in text[:cut]
        self._write(text[:cut])
        self._breaks = text[cut:]

    def _without_padding(self, is_closed: bool) -> str:
        """The last line breaks, less those that belong to the markup."""
        pairs = self._reader.pairs
        is_padded = self._is_padded or pairs.tail.startswith("\n")
        if is_closed:
            return self._breaks[is_padded:]
        is_in_lines = is_padded or "\n" in pairs.tail + pairs.separator
        if not self._has_lines:
            return ""
        return self._breaks[1:2] if is_in_lines else self._breaks  # a file ends in one at most
