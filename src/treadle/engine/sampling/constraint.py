"""Constrained decoding (structured output): masking the tokens that a grammar forbids."""

from concurrent.futures import Future
from typing import Any

import numpy as np

from treadle.backends.sampler import Floats
from treadle.engine.sampling.logits_processors import LogitsProcessor
from treadle.text.chat.reasoning import Reasoning
from treadle.text.grammar import Matcher
from treadle.text.tokenizer import Tokenizer

# What each byte of a mask adds to eight logits. Looking that up is far faster than `np.where`.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_ADDENDS = np.where(_BITS, np.float32(0), np.float32(-np.inf))
_CHUNK = 4096  # bytes of a mask, whose addends stay in the processor's cache


class Constraint(LogitsProcessor):
    """Keeps the answer, but not the reasoning before it, within a grammar."""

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
        """The next mask while it is being computed. `is_complete` and `apply` would wait for it."""
        return None if (state := self._matcher.state).done() else state

    def apply(self, logits: Floats) -> None:
        reasoning, size = self._history[-1], len(logits)
        if reasoning.is_open:  # an answer has to follow, and from the start of a token
            logits[self._end_ids + self._overrunning(reasoning, size)] = -np.inf
            return
        exempt = self._extending(reasoning, size)
        state = self._matcher.state.result()
        if state.may_end:
            exempt += self._end_ids
        kept = logits[exempt]
        mask = np.frombuffer(state.mask, np.uint8)
        for start in range(0, size, 8 * _CHUNK):
            part = logits[start : start + 8 * _CHUNK]
            part += _ADDENDS.take(mask[start // 8 :][:_CHUNK], axis=0).ravel()[: len(part)]
        logits[self._plain_end_ids] = -np.inf
        logits[exempt] = kept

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
