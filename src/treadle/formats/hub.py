"""Finding a model's files: on disk, in the Hugging Face cache, or on the hub."""

import glob
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.formats.checkpoint import shard_names
from treadle.formats.file_selection import (
    WHOLE_MODELS,
    choose_draft_head,
    choose_files,
    choose_projector,
)
from treadle.formats.hf import sentence_transformers
from treadle.formats.hf.folder import GENERATION_CONFIG, GGUF_TOKENIZER, INDEX, weight_files
from treadle.formats.hf.towers import PROCESSOR_FILES
from treadle.formats.quant.safetensors_formats import SETTINGS_FILES
from treadle.util.files import as_path, first_line, read_optional_json
from treadle.util.progress import download_bar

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
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "processor_config.json",
}


class Wanted(NamedTuple):
    """The files to fetch from a repository."""

    entry: str  # the one to open, or "" for the folder
    files: Collection[str]
    extras: Collection[str] = ()  # come with a download, but a cached copy is whole without them


class _Cached(NamedTuple):
    """A cached snapshot with the weights. Another program, or a cut download, leaves files out."""

    path: Path
    commit: str
    lacking: Collection[str]


# Picks the files, given the repository's name, all its files and the id's tag.
Chooser = Callable[[str, list[str], str], Wanted]


def locate(model: str | Path) -> Path:
    """The folder or file of a model, downloaded if it is a hub id that is not cached."""
    return find(model, "model", _model_files)


def find(source: str | Path, kind: str, choose: Chooser) -> Path:
    """The path of a local file or folder, or of a hub id's files. Errors call it a `kind`.

    A whole cached copy is found without the network.
    """
    path = as_path(source)
    with suppress(OSError):
        if source != "" and path.exists():
            return path
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not hub_id or hub_id["repo"].endswith((*WHOLE_MODELS, ".safetensors")):
        raise TreadleError(f"there is no {kind} at '{source}'; give a folder, a file or a hub id")
    repo, revision, tag = hub_id["repo"], hub_id["revision"], hub_id["tag"] or ""
    cached = None
    with suppress(Exception):  # whatever is wrong with the cache, the hub may still answer
        cached = _cached(repo, revision, tag, choose)
    if cached and not cached.lacking:
        return cached.path
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        if cached:  # at its own commit, since a newer one may mean new weights
            with suppress(RevisionNotFoundError):
                return _download(repo, cached.commit, tag, choose)
        return _download(repo, revision, tag, choose)
    except TreadleError:
        raise
    except Exception as error:  # the client raises its own errors, its transport's and the disk's
        if cached:
            raise TreadleError(
                f"the cached copy of '{source}' lacks {', '.join(sorted(cached.lacking))}, and "
                f"asking the hub failed ({first_line(error)}); run this once with the network, or "
                f"give the path {cached.path} to use the copy as it is"
            ) from error
        raise TreadleError(
            f"'{source}' is no folder or file here, nor whole in the cache, and downloading it "
            f"failed ({first_line(error)}); check the name and the network, and run "
            f"`hf auth login` for a gated {kind}"
        ) from error


def _model_files(repo: str, names: list[str], tag: str) -> Wanted:
    if shards := choose_files(repo, names, tag):
        extras = [*choose_draft_head(shards[0], names), *choose_projector(shards[0], names)]
        return Wanted(shards[0], shards, extras)
    if not (weights := weight_files(names)):
        raise TreadleError(f"{repo} has no model's weights; check the name, or add an @branch")
    optional = {GENERATION_CONFIG, INDEX, *SETTINGS_FILES, *TOKENIZER_FILES}
    files = {"config.json", *weights, *optional.intersection(names)}
    files |= sentence_transformers.own_files(names)
    if _VOCABULARIES.isdisjoint(names):
        files |= {"vocab.txt"}.intersection(names)
    others = {"mtp.safetensors", "model_mtp.safetensors", *PROCESSOR_FILES}
    return Wanted("", files, others.intersection(names))


def _cached(repo: str, revision: str | None, tag: str, choose: Chooser) -> _Cached | None:
    """What the cache has, found without the network."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    folder = Path(
        snapshot_download(repo, revision=revision, local_files_only=True, ignore_patterns=["*"])
    )
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    try:
        names = {file.path for file in get_cached_repo_tree(repo, revision=revision)}
    except CachedRepoTreeNotFoundError:  # transformers and older clients keep no listing
        names = present | _likely_files(repo, folder, present)
    wanted = choose(repo, sorted(names), tag)
    lacking = set(wanted.files) - present
    if lacking and (wanted.entry or weight_files(lacking)):
        return None
    lacking = {name for name in lacking if not _is_redundant(name, folder)}
    return _Cached(folder / wanted.entry, folder.name, lacking)


def _likely_files(repo: str, folder: Path, present: set[str]) -> set[str]:
    """The files that a model usually has, less those that the hub has answered with a 404."""
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    names = {"config.json", GENERATION_CONFIG, "tokenizer_config.json"}
    names.update(*map(shard_names, weight_files(present)))
    if _VOCABULARIES.isdisjoint(present):
        names |= {"tokenizer.json", "tokenizer.model"}
    if _may_be_pooled(repo, folder):
        names.remove(GENERATION_CONFIG)
        names.add(sentence_transformers.MODULES)
    elif not _has_template(folder):
        names.add("chat_template.jinja")
        if "vision_config" in read_optional_json(folder / "config.json"):
            names.add("chat_template.json")
    return {
        name
        for name in names
        if try_to_load_from_cache(repo, name, revision=folder.name) is not _CACHED_NO_EXIST
    }


def _may_be_pooled(repo: str, folder: Path) -> bool:
    """Whether it looks like an embedding model or a reranker, whose own files others pass over."""
    model_type = read_optional_json(folder / "config.json").get("model_type")
    return "bert" in str(model_type) or bool(re.search("embedding|rerank", repo, re.IGNORECASE))


def _is_redundant(name: str, folder: Path) -> bool:
    """Whether the folder is whole without this file, which other programs do not fetch."""
    if name == "processor_config.json":  # most multimodal models have one, and few a template in it
        return True
    if name == "chat_template.json":
        return _has_template(folder)
    if name in SETTINGS_FILES:
        return "quantization_config" in read_optional_json(folder / "config.json")
    replacements = {INDEX: "model.safetensors", "tokenizer.model": "tokenizer.json"}
    return name in replacements and (folder / replacements[name]).exists()


def _has_template(folder: Path) -> bool:
    """Whether the tokenizer has a chat template of its own, which a processor's cannot replace."""
    if (folder / "chat_template.jinja").exists():
        return True
    return bool(read_optional_json(folder / "tokenizer_config.json").get("chat_template"))


def _download(repo: str, revision: str | None, tag: str, choose: Chooser) -> Path:
    from huggingface_hub import model_info, snapshot_download

    # Unlike list_repo_files, this fails at once where there is no network.
    names = [file.rfilename for file in model_info(repo, revision=revision).siblings or []]
    wanted = choose(repo, names, tag)
    patterns = [glob.escape(name) for name in {*wanted.files, *wanted.extras}]
    folder = Path(
        snapshot_download(
            repo, revision=revision, allow_patterns=patterns, tqdm_class=download_bar()
        )
    )
    # If the connection breaks before it has a listing, the client returns whatever is cached.
    for name in sorted(set(wanted.files).intersection(names)):
        if not (folder / name).exists():
            raise ConnectionError(f"{name} did not arrive")
    return folder / wanted.entry
