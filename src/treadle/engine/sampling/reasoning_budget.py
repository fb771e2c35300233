"""The reasoning budget: once it is spent, the tokens that end the reasoning are forced."""

from typing import NamedTuple

import numpy as np

from treadle.backends.sampler import Floats
from treadle.engine.sampling.logits_processors import LogitsProcessor
from treadle.text.chat.reasoning import Reasoning
from treadle.text.tokenizer import Tokenizer

_MARGIN = 64  # more tokens than a back end samples in one step, drafts included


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
        """Only near the end of the budget, so that a back end samples most of the reasoning."""
        place = self._places[-1]
        is_near = self.length + _MARGIN >= self._budget and place.reasoning.phase != "answer"
        return is_near or bool(place.forced)

    def apply(self, logits: Floats) -> None:
        reasoning, forced = self._places[-1]
        if forced:
            logits.fill(-np.inf)
            logits[forced[0]] = 0
        elif self.length >= self._budget and reasoning.reopener:
            tokens = self._tokenizer.encode(reasoning.reopener, continues=True)
            if len(tokens) == 1:  # the first of several may also begin an answer
                logits[tokens] = -np.inf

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
