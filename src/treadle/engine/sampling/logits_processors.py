"""What changes the logits before a token is drawn."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from treadle.backends.sampler import Floats

HUGE = 1e15  # outweighs any logit or bias, and stays finite under the sharpest temperature


class Stage(ABC):
    """It follows the reply a token at a time, so that no step has to read all of that."""

    length = 0  # of the reply

    @property
    def is_active(self) -> bool:
        """Once it is not, it changes no later logits either."""
        return True

    @abstractmethod
    def apply(self, logits: Floats) -> None:
        """Change the next token's logits, in place."""

    def push(self, token: int) -> None:
        self.length += 1

    def pop(self, token: int) -> None:
        """Undo the last `push`."""
        self.length -= 1


class Bias(Stage):
    def __init__(self, amounts: Mapping[int, float]) -> None:
        self._tokens = np.array(list(amounts), np.intp)
        self._amounts = np.array(list(amounts.values()), np.float32)

    def apply(self, logits: Floats) -> None:
        logits[self._tokens] += self._amounts


class MinimumLength(Stage):
    def __init__(self, minimum: int, end_ids: list[int]) -> None:
        self._minimum, self._end_ids = minimum, np.array(end_ids, np.intp)

    @property
    def is_active(self) -> bool:
        return self.length < self._minimum

    def apply(self, logits: Floats) -> None:
        logits[self._end_ids] -= HUGE  # not infinity: a constraint may allow nothing else


class FirstToken(Stage):
    """The reply starts with one of these."""

    def __init__(self, allowed: list[int]) -> None:
        self._allowed = np.array(allowed, np.intp)

    @property
    def is_active(self) -> bool:
        return self.length == 0

    def apply(self, logits: Floats) -> None:
        kept = logits[self._allowed]
        logits.fill(-np.inf)
        logits[self._allowed] = kept
