"""The vocabularies of encoders, from lists of their pieces: WordPiece and Unigram."""

from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from treadle.text.tokenizers.hf_tokenizers import PipelineVocabulary


def wordpiece(
    pieces: Sequence[str],
    added: Iterable[AddedToken],
    unknown: str,
    lowercases: bool,
    strips_accents: bool | None,
) -> PipelineVocabulary:
    """BERT's. A piece that continues a word starts with ##. By default, accents go with case."""
    ids = {piece: token for token, piece in enumerate(pieces)}
    pipeline = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    pipeline.normalizer = normalizers.BertNormalizer(
        lowercase=lowercases, strip_accents=strips_accents
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    pipeline.add_tokens(list(added))
    return PipelineVocabulary(pipeline, len(pieces))


def unigram(
    scored: Sequence[tuple[str, float]],
    added: Iterable[AddedToken],
    unknown_id: int | None,
    character_map: bytes,
    adds_space: bool,
) -> PipelineVocabulary:
    """XLM-RoBERTa's. `character_map` is SentencePiece's compiled normalization."""
    pipeline = tokenizers.Tokenizer(models.Unigram(list(scored), unknown_id, byte_fallback=False))
    mapped = [normalizers.Precompiled(character_map)] if character_map else []
    trimmed = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    pipeline.normalizer = normalizers.Sequence([*mapped, *trimmed])
    scheme = "always" if adds_space else "never"
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    pipeline.decoder = decoders.Metaspace(prepend_scheme=scheme)
    pipeline.add_tokens(list(added))
    return PipelineVocabulary(pipeline, len(scored))
