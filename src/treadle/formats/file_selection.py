"""Which of the files in a folder, or in a hub repository, make the model."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from treadle.errors import TreadleError
from treadle.formats.gguf.header import read_header
from treadle.formats.hf.folder import siblings, weight_files

WHOLE_MODELS = (".gguf", ".pth", ".bin")
_NOT_MODELS = (".", "training_args", "adapter_model", "consolidated")


def choose_files(repo: str, names: list[str], tag: str = "") -> list[str]:
    """The parts of the one-file model that is meant, or none if that is the repository as a whole.

    Nothing is downloaded yet, so names alone tell the models from their sidecars.
    """
    if not tag and _is_folder(names):
        return []
    files = _first_parts(names)
    if tag in files:
        return siblings(tag)
    models = [name for name in files if not has_sidecar_name(name)]
    models = without_marked(models, DOUBTFUL_WORDS - words_of(tag))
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
    """As `choose_files`, for a folder on disk, where headers can tell what names cannot."""
    names = [path.name for path in folder.glob("*")]
    if _is_folder(names):
        return []
    models = _first_parts(names)
    # Small files first: the one that is left is read when it is opened, and need not be twice.
    for name in sorted(models, key=lambda name: _size(folder / name)):
        is_in_doubt = len(models) > 1 or has_sidecar_name(name)
        if is_in_doubt and is_sidecar(folder / name):
            models.remove(name)
    # A drafter may be a whole small model, and then only its name tells.
    models = [name for name in models if not has_sidecar_name(name)] or models
    return _only(str(folder), without_marked(models, DRAFT_WORDS))


def _is_folder(names: list[str]) -> bool:
    weights = weight_files(names)
    has_safetensors = any(name.endswith(".safetensors") for name in weights)
    return has_safetensors or (bool(weights) and "config.json" in names)


def _first_parts(names: list[str]) -> list[str]:
    """The files that could be whole models, with a split one as its first part."""
    paths = map(PurePosixPath, names)
    files = [p for p in paths if p.suffix in WHOLE_MODELS and not p.name.startswith(_NOT_MODELS)]
    return sorted({next(iter(siblings(str(file))), str(file)) for file in files})


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _only(place: str, models: list[str]) -> list[str]:
    if len(models) > 1:
        raise TreadleError(
            f"{place} holds several models ({', '.join(models):.2000}); give the path of one, or "
            "for a hub id add a colon and part of its name"
        )
    return siblings(models[0]) if models else []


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
_SIDECAR_ARCHITECTURE = re.compile("clip|assistant|mtp|eagle|dflash|dspark|draft")
DRAFT_WORDS = {"draft", "drafter"}
# Models have these in their names too, as one does that holds its MTP layers or a merged LoRA.
DOUBTFUL_WORDS = DRAFT_WORDS | {
    *("mtp", "assistant", "eagle3", "dflash", "dspark"),
    *("lora", "adapter", "vocab", "projector", "proj", "vision", "encoder"),
}


def has_sidecar_name(name: str) -> bool:
    """Whether this path within a repository is one that only sidecars have."""
    return bool(_SIDECAR_NAME.search(name))


def without_marked(names: Sequence[str], marks: Collection[str]) -> list[str]:
    """The GGUF files' names less those that have such a word where another name does without it.

    A word that all of them have is part of the model's name. Other formats' names all stay.
    """
    found = {name: words_of(name).intersection(marks) for name in names if name.endswith(".gguf")}
    marked = {name for name in found if any(other < found[name] for other in found.values())}
    return [name for name in names if name not in marked]


def words_of(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def is_sidecar(path: Path) -> bool:
    """Whether a file is no model, by its header if it has a GGUF's, and otherwise by its name."""
    try:
        metadata, tensors = read_header(path)
    except TreadleError:
        return has_sidecar_name(path.name)
    if metadata.get("general.type", "model") != "model":
        return True
    if _SIDECAR_ARCHITECTURE.search(str(metadata.get("general.architecture"))):
        return True
    if metadata.get("split.count") not in (None, 0, 1):
        return False  # its tensors may be in any part
    # A file of MTP layers has the embedding, but only the blocks that follow the model's last.
    has_first_block = any(name.startswith("blk.0.") for name in tensors)
    return not (has_first_block and "token_embd.weight" in tensors)
