"""The tokenizer of a Hugging Face folder: its vocabulary, and the small files beside that."""

from collections.abc import Iterable
from itertools import compress
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from treadle.text.chat.templates import ChatTemplates
from treadle.text.tokenizer import Framing, Tokenizer
from treadle.text.tokenizers.encoders import wordpiece
from treadle.text.tokenizers.hf_tokenizers import (
    PipelineVocabulary,
    SpaceOnceVocabulary,
    checked_pipeline,
)
from treadle.text.tokenizers.metadata import Metadata
from treadle.text.tokenizers.sentencepiece import SentencePieceVocabulary
from treadle.text.vocabulary import SPACE_MARK, Vocabulary, refusing
from treadle.util.files import (
    as_text,
    damaged,
    open_file,
    read_bytes,
    read_optional_json,
    read_text,
)

_NAMED_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def _read_metadata(path: Path) -> Metadata:
    """The settings in an optional JSON file."""
    return Metadata(read_optional_json(path), str(path))


class TokenizerConfig:
    """A folder's `tokenizer_config.json`, the older files that it replaced, and the templates."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.settings = _read_metadata(folder / "tokenizer_config.json")
        # `added_tokens_decoder` replaced two older files, which may linger with stale contents.
        self._listed = self.settings.get("added_tokens_decoder", dict)
        older = {} if self._listed else _read_metadata(folder / "special_tokens_map.json").values
        names = Metadata({**self.settings.values, **older}, f"the tokenizer files of {folder}")
        self.named_tokens = {
            key: _added_token(names, key, names.values[key]).content
            for key in _NAMED_TOKENS
            if names.values.get(key)
        }
        key = "additional_special_tokens"
        more = [_added_token(names, key, entry).content for entry in names.get(key, list) or []]
        self.special_tokens = {*self.named_tokens.values(), *more}

    def added_tokens(self) -> dict[int, AddedToken]:
        """The added tokens by id, in that order."""
        if self._listed:
            source, key, entries = self.settings, "added_tokens_decoder", self._listed
        else:
            source, key = _read_metadata(self._folder / "added_tokens.json"), "an entry"
            entries = {str(token): content for content, token in source.values.items()}
        if not all(token.isdecimal() and len(token) < 10 for token in entries):
            raise source.invalid(key, "has an id that no token can have")
        added = {int(token): _added_token(source, key, entry) for token, entry in entries.items()}
        for entry in added.values():
            entry.special = entry.special or entry.content in self.special_tokens
        return dict(sorted(added.items()))

    def tokens_to_add(self, present: Iterable[AddedToken]) -> list[AddedToken]:
        """The added tokens for a tokenizer.json that has these already.

        added_tokens.json has no flags such as `rstrip`, so it must not replace tokens that do.
        """
        kept = set() if self._listed else {entry.content for entry in present}
        return [entry for entry in self.added_tokens().values() if entry.content not in kept]

    def chat_templates(self, named_tokens: dict[str, str]) -> ChatTemplates:
        """The tokenizer's templates as transformers ranks them, or else the processor's."""
        inline = _inline_templates(self.settings)
        default = self._read_template("additional_chat_templates/default.jinja")
        default = default or self._read_template("chat_template.jinja")
        tool_use = self._read_template("additional_chat_templates/tool_use.jinja")
        if not default:  # a file replaces all the templates of the config, which may be stale
            default, tool_use = inline.get("default", str), tool_use or inline.get("tool_use", str)
        for name in "processor_config.json", "chat_template.json":
            if not default:
                older = _inline_templates(_read_metadata(self._folder / name))
                default = older.get("default", str)
                tool_use = tool_use or older.get("tool_use", str)
        return ChatTemplates(default, tool_use, named_tokens)

    def _read_template(self, name: str) -> str | None:
        path = self._folder / name
        return read_text(path) if path.exists() else None


def _inline_templates(owner: Metadata) -> Metadata:
    """A JSON file's templates by name. It may have one, a dict of them, or a list with names."""
    key = "chat_template"
    value = owner.values.get(key)
    if isinstance(value, list):
        named = {
            str(entry.get("name")): entry.get("template") for entry in owner.list_of(key, dict)
        }
    else:
        named = value if isinstance(value, dict) else {"default": owner.get(key, str)}
    return Metadata(named, f"the chat templates of {owner.source}")


def _added_token(owner: Metadata, key: str, entry: Any) -> AddedToken:
    """A token given as its text, or as a dict of its text and flags."""
    source = Metadata(entry if isinstance(entry, dict) else {"content": entry}, owner.source)
    content = source.values.get("content")
    if not isinstance(content, str):
        raise owner.invalid(key, "has a token with no text")
    flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
    return AddedToken(content, **{flag: source.flag(flag, False) for flag in flags})


def tokenizer_from_folder(folder: Path) -> Tokenizer | None:
    """The folder's tokenizer.json or, failing that, its tokenizer.model or vocab.txt, if any."""
    paths = (folder / name for name in ("tokenizer.json", "tokenizer.model"))
    found = next((tokenizer_from_file(path) for path in paths if path.exists()), None)
    return found or (_read_wordpiece(path) if (path := folder / "vocab.txt").exists() else None)


def tokenizer_from_file(path: Path) -> Tokenizer:
    """The tokenizer in a `.json` or `.model` file, with the settings that lie beside it."""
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
    vocabulary_class = SpaceOnceVocabulary if corrected else PipelineVocabulary
    vocabulary = vocabulary_class(pipeline, max(ids.values()) + 1)

    # The post-processor shows what it puts before a text, which is the BOS.
    sample = pipeline.encode(some_text := str(pipeline.id_to_token(min(ids.values()))))
    leading_id = sample.ids[0] if sample.sequence_ids[:1] == [None] else None
    bos_id = leading_id if leading_id is not None else _find_bos(path.parent, config, vocabulary)
    expects_bos = leading_id is not None or config.settings.flag("add_bos_token", False)
    framing = _framing(pipeline, some_text)
    return _assemble(vocabulary, config, config.named_tokens, bos_id, expects_bos, framing)


def _framing(pipeline: tokenizers.Tokenizer, text: str) -> Framing:
    """What the post-processor puts around this text, and between two of it."""
    single, pair = pipeline.encode(text), pipeline.encode(text, text)
    added, in_pair = (list(compress(each.ids, each.special_tokens_mask)) for each in (single, pair))
    before = [*single.special_tokens_mask, 0].index(0)
    between = in_pair[before : len(in_pair) - (len(added) - before)]
    return Framing(added[:before], between, added[before:], has_types=pair.type_ids[-1:] == [1])


def _read_wordpiece(path: Path) -> Tokenizer | None:
    """BERT's first form of vocabulary, which has a piece on each line. None for another kind."""
    with refusing(f"{path} or its settings are damaged", "download the model again"):
        config, pieces = TokenizerConfig(path.parent), read_text(path).rstrip("\n").split("\n")
        roles = "unk", "cls", "sep", "pad", "mask"
        names = [config.named_tokens.get(f"{r}_token", f"[{r.upper()}]") for r in roles]
        if not set(names[:3]).issubset(pieces):
            return None
        added = (AddedToken(name, special=True) for name in names if name in pieces)
        lowercases = config.settings.flag("do_lower_case", True)
        strips = config.settings.get("strip_accents", bool)
        vocabulary = wordpiece(pieces, added, names[0], lowercases, strips)
        first, last = pieces.index(names[1]), pieces.index(names[2])
        framing = Framing([first], [last], [last], has_types=True)
        return _assemble(vocabulary, config, config.named_tokens, first, True, framing)


def _is_corrected_by_transformers(folder: Path, config: TokenizerConfig) -> bool:
    """Whether no space follows a special token. Phi-3 names Llama's class, but keeps the space."""
    is_llama = (config.settings.get("tokenizer_class", str) or "").startswith("LlamaTokenizer")
    is_phi3 = _read_metadata(folder / "config.json").values.get("model_type") == "phi3"
    return is_llama and not is_phi3 and not config.settings.flag("legacy", False)


def _find_bos(folder: Path, config: TokenizerConfig, vocabulary: Vocabulary) -> int | None:
    if name := config.named_tokens.get("bos_token"):
        return vocabulary.find(name)
    # GPT-2 names its BOS only in the model's config, where other models may leave a placeholder.
    token = _read_metadata(folder / "config.json").values.get("bos_token_id")
    return token if isinstance(token, int) and token in vocabulary.special_ids else None


def _read_sentencepiece(path: Path, config: TokenizerConfig) -> Tokenizer:
    vocabulary = SentencePieceVocabulary(
        read_bytes(path),
        config.added_tokens(),
        config.special_tokens,
        space_after_added="if it has none" if config.settings.flag("legacy", False) else "never",
    )
    named_tokens = vocabulary.named_tokens | config.named_tokens
    bos_id = vocabulary.find(named_tokens.get("bos_token", ""))
    expects_bos = config.settings.flag("add_bos_token", True)
    return _assemble(vocabulary, config, named_tokens, bos_id, expects_bos, Framing())


def _assemble(
    vocabulary: Vocabulary,
    config: TokenizerConfig,
    named_tokens: dict[str, str],
    bos_id: int | None,
    expects_bos: bool,
    framing: Framing,
) -> Tokenizer:
    eos_id = vocabulary.find(named_tokens.get("eos_token", ""))
    if not framing.before and bos_id is not None and expects_bos:
        framing = framing._replace(before=[bos_id])
    if not framing.after and eos_id is not None and config.settings.values.get("add_eos_token"):
        framing = framing._replace(after=[eos_id])
    return Tokenizer(
        vocabulary,
        config.chat_templates(named_tokens),
        bos_id=bos_id,
        expects_bos=expects_bos,
        end_ids=frozenset(() if eos_id is None else (eos_id,)),
        framing=framing,
    )
