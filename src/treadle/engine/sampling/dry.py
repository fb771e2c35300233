"""DRY ("don't repeat yourself"): a penalty on each token that would extend a repeated sequence."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from treadle.backends.edits import Edit, Shift
from treadle.engine.sampling.logits_processors import HUGE, LogitsProcessor

LONGEST_MATCH = 50  # a longer one counts as this long, which bounds the work for a token


class _Run:
    """A run of tokens, with the places that come right after it.

    Runs form a tree that grows towards the past. A place is handed down it only when a run is
    looked up, so a long prompt costs little, and each place is handed down each level once.
    """

    __slots__ = ("followers", "longer", "waiting")

    def __init__(self) -> None:
        self.waiting: list[int] = []  # places that the other two do not have yet
        self.followers: dict[int, list[int]] = {}  # the places where each token came next
        self.longer: defaultdict[int, _Run] = defaultdict(_Run)  # by the token before the run


class Dry(LogitsProcessor):
    """The DRY penalty of one reply. A token that `breaks` is never part of a repeat."""

    def __init__(
        self,
        multiplier: float,
        base: float,
        allowed_length: int,
        breaks: Callable[[int], bool],
        prompt: list[int],
        window: int | None = None,
    ) -> None:
        """A repeat has to lie within the last `window` tokens."""
        excess = np.arange(LONGEST_MATCH + 1.0) - allowed_length
        self._penalties = np.minimum(multiplier * float(base) ** excess, HUGE / 10)
        self._allowed_length, self._breaks, self._window = allowed_length, breaks, window
        self._tokens = prompt.copy()
        self._root = _Run()
        self._root.waiting = [place for place, token in enumerate(prompt) if not breaks(token)]

    def edits(self, vocabulary: int) -> list[Edit]:
        lengths: dict[int, int] = {}  # of the longest repeat that each token would extend
        run, start = self._root, len(self._tokens) - self._window if self._window else 0
        self._hand_down(run, 0)
        for length, token in enumerate(reversed(self._tokens[-LONGEST_MATCH:]), start=1):
            if token not in run.longer or self._breaks(token):
                break
            run = run.longer[token]
            self._hand_down(run, length)
            if length >= self._allowed_length:
                followers = run.followers.items()
                lengths |= {each: length for each, at in followers if at[-1] - length >= start}
        if not lengths:
            return []
        penalties = self._penalties[np.fromiter(lengths.values(), np.intp)]
        return [Shift(np.fromiter(lengths, np.intp), -penalties)]

    def push(self, token: int) -> None:
        if not self._breaks(token):
            self._root.waiting.append(len(self._tokens))
        self._tokens.append(token)

    def pop(self, token: int) -> None:
        self._tokens.pop()
        if self._breaks(token):
            return
        run, place = self._root, len(self._tokens)
        for before in reversed(range(-1, place)):
            if run.waiting:  # the last place is always the last to be handed down
                run.waiting.pop()
                return
            run.followers[token].pop()
            if not run.followers[token]:
                del run.followers[token]
            if before >= 0:
                run = run.longer[self._tokens[before]]

    def _hand_down(self, run: _Run, length: int) -> None:
        tokens, followers = self._tokens, run.followers
        for place in run.waiting:
            followers.setdefault(tokens[place], []).append(place)
            if place > length:
                run.longer[tokens[place - length - 1]].waiting.append(place)
        run.waiting.clear()
