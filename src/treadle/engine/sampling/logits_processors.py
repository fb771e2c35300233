"""Logits processors: bias, penalties and masks, which change the logits before sampling.

The larger ones, such as DRY and grammars, have files of their own. `params.py` says how to add one.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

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


class AllowedTokens(LogitsProcessor):
    """`allowed_token_ids`: forbids all other tokens."""

    def __init__(self, allowed: list[int]) -> None:
        self._allowed = np.array(allowed, np.intp)

    def apply(self, logits: Floats) -> None:
        kept = logits[self._allowed]
        logits.fill(-np.inf)
        logits[self._allowed] = kept


class FirstToken(AllowedTokens):
    """Token healing: the reply starts with one of these tokens."""

    @property
    def is_active(self) -> bool:
        return self.length == 0


class _Tally(LogitsProcessor):
    """How often each token occurs: in all of the text, or in its last `window` tokens."""

    def __init__(self, vocabulary: int, earlier: Sequence[int], window: int | None) -> None:
        self._window = window
        self._text = list(earlier[-window:] if window else earlier)
        # In order, they are quicker to gather.
        known, counts = np.unique(np.array(self._text, np.intp), return_counts=True)
        self._slots = {token: slot for slot, token in enumerate(known.tolist())}
        self._tokens = np.empty(vocabulary, np.intp)
        self._counts = np.zeros(vocabulary, np.float32)
        self._tokens[: len(known)], self._counts[: len(known)] = known, counts

    def push(self, token: int) -> None:
        self._tokens[self._slots.setdefault(token, len(self._slots))] = token
        self._text.append(token)
        self._count_last(1)

    def pop(self, token: int) -> None:
        self._count_last(-1)
        self._text.pop()

    def _count_last(self, change: int) -> None:
        """Count the last token in or out, and the one that it pushes out of the window."""
        self._counts[self._slots[self._text[-1]]] += change
        if self._window and len(self._text) > self._window:
            self._counts[self._slots[self._text[-1 - self._window]]] -= change

    def _occurring(self) -> tuple[NDArray[np.intp], Floats]:
        """The tokens that occur, and their counts."""
        tokens, counts = self._tokens[: len(self._slots)], self._counts[: len(self._slots)]
        return (tokens, counts) if counts.all() else (tokens[counts > 0], counts[counts > 0])


class RepetitionPenalty(_Tally):
    """Divides a positive logit, and multiplies another, for tokens of the prompt or the reply."""

    def __init__(
        self, penalty: float, prompt: Sequence[int], vocabulary: int, window: int | None = None
    ) -> None:
        super().__init__(vocabulary, prompt, window)
        self._penalty = float(penalty)
        # This picks by sign, several times as fast as `np.where`.
        self._pick = np.minimum if penalty > 1 else np.maximum

    def apply(self, logits: Floats) -> None:
        tokens, _ = self._occurring()
        seen = logits[tokens]
        logits[tokens] = self._pick(seen / self._penalty, seen * self._penalty)


class FrequencyPenalty(_Tally):
    """Subtracts `frequency` for each use of a token in the reply, and `presence` once."""

    def __init__(
        self, frequency: float, presence: float, vocabulary: int, window: int | None = None
    ) -> None:
        super().__init__(vocabulary, (), window)
        self._frequency, self._presence = float(frequency), float(presence)

    def apply(self, logits: Floats) -> None:
        tokens, counts = self._occurring()
        logits[tokens] -= counts * self._frequency + self._presence
