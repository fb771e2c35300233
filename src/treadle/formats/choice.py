"""Which of the files in a folder, or in a hub repository, make the model."""

import re
from pathlib import PurePosixPath

from treadle.errors import TreadleError
from treadle.formats.folder import siblings, weight_files

WHOLE_MODELS = (".gguf", ".pth", ".bin")
_NOT_MODELS = (".", "mmproj", "training_args", "adapter_model", "consolidated", "imatrix")


def choose_files(place: str, names: list[str], tag: str = "") -> list[str]:
    """The parts of the one-file model that is meant, or none if that is the folder as a whole."""
    weights = weight_files(names)
    is_folder = "config.json" in names or any(name.endswith(".safetensors") for name in weights)
    if weights and is_folder and not tag:
        return []
    paths = map(PurePosixPath, names)
    files = [p for p in paths if p.suffix in WHOLE_MODELS and not p.name.startswith(_NOT_MODELS)]
    models = sorted({next(iter(siblings(str(file))), str(file)) for file in files})
    pattern = re.compile(rf"(?<![^\W_]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    chosen = [tag] if tag in models else [m for m in models if not tag or pattern.search(m)]
    if len(chosen) == 1:
        return siblings(chosen[0])
    if not chosen and not tag:
        return []
    problem = "several models" if chosen else f"no model named like {tag}"
    raise TreadleError(
        f"{place} holds {problem} ({', '.join(chosen or models):.2000}); give the path of one, or "
        "for a hub id add a colon and part of its name"
    )
