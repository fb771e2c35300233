"""Finding many stop strings in text that arrives in pieces."""

from collections import deque
from functools import lru_cache


class StopAutomaton:
    """Aho-Corasick. A state is the longest end of the text that begins some stop string."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.children: list[dict[str, int]] = [{}]
        self.depth = [0]
        # The length of the longest stop string that the state ends with, or 0.
        self.matched = [0]
        for stop in stops:
            self._insert(stop)
        self._fallback = [0] * len(self.children)
        waiting = deque(self.children[0].values())
        while waiting:
            parent = waiting.popleft()
            for character, state in self.children[parent].items():
                self._fallback[state] = shorter = self.step(self._fallback[parent], character)
                self.matched[state] = self.matched[state] or self.matched[shorter]
                waiting.append(state)

    def step(self, state: int, character: str) -> int:
        while state and character not in self.children[state]:
            state = self._fallback[state]
        return self.children[state].get(character, 0)

    def _insert(self, stop: str) -> None:
        state = 0
        for depth, character in enumerate(stop, start=1):
            state = self.children[state].setdefault(character, len(self.children))
            if state == len(self.children):
                self.children.append({})
                self.depth.append(depth)
                self.matched.append(0)
        self.matched[state] = len(stop)


# The prompts of a batch share their stop strings.
automaton_for = lru_cache(maxsize=8)(StopAutomaton)


class StopScanner:
    """Follows one text, of which some characters may be hidden from the reader.

    After each `scan`, `reserved` counts the shown characters at the end of the text that must not
    be sent: those from the start of a stop string if one was `found`, else of a possible one.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.found = False
        self.reserved = 0
        self._automaton = automaton_for(stops)
        self._state = 0
        self._shown = 0  # A bit for each reserved character, the latest lowest.

    def scan(self, text: str, shown: bool = True) -> None:
        automaton, state = self._automaton, self._state
        since_match = 0
        for index, character in enumerate(text, start=1):
            state = automaton.step(state, character)
            if length := automaton.matched[state]:
                since_match = max(since_match, length + len(text) - index)
        self._state = state
        self.found = since_match > 0
        bits = self._shown << len(text) | (_ones(len(text)) if shown else 0)
        self._shown = bits & _ones(since_match or automaton.depth[state])
        self.reserved = self._shown.bit_count()


def _ones(count: int) -> int:
    return (1 << count) - 1
