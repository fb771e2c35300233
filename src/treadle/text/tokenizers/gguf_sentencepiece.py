"""A GGUF's SentencePiece vocabulary, written back into the model file that it was made from."""

import math
from collections.abc import Mapping

from tokenizers import AddedToken

from treadle.text.tokenizers.fields import Fields
from treadle.text.tokenizers.sentencepiece import (
    Kind,
    SentencePieceVocabulary,
    SpaceAfterAdded,
    bpe_field,
    piece_field,
    spacing_field,
)
from treadle.text.vocabulary import BYTE_PIECES, SPACE_MARK


def sentencepiece_vocabulary(
    metadata: Fields,
    pieces: list[str],
    kinds: list[int],
    added: Mapping[int, AddedToken],
    space_after_added: SpaceAfterAdded,
) -> SentencePieceVocabulary:
    model = bytearray()
    seen: set[str] = set()
    for piece, score, kind in zip(pieces, _scores(metadata, pieces), kinds, strict=True):
        if not piece or piece in seen:
            # The library refuses these, yet the ids after them have to stay in place.
            piece, kind = f"<unused piece {len(seen)}>", Kind.UNUSED
        seen.add(piece)
        model += piece_field(piece, score, kind)
    model += bpe_field(byte_fallback=BYTE_PIECES.keys() <= seen)
    model += spacing_field(
        add_space=metadata.flag("tokenizer.ggml.add_space_prefix", True),
        collapse=metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False),
    )
    return SentencePieceVocabulary(bytes(model), added, space_after_added=space_after_added)


def _scores(metadata: Fields, pieces: list[str]) -> list[float]:
    key = "tokenizer.ggml.scores"
    scores = metadata.list_of(key, float, len(pieces))
    if not all(map(math.isfinite, scores)):
        raise metadata.invalid(key, "has an entry that is not a finite number")
    if len(set(scores)) > 1:
        return scores
    # A file made from tokenizer.json has no real scores. Pieces lie in the order of their merges,
    # except that runs of spaces merge last.
    return [
        -token if piece.strip(SPACE_MARK) else -len(pieces) for token, piece in enumerate(pieces)
    ]
