"""Logits processors: bias, penalties and masks, which change the logits before sampling.

The larger ones, such as DRY and grammars, have files of their own. `params.py` says how to add one.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.backends.edits import Allow, Edit, Scale, Shift, mask_of, scale, set_bit
from treadle.backends.sampler import Floats

HUGE = 1e15  # outweighs any logit or bias, and stays finite under the sharpest temperature


class LogitsProcessor:
    """Changes one reply's logits. It follows the reply by tokens, so no step rereads all of it.

    It gives `edits`, which the host and a device can both apply. One that has to see the logits
    overrides `apply` instead.
    """

    length = 0  # of the reply
    follows_drafts = True  # whether tokens may be pushed on trial, for the edits after them

    @property
    def is_active(self) -> bool:
        """Whether it changes the next token's logits. If none does, they need no copy."""
        return True

    def edits(self, vocabulary: int) -> list[Edit] | None:
        """The changes to the next token's logits, or None if only `apply` can make them."""
        return None

    def apply(self, logits: Floats) -> None:
        """Change the next token's logits, in place."""
        for edit in self.edits(len(logits)) or ():
            edit.apply(logits)

    def push(self, token: int) -> None:
        self.length += 1

    def pop(self, token: int) -> None:
        """Undo the last `push`."""
        self.length -= 1


class Bias(LogitsProcessor):
    """`logit_bias`: adds a fixed amount to some tokens."""

    def __init__(self, amounts: Mapping[int, float]) -> None:
        tokens, values = list(amounts), list(amounts.values())
        self._shift = Shift(np.array(tokens, np.intp), np.array(values, np.float32))

    def edits(self, vocabulary: int) -> list[Edit]:
        return [self._shift]


class MinimumLength(LogitsProcessor):
    """`min_tokens`: holds back the end tokens."""

    def __init__(self, minimum: int, end_ids: list[int]) -> None:
        self._minimum, self._end_ids = minimum, np.array(end_ids, np.intp)

    @property
    def is_active(self) -> bool:
        return self.length < self._minimum

    def edits(self, vocabulary: int) -> list[Edit]:
        return [Shift(self._end_ids, -HUGE)]  # not infinity: a constraint may allow nothing else


class AllowedTokens(LogitsProcessor):
    """`allowed_token_ids`: forbids all other tokens."""

    def __init__(self, allowed: list[int]) -> None:
        self._allowed = np.array(allowed, np.intp)
        self._mask = b""

    def edits(self, vocabulary: int) -> list[Edit]:
        self._mask = self._mask or mask_of(self._allowed, vocabulary)
        return [Allow(self._mask)]

    def apply(self, logits: Floats) -> None:
        kept = logits[self._allowed]  # a list is quicker here than the mask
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
        self._count(self._text[-1], change)
        if self._window and len(self._text) > self._window:
            self._count(self._text[-1 - self._window], -change)

    def _count(self, token: int, change: int) -> None:
        self._counts[self._slots[token]] += change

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
        self._mask = bytearray(mask_of(self._occurring()[0], vocabulary))

    def edits(self, vocabulary: int) -> list[Edit]:
        return [Scale(bytes(self._mask), self._penalty)]  # of one size, however long the text is

    def apply(self, logits: Floats) -> None:
        scale(logits, self._occurring()[0], self._penalty)  # a list is quicker here than the mask

    def _count(self, token: int, change: int) -> None:
        super()._count(token, change)
        set_bit(self._mask, token, bool(self._counts[self._slots[token]]))


class FrequencyPenalty(_Tally):
    """Subtracts `frequency` for each use of a token in the reply, and `presence` once."""

    def __init__(
        self, frequency: float, presence: float, vocabulary: int, window: int | None = None
    ) -> None:
        super().__init__(vocabulary, (), window)
        self._frequency, self._presence = float(frequency), float(presence)

    def edits(self, vocabulary: int) -> list[Edit]:
        tokens, counts = self._occurring()
        return [Shift(tokens, counts * -self._frequency - self._presence)]
