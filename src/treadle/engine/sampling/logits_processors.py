"""Logits processors: bias, penalties and masks, which change the logits before sampling.

DRY, banned strings and grammars have files of their own. `params.py` says how to add one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import numpy as np

from treadle.backends.sampler import Floats

HUGE = 1e15  # outweighs any logit or bias, and stays finite under the sharpest temperature


class LogitsProcessor(ABC):
    """Changes one reply's logits. It follows the reply by tokens, so no step rereads all of it."""

    length = 0  # of the reply

    @property
    def is_active(self) -> bool:
        """Whether it still changes logits. Once it does not, a back end may sample by itself."""
        return True

    @abstractmethod
    def apply(self, logits: Floats) -> None:
        """Change the next token's logits, in place."""

    def push(self, token: int) -> None:
        self.length += 1

    def pop(self, token: int) -> None:
        """Undo the last `push`."""
        self.length -= 1


class Bias(LogitsProcessor):
    """`logit_bias`: adds a fixed amount to some tokens."""

    def __init__(self, amounts: Mapping[int, float]) -> None:
        self._tokens = np.array(list(amounts), np.intp)
        self._amounts = np.array(list(amounts.values()), np.float32)

    def apply(self, logits: Floats) -> None:
        logits[self._tokens] += self._amounts


class MinimumLength(LogitsProcessor):
    """`min_tokens`: holds back the end tokens."""

    def __init__(self, minimum: int, end_ids: list[int]) -> None:
        self._minimum, self._end_ids = minimum, np.array(end_ids, np.intp)

    @property
    def is_active(self) -> bool:
        return self.length < self._minimum

    def apply(self, logits: Floats) -> None:
        logits[self._end_ids] -= HUGE  # not infinity: a constraint may allow nothing else


class FirstToken(LogitsProcessor):
    """Token healing: the reply starts with one of these tokens."""

    def __init__(self, allowed: list[int]) -> None:
        self._allowed = np.array(allowed, np.intp)

    @property
    def is_active(self) -> bool:
        return self.length == 0

    def apply(self, logits: Floats) -> None:
        kept = logits[self._allowed]
        logits.fill(-np.inf)
        logits[self._allowed] = kept


class _Tally(LogitsProcessor):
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
    """Divides a positive logit, and multiplies another, for tokens of the prompt or the reply."""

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
    """Subtracts `frequency` for each use of a token in the reply, and `presence` once."""

    def __init__(self, frequency: float, presence: float, vocabulary: int) -> None:
        super().__init__(vocabulary)
        self._frequency, self._presence = float(frequency), float(presence)

    def apply(self, logits: Floats) -> None:
        used = len(self._slots)
        logits[self._tokens[:used]] -= self._counts[:used] * self._frequency + self._presence
