"""The tokenizer of a Hugging Face model folder."""

from pathlib import Path

from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizers.pipeline import (
    PipelineVocabulary,
    SpaceOnceVocabulary,
    checked_pipeline,
)
from treadle.text.tokenizers.sentencepiece import SentencePieceVocabulary
from treadle.text.tokenizers.tokenizer_config import TokenizerConfig, read_fields
from treadle.text.vocabulary import SPACE_MARK, Vocabulary, refusing
from treadle.util.files import as_text, damaged, open_file, read_bytes


def tokenizer_from_folder(folder: Path) -> Tokenizer | None:
    """Read tokenizer.json or, failing that, tokenizer.model. None if the folder has neither."""
    paths = (folder / name for name in ("tokenizer.json", "tokenizer.model"))
    return next((tokenizer_from_file(path) for path in paths if path.exists()), None)


def tokenizer_from_file(path: Path) -> Tokenizer:
    """With the settings that lie beside it."""
    read = _read_sentencepiece if path.suffix == ".model" else _read_pipeline
    with refusing(f"{path} or its settings are damaged", "download the model again"):
        return read(path, TokenizerConfig(path.parent))


def _read_pipeline(path: Path, config: TokenizerConfig) -> Tokenizer:
    with open_file(path) as file, as_text(file, path) as text:
        pipeline = checked_pipeline(text.read())
    pipeline.no_truncation()
    pipeline.no_padding()
    pipeline.add_tokens(config.tokens_to_add(pipeline.get_added_tokens_decoder().values()))
    ids = pipeline.get_vocab()
    if not ids:
        raise damaged(path, "it holds no tokens")
    added = {entry.content for entry in pipeline.get_added_tokens_decoder().values()}
    pipeline.add_special_tokens(sorted((config.special_tokens & ids.keys()) - added))

    normalizer = pipeline.normalizer
    spaces_every_run = normalizer and normalizer.normalize_str("a") == SPACE_MARK + "a"
    corrected = spaces_every_run and _is_corrected_by_transformers(path.parent, config)
    vocabulary = (SpaceOnceVocabulary if corrected else PipelineVocabulary)(
        pipeline, max(ids.values()) + 1
    )

    # The post-processor shows what it puts before a text, which is the BOS.
    sample = pipeline.encode(pipeline.id_to_token(min(ids.values())))
    leading_id = sample.ids[0] if sample.sequence_ids[:1] == [None] else None
    bos_id = leading_id if leading_id is not None else _find_bos(path.parent, config, vocabulary)
    expects_bos = leading_id is not None or config.fields.flag("add_bos_token", False)
    return _assemble(vocabulary, config, config.named_tokens, bos_id, expects_bos)


def _is_corrected_by_transformers(folder: Path, config: TokenizerConfig) -> bool:
    """Whether no space follows a special token. Phi-3 names Llama's class, but keeps the space."""
    is_llama = (config.fields.get("tokenizer_class", str) or "").startswith("LlamaTokenizer")
    is_phi3 = read_fields(folder / "config.json").values.get("model_type") == "phi3"
    return is_llama and not is_phi3 and not config.fields.flag("legacy", False)


def _find_bos(folder: Path, config: TokenizerConfig, vocabulary: Vocabulary) -> int | None:
    if name := config.named_tokens.get("bos_token"):
        return vocabulary.find(name)
    # GPT-2 names its BOS only in the model's config, where other models may leave a placeholder.
    token = read_fields(folder / "config.json").values.get("bos_token_id")
    return token if isinstance(token, int) and token in vocabulary.special_ids else None


def _read_sentencepiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    vocabulary = SentencePieceVocabulary(
        read_bytes(path),
        config.added_tokens(),
        config.special_tokens,
        space_after_added="if it has none" if config.fields.flag("legacy", False) else "never",
    )
    named_tokens = vocabulary.named_tokens | config.named_tokens
    bos_id = vocabulary.find(named_tokens.get("bos_token", ""))
    expects_bos = config.fields.flag("add_bos_token", True)
    return _assemble(vocabulary, config, named_tokens, bos_id, expects_bos)


def _assemble(
    vocabulary: Vocabulary,
    config: TokenizerConfig,
    named_tokens: dict[str, str],
    bos_id: int | None,
    expects_bos: bool,
) -> Tokenizer:
    eos_id = vocabulary.find(named_tokens.get("eos_token", ""))
    return Tokenizer(
        vocabulary,
        config.chat_templates(named_tokens),
        bos_id=bos_id,
        expects_bos=expects_bos,
        end_ids=frozenset(() if eos_id is None else (eos_id,)),
    )
