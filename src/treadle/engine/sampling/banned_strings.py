"""Banned strings: when one appears, the token that began it is forbidden in that place."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from treadle.backends.edits import Edit
from treadle.backends.sampler import Floats
from treadle.engine.sampling.logits_processors import LogitsProcessor
from treadle.errors import TreadleError
from treadle.text.stops import State, automaton_for
from treadle.text.stream import TextStream

_MAX_TRIES = 1000  # in one place


@dataclass
class _Place:
    """The reply as it stands after `token`."""

    token: int
    state: State  # of the automaton
    characters: int = 0
    begun: int = 0  # as `characters`, with one that is unfinished
    forbidden: list[int] = field(default_factory=list)  # as the next token


class BannedStrings(LogitsProcessor):
    """Finds banned strings in a reply. `check` moves it on or back, ahead of other processors."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._automaton = automaton_for(tuple(string.casefold() for string in strings))
        # After the last final token, and after each doubtful one.
        self._places = [_Place(-1, self._automaton.start)]

    @property
    def doubtful(self) -> int:
        """How many tokens may yet be taken back."""
        return len(self._places) - 1

    def edits(self, vocabulary: int) -> list[Edit] | None:
        """None where a token has failed: more may, and the host tries them on the same logits."""
        return None if self._places[-1].forbidden else []

    def apply(self, logits: Floats) -> None:
        if forbidden := self._places[-1].forbidden:
            logits[forbidden] = -np.inf

    def check(self, token: int, stream: TextStream) -> int | None:
        """None if the stream's last token may stay; else how many before it have to go too."""
        automaton, places = self._automaton, self._places
        state, characters = places[-1].state, places[-1].characters
        starts = []
        for character in stream.latest.casefold():
            state, characters = automaton.step(state, character), characters + 1
            if state.matched:
                starts.append(characters - len(state.matched))
        places.append(_Place(token, state, characters, characters + bool(stream.unfinished)))
        if not starts:
            del places[: self._last_before(characters - state.depth)]
            return None
        kept = self._last_before(min(starts))
        places[kept].forbidden.append(places[kept + 1].token)
        if len(places[kept].forbidden) == _MAX_TRIES:
            raise TreadleError(
                f"{_MAX_TRIES} tokens in one place all led to banned_strings; ban fewer or "
                "longer strings"
            )
        count = len(places) - kept - 2
        del places[kept + 1 :]
        return count

    def _last_before(self, character: int) -> int:
        """The last place that has none of this character, or else the earliest one left."""
        return sum(place.begun <= character for place in self._places[1:])
