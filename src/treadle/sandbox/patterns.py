"""The service that matches regular expressions from a file, as Python's can backtrack for ever."""

import re
from collections.abc import Sequence


class PatternMatcher:
    """Matches texts against the patterns that it last compiled."""

    def __init__(self, ask_parent: object) -> None:
        """A pattern has nothing to ask."""

    def compile(self, patterns: Sequence[str]) -> None:
        self._patterns = list(map(re.compile, patterns))

    def first_matches(self, texts: Sequence[str]) -> list[int | None]:
        """For each text, the index of the first pattern that matches all of it."""
        return [
            next((index for index, each in enumerate(self._patterns) if each.fullmatch(text)), None)
            for text in texts
        ]
