"""Finding files: on disk, in the Hugging Face cache, or on the hub."""

import glob
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.files import as_path, first_line
from treadle.formats.choice import WHOLE_MODELS, choose_files
from treadle.formats.folder import GENERATION_CONFIG, GGUF_TOKENIZER, INDEX, siblings, weight_files
from treadle.formats.layers import SETTINGS_FILES

_HUB_ID = re.compile(
    r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?(:(?P<tag>\w[\w./-]*))?"
)
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "rwkv_vocab_v20230424.txt", GGUF_TOKENIZER}
TOKENIZER_FILES = {
    *_VOCABULARIES,
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
}


class Wanted(NamedTuple):
    """Among a repository's files."""

    entry: str  # the one to open, or "" for the folder
    needed: Collection[str]
    optional: Collection[str] = ()


# From the repository's name, its files and the id's tag.
Chooser = Callable[[str, list[str], str], Wanted]


def locate(model: str | Path) -> Path:
    """The folder or file of a model, downloaded if it is a hub id that is not cached."""
    return find(model, "model", _model_files)


def find(source: str | Path, kind: str, choose: Chooser) -> Path:
    path = as_path(source)
    with suppress(OSError):
        if source != "" and path.exists():
            return path
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not hub_id or hub_id["repo"].endswith((*WHOLE_MODELS, ".safetensors")):
        raise TreadleError(f"there is no {kind} at '{source}'; give a folder, a file or a hub id")
    place = hub_id["repo"], hub_id["revision"], hub_id["tag"] or ""
    with suppress(Exception):
        if cached := _cached(*place, choose):
            return cached
    try:
        return _download(*place, choose)
    except TreadleError:
        raise
    except Exception as error:  # the client raises its own errors, its transport's and the disk's
        raise TreadleError(
            f"'{source}' is no folder or file here, and downloading it failed "
            f"({first_line(error)}); check the name and the network, and run `hf auth login` for "
            f"a gated {kind}"
        ) from error


def _model_files(repo: str, names: list[str], tag: str) -> Wanted:
    if parts := choose_files(repo, names, tag):
        return Wanted(parts[0], parts)
    if not (weights := weight_files(names)):
        raise TreadleError(f"{repo} has no model's weights; check the name, or add an @branch")
    shards = {part for name in weights for part in siblings(name)}
    vocabulary = sorted(_VOCABULARIES.intersection(names))[:1]
    others = {GENERATION_CONFIG, INDEX, *SETTINGS_FILES, *TOKENIZER_FILES}
    return Wanted("", ["config.json", *shards, *vocabulary], others)


def _cached(repo: str, revision: str | None, tag: str, choose: Chooser) -> Path | None:
    """Without the network. Another program, or a download that was cut short, leaves a part."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    folder = Path(
        snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns=["*"])
    )
    present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    try:
        wanted = choose(
            repo, [file.path for file in get_cached_repo_tree(repo, revision=revision)], tag
        )
    except CachedRepoTreeNotFoundError:  # so what is not here may well be on the hub
        wanted = choose(repo, present, tag)
        if not wanted.entry and _VOCABULARIES.isdisjoint(present):
            return None
    return folder / wanted.entry if set(wanted.needed) <= set(present) else None


def _download(repo: str, revision: str | None, tag: str, choose: Chooser) -> Path:
    from huggingface_hub import model_info, snapshot_download

    # Unlike list_repo_files, this fails at once where there is no network.
    files = model_info(repo, revision=revision).siblings or []
    wanted = choose(repo, [file.rfilename for file in files], tag)
    patterns = [glob.escape(name) for name in (*wanted.needed, *wanted.optional)]
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns), wanted.entry)
