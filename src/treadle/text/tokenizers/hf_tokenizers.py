"""Vocabularies run by Hugging Face's `tokenizers` library, which reads `tokenizer.json`.

A pipeline is that library's tokenizer: a normalizer, a pre-tokenizer, a model and a decoder.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers
from tokenizers import models, pre_tokenizers

from treadle.text.vocabulary import BYTE_PIECES, SPACE_MARK, Vocabulary

# Byte-level BPE writes a printable byte as itself, and the rest as the characters from U+0100 up.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_STAND_INS = enumerate(sorted(set(range(0x100)) - _PRINTABLE), start=0x100)
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(code): byte for code, byte in _STAND_INS}
_LONG_TEXT = 10_000  # characters, which take about 10 ms


class PipelineVocabulary(Vocabulary):
    """A pipeline as a `Vocabulary`."""

    def __init__(self, pipeline: tokenizers.Tokenizer, size: int) -> None:
        self._pipeline = pipeline
        if isinstance(pipeline.model, models.BPE):
            # Its cache of words is kept for each thread, and outlives it. That saves only a fifth.
            pipeline.model._resize_cache(0)
        self._added = pipeline.get_added_tokens_decoder()
        self.size = size
        self.added_ids = frozenset(self._added)
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        # Decoders nest freely, so ask this one what it does instead of what it is.
        self._is_byte_level = self._join("Ġa") == " a"
        self._has_byte_pieces = self._join("<0x61>") == "a"
        self.adds_space = self._join(SPACE_MARK + "a") == "a" or self._join("a", "a") == "a a"

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        if sum(map(len, texts)) < _LONG_TEXT:
            return [self._pipeline.encode(text, add_special_tokens=False).ids for text in texts]
        # This starts threads, but releases the GIL, for which the engine would be waiting.
        encodings = self._pipeline.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            spelling: str = self._added[token].content
            return spelling.encode()
        piece: str | None = self._pipeline.id_to_token(token)
        if piece is None:
            return b""
        if self._is_byte_level and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        if self._has_byte_pieces and piece in BYTE_PIECES:
            return BYTE_PIECES[piece]
        # Decoders trim the first piece, so put another before this one.
        return self._join("a", piece)[1:].encode()

    def find(self, piece: str) -> int | None:
        token: int | None = self._pipeline.token_to_id(piece)
        return token

    def _join(self, *pieces: str) -> str:
        decoder = self._pipeline.decoder
        return decoder.decode(list(pieces)) if decoder else " ".join(pieces)


class SpaceOnceVocabulary(PipelineVocabulary):
    """A pipeline whose normalizer adds a space after every special token, made to add it only once.

    The tokenizer.json of Llama 2 and its descendants is such a pipeline. transformers corrects it
    on loading, and chat templates are written for the corrected one.
    """

    def __init__(self, pipeline: tokenizers.Tokenizer, size: int) -> None:
        pipeline.normalizer = None
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        super().__init__(pipeline, size)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        # Metaspace takes a leading space for its own, and decoding would then lose it.
        return super().encode_all([" " + text if text.startswith(" ") else text for text in texts])


_MAX_REGEX_CHARACTERS = 20_000  # in all; each can take 3 kB to compile
_MAX_GROWTH = 1000  # times that the rules may lengthen a text; published ones stay under 10
_REGEX = re.compile(r'"Regex"\s*:\s*"((?:[^"\\]|\\.)*+)"')
_ESCAPED_LETTER = re.compile(r"\\u00[4-7]")


def checked_pipeline(text: str) -> tokenizers.Tokenizer:
    """The tokenizer that this JSON describes, unless it could exhaust the memory."""
    spelled_out = json.dumps(json.loads(text)) if _ESCAPED_LETTER.search(text) else text
    if sum(map(len, _REGEX.findall(spelled_out))) > _MAX_REGEX_CHARACTERS:
        raise ValueError(f"its regular expressions have over {_MAX_REGEX_CHARACTERS} characters")
    pipeline = tokenizers.Tokenizer.from_str(text)
    growth = 1
    for part in filter(None, (pipeline.normalizer, pipeline.pre_tokenizer, pipeline.decoder)):
        for rule in _rules(json.loads(part.__getstate__())):
            growth *= _growth(rule)
            if growth > _MAX_GROWTH:
                raise ValueError(f"its rules could make a text over {_MAX_GROWTH} times as long")
    return pipeline


def _rules(rule: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield rule
    for key in "normalizers", "pretokenizers", "decoders":
        for inner in rule.get(key, ()):
            yield from _rules(inner)


def _growth(rule: dict[str, Any]) -> int:
    """How many characters this step of a pipeline may make of one."""
    if rule["type"] == "Replace":
        is_literal = bool(rule["pattern"].get("String"))  # or it may match between all characters
        return max(1, len(rule["content"]) + (0 if is_literal else 1))
    return 2 if rule["type"] == "ByteLevel" else 1
