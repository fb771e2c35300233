"""SentencePiece vocabularies, run by the `sentencepiece` library. Added tokens are found here."""

import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal

from tokenizers import AddedToken

from treadle.text.vocabulary import BYTE_PIECES, SPACE_MARK, Vocabulary


class TokenType(IntEnum):
    """The types of token, which GGUF and SentencePiece number alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# A `tokenizer.model` is a protobuf. The tags of its fields, then of those inside each of them.
_PIECE, _TRAINER, _NORMALIZER = b"\x0a", b"\x12", b"\x1a"
_TEXT, _SCORE, _KIND = b"\x0a", b"\x15", b"\x18"
_ALGORITHM, _BYTE_FALLBACK = b"\x18", b"\x98\x02"
_ADD_SPACE, _COLLAPSE_SPACES = b"\x18", b"\x20"
_BPE = 2


def bpe_model(pieces: Sequence[tuple[str, float, int]], add_space: bool, collapse: bool) -> bytes:
    """A BPE `tokenizer.model` of these pieces, each a text, a score and a `TokenType`."""
    model = bytearray()
    for text, score, kind in pieces:
        numbers = struct.pack("<cfcB", _SCORE, score, _KIND, kind)
        model += _sized(_PIECE, _sized(_TEXT, text.encode()) + numbers)
    has_bytes = BYTE_PIECES.keys() <= {text for text, _, _ in pieces}
    model += _sized(_TRAINER, _small(_ALGORITHM, _BPE) + _small(_BYTE_FALLBACK, has_bytes))
    return bytes(model) + _spacing(add_space=add_space, collapse=collapse)


def _spacing(*, add_space: bool, collapse: bool) -> bytes:
    """The field for leading and repeated spaces. Appended to a model, it overrides just those."""
    return _sized(_NORMALIZER, _small(_ADD_SPACE, add_space) + _small(_COLLAPSE_SPACES, collapse))


def _small(tag: bytes, value: int) -> bytes:
    return tag + bytes([value])


def _sized(tag: bytes, payload: bytes) -> bytes:
    length = len(payload)
    while length >= 0x80:
        tag += bytes([length & 0x7F | 0x80])
        length >>= 7
    return tag + bytes([length]) + payload


# When the text after an added token gets a leading space, as the text at the start does.
SpaceAfterAdded = Literal["never", "if it has none", "always"]


def _load(model: bytes) -> Any:
    import sentencepiece  # Most models do without it.

    processor = sentencepiece.SentencePieceProcessor()
    processor.load_from_serialized_proto(model)
    return processor


class SentencePieceVocabulary(Vocabulary):
    """A `tokenizer.model` and its added tokens, as a `Vocabulary`."""

    def __init__(
        self,
        model: bytes,
        added: Mapping[int, AddedToken],
        special_tokens: Iterable[str] = (),
        *,
        space_after_added: SpaceAfterAdded = "never",
    ) -> None:
        """`special_tokens` names pieces of the model to treat as special, beside its own."""
        self._model = model
        self._space_after_added = space_after_added
        self._processor = processor = _load(model)
        self._piece_count: int = processor.get_piece_size()
        roles = {"bos": processor.bos_id(), "eos": processor.eos_id(), "unk": processor.unk_id()}
        self.named_tokens: dict[str, str] = {
            f"{role}_token": processor.id_to_piece(token)
            for role, token in roles.items()
            if token >= 0
        }
        special_ids = {
            processor.unk_id(),
            *filter(processor.is_control, range(self._piece_count)),
            *map(processor.piece_to_id, special_tokens),
        }
        self._added = {
            token: AddedToken(processor.id_to_piece(token), special=True) for token in special_ids
        } | {token: entry for token, entry in added.items() if entry.content}
        self._added_ids = {entry.content: token for token, entry in self._added.items()}
        longest_first = sorted(self._added_ids, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self.size = max(self._piece_count, max(self._added) + 1)
        self.added_ids = frozenset(self._added)
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.adds_space: bool = processor.normalize("a").startswith(SPACE_MARK)

    def encode(self, text: str) -> list[int]:
        parts = self._added_pattern.split(text)
        runs, added_ids = parts[::2], [self._added_ids[name] for name in parts[1::2]]
        for index, token in enumerate(added_ids):
            if self._added[token].lstrip:
                runs[index] = runs[index].rstrip()
            if self._added[token].rstrip:
                runs[index + 1] = runs[index + 1].lstrip()
        ids: list[int] = self._processor.encode(runs[0])
        for token, run in zip(added_ids, runs[1:], strict=True):
            ids += [token, *self._encode_after_added(run)]
        return ids

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            piece: str = self._added[token].content
        else:
            piece = self._processor.id_to_piece(token) if token < self._piece_count else ""
        if token in self.special_ids:
            return piece.encode()
        return BYTE_PIECES.get(piece) or piece.replace(SPACE_MARK, " ").encode()

    def find(self, piece: str) -> int | None:
        if piece in self._added_ids:
            return self._added_ids[piece]
        token: int = self._processor.piece_to_id(piece)
        return None if self._processor.is_unknown(token) else token

    def _encode_after_added(self, run: str) -> list[int]:
        rule = self._space_after_added
        wants_space = rule == "always" or (rule == "if it has none" and not run.startswith(" "))
        if run and wants_space and self.adds_space:
            run = " " + run
        ids: list[int] = self._mid_text_processor.encode(run)
        return ids

    @cached_property
    def _mid_text_processor(self) -> Any:
        return _load(self._model + _spacing(add_space=False, collapse=False))
