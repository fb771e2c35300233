"""The interface of drafters, and the chance that their draft tokens are right."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from treadle.engine.job import Job
from treadle.engine.sequence import common_length

_FIRST_RATE, _LAST_RATE, _SLOWING = 0.03, 0.005, 0.95  # of learning


class Prices(NamedTuple):
    """What a drafter weighs its time against, in seconds."""

    steps: Sequence[float]  # the coming step's time with no drafts, with one, and so on to the most
    token: float  # the time that a token now takes, which a right draft saves
    spare: float  # the most that may be lost


class Odds:
    """The chance that a draft is right, as a logistic regression that learns from each verdict."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights, self._rate = list(weights), _FIRST_RATE

    def chance(self, features: Sequence[float]) -> float:
        return (1 + math.tanh(sum(map(mul, self._weights, features)) / 2)) / 2  # the sigmoid

    def learn(self, features: Sequence[float], is_right: bool) -> None:
        change = self._rate * (is_right - self.chance(features))
        self._rate = max(self._rate * _SLOWING, _LAST_RATE)
        self._weights = [w + change * x for w, x in zip(self._weights, features, strict=True)]


class Drafts:
    """One reply's draft tokens for one step."""

    def __init__(self, job: Job, odds: Odds) -> None:
        assert job.generation
        self.job, self.generation, self._odds = job, job.generation, odds
        self.tokens: list[int] = []
        self.chances: list[float] = []  # that a draft and all before it are right
        self._features: list[Sequence[float]] = []
        self._start = len(job.tokens)

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def add(self, token: int, features: Sequence[float], most_chance: float = 1) -> None:
        """Add a token, with the features by which the odds tell its chance."""
        self.chances.append(self.chance * min(self._odds.chance(features), most_chance))
        self.tokens.append(token)
        self._features.append(features)

    def has_room(self, most: int) -> bool:
        return len(self.tokens) < min(most, self.generation.room - 1)

    def right(self) -> int:
        """How many have turned out right so far."""
        return common_length(self.tokens, self._outcome())

    def judge(self) -> list[bool]:
        """Teach the odds whether each was right, as far as the reply now shows, and give that."""
        right = self.right()
        verdicts = [index < right for index in range(min(right + 1, len(self._outcome())))]
        for features, is_right in zip(self._features, verdicts, strict=False):
            self._odds.learn(features, is_right)
        return verdicts

    def _outcome(self) -> list[int]:
        return self.job.tokens[self._start : self._start + len(self.tokens)]


class Drafter(ABC):
    """Proposes how replies go on."""

    @abstractmethod
    def propose(self, jobs: Sequence[Job], prices: Prices) -> list[Drafts]:
        """Tokens for each job, as far as they seem worth their time."""

    @abstractmethod
    def forget(self, job: Job) -> None:
        """Drop all that is kept for a job that has ended."""

    def warmup(self) -> None:  # noqa: B027
        """Do now whatever its first steps would."""

    def close(self) -> None:  # noqa: B027
        """Stop any threads."""
