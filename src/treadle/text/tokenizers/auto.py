"""Which tokenizer a model gets: its own, the one that the user names, or RWKV's usual one."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.text.chat.templates import ChatTemplates
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizers import rwkv_world as world
from treadle.text.tokenizers.from_folder import tokenizer_from_file, tokenizer_from_folder
from treadle.text.tokenizers.from_gguf import tokenizer_from_gguf
from treadle.text.tokenizers.metadata import Metadata
from treadle.util.files import as_path, first_line

_NEOX_REPOSITORY = "EleutherAI/gpt-neox-20b"
_USUAL = {50277: "20B", 50304: "20B", 65536: "world"}  # by the number of logits
_MAX_PADDING = 1 / 32  # of a model's logits
# A blank line ends a turn, so the authors take those out of all but the model's own replies.
_RWKV_CHAT = ChatTemplates(
    r"""
    {%- for message in messages -%}
        {%- set text = message.content.strip() -%}
        {%- if message.role != "assistant" -%}
            {%- set text -%}
                {%- for line in text.splitlines() if line.strip() -%}
                    {{- line ~ ("" if loop.last else "\n") -}}
                {%- endfor -%}
            {%- endset -%}
        {%- endif -%}
        {{- message.role | capitalize ~ ": " ~ text ~ "\n\n" -}}
    {%- endfor -%}
    {{- "Assistant:" if add_generation_prompt -}}
    """,
    None,
    {},
    stops=("\n\nUser:", "\n\nSystem:", "\n\nAssistant:"),
)


class UnavailableError(TreadleError):
    """A tokenizer could not be fetched, which need not stop a user who has token ids."""


def choose_tokenizer(
    source: Path | Mapping[str, Any], name: str | Path | None, logits: int, is_rwkv: bool
) -> Tokenizer | None:
    """The tokenizer for a model with so many logits, or None if it has none.

    `source` is the model's folder or its GGUF metadata, and `name` is the user's `--tokenizer`.
    """
    if name is not None:
        tokenizer: Tokenizer | None = _fitted(name, logits)
    elif isinstance(source, Path):
        tokenizer = _from_folder(source)
    elif source.get("tokenizer.ggml.model") == "rwkv":
        tokenizer = _world(world.world_from_gguf(Metadata(source, "the GGUF file")))
    else:
        tokenizer = tokenizer_from_gguf(source)
    if is_rwkv and not tokenizer and logits in _USUAL:
        tokenizer = _named(_USUAL[logits])
    if is_rwkv and tokenizer and not tokenizer.chat.default:
        tokenizer.chat = _RWKV_CHAT
        tokenizer.end_ids = tokenizer.end_ids or frozenset([world.END_OF_TEXT])
    return tokenizer


def _fitted(name: str | Path, logits: int) -> Tokenizer:
    """The named tokenizer, which is refused unless its size fits the logits."""
    tokenizer = _named(name)
    if not 0 <= logits - tokenizer.size <= logits * _MAX_PADDING:
        raise TreadleError(
            f"the tokenizer {name} has {tokenizer.size} tokens, which does not fit the model's "
            f"{logits}; leave --tokenizer out, or name the one that the model was trained with"
        )
    return tokenizer


def _named(name: str | Path) -> Tokenizer:
    if isinstance(name, str) and name.lower() == "world":
        return _world(world.world_from_file(Path(str(files("rwkv") / world.FILE_NAME))))
    if isinstance(name, str) and name.upper() == "20B":
        return tokenizer_from_file(_neox_file())
    if (path := as_path(name)).is_file():
        is_world = path.suffix == ".txt"
        return _world(world.world_from_file(path)) if is_world else tokenizer_from_file(path)
    if name != "" and (tokenizer := _from_folder(path)):
        return tokenizer
    raise TreadleError(f"there is no tokenizer at '{name}'; give 20B, world, a file or a folder")


def _from_folder(folder: Path) -> Tokenizer | None:
    path = folder / world.FILE_NAME
    return _world(world.world_from_file(path)) if path.exists() else tokenizer_from_folder(folder)


def _world(vocabulary: world.WorldVocabulary) -> Tokenizer:
    end = world.END_OF_TEXT
    return Tokenizer(
        vocabulary, _RWKV_CHAT, bos_id=end, expects_bos=False, end_ids=frozenset([end])
    )


def _neox_file() -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(_NEOX_REPOSITORY, "tokenizer.json"), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(_NEOX_REPOSITORY, "tokenizer.json"))
    except Exception as error:  # the client raises its own errors, its transport's and the disk's
        raise UnavailableError(
            f"downloading the 20B tokenizer from {_NEOX_REPOSITORY} failed ({first_line(error)}); "
            "check the network, or give its tokenizer.json with --tokenizer"
        ) from error
