"""Keeping what people write from being read as the tokens that structure a chat."""

import re
import secrets
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

# It rides through a template to show where a spelling was. No filter escapes or recases digits.
_FLAG = str(secrets.randbits(128))


class Markers:
    """The spellings of such tokens. Text that is cut after one's first character cannot form it."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._spellings = {each for each in spellings if len(each) > 1 and not each.isspace()}
        self._beginnings = {each[:n] for each in self._spellings for n in range(1, len(each))}
        firsts = "".join({each[0] for each in self._spellings})
        self._first = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")

    def flagged(self, data: Any) -> Any:
        """JSON data, with a flag in each spelling, and in each that a next string could finish."""
        if isinstance(data, dict):
            return {self.flagged(key): self.flagged(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.flagged(item) for item in data]
        if not isinstance(data, str):
            return data
        trimmed = data.rstrip()  # as a template may
        starts = (match.start() for match in self._first.finditer(trimmed))
        cuts = [at + 1 for at in starts if self._is_at(trimmed, at, or_begun=True)]
        return _FLAG.join(_cut(data, cuts))

    def runs(self, rendered: str) -> list[str]:
        """The text without its flags, in parts to be tokenized one by one."""
        parts = rendered.split(_FLAG)
        text = "".join(parts)
        flags = accumulate(map(len, parts[:-1]))
        return _cut(text, [at for at in flags if at and self._is_at(text, at - 1)])

    def _is_at(self, text: str, start: int, or_begun: bool = False) -> bool:
        for end in range(start + 1, len(text) + 1):
            if (part := text[start:end]) in self._spellings:
                return True
            if part not in self._beginnings:
                return False
        return or_begun


def _cut(text: str, cuts: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
