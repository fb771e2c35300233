"""Keeping what people write from being read as the tokens that structure a chat.

A flag rides through the template inside whatever could become such a token. Where one has formed
around a flag, the text is cut there, and so is tokenized as text.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

_BRACKETS, _LONGEST = "<[", 256
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^][\s]{1,40}\]")
# Templates look these up, so they have to stay whole.
_KEYS = {"role", "content", "name", "type", "text", "function", "arguments", "description"}
_KEYS |= {"parameters", "properties", "items", "required", "enum", "tool_calls", "thinking"}


def new_flag() -> str:
    """A random number, as no filter of a template escapes or recases digits."""
    return str(secrets.randbits(64) | 1 << 64)


class Markers:
    """The spellings of special tokens, and where text might form one."""

    def __init__(self, spellings: Iterable[str], known_text: str) -> None:
        """The other tags in `known_text` stay whole, as a template may look for them."""
        self._spellings = {each for each in spellings if len(each) > 1 and not each.isspace()}
        self._beginnings = {each[:n] for each in self._spellings for n in range(1, len(each))}
        self._harmless = set(_TAG.findall(known_text)) - self._spellings
        firsts = "".join({each[0] for each in self._spellings})
        self._first = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")

    def flagged(self, data: Any, flag: str) -> Any:
        """JSON data, with the flag inside whatever could become a special token."""
        if isinstance(data, dict):
            return {self._key(key, flag): self.flagged(value, flag) for key, value in data.items()}
        if isinstance(data, list):
            return [self.flagged(item, flag) for item in data]
        if not isinstance(data, str):
            return data
        trimmed = data.rstrip()  # as a template may
        starts = (match.start() for match in self._first.finditer(trimmed))
        return flag.join(_cut(data, [at + 1 for at in starts if self._may_form(trimmed, at)]))

    def runs(self, rendered: str, flag: str) -> list[str]:
        """The text without its flags, in parts to be tokenized one by one."""
        parts = rendered.split(flag)
        text = "".join(parts)
        flags, cuts = [*accumulate(map(len, parts))], set()
        for start in (match.start() for match in self._first.finditer(text)):
            if (following := flags[bisect_right(flags, start)]) < self._end(text, start):
                cuts.add(following)
        return _cut(text, sorted(cuts))

    def _key(self, key: str, flag: str) -> str:
        """Some templates write a key as a tag."""
        flagged = self.flagged(key, flag)
        is_tag = key not in _KEYS and any(self._end(tag, 0) for tag in (f"<{key}>", f"</{key}>"))
        return f"{flag}{flagged}" if is_tag else str(flagged)

    def _may_form(self, text: str, start: int) -> bool:
        """Any bracket may, as templates also delete text."""
        if text[start] in _BRACKETS:
            tag = _TAG.match(text, start)
            return not tag or tag[0] not in self._harmless
        return bool(self._end(text, start)) or text[start : start + _LONGEST] in self._beginnings

    def _end(self, text: str, start: int) -> int:
        """Of the longest spelling that starts there, or 0."""
        found = 0
        for end in range(start + 1, len(text) + 1):
            part = text[start:end]
            found = end if part in self._spellings else found
            if part not in self._beginnings:
                break
        return found


def _cut(text: str, cuts: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
