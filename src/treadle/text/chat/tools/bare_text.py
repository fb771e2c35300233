"""Reading a string argument that has neither quotes nor escapes."""

from typing import TYPE_CHECKING

from treadle.text.chat.tools.cursor import Marks, Reading, Span, Write
from treadle.text.chat.tools.patterns import MINIMAX_TOKEN, NAME, atoms_of

if TYPE_CHECKING:
    from treadle.text.chat.tools.pairs import PairReader, Sequel


class BareText:
    """Finds where a string without quotes ends, though it may hold tags or lack its tail.

    A tail ends it only if more markup follows. So does the head of a parameter that the call still
    lacks, or the end of the call, as the model has then left out the tail. Where the text could be
    read in two ways, it raises ValueError rather than guess.
    """

    def __init__(self, reader: "PairReader", name: str) -> None:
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
