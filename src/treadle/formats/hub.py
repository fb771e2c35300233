"""Finding a model: on disk, in the Hugging Face cache, or on the hub."""

import glob
import re
from contextlib import suppress
from pathlib import Path

from treadle.errors import TreadleError
from treadle.files import as_path, first_line
from treadle.formats.choice import WHOLE_MODELS, choose_files
from treadle.formats.folder import siblings, weight_files

_HUB_ID = re.compile(
    r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?(:(?P<tag>\w[\w./-]*))?"
)
_TOKENIZERS = {"tokenizer.json", "tokenizer.model", "rwkv_vocab_v20230424.txt"}
_SETTINGS = {
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
}


def locate(model: str | Path) -> Path:
    """The folder or file of a model, downloaded if it is a hub id that is not cached."""
    path = as_path(model)
    with suppress(OSError):
        if model != "" and path.exists():
            return path
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not hub_id or hub_id["repo"].endswith((*WHOLE_MODELS, ".safetensors")):
        raise TreadleError(f"there is no model at '{model}'; give a folder, a file or a hub id")
    repo, revision, tag = hub_id["repo"], hub_id["revision"], hub_id["tag"] or ""
    # A cached model starts without the network.
    with suppress(Exception):
        if cached := _cached(repo, revision, tag):
            return cached
    try:
        return _download(repo, revision, tag)
    except TreadleError:
        raise
    except Exception as error:  # the client raises its own errors, its transport's and the disk's
        raise TreadleError(
            f"'{model}' is no folder or file here, and downloading it failed "
            f"({first_line(error)}); check the name and the network, and run `hf auth login` for "
            "a gated model"
        ) from error


def _cached(repo: str, revision: str | None, tag: str) -> Path | None:
    """Other programs may have cached only part of a model."""
    from huggingface_hub import snapshot_download

    wanted = {"allow_patterns": ["config.json"]} if not tag else {"ignore_patterns": ["*"]}
    folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, **wanted))  # type: ignore[call-overload]
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
    if tag:
        parts = choose_files(repo, names, tag)
        return folder / parts[0] if set(parts) <= set(names) else None
    parts = [part for name in weight_files(names) for part in siblings(name)]
    is_whole = parts and {"config.json", *parts} <= set(names) and _TOKENIZERS.intersection(names)
    return folder if is_whole else None


def _download(repo: str, revision: str | None, tag: str) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    names = list_repo_files(repo, revision=revision)
    parts = choose_files(repo, names, tag)
    wanted = parts or [*weight_files(names), *_SETTINGS, *_TOKENIZERS]
    patterns = list(map(glob.escape, wanted))
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns), *parts[:1])
