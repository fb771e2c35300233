"""The tokenizer that a GGUF file carries in its metadata."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken

from treadle.errors import TreadleError
from treadle.text.chat.templates import ChatTemplates
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizers.gguf_pre_tokenizers import (
    byte_level_vocabulary,
    whole_text_vocabulary,
    word_rule,
)
from treadle.text.tokenizers.metadata import Fields
from treadle.text.tokenizers.sentencepiece import (
    Kind,
    SentencePieceVocabulary,
    SpaceAfterAdded,
    bpe_field,
    piece_field,
    spacing_field,
)
from treadle.text.vocabulary import BYTE_PIECES, SPACE_MARK, Vocabulary, refusing

# The full list of end tokens is in generation_config.json, which a GGUF does not keep.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<|EOT|>",
    "<EOT>",
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
    "<|return|>",
    "<|call|>",
    "<|tool_response>",
)
_ADDED_KINDS = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
# Phi-3's other added tokens swallow the whitespace after them, which a GGUF has no way to record.
_PHI3_KEEPS_WHITESPACE = ("<unk>", "<s>", "<|endoftext|>")
_PHI3_NAME = re.compile(r"phi-?3|\bphi 3", re.IGNORECASE)


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer | None:
    """Build the tokenizer from a GGUF's key-values. None if they hold no vocabulary."""
    fields = Fields(metadata, "the GGUF file")
    model = fields.get("tokenizer.ggml.model", str)
    if model in (None, "none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama", "gemma4"):
        raise TreadleError(
            f"the GGUF's tokenizer {model!r} is not supported, only gpt2, llama and gemma4; "
            "use the model's Hugging Face folder"
        )
    with refusing("the GGUF's vocabulary is damaged", "download the model again"):
        return _build(fields, str(model))


def _build(metadata: Fields, model: str) -> Tokenizer:
    pieces = metadata.list_of("tokenizer.ggml.tokens", str)
    if not pieces:
        raise metadata.invalid("tokenizer.ggml.tokens", "is missing or empty")
    roles = _read_roles(metadata, pieces, has_usual_names=model == "llama")
    kinds = _read_kinds(metadata, pieces, roles.get("unknown"))
    named_ids = set(roles.values())
    is_phi3 = _is_phi3(metadata, model)
    added = {
        token: AddedToken(
            pieces[token],
            special=kind != Kind.USER_DEFINED or token in named_ids,
            rstrip=is_phi3 and pieces[token] not in _PHI3_KEEPS_WHITESPACE,
            normalized=False,
        )
        for token, kind in enumerate(kinds)
        if kind in _ADDED_KINDS or token in named_ids
    }
    end_ids = {token for role, token in roles.items() if role in ("eos", "eot", "eom")}
    has_channels = any(entry.content == "<|channel|>" for entry in added.values())
    for token, entry in added.items():
        if entry.content in _END_TOKENS:
            entry.special = True
            if not (has_channels and entry.content == "<|end|>"):  # there, it ends the reasoning
                end_ids.add(token)

    vocabulary: Vocabulary
    if model == "gemma4":
        vocabulary, usually_expects_bos = whole_text_vocabulary(metadata, pieces, added), True
    elif model == "gpt2":
        rule = word_rule(metadata)
        vocabulary = byte_level_vocabulary(metadata, pieces, added, rule)
        usually_expects_bos = rule.expects_bos
    else:
        vocabulary = sentencepiece_vocabulary(
            metadata, pieces, kinds, added, space_after_added="always" if is_phi3 else "never"
        )
        usually_expects_bos = True
    variables = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
    chat = ChatTemplates(
        metadata.get("tokenizer.chat_template", str),
        metadata.get("tokenizer.chat_template.tool_use", str),
        {name: pieces[roles[role]] for role, name in variables.items() if role in roles},
    )
    return Tokenizer(
        vocabulary,
        chat,
        bos_id=roles.get("bos"),
        expects_bos=metadata.flag("tokenizer.ggml.add_bos_token", usually_expects_bos),
        end_ids=frozenset(end_ids),
    )


def _is_phi3(metadata: Fields, model: str) -> bool:
    """Whether the vocabulary is Phi-3's. llama.cpp goes by the name, which fine-tunes change.

    Phi-4 has the same architecture, but not a SentencePiece vocabulary.
    """
    if model == "llama" and metadata.values.get("general.architecture") == "phi3":
        return True
    return bool(_PHI3_NAME.search(str(metadata.values.get("general.name"))))


def _read_roles(metadata: Fields, pieces: list[str], has_usual_names: bool) -> dict[str, int]:
    """The ids of the BOS, the EOS and their like."""
    usual = {"unknown": "<unk>", "bos": "<s>", "eos": "</s>"} if has_usual_names else {}
    roles = {role: pieces.index(piece) for role, piece in usual.items() if piece in pieces}
    for role in "unknown", "bos", "eos", "eot", "eom":
        token = metadata.token_id(f"tokenizer.ggml.{role}_token_id", len(pieces))
        if token is not None:
            roles[role] = token
    return roles


def _read_kinds(metadata: Fields, pieces: list[str], unknown_id: int | None) -> list[int]:
    key = "tokenizer.ggml.token_type"
    kinds = metadata.list_of(key, int, len(pieces)) or [
        Kind.BYTE if piece in BYTE_PIECES else Kind.NORMAL for piece in pieces
    ]
    if not set(kinds) <= set(Kind):
        raise metadata.invalid(key, "has an entry that is no kind of token")
    # SentencePiece needs exactly one unknown token, but converters mark none, or the padding too.
    if unknown_id is not None:
        kinds = [Kind.CONTROL if kind == Kind.UNKNOWN else kind for kind in kinds]
        kinds[unknown_id] = Kind.UNKNOWN
    return kinds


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
