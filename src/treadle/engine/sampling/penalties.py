"""Penalties on the tokens that have been used."""

from collections.abc import Iterable

import numpy as np

from treadle.backends.sampler import Floats
from treadle.engine.sampling.logits_processors import Stage


class _Tally(Stage):
    """Distinct tokens in order of first use, and how often the reply has each."""

    def __init__(self, vocabulary: int, earlier: Iterable[int] = ()) -> None:
        known = sorted(set(earlier))  # in order, they are quicker to gather
        self._slots = {token: slot for slot, token in enumerate(known)}
        self._earlier = len(known)
        self._tokens = np.empty(vocabulary, np.intp)
        self._tokens[: len(known)] = known
        self._counts = np.zeros(vocabulary, np.float32)

    def push(self, token: int) -> None:
        slot = self._slots.setdefault(token, len(self._slots))
        self._tokens[slot] = token
        self._counts[slot] += 1

    def pop(self, token: int) -> None:
        slot = self._slots[token]
        self._counts[slot] -= 1
        if slot >= self._earlier and not self._counts[slot]:  # then it is the last slot
            del self._slots[token]


class RepetitionPenalty(_Tally):
    """For a token of the prompt or the reply: divides a positive logit, and multiplies another."""

    def __init__(self, penalty: float, prompt: Iterable[int], vocabulary: int) -> None:
        super().__init__(vocabulary, prompt)
        self._penalty = float(penalty)
        # This picks by sign, several times as fast as `np.where`.
        self._pick = np.minimum if penalty > 1 else np.maximum

    def apply(self, logits: Floats) -> None:
        tokens = self._tokens[: len(self._slots)]
        seen = logits[tokens]
        logits[tokens] = self._pick(seen / self._penalty, seen * self._penalty)


class FrequencyPenalty(_Tally):
    """For a token of the reply: subtracts `frequency` for each use, and `presence` once."""

    def __init__(self, frequency: float, presence: float, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self._frequency, self._presence = float(frequency), float(presence)

    def apply(self, logits: Floats) -> None:
        used = len(self._slots)
        logits[self._tokens[:used]] -= self._counts[:used] * self._frequency + self._presence
