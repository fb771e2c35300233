"""Reading the markup before and after a call's arguments, of which a model may leave out any."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from treadle.text.chat.tools.cursor import QUOTES, Cursor, Reading, odd_among
from treadle.text.chat.tools.formats import MISTRAL_ID, CallFormat
from treadle.text.chat.tools.patterns import NAME, PLACEHOLDERS, atoms_of, is_tag, pieces_of
from treadle.text.chat.tools.schemas import Tools

_LONGEST_NAME = 128  # of a tool whose call is found even with no markup before it
_BRACES = re.compile(rb"[}\s]*")


class Opening(NamedTuple):
    """What came before a call's arguments."""

    start: int
    name: str  # of a listed tool; "" if that is inside an envelope
    has_tag: bool
    is_whole: bool  # it has the format's first tag; in a format with none, it lacks nothing


class Closing(NamedTuple):
    """What came after a call's arguments."""

    has_any: bool
    has_tag: bool
    is_whole: bool  # it had all of the call's tail


class Markup:
    """Reads a format's markup at a cursor."""

    def __init__(self, cursor: Cursor, format: CallFormat, tools: Tools, ending: str = "") -> None:
        """`ending` is what the template writes after an answer, and so perhaps after calls."""
        self.cursor, self.format, self.tools = cursor, format, tools
        envelope = format.envelope
        head, self._tail = (
            (envelope.before, envelope.after) if envelope else (format.head, format.tail)
        )
        self._opening, self._head_size = atoms_of(format.opener + head), len(atoms_of(head))
        self.odd_tools = odd_among(tools)
        lead = (format.opener + head).partition(NAME)[0]
        self.opening_tags = [piece for piece in pieces_of(lead) if is_tag(piece)]
        self.head_tags = [piece for piece in pieces_of(format.opener + head) if is_tag(piece)]
        self.closing_tags = [p for p in pieces_of(self._tail + format.closer) if is_tag(p)]
        # What may come between an answer and a call.
        separators = pieces_of(format.separator or "") if tools else ()
        self.joints = [*filter(is_tag, pieces_of(ending)), *(p for p in separators if len(p) > 1)]
        # Whether a tag or a word comes before the name: in a first call, and in any later one.
        self.has_lead = any(len(atom) > 1 for atom in atoms_of(lead))
        self.has_head = any(len(atom) > 1 for atom in atoms_of(head.partition(NAME)[0]))
        # Where a call may begin, whatever it leaves out.
        self.tag_marks = [atom for atom in self._opening if is_tag(atom)]
        self.marks = [
            *(atom for atom in atoms_of(lead) if len(atom) > 1 or atom in "[{<"),
            *self.tag_marks,
            *(["{"] if envelope else []),
            *(name for name in tools if NAME in head and len(name) <= _LONGEST_NAME),
        ]

    def opening(self) -> Reading[Opening | None]:
        """Move to the arguments or the envelope, if a call of a listed tool begins here."""
        cursor, start = self.cursor, self.cursor.at
        name, found = "", list[bool]()
        for atom in self._opening:
            before = cursor.at
            if atom == NAME:
                if (written := (yield from cursor.name(self.odd_tools))) not in self.tools:
                    cursor.at = before
                elif (name := name or written) != written:
                    cursor.at = start
                    return None
                yield from cursor.match(MISTRAL_ID)
            elif atom in PLACEHOLDERS:
                if all(found[-1:]):
                    yield from cursor.identifier()
            else:
                yield from cursor.skip(*(QUOTES if atom in QUOTES else [atom]))
            found.append(cursor.at > before or atom in QUOTES)
        if not ((yield from cursor.peek_past_space()) == "{" if self.format.envelope else name):
            cursor.at = start
            return None
        tags = [was for atom, was in zip(self._opening, found, strict=True) if is_tag(atom)]
        return Opening(start, name, any(tags), tags[0] if tags else self.has_lead and all(found))

    def closing(self, name: str) -> Reading[Closing]:
        """Move past what ends a call of this tool, and past any separator."""
        cursor, format = self.cursor, self.format
        tail = pieces_of(self._tail.replace(NAME, name))
        pieces = [*tail, *pieces_of(format.closer)]
        if not format.pairs and "}" not in tail and (yield from cursor.peek_past_space()) == "}":
            yield from cursor.run(_BRACES)  # one too many
        found = []
        for piece in pieces:
            found.append((yield from cursor.passes(piece)))
        has_tag = any(was and is_tag(piece) for piece, was in zip(pieces, found, strict=True))
        separators = pieces_of(format.separator if format.separator is not None else ";,")
        for piece in separators:
            yield from cursor.passes(piece)
        has_tag |= yield from self.any_of(filter(is_tag, pieces))
        return Closing(any(found) or has_tag, has_tag, all(found[: len(tail)]))

    def any_of(self, pieces: Iterable[str]) -> Reading[bool]:
        """Move past a few of these, in any order and perhaps repeated."""
        start = self.cursor.at
        for piece in 3 * list(pieces):
            yield from self.cursor.passes(piece)
        return self.cursor.at > start

    def is_at_boundary(self) -> Reading[bool]:
        """Whether the reply ends here, or another call begins."""
        cursor, start = self.cursor, self.cursor.at
        yield from self.any_of(self.joints)
        if not (yield from cursor.peek_past_space()):
            cursor.at = start
            return True
        opening = yield from self.opening()
        if opening and not opening.has_tag and self.opening_tags and self.format.pairs:
            # Prose may begin with a tool's name too.
            is_call = (yield from cursor.match(self.format.pairs.head)) is not None
            opening = (
                opening if is_call or (yield from self.closing(opening.name)).has_any else None
            )
        cursor.at = start
        return opening is not None
