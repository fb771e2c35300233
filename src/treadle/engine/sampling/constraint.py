"""Constrained decoding (structured output): masking the tokens that a grammar forbids."""

from concurrent.futures import Future
from typing import Any

import numpy as np

from treadle.backends.edits import Allow, Edit, Shift, set_bit
from treadle.engine.sampling.logits_processors import LogitsProcessor
from treadle.text.chat.reasoning import Reasoning
from treadle.text.grammar import Matcher
from treadle.text.tokenizer import Tokenizer


class Constraint(LogitsProcessor):
    """Keeps the answer, but not the reasoning before it, within a grammar."""

    follows_drafts = False  # each mask is a call to another process

    def __init__(
        self, matcher: Matcher, tokenizer: Tokenizer, reasoning: Reasoning, end_ids: list[int]
    ) -> None:
        self._matcher, self._tokenizer, self._end_ids = matcher, tokenizer, end_ids
        # The grammar would take these for text. It allows a special one only by name.
        self._plain_end_ids = [token for token in end_ids if token not in tokenizer.special_ids]
        self._history = [reasoning]  # after the prompt, and after each token

    @property
    def is_complete(self) -> bool:
        """Whether the reply has to end here."""
        return not self._history[-1].has_last_token and self._matcher.state.result().is_complete

    @property
    def pending(self) -> Future[Any] | None:
        """The next mask while it is being computed. `is_complete` and `edits` would wait for it."""
        return None if (state := self._matcher.state).done() else state

    def edits(self, vocabulary: int) -> list[Edit]:
        reasoning = self._history[-1]
        if reasoning.is_open:  # an answer has to follow, and from the start of a token
            forbidden = {*self._end_ids, *self._overrunning(reasoning, vocabulary)}
            return [Shift(np.fromiter(forbidden, np.intp), -np.inf)]
        state = self._matcher.state.result()
        mask = bytearray(state.mask)
        for token in self._plain_end_ids:
            set_bit(mask, token, False)
        for token in self._extending(reasoning, vocabulary) + (
            self._end_ids if state.may_end else []
        ):
            set_bit(mask, token, True)
        return [Allow(bytes(mask))]

    def push(self, token: int) -> None:
        self._history.append(self._history[-1].after(self._tokenizer.token_bytes(token)))
        if not self._history[-1].has_last_token:
            self._matcher.push(token)

    def pop(self, token: int) -> None:
        if not self._history.pop().has_last_token:
            self._matcher.pop()

    def close(self) -> None:
        self._matcher.close()

    def _extending(self, reasoning: Reasoning, size: int) -> list[int]:
        """The tokens that would open the reasoning, or be the gap after it."""
        tokenizer, spellings = self._tokenizer, reasoning.extensions()
        found = (tokenizer.encode(spelled.decode(), continues=True) for spelled in spellings)
        firsts = (ids[0] for ids in found if ids and ids[0] < size)
        return [token for token in firsts if tokenizer.token_bytes(token) in spellings]

    def _overrunning(self, reasoning: Reasoning, size: int) -> list[int]:
        """The tokens that would finish the reasoning's closing tag and go on into the answer."""
        tokenizer, closer, tail = self._tokenizer, reasoning.closer, reasoning.tail
        rests = [closer[cut:] for cut in range(len(closer)) if tail.endswith(closer[:cut])]
        return [
            token
            for rest in rests
            for token in tokenizer.starting_with(rest)
            if token < size and tokenizer.spellings[token][len(rest) :].strip()
        ]
