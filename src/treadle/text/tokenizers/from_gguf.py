"""The tokenizer that a GGUF file carries in its metadata."""

import math
import re
from collections.abc import Mapping
from itertools import starmap
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from treadle.errors import TreadleError
from treadle.text.chat.templates import ChatTemplates
from treadle.text.tokenizer import Framing, Tokenizer
from treadle.text.tokenizers import encoders
from treadle.text.tokenizers.gguf_pre_tokenizers import PreTokenizer, pre_tokenizer
from treadle.text.tokenizers.hf_tokenizers import PipelineVocabulary
from treadle.text.tokenizers.metadata import Metadata
from treadle.text.tokenizers.sentencepiece import (
    SentencePieceVocabulary,
    TokenType,
    bpe_model,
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
_MODELS = "gpt2", "llama", "gemma4", "bert", "t5"
_ENCODER_ROLES = "cls", "seperator"  # as the format spells it
_ADDED_TYPES = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
# Phi-3's other added tokens swallow the whitespace after them, which a GGUF has no way to record.
_PHI3_KEEPS_WHITESPACE = ("<unk>", "<s>", "<|endoftext|>")
_PHI3_NAME = re.compile(r"phi-?3|\bphi 3", re.IGNORECASE)


def tokenizer_from_gguf(metadata: Mapping[str, Any]) -> Tokenizer | None:
    """The tokenizer in a GGUF's metadata, or None if that holds no vocabulary."""
    checked = Metadata(metadata, "the GGUF file")
    model = checked.get("tokenizer.ggml.model", str)
    if model in (None, "none", "no_vocab"):
        return None
    if model not in _MODELS:
        raise TreadleError(
            f"the GGUF's tokenizer {model!r} is not supported, only {', '.join(_MODELS)}; "
            "use the model's Hugging Face folder"
        )
    with refusing("the GGUF's vocabulary is damaged", "download the model again"):
        return _build(checked, str(model))


def _build(metadata: Metadata, model: str) -> Tokenizer:
    pieces = metadata.list_of("tokenizer.ggml.tokens", str)
    if not pieces:
        raise metadata.invalid("tokenizer.ggml.tokens", "is missing or empty")
    roles = _read_roles(metadata, pieces, has_usual_names=model in ("llama", "t5"))
    types = _read_types(metadata, pieces, roles.get("unknown"))
    named_ids = set(roles.values())
    is_phi3 = _is_phi3(metadata, model)
    added = {
        token: AddedToken(
            pieces[token],
            special=kind != TokenType.USER_DEFINED or token in named_ids,
            rstrip=is_phi3 and pieces[token] not in _PHI3_KEEPS_WHITESPACE,
            normalized=False,
        )
        for token, kind in enumerate(types)
        if kind in _ADDED_TYPES or token in named_ids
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
        vocabulary, usually_expects_bos = _gemma4_vocabulary(metadata, pieces, added), True
    elif model == "bert":
        vocabulary, usually_expects_bos = _wordpiece_vocabulary(metadata, pieces, added), True
    elif model == "t5":
        vocabulary, usually_expects_bos = _unigram_vocabulary(metadata, pieces, added, roles), True
    elif model == "gpt2":
        rule = pre_tokenizer(metadata.get("tokenizer.ggml.pre", str) or "default")
        vocabulary = _byte_level_vocabulary(metadata, pieces, added, rule)
        usually_expects_bos = rule.expects_bos
    else:
        proto = _sentencepiece_model(metadata, pieces, types)
        vocabulary = SentencePieceVocabulary(
            proto, added, space_after_added="always" if is_phi3 else "never"
        )
        usually_expects_bos = True
    variables = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token"}
    chat = ChatTemplates(
        metadata.get("tokenizer.chat_template", str),
        metadata.get("tokenizer.chat_template.tool_use", str),
        {name: pieces[roles[role]] for role, name in variables.items() if role in roles},
        rerank=metadata.get("tokenizer.chat_template.rerank", str),
    )
    expects_bos = metadata.flag("tokenizer.ggml.add_bos_token", usually_expects_bos)
    return Tokenizer(
        vocabulary,
        chat,
        bos_id=roles.get("bos"),
        expects_bos=expects_bos,
        end_ids=frozenset(end_ids),
        infill_ids=_read_infill_ids(metadata, len(pieces)),
        framing=_framing(metadata, model, roles, expects_bos),
    )


def _framing(metadata: Metadata, model: str, roles: dict[str, int], expects_bos: bool) -> Framing:
    """An encoder's follows from its kind, as converters have often left the flags out."""
    first, last = ([roles[role]] if role in roles else [] for role in ("bos", "eos"))
    architecture = metadata.values.get("general.architecture")
    if architecture not in ("bert", "modern-bert"):
        ends = metadata.values.get("tokenizer.ggml.add_eos_token")
        return Framing(first if expects_bos else (), (), last if ends else ())
    size = len(metadata.values["tokenizer.ggml.tokens"])
    start, end = (metadata.token_id(f"tokenizer.ggml.{r}_token_id", size) for r in _ENCODER_ROLES)
    first, last = first if start is None else [start], last if end is None else [end]
    is_roberta = architecture == "bert" and model != "bert"
    return Framing(first, last + last if is_roberta else last, last, has_types=model == "bert")


def _is_phi3(metadata: Metadata, model: str) -> bool:
    """Whether the vocabulary is Phi-3's. llama.cpp goes by the name, which fine-tunes change.

    Phi-4 has the same architecture, but not a SentencePiece vocabulary.
    """
    if model == "llama" and metadata.values.get("general.architecture") == "phi3":
        return True
    return bool(_PHI3_NAME.search(str(metadata.values.get("general.name"))))


def _read_roles(metadata: Metadata, pieces: list[str], has_usual_names: bool) -> dict[str, int]:
    """The ids of the BOS, the EOS and their like."""
    usual = {"unknown": "<unk>", "bos": "<s>", "eos": "</s>"} if has_usual_names else {}
    roles = {role: pieces.index(piece) for role, piece in usual.items() if piece in pieces}
    for role in "unknown", "bos", "eos", "eot", "eom":
        token = metadata.token_id(f"tokenizer.ggml.{role}_token_id", len(pieces))
        if token is not None:
            roles[role] = token
    return roles


def _read_infill_ids(metadata: Metadata, size: int) -> dict[str, int]:
    """The fill-in-the-middle tokens. Older files have other keys for the first three."""
    keys = {"prefix": "pre", "suffix": "suf", "middle": "mid"}
    keys |= {f"fim_{role}": role for role in ("pre", "suf", "mid", "pad", "rep", "sep")}
    ids = (
        (role, metadata.values.get(f"tokenizer.ggml.{key}_token_id")) for key, role in keys.items()
    )
    # A bad one must not keep the model from all its other work.
    return {role: token for role, token in ids if type(token) is int and 0 <= token < size}


def _read_types(metadata: Metadata, pieces: list[str], unknown_id: int | None) -> list[int]:
    """Each token's `TokenType`."""
    key = "tokenizer.ggml.token_type"
    types = metadata.list_of(key, int, len(pieces)) or [
        TokenType.BYTE if piece in BYTE_PIECES else TokenType.NORMAL for piece in pieces
    ]
    if not set(types) <= set(TokenType):
        raise metadata.invalid(key, "has an entry that is no kind of token")
    # SentencePiece needs exactly one unknown token, but converters mark none, or the padding too.
    if unknown_id is not None:
        types = [TokenType.CONTROL if kind == TokenType.UNKNOWN else kind for kind in types]
        types[unknown_id] = TokenType.UNKNOWN
    return types


def _bpe_pipeline(metadata: Metadata, pieces: list[str], **options: Any) -> tokenizers.Tokenizer:
    """A BPE model with the file's merges, and as yet no other step."""
    ids = dict(zip(pieces, range(len(pieces)), strict=True))
    key = "tokenizer.ggml.merges"
    merges = metadata.list_of(key, str)
    if key not in metadata.values:
        raise metadata.invalid(key, "is missing")
    pairs = [merge.partition(" ")[::2] for merge in merges]
    # The library checks the two halves of a merge, but can panic over an unknown result.
    if not all(map(ids.__contains__, map("".join, pairs))):
        raise metadata.invalid(key, "makes a token that is not in the vocabulary")
    return tokenizers.Tokenizer(models.BPE(ids, pairs, **options))


def _gemma4_vocabulary(
    metadata: Metadata, pieces: list[str], added: Mapping[int, AddedToken]
) -> PipelineVocabulary:
    """Gemma 4's BPE, which merges characters across words, and spells unknown ones in bytes."""
    pipeline = _bpe_pipeline(metadata, pieces, byte_fallback=True)
    pipeline.normalizer = normalizers.Replace(" ", SPACE_MARK)
    spaces = decoders.Replace(SPACE_MARK, " ")
    pipeline.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse()])
    pipeline.add_tokens(list(added.values()))
    return PipelineVocabulary(pipeline, len(pieces))


def _byte_level_vocabulary(
    metadata: Metadata, pieces: list[str], added: Mapping[int, AddedToken], rule: PreTokenizer
) -> PipelineVocabulary:
    """Byte-level BPE, as GPT-2 has it."""
    pipeline = _bpe_pipeline(metadata, pieces, ignore_merges=rule.ignore_merges)
    if rule.nfc:
        pipeline.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_tokens(list(added.values()))
    return PipelineVocabulary(pipeline, len(pieces))


def _wordpiece_vocabulary(
    metadata: Metadata, pieces: list[str], added: Mapping[int, AddedToken]
) -> PipelineVocabulary:
    """BERT's. The file marks the pieces that start a word, and not those that continue one."""

    def spelling(token: int, piece: str) -> str:
        if piece.startswith(SPACE_MARK):
            return piece[1:]
        return piece if token in added else f"##{piece}"

    spellings = list(starmap(spelling, enumerate(pieces)))
    own = (AddedToken(spellings[token], special=entry.special) for token, entry in added.items())
    unknown = metadata.token_id("tokenizer.ggml.unknown_token_id", len(pieces))
    # Older files do not say, but a vocabulary for lowercased text has no capital to start a word.
    lowercases = metadata.flag("tokenizer.ggml.normalizer.lowercase", "A" not in spellings)
    strips = metadata.get("tokenizer.ggml.normalizer.strip_accents", bool)
    name = "[UNK]" if unknown is None else spellings[unknown]
    return encoders.wordpiece(spellings, own, name, lowercases, strips)


def _unigram_vocabulary(
    metadata: Metadata, pieces: list[str], added: Mapping[int, AddedToken], roles: dict[str, int]
) -> PipelineVocabulary:
    scores = metadata.list_of("tokenizer.ggml.scores", float, len(pieces))
    character_map = metadata.list_of("tokenizer.ggml.precompiled_charsmap", int)
    return encoders.unigram(
        list(zip(pieces, scores, strict=True)),
        added.values(),
        roles.get("unknown"),
        bytes(byte & 255 for byte in character_map),
        metadata.flag("tokenizer.ggml.add_space_prefix", True),
    )


def _sentencepiece_model(metadata: Metadata, pieces: list[str], types: list[int]) -> bytes:
    """The `tokenizer.model` that this vocabulary was made from."""
    entries: list[tuple[str, float, int]] = []
    seen: set[str] = set()
    for piece, score, kind in zip(pieces, _scores(metadata, pieces), types, strict=True):
        if not piece or piece in seen:
            # The library refuses these, yet the ids after them have to stay in place.
            piece, kind = f"<unused piece {len(seen)}>", TokenType.UNUSED
        seen.add(piece)
        entries.append((piece, score, kind))
    return bpe_model(
        entries,
        add_space=metadata.flag("tokenizer.ggml.add_space_prefix", True),
        collapse=metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False),
    )


def _scores(metadata: Metadata, pieces: list[str]) -> list[float]:
    """Each piece's score. Higher ones merge first."""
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
