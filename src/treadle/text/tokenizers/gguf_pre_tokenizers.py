"""A GGUF's BPE vocabulary. The file only names the rule that splits text into words."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from treadle.errors import TreadleError
from treadle.text.tokenizers.hf_tokenizers import PipelineVocabulary
from treadle.text.tokenizers.metadata import Fields
from treadle.text.vocabulary import SPACE_MARK


@dataclass(frozen=True)
class WordRule:
    # Each pattern cuts further what those before it left.
    patterns: tuple[str, ...]
    # A word that is in the vocabulary is one token, whether or not the merges lead to it.
    ignore_merges: bool = False
    nfc: bool = False
    # For files that do not say.
    expects_bos: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORD = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)


def _uncased(number: str, letters: str = r"\p{L}") -> tuple[str]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}|{signs}|{_SPACES}",)


def _cased(word: str, number: str) -> tuple[str]:
    return (rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_CL100K = WordRule(_uncased(_THREE_DIGITS))
_FAMILIES = {
    ("gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion"): WordRule((_GPT2,)),
    ("mpt", "olmo"): WordRule((_GPT2,), nfc=True),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): WordRule((_DIGIT, _GPT2)),
    ("dbrx", "smaug-bpe"): _CL100K,
    ("glm4", "glm5"): replace(_CL100K, ignore_merges=True),
    ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "midm-2.0"): replace(
        _CL100K, ignore_merges=True, expects_bos=True
    ),
    ("qwen2", "deepseek-r1-qwen"): WordRule(_uncased(_DIGIT), nfc=True),
    ("kormo", "megrez"): WordRule(_uncased(_DIGIT)),
    ("qwen35",): WordRule(_uncased(_DIGIT, r"\p{L}\p{M}"), nfc=True),
    ("tekken", "pixtral"): WordRule(
        _cased(_CASED_WORD, _DIGIT), ignore_merges=True, expects_bos=True
    ),
    ("gpt-4o", "llama4"): WordRule(
        _cased(f"(?:{_CASED_WORD}){_CONTRACTION}?", _THREE_DIGITS), ignore_merges=True
    ),
    ("deepseek-v3",): WordRule((_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORD)),
    ("deepseek-coder",): WordRule(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names}


def word_rule(metadata: Fields) -> WordRule:
    # A wrong rule gives plausible ids and a quietly worse model, so nothing is guessed.
    name = metadata.get("tokenizer.ggml.pre", str) or "default"
    if name not in _RULES:
        raise TreadleError(
            f"the GGUF's pre-tokenizer {name!r} is not supported; use the model's Hugging Face "
            f"folder, or a GGUF with one of {', '.join(sorted(_RULES))}"
        )
    return _RULES[name]


def merging_pipeline(metadata: Fields, pieces: list[str], **options: Any) -> tokenizers.Tokenizer:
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


def whole_text_vocabulary(
    metadata: Fields, pieces: list[str], added: Mapping[int, AddedToken]
) -> PipelineVocabulary:
    """Gemma 4 merges characters without cutting words, and spells unknown ones in bytes."""
    pipeline = merging_pipeline(metadata, pieces, byte_fallback=True)
    pipeline.normalizer = normalizers.Replace(" ", SPACE_MARK)
    spaces = decoders.Replace(SPACE_MARK, " ")
    pipeline.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse()])
    pipeline.add_tokens(list(added.values()))
    return PipelineVocabulary(pipeline, len(pieces))


def byte_level_vocabulary(
    metadata: Fields, pieces: list[str], added: Mapping[int, AddedToken], rule: WordRule
) -> PipelineVocabulary:
    pipeline = merging_pipeline(metadata, pieces, ignore_merges=rule.ignore_merges)
    if rule.nfc:
        pipeline.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_tokens(list(added.values()))
    return PipelineVocabulary(pipeline, len(pieces))
