"""Reading a call from left to right. Text that does not fit raises ValueError."""

import json
import re
from typing import Any

GEMMA_QUOTE = '<|"|>'

_SPACE = re.compile(r"\s*")
_NAME = re.compile(r"[\w.$@/-]+")
_QUOTED = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*+)\1""", re.DOTALL)
_BARE = re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_DECODER = json.JSONDecoder(strict=False)  # models put raw line breaks in strings


class OpenStringError(ValueError):
    """The text ends within a string, so what follows may yet make it fit."""

    def __init__(self, end: str) -> None:
        super().__init__(f"expected {end}")
        self.end = end


class Cursor:
    """A place in a call's text, which moves on as names and values are read."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    @property
    def is_at_end(self) -> bool:
        self._match(_SPACE)
        return self._at == len(self._text)

    def is_at(self, literal: str) -> re.Match[str] | None:
        """However it is spaced."""
        pattern = "".join(r"\s*" + re.escape(word) for word in literal.split())
        return re.compile(pattern).match(self._text, self._at)

    def skip(self, literal: str) -> bool:
        if match := self.is_at(literal):
            self._at = match.end()
        return bool(match)

    def expect(self, literal: str) -> None:
        if not self.skip(literal):
            raise ValueError(f"expected {literal}")

    def name(self) -> str:
        self._match(_SPACE)
        return self._match(_NAME)[0]

    def until(self, end: str) -> str:
        start, stop = self._at, self._text.find(end, self._at)
        if stop < 0:
            raise OpenStringError(end)
        self._at = stop + len(end)
        return self._text[start:stop]

    def value(self) -> Any:
        """A literal of JSON, of Python or of Gemma."""
        if self.skip(GEMMA_QUOTE):
            return self.until(GEMMA_QUOTE)
        if self.skip("["):
            return [self.value() for _ in iter(lambda: self._goes_on("]"), False)]
        if self.skip("{"):
            return dict(self._entry() for _ in iter(lambda: self._goes_on("}"), False))
        if self._is_at_string():
            if not _QUOTED.match(self._text, self._at):
                raise OpenStringError(self._text[self._at])
            # Each of Python's spellings of a quote becomes JSON's.
            quotes = {'"': '\\"', "\\'": "'"}
            body = re.sub(r'\\.|"', lambda m: quotes.get(m[0], m[0]), self._match(_QUOTED)[2])
            return _DECODER.decode(f'"{body}"')
        word = self._match(_BARE)[0]
        value = json.loads(_PYTHON_WORDS.get(word, word))
        json.dumps(value, allow_nan=False)  # refuses what clients could not parse
        return value

    def _entry(self) -> tuple[str, Any]:
        key = self.value() if self._is_at_string() else self.name()
        self.expect(":")
        return key, self.value()

    def _goes_on(self, closer: str) -> bool:
        self.skip(",")
        return not self.skip(closer)

    def _is_at_string(self) -> bool:
        self._match(_SPACE)
        return self._text.startswith(('"', "'", GEMMA_QUOTE), self._at)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (match := pattern.match(self._text, self._at)):
            raise ValueError(f"expected {pattern.pattern}")
        self._at = match.end()
        return match
