"""Finding many stop strings in text that arrives in pieces."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from weakref import WeakValueDictionary


@dataclass(eq=False, slots=True)
class State:
    """The longest end of the text that begins some stop string."""

    depth: int  # its length
    stops: range  # the places of the strings that it begins, in alphabetical order
    matched: str = ""  # the longest stop string that it ends with, if any
    fallback: "State | None" = None  # the next shorter such end
    following: dict[str, "State"] = field(default_factory=dict)  # for the characters met so far


class StopAutomaton:
    """An Aho-Corasick automaton. States are made as texts reach them, so long lists are cheap."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = sorted(stops)
        self.start = State(0, range(len(stops)))

    def step(self, state: State, character: str) -> State:
        unknown: list[State] = []
        shorter: State | None = state
        while shorter and character not in shorter.following:
            unknown.append(shorter)
            shorter = shorter.fallback
        reached = shorter.following[character] if shorter else self.start
        for each in reversed(unknown):
            reached = each.following[character] = self._extended(each, character, reached)
        return reached

    def occurs_in(self, text: str) -> bool:
        """Whether the text holds any of its strings."""
        return any(state.matched for state in accumulate(text, self.step, initial=self.start))

    def _extended(self, state: State, character: str, fallback: State) -> State:
        """The state that is longer by this character, or else the fallback."""
        depth, places = state.depth + 1, (state.stops.start, state.stops.stop)

        def next_character(stop: str) -> str:
            return stop[state.depth : depth]

        first = bisect_left(self._stops, character, *places, key=next_character)
        end = bisect_right(self._stops, character, *places, key=next_character)
        if first == end:
            return fallback
        matched = self._stops[first] if len(self._stops[first]) == depth else fallback.matched
        return State(depth, range(first, end), matched, fallback)


_in_use: WeakValueDictionary[tuple[str, ...], StopAutomaton] = WeakValueDictionary()


def automaton_for(stops: tuple[str, ...]) -> StopAutomaton:
    """The automaton of some strings. A batch shares one, which lasts no longer than the batch."""
    return _in_use.get(stops) or _in_use.setdefault(stops, StopAutomaton(stops))


class StopScanner:
    """Follows one text, of which some characters may be hidden from the reader.

    After each `scan`, `reserved` counts the shown characters at the end of the text that must not
    be sent: those from the start of a stop string if one was `found`, else of a possible one.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.found = ""
        self.reserved = 0
        self._automaton = automaton_for(stops)
        self._state = self._automaton.start
        self._shown = 0  # A bit for each reserved character, the latest lowest.

    def scan(self, text: str, shown: bool = True) -> None:
        automaton, state = self._automaton, self._state
        since_match, self.found = 0, ""
        for index, character in enumerate(text, start=1):
            state = automaton.step(state, character)
            if state.matched and (since := len(state.matched) + len(text) - index) > since_match:
                since_match, self.found = since, state.matched
        self._state = state
        bits = self._shown << len(text) | (_ones(len(text)) if shown else 0)
        self._shown = bits & _ones(since_match or state.depth)
        self.reserved = self._shown.bit_count()


def _ones(count: int) -> int:
    return (1 << count) - 1
