"""Writing the few fields of a SentencePiece model that matter, without a protobuf library."""

import struct
from enum import IntEnum


class Kind(IntEnum):
    """GGUF and SentencePiece number the kinds of token alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# The tags of the model's fields, then of the fields inside each of those.
_PIECE, _TRAINER, _NORMALIZER = b"\x0a", b"\x12", b"\x1a"
_TEXT, _SCORE, _KIND = b"\x0a", b"\x15", b"\x18"
_ALGORITHM, _BYTE_FALLBACK = b"\x18", b"\x98\x02"
_ADD_SPACE, _COLLAPSE_SPACES = b"\x18", b"\x20"
_BPE = 2


def piece_field(text: str, score: float, kind: int) -> bytes:
    numbers = struct.pack("<cfcB", _SCORE, score, _KIND, kind)
    return _sized(_PIECE, _sized(_TEXT, text.encode()) + numbers)


def bpe_field(*, byte_fallback: bool) -> bytes:
    return _sized(_TRAINER, _small(_ALGORITHM, _BPE) + _small(_BYTE_FALLBACK, byte_fallback))


def spacing_field(*, add_space: bool, collapse: bool) -> bytes:
    """Appended to a whole model, this overrides these two settings and keeps the rest."""
    return _sized(_NORMALIZER, _small(_ADD_SPACE, add_space) + _small(_COLLAPSE_SPACES, collapse))


def _small(tag: bytes, value: int) -> bytes:
    return tag + bytes([value])


def _sized(tag: bytes, payload: bytes) -> bytes:
    length = len(payload)
    while length >= 0x80:
        tag += bytes([length & 0x7F | 0x80])
        length >>= 7
    return tag + bytes([length]) + payload
