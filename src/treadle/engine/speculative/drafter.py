"""The interface of drafters, and the chance that their draft tokens are right."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle.engine.generation import Generation

_LEARNING_RATE = 0.12


class Drafts:
    """One reply's latest drafts. Each has a grade, and each grade's odds are learnt as it goes."""

    def __init__(self, generation: Generation, odds: Sequence[float]) -> None:
        self.generation, self._odds = generation, list(odds)
        self.tokens: list[int] = []
        self.chances: list[float] = []  # that a draft and all before it are right
        self._grades: list[int] = []
        self._start = 0

    def clear(self) -> list[bool]:
        """Drop the drafts, and give whether each was right, as far as the reply now shows."""
        verdicts, came = [], self.generation.tokens[self._start : self._start + len(self.tokens)]
        for token, grade, actual in zip(self.tokens, self._grades, came, strict=False):
            verdicts.append(token == actual)
            self._odds[grade] += (verdicts[-1] - self._odds[grade]) * _LEARNING_RATE
            if token != actual:
                break
        self.tokens, self.chances, self._grades = [], [], []
        self._start = len(self.generation.tokens)
        return verdicts

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, grade: int) -> None:
        self.chances.append(self.chance * self._odds[grade])
        self.tokens.append(token)
        self._grades.append(grade)

    def has_room(self, most: int) -> bool:
        return len(self.tokens) < min(most, self.generation.room - 1)


class Drafter(ABC):
    """Proposes how replies go on."""

    @abstractmethod
    def propose(
        self, replies: Sequence[Generation], most: int, step_seconds: float
    ) -> list[Drafts]:
        """Up to `most` tokens for each, while that is worth the time that it takes."""

    @abstractmethod
    def forget(self, reply: Generation) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Stop any threads."""
