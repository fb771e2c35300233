"""The reasoning budget: once it is spent, the tokens that end the reasoning are forced."""

from typing import NamedTuple

import numpy as np

from treadle.backends.edits import Edit, Shift
from treadle.backends.sampler import Floats
from treadle.engine.sampling.logits_processors import LogitsProcessor
from treadle.text.chat.reasoning import Reasoning
from treadle.text.tokenizer import Tokenizer


class _Place(NamedTuple):
    """The reply as it stands after a token."""

    reasoning: Reasoning
    forced: list[int]  # the tokens that have to come next


class ReasoningBudget(LogitsProcessor):
    """Ends any reasoning that is open after `budget` tokens of the reply."""

    def __init__(self, budget: int, tokenizer: Tokenizer, reasoning: Reasoning) -> None:
        self._budget, self._tokenizer = budget, tokenizer
        self._places = [self._place(reasoning, [])]

    @property
    def is_active(self) -> bool:
        reasoning, forced = self._places[-1]
        return bool(forced) or (self.length >= self._budget and reasoning.phase != "answer")

    def edits(self, vocabulary: int) -> list[Edit] | None:
        reasoning, forced = self._places[-1]
        if forced:  # which overrides what other processors have done
            return None
        if self.is_active and reasoning.reopener:
            tokens = self._tokenizer.encode(reasoning.reopener, continues=True)
            if len(tokens) == 1:  # the first of several may also begin an answer
                return [Shift(np.array(tokens), -np.inf)]
        return []

    def apply(self, logits: Floats) -> None:
        if forced := self._places[-1].forced:
            logits.fill(-np.inf)
            logits[forced[0]] = 0
        else:
            super().apply(logits)

    def push(self, token: int) -> None:
        super().push(token)
        reasoning, forced = self._places[-1]
        reasoning = reasoning.after(self._tokenizer.token_bytes(token))
        self._places.append(self._place(reasoning, forced[1:] if forced[:1] == [token] else []))

    def pop(self, token: int) -> None:
        super().pop(token)
        self._places.pop()

    def _place(self, reasoning: Reasoning, forced: list[int]) -> _Place:
        if not forced and reasoning.ending and self.length >= self._budget:
            forced = self._tokenizer.encode(reasoning.ending, continues=True)
        return _Place(reasoning, forced)
