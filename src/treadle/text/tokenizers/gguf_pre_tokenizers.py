"""The pre-tokenizers of GGUF's BPE vocabularies: the rules that split a text into words.

A file only names its rule, in `tokenizer.ggml.pre`. To add one, give it a row in `PRE_TOKENIZERS`,
with the regular expressions of the model's `tokenizer.json`.
"""

from dataclasses import dataclass, replace

from treadle.errors import TreadleError


@dataclass(frozen=True)
class PreTokenizer:
    """How a family of models splits a text into words, and what else its files leave unsaid."""

    patterns: tuple[str, ...]  # each splits further what those before it left
    # A word that is in the vocabulary is one token, whether or not the merges lead to it.
    ignore_merges: bool = False
    nfc: bool = False  # the text is first normalized to Unicode's NFC
    expects_bos: bool = False  # for files that do not say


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
    """The pattern of GPT-4 and its like, whose words ignore case."""
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}|{signs}|{_SPACES}",)


def _cased(word: str, number: str) -> tuple[str]:
    """The pattern of GPT-4o and its like, where a capital starts a word."""
    return (rf"{word}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_CL100K = PreTokenizer(_uncased(_THREE_DIGITS))
PRE_TOKENIZERS = {
    ("gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "trillion", "roberta-bpe"): PreTokenizer(
        (_GPT2,)
    ),
    ("mpt", "olmo", "modern-bert"): PreTokenizer((_GPT2,), nfc=True),
    ("smollm", "starcoder", "refact", "command-r", "minerva-7b"): PreTokenizer((_DIGIT, _GPT2)),
    ("dbrx", "smaug-bpe"): _CL100K,
    ("glm4", "glm5"): replace(_CL100K, ignore_merges=True),
    ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3", "midm-2.0"): replace(
        _CL100K, ignore_merges=True, expects_bos=True
    ),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer(_uncased(_DIGIT), nfc=True),
    ("kormo", "megrez"): PreTokenizer(_uncased(_DIGIT)),
    ("qwen35",): PreTokenizer(_uncased(_DIGIT, r"\p{L}\p{M}"), nfc=True),
    ("tekken", "pixtral"): PreTokenizer(
        _cased(_CASED_WORD, _DIGIT), ignore_merges=True, expects_bos=True
    ),
    ("gpt-4o", "llama4"): PreTokenizer(
        _cased(f"(?:{_CASED_WORD}){_CONTRACTION}?", _THREE_DIGITS), ignore_merges=True
    ),
    ("deepseek-v3",): PreTokenizer(
        (_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_WORD)
    ),
    ("deepseek-coder",): PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
_BY_NAME = {name: rule for names, rule in PRE_TOKENIZERS.items() for name in names}


def pre_tokenizer(name: str) -> PreTokenizer:
    """The one with this name. None is guessed, since a wrong one makes a model quietly worse."""
    if name not in _BY_NAME:
        raise TreadleError(
            f"the GGUF's pre-tokenizer {name!r} is not supported; use the model's Hugging Face "
            f"folder, or a GGUF with one of {', '.join(sorted(_BY_NAME))}"
        )
    return _BY_NAME[name]
