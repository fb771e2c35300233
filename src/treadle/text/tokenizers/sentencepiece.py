"""A vocabulary run by the `sentencepiece` library, which knows nothing of added tokens."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

from tokenizers import AddedToken

from treadle.text.tokenizers.sentencepiece_file import spacing_field
from treadle.text.vocabulary import BYTE_PIECES, SPACE_MARK

# When the text after an added token gets a leading space, as the text at the start does.
SpaceAfterAdded = Literal["never", "if it has none", "always"]


def _load(model: bytes) -> Any:
    import sentencepiece  # Most models do without it.

    processor = sentencepiece.SentencePieceProcessor()
    processor.load_from_serialized_proto(model)
    return processor


class SentencePieceVocabulary:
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
        return _load(self._model + spacing_field(add_space=False, collapse=False))
