"""Which of the files in a folder, or in a hub repository, make the model."""

import re
from pathlib import Path, PurePosixPath

from treadle.errors import TreadleError
from treadle.formats.gguf import sidecars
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
    models = [name for name in files if not sidecars.has_sidecar_name(name)]
    models = sidecars.without_marked(models, sidecars.DOUBTFUL_WORDS - sidecars.words_of(tag))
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
        is_in_doubt = len(models) > 1 or sidecars.has_sidecar_name(name)
        if is_in_doubt and sidecars.is_sidecar(folder / name):
            models.remove(name)
    # A drafter may be a whole small model, and then only its name tells.
    models = [name for name in models if not sidecars.has_sidecar_name(name)] or models
    return _only(str(folder), sidecars.without_marked(models, sidecars.DRAFT_WORDS))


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
