"""Edits of a row of logits: penalties, bias and masks as data, which a device can apply too.

A mask has a bit for each token, the lowest bit of a byte first, and may be longer than the row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.probabilities import Floats, Ids

MAX_EDIT_BYTES = 1 << 17  # that a device takes for one row
MAX_EDITS = 16

# What each byte of a mask adds to eight logits. Looking that up is far faster than `np.where`.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_ADDENDS = np.where(_BITS, np.float32(0), np.float32(-np.inf))
_CHUNK = 4096  # bytes of a mask, whose addends stay in the processor's cache


class Shift(NamedTuple):
    """Adds an amount to each of some distinct tokens. Minus infinity forbids one."""

    tokens: Ids
    amounts: NDArray[np.floating] | float

    @property
    def nbytes(self) -> int:
        return 8 * len(self.tokens)

    def apply(self, logits: Floats) -> None:
        logits[self.tokens] += self.amounts


class Scale(NamedTuple):
    """Divides a positive logit by the penalty and multiplies another, for the tokens in a mask."""

    mask: bytes
    penalty: float

    @property
    def nbytes(self) -> int:
        return len(self.mask)

    def apply(self, logits: Floats) -> None:
        scale(logits, np.flatnonzero(_BITS[np.frombuffer(self.mask, np.uint8)]), self.penalty)


class Allow(NamedTuple):
    """Forbids all tokens but those in a mask."""

    mask: bytes

    @property
    def nbytes(self) -> int:
        return len(self.mask)

    def apply(self, logits: Floats) -> None:
        mask = np.frombuffer(self.mask, np.uint8)
        for start in range(0, len(logits), 8 * _CHUNK):
            part = logits[start : start + 8 * _CHUNK]
            part += _ADDENDS.take(mask[start // 8 :][:_CHUNK], axis=0).ravel()[: len(part)]


Edit = Shift | Scale | Allow


def scale(logits: Floats, tokens: Ids, penalty: float) -> None:
    """As `Scale`, for a list of tokens."""
    # This picks by sign, several times as fast as `np.where`.
    seen, pick = logits[tokens], np.minimum if penalty > 1 else np.maximum
    logits[tokens] = pick(seen / penalty, seen * penalty)


def fit_a_device(edits: Sequence[Edit]) -> bool:
    return len(edits) <= MAX_EDITS and sum(edit.nbytes for edit in edits) <= MAX_EDIT_BYTES


def mask_of(tokens: Ids, vocabulary: int) -> bytes:
    flags = np.zeros(vocabulary, bool)
    flags[tokens] = True
    return np.packbits(flags, bitorder="little").tobytes()


def set_bit(mask: bytearray, token: int, is_set: bool) -> None:
    byte, bit = divmod(token, 8)
    mask[byte] = mask[byte] & ~(1 << bit) | is_set << bit
