"""Which of the files in a folder, or in a hub repository, are the model.

A sidecar is a GGUF file beside a model that is no model itself: a multimodal projector, a draft
head, an importance matrix, an adapter or a bare vocabulary. On the hub only its name can tell.
"""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from treadle.errors import TreadleError
from treadle.formats.checkpoint import shard_names
from treadle.formats.gguf.model import read_shards, sidecar_kind
from treadle.formats.hf.folder import weight_files

WHOLE_MODELS = (".gguf", ".pth", ".bin")
_NOT_MODELS = (".", "training_args", "adapter_model", "consolidated")
_SIDECAR_NAME = re.compile(
    r"""
      mmproj
    | (^|/) (mtp|eagle3|dflash|dspark|ggml-vocab) [-_./]
    | (^|/) imatrix [^/]* $
    | \.imatrix \.\w+ $
    | ^ (?!.*q\d) .* imatrix \.\w+ $  # with a type such as Q4_K, it is a model made with one
    """,
    re.IGNORECASE | re.VERBOSE,
)
_MTP_FILE = re.compile(r"(^|/)mtp[-./].*gguf$", re.IGNORECASE)
_HEAD_WORDS = {"mtp", "assistant"}
_MMPROJ_FILE = re.compile(r"mmproj.*\.gguf$", re.IGNORECASE)
_PROJECTOR_WORDS = {"mmproj", "model", "gguf", "f16", "bf16", "f32", "q8", "0"}  # tell no model
_MOST_OPENED = 4  # files beside a model, to see whether they are its draft head or its projector
_DRAFT_WORDS = {"draft", "drafter"}
# Models have these in their names too, as one does that holds its MTP layers or a merged LoRA.
_DOUBTFUL_WORDS = _DRAFT_WORDS | {
    *("mtp", "assistant", "eagle3", "dflash", "dspark"),
    *("lora", "adapter", "vocab", "projector", "proj", "vision", "encoder"),
}


def choose_files(repo: str, names: list[str], tag: str = "") -> list[str]:
    """The shards of the one-file model that a hub id means, or none if it means the whole folder.

    `names` are the repository's files, and `tag` is what follows the id's colon.
    """
    if not tag and _is_folder(names):
        return []
    files = _first_shards(names)
    if tag in files:
        return shard_names(tag)
    models = [name for name in files if not _SIDECAR_NAME.search(name)]
    models = _without_marked(models, _DOUBTFUL_WORDS - _words(tag))
    if not tag:
        return _only(repo, models)
    pattern = re.compile(rf"(?<![^\W_]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    if chosen := [name for name in models if pattern.search(name)]:
        return _only(repo, chosen)
    problem = f"{repo} holds no model named like {tag} ({', '.join(models):.2000})"
    if passed_over := [name for name in files if pattern.search(name)]:
        problem += f", and {passed_over[0]} is named like a projector, drafter or other sidecar"
    raise TreadleError(f"{problem}; after the colon give part of a model's name, or a whole name")


def choose_local_files(folder: Path) -> list[str]:
    """The shards of a folder's one-file model, or none if the folder as a whole is the model."""
    names = [path.name for path in folder.glob("*")]
    if _is_folder(names):
        return []
    models = _first_shards(names)
    # Small files first: the one that is left is read when it is opened, and need not be twice.
    for name in sorted(models, key=lambda name: _size(folder / name)):
        if len(models) > 1 and _is_sidecar(folder / name):
            models.remove(name)
    # A draft model may be a whole small model, and then only its name tells.
    models = [name for name in models if not _SIDECAR_NAME.search(name)] or models
    return _only(str(folder), _without_marked(models, _DRAFT_WORDS))


def choose_draft_head(model: str, names: list[str]) -> list[str]:
    """The shards of the draft head that a repository has for one of its GGUF files, if any."""
    heads = [name for name in _first_shards(names) if _MTP_FILE.search(name)]
    is_wanted = heads and model.endswith(".gguf") and model not in heads
    return shard_names(_likely_heads(model, heads)[0]) if is_wanted else []


def choose_projector(model: str, names: list[str]) -> list[str]:
    """The shards of the mmproj file that a repository has for one of its GGUF files, if any."""
    projectors = _likely_projectors(model, _first_shards(names))
    return shard_names(projectors[0]) if projectors and model.endswith(".gguf") else []


def draft_heads_beside(model: Path) -> list[Path]:
    """What may be the draft head of a model's file or folder, by its name, the likeliest first."""
    model = _file_meant(model)
    folder, names = _neighbours(model)
    found = [folder / name for name in _likely_heads(model.name, names)[:_MOST_OPENED]]
    assistant = Path(f"{folder}-assistant")
    is_there = os.path.isdir(assistant)  # noqa: PTH112  (false, too, where it may not be looked at)
    return [*found, assistant] if is_there else found


def projectors_beside(model: Path) -> list[Path]:
    """What may be the mmproj file of a GGUF model, by its name, the likeliest first."""
    model = _file_meant(model)
    folder, names = _neighbours(model)
    return [folder / name for name in _likely_projectors(model.name, names)[:_MOST_OPENED]]


def _file_meant(model: Path) -> Path:
    """The first file of a folder's one-file model, or else this very file or folder."""
    chosen = choose_local_files(model) if model.is_dir() else []
    return model.absolute() / chosen[0] if chosen else model.absolute()


def _neighbours(model: Path) -> tuple[Path, set[str]]:
    """A model's folder, and the first shards of the other files of its kind in or near that."""
    if model.suffix == ".gguf":
        folder, patterns = model.parent, ["*.gguf", "[Mm][Tt][Pp]/*.gguf"]
        if _words(folder.name) <= _words(model.name):  # a folder for one type, such as Q4_K_M
            patterns += [f"../{each}" for each in patterns]
    else:
        folder, patterns = model if model.is_dir() else model.parent, ["*.safetensors"]
    names = {str(path.relative_to(folder)) for each in patterns for path in folder.glob(each)}
    return folder, {shard_names(name)[0] for name in names} - {shard_names(model.name)[0]}


def _likely_projectors(model: str, names: Collection[str]) -> list[str]:
    """Those named like projectors: first the ones whose names say least that the model's does not.

    So one that is named for the model or for none comes before another model's. Then 16 bits do.
    """

    def rank(name: str) -> tuple[int, int, bool, str]:
        own = _words(name) - _PROJECTOR_WORDS
        is_half = not _words(name).isdisjoint({"f16", "bf16"})
        return len(own - _words(model)), -len(own), not is_half, name

    return sorted((name for name in names if _MMPROJ_FILE.search(name)), key=rank)


def _likely_heads(model: str, names: Collection[str]) -> list[str]:
    """Those named like draft heads: first by what they share with the model's name, then Q8_0."""

    def rank(name: str) -> tuple[bool, int, bool, str]:
        shared = _words(name) & _words(model)
        return not _MTP_FILE.search(name), -len(shared), "q8" not in _words(name), name

    return sorted((name for name in names if _words(name) & _HEAD_WORDS), key=rank)


def _is_folder(names: list[str]) -> bool:
    """Whether these files make a Hugging Face folder."""
    weights = weight_files(names)
    has_safetensors = any(name.endswith(".safetensors") for name in weights)
    return has_safetensors or (bool(weights) and "config.json" in names)


def _first_shards(names: list[str]) -> list[str]:
    """The files that could be whole models, with a split one as its first shard."""
    paths = map(PurePosixPath, names)
    files = [p for p in paths if p.suffix in WHOLE_MODELS and not p.name.startswith(_NOT_MODELS)]
    return sorted({shard_names(str(file))[0] for file in files})


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _only(place: str, models: list[str]) -> list[str]:
    if len(models) > 1:
        raise TreadleError(
            f"{place} holds several models ({', '.join(models):.2000}); give the path of one, or "
            "for a hub id add a colon and part of its name"
        )
    return shard_names(models[0]) if models else []


def _without_marked(names: Sequence[str], marks: Collection[str]) -> list[str]:
    """The names, less the GGUF files that have one of these words where another does without it.

    A word that all of them have is part of the model's name.
    """
    found = {name: _words(name).intersection(marks) for name in names if name.endswith(".gguf")}
    marked = {name for name in found if any(other < found[name] for other in found.values())}
    return [name for name in names if name not in marked]


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def _is_sidecar(path: Path) -> bool:
    """Whether a file is no model, by its header if it has a GGUF's, and otherwise by its name."""
    try:
        return sidecar_kind(*read_shards(path)) is not None
    except TreadleError:
        return bool(_SIDECAR_NAME.search(path.name))
