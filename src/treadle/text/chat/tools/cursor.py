"""Reading text from left to right while it is still being written.

A reading is a generator that yields whenever it needs more text. It decides nothing before the
text settles it, so its result is the same however the text is cut up. Text that does not fit
raises ValueError.
"""

import re
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from treadle.text.chat.tools.patterns import NAME, PLACEHOLDERS, atoms_of

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

QUOTES = ('"', "'")
_SPACE = re.compile(rb"\s*")
_NAME = re.compile(rb"[\w.$@/\x80-\xff-]*")
_ID = re.compile(rb"[\w.:-]*")
_CHARACTER = re.compile(rb".[\x80-\xbf]*", re.DOTALL)


class Marks:
    """Strings to stop at."""

    def __init__(self, marks: frozenset[str]) -> None:
        encoded = [mark.encode(errors="replace") for mark in marks if mark]
        self.whole = re.compile(b"|".join(map(re.escape, encoded)) or b"(?!)")
        self.beginnings = {mark[:size] for mark in encoded for size in range(1, len(mark))}
        self.longest = max(map(len, self.beginnings), default=0)

    @staticmethod
    def of(*marks: str) -> "Marks":
        return _cached_marks(frozenset(marks))


_cached_marks = lru_cache(maxsize=128)(Marks)


class Cursor:
    """A place in a growing text. To look ahead, note `at`, read on, and set it back."""

    def __init__(self) -> None:
        self._text = bytearray()  # which, unlike a string, grows without being copied
        self.at = 0
        self.is_over = False  # no more will come
        self.is_cut = False  # and the model had not finished

    @classmethod
    def over(cls, text: str) -> "Cursor":
        """At the start of a complete text."""
        cursor = cls()
        cursor.add(text)
        cursor.is_over = True
        return cursor

    def add(self, text: str) -> None:
        self._text += text.encode(errors="replace")

    def end_at(self, place: int) -> None:
        """Drop the rest of a complete text."""
        del self._text[place:]

    def text(self, start: int, end: int | None = None) -> str:
        """From one place to another, or to this one."""
        return self._text[start : self.at if end is None else end].decode()

    def byte_before(self, place: int) -> bytes:
        return bytes(self._text[max(0, place - 1) : place])

    def step(self) -> None:
        """Past one character."""
        if match := _CHARACTER.match(self._text, self.at):
            self.at = match.end()

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while not (match := _CHARACTER.match(self._text, self.at)) and not self.is_over:
            yield
        return match[0].decode() if match else ""

    def peek_past_space(self) -> Reading[str]:
        start = self.at
        yield from self.space()
        character = yield from self.peek()
        self.at = start
        return character

    def is_at_cut(self) -> Reading[bool]:
        """Whether the text ends here only because it was cut off."""
        return not (yield from self.peek_past_space()) and self.is_cut

    def ahead(self, size: int) -> Reading[str]:
        """The next few bytes as text, without moving."""
        while len(self._text) < self.at + size and not self.is_over:
            yield
        return self._text[self.at : self.at + size].decode(errors="ignore")

    def run(self, characters: re.Pattern[bytes]) -> Reading[str]:
        """Take as many as there are of a class of characters, whose pattern ends in a star."""
        start = self.at
        while True:
            if match := characters.match(self._text, self.at):
                self.at = match.end()
            if self.at < len(self._text) or self.is_over:
                return self.text(start)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def take(self, literal: str) -> Reading[bool]:
        """Move past exactly this, if it is next."""
        wanted = literal.encode(errors="replace")
        while (found := self._text[self.at : self.at + len(wanted)]) != wanted:
            if self.is_over or not wanted.startswith(found):
                return False
            yield
        self.at += len(wanted)
        return True

    def skip(self, *literals: str) -> Reading[bool]:
        """Move past any whitespace and the first of these that is next, if one is."""
        if not literals:
            return False
        start = self.at
        yield from self.space()
        for literal in literals:
            if (yield from self.take(literal)):
                return True
        self.at = start
        return False

    def name(self, odd_names: Sequence[str] = ()) -> Reading[str]:
        """A name, quoted or not. Where one with a space or a colon ends, only a list can tell."""
        is_quoted = yield from self.skip(*QUOTES)
        yield from self.space()
        start = self.at
        if self.byte_before(start) == b"<" and (yield from self.peek()) == "/":
            return ""  # a closing tag, in a format whose tags are names
        for odd in odd_names:
            if (yield from self.take(odd)):
                break
        yield from self.run(_NAME)
        name = self.text(start)
        if is_quoted:
            yield from self.skip(*QUOTES)
        return name

    def identifier(self) -> Reading[str]:
        yield from self.space()
        return (yield from self.run(_ID))

    def match(self, pattern: str, odd_names: Sequence[str] = ()) -> Reading[dict[str, str] | None]:
        """Move past a pattern, however it is spaced and quoted, and give its placeholders' text."""
        start, found = self.at, {}
        for atom in atoms_of(pattern):
            if atom in QUOTES:
                yield from self.skip(*QUOTES)
                continue
            if atom in PLACEHOLDERS:
                found[atom] = yield from self.name(odd_names) if atom == NAME else self.identifier()
            if not (found[atom] if atom in found else (yield from self.skip(atom))):
                self.at = start
                return None
        return found

    def passes(self, pattern: str) -> Reading[bool]:
        """Whether it moved past a pattern."""
        start = self.at
        yield from self.match(pattern)
        return self.at > start

    def scan(self, marks: Marks, passed: "Span | None" = None) -> Reading[bool]:
        """Move to the next mark, or to the end if there is none, and flush `passed` on the way."""
        while True:
            match = marks.whole.search(self._text, self.at)
            end = match.start() if match else len(self._text)
            self.at = end if self.is_over else self._undecided(marks, end)
            if passed:
                passed.flush()
            if self.is_over or (match and self.at == end):
                return bool(match)
            yield

    def _undecided(self, marks: Marks, end: int) -> int:
        """The first place before `end` at which a mark may yet turn out to begin, or else `end`."""
        first = max(self.at, len(self._text) - marks.longest)
        tail = bytes(self._text[first:])
        places = range(first, end)
        return next((at for at in places if tail[at - first :] in marks.beginnings), end)


class Span:
    """The text behind a cursor that has yet to be written somewhere."""

    def __init__(self, cursor: Cursor, write: Write, earliest: int = 0) -> None:
        """Text before the `earliest` place is never written."""
        self._cursor, self._write, self._earliest = cursor, write, earliest
        self.start = cursor.at

    def flush(self, end: int | None = None) -> None:
        end = self._cursor.at if end is None else end
        if end > (start := max(self.start, self._earliest)):
            self._write(self._cursor.text(start, end))
        self.start = max(self.start, end)

    def drop(self) -> None:
        self.start = self._cursor.at


def odd_among(names: Iterable[str]) -> list[str]:
    """The names that `Cursor.name` has to be told of, longest first."""
    odd = (name for name in names if not _NAME.fullmatch(name.encode(errors="replace")))
    return sorted(odd, key=len, reverse=True)


def finished(reading: Reading[T]) -> T:
    """The result of reading a complete text."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("the text is not complete")
