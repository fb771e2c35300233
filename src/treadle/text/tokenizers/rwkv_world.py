"""RWKV's World vocabulary: strings of bytes, of which encoding always takes the longest."""

import ast
import codecs
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from treadle.text.tokenizers.metadata import Metadata
from treadle.text.tokenizers.sentencepiece import TokenType
from treadle.text.vocabulary import Vocabulary, refusing
from treadle.util.files import damaged, read_bytes

FILE_NAME = "rwkv_vocab_v20230424.txt"
END_OF_TEXT = 0
_MAX_ID = 1 << 24


class WorldVocabulary(Vocabulary):
    """The World vocabulary as a `Vocabulary`. `spellings` has each token's bytes."""

    special_ids = added_ids = frozenset([END_OF_TEXT])
    adds_space = False

    def __init__(self, spellings: Mapping[int, bytes]) -> None:
        self._spellings = spellings
        self._ids = {spelling: token for token, spelling in spellings.items()}
        self.size = max(spellings) + 1

    @cached_property
    def _lengths(self) -> dict[bytes, list[int]]:
        """The lengths of the entries that start with each pair of bytes, longest first."""
        lengths = defaultdict(set)
        for spelling in self._ids:
            lengths[spelling[:2]].add(len(spelling))
        return {start: sorted(each | {1}, reverse=True) for start, each in lengths.items()}

    def encode(self, text: str) -> list[int]:
        data, at, tokens = text.encode(), 0, []
        while at < len(data):
            for length in self._lengths.get(data[at : at + 2], [1]):
                if (token := self._ids.get(data[at : at + length])) is not None:
                    break
            else:
                raise ValueError(f"the vocabulary has no entry for the byte {data[at]:#04x}")
            tokens.append(token)
            at += length
        return tokens

    def token_bytes(self, token: int) -> bytes:
        return self._spellings.get(token, b"")

    def find(self, piece: str) -> int | None:
        return self._ids.get(piece.encode())


def world_from_file(path: Path) -> WorldVocabulary:
    """The vocabulary in a `.txt` file, each line an id, a Python literal and its size in bytes."""
    spellings = {}
    with refusing(f"{path} is no World vocabulary", "give its file, or a tokenizer.json"):
        # Split as bytes, since an entry may hold any of Unicode's other line breaks.
        lines = read_bytes(path).removeprefix(codecs.BOM_UTF8).splitlines()
        for line in filter(None, map(bytes.strip, lines)):
            token, rest = line.split(b" ", 1)
            literal, length = rest.rsplit(b" ", 1)
            spellings[int(token)] = spelling = _spelling(literal)
            if len(spelling) != int(length) or not 0 <= int(token) < _MAX_ID:
                raise damaged(path, f"the entry {int(token)} has a wrong id or length")
        return WorldVocabulary(spellings)


def _spelling(literal: bytes) -> bytes:
    if b"\\" not in literal:  # parsing every entry would take half a second
        return literal.removeprefix(b"b")[1:-1]
    value = ast.literal_eval(literal.decode())
    return value if isinstance(value, bytes) else str.encode(value)


def world_from_gguf(metadata: Metadata) -> WorldVocabulary:
    """The vocabulary in a GGUF's metadata, which spells bytes with Python's escapes."""
    pieces = metadata.list_of("tokenizer.ggml.tokens", str)
    kinds = metadata.list_of("tokenizer.ggml.token_type", int, len(pieces))
    with refusing("the GGUF's vocabulary is damaged", "download the model again"):
        return WorldVocabulary(
            {
                token: (piece.encode().decode("unicode_escape").encode("latin-1"))
                for token, (piece, kind) in enumerate(zip(pieces, kinds, strict=True))
                if kind == TokenType.NORMAL
            }
        )
