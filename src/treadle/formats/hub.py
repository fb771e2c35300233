"""Finding a model or an adapter: on disk, in the Hugging Face cache, or on the hub."""

import glob
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from treadle.errors import TreadleError
from treadle.files import as_path, first_line
from treadle.formats.choice import WHOLE_MODELS, choose_files
from treadle.formats.folder import GGUF_TOKENIZER, siblings, weight_files

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # the first is preferred

_HUB_ID = re.compile(
    r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?(:(?P<tag>\w[\w./-]*))?"
)
_TOKENIZERS = {"tokenizer.json", "tokenizer.model", "rwkv_vocab_v20230424.txt", GGUF_TOKENIZER}
_TOKENIZER_SETTINGS = {
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
}
_SETTINGS = {
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "model.safetensors.index.json",
    *_TOKENIZER_SETTINGS,
}
TOKENIZER_FILES = {*_TOKENIZERS, *_TOKENIZER_SETTINGS, "additional_chat_templates/tool_use.jinja"}


def locate(model: str | Path) -> Path:
    """The folder or file of a model, downloaded if it is a hub id that is not cached."""
    return _locate(model, "model", _cached, _download)


def locate_adapter(adapter: str | Path) -> Path:
    """The same for an adapter. The tag of its hub id names a folder or a file in the repository."""
    return _locate(adapter, "adapter", _cached_adapter, _download_adapter)


def _locate(
    model: str | Path,
    kind: str,
    find: Callable[[str, str | None, str], Path | None],
    download: Callable[[str, str | None, str], Path],
) -> Path:
    path = as_path(model)
    with suppress(OSError):
        if model != "" and path.exists():
            return path
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if not hub_id or hub_id["repo"].endswith((*WHOLE_MODELS, ".safetensors")):
        raise TreadleError(f"there is no {kind} at '{model}'; give a folder, a file or a hub id")
    repo, revision, tag = hub_id["repo"], hub_id["revision"], hub_id["tag"] or ""
    # A cached model starts without the network.
    with suppress(Exception):
        if cached := find(repo, revision, tag):
            return cached
    try:
        return download(repo, revision, tag)
    except TreadleError:
        raise
    except Exception as error:  # the client raises its own errors, its transport's and the disk's
        raise TreadleError(
            f"'{model}' is no folder or file here, and downloading it failed "
            f"({first_line(error)}); check the name and the network, and run `hf auth login` for "
            f"a gated {kind}"
        ) from error


def _cached(repo: str, revision: str | None, tag: str) -> Path | None:
    """Other programs may have cached only part of a model."""
    from huggingface_hub import snapshot_download

    wanted = {"allow_patterns": ["config.json"]} if not tag else {"ignore_patterns": ["*"]}
    folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, **wanted))  # type: ignore[call-overload]
    names = _names_in(folder)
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


def _adapter_files(names: list[str], tag: str) -> list[str]:
    """Those that are needed among a repository's files, the weights first; none if any lacks."""
    folder = f"{tag}/" if tag else ""
    weights = [name for name in (tag, *(folder + n for n in ADAPTER_WEIGHTS)) if name in names]
    if not weights or weights[0].endswith(".pth"):
        return weights
    config = Path(weights[0]).with_name(ADAPTER_CONFIG).as_posix()
    return [weights[0], config] if config in names else []


def _cached_adapter(repo: str, revision: str | None, tag: str) -> Path | None:
    from huggingface_hub import snapshot_download

    folder = Path(
        snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns=["*"])
    )
    files = _adapter_files(_names_in(folder), tag)
    return folder / files[0] if files else None


def _download_adapter(repo: str, revision: str | None, tag: str) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    if not (files := _adapter_files(list_repo_files(repo, revision=revision), tag)):
        raise TreadleError(
            f"{repo} has no adapter {f'at {tag}' if tag else 'at its top'}; name the adapter's "
            f"folder or .pth file, as in {repo}:FOLDER"
        )
    patterns = list(map(glob.escape, files))
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns), files[0])


def _names_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
