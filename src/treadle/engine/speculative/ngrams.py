"""N-gram drafting (prompt lookup): what followed the last few tokens before may come again."""

import sys
from bisect import bisect_right
from collections.abc import Sequence

from treadle.engine.generation import Generation
from treadle.engine.speculative.drafter import Drafter, Drafts

_REACH = 32_768  # tokens that are searched, so that a step's cost has a bound
# A draft is graded by how many tokens have matched. The odds to start from are those of prose.
_MATCHES = (2, 3, 4, 6, 10, 16)
_ODDS = (0.3, 0.4, 0.5, 0.65, 0.8, 0.9)
_HOPELESS = 0.1


class _Lookup(Drafts):
    """One reply's drafts. Tokens are kept as characters, which `rfind` searches quickly."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation, _ODDS)
        self._text, self._length = "", 0  # the last tokens, and how many there were in all
        self._distance = self._matched = 0  # back to the match, and its length

    def renew(self, most: int) -> None:
        self.clear()
        self._follow(tokens := self.generation.tokens)
        while self._matched and self.has_room(most) and self.chance > _HOPELESS:
            place = len(self.tokens) - self._distance  # a match may run on into its own drafts
            grade = bisect_right(_MATCHES, self._matched + len(self.tokens)) - 1
            self.add(tokens[place] if place < 0 else self.tokens[place], grade)

    def _follow(self, tokens: list[int]) -> None:
        if len(tokens) <= self._length:  # some were taken back
            self._text, self._length, self._matched = "", 0, 0
        new = tokens[max(self._length, len(tokens) - _REACH) :]
        self._text = (self._text + "".join(chr(n % sys.maxunicode) for n in new))[-_REACH:]
        self._length, text = len(tokens), self._text
        if self._matched and text[: -self._distance].endswith(text[-len(new) :]):
            self._matched += len(new)
            return
        self._matched, end = 0, len(text) - 1
        for size in _MATCHES:
            if (start := text.rfind(text[-size:], 0, end)) < 0:
                break
            end = start + size
            self._matched, self._distance = size, len(text) - end


class NgramDrafter(Drafter):
    """Drafts from earlier places in each reply's own tokens."""

    def __init__(self) -> None:
        self._lookups: dict[Generation, _Lookup] = {}

    def propose(
        self, replies: Sequence[Generation], most: int, step_seconds: float
    ) -> list[Drafts]:
        for reply in replies:
            if reply not in self._lookups:
                self._lookups[reply] = _Lookup(reply)
            self._lookups[reply].renew(most)
        return [self._lookups[reply] for reply in replies]

    def forget(self, reply: Generation) -> None:
        self._lookups.pop(reply, None)
