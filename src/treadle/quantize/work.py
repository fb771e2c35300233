"""Files of work in progress. Each is there whole or not at all, which is how a run resumes."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.errors import TreadleError
from treadle.util.files import read_json, replacing

Arrays = dict[str, NDArray[Any]]


def save_arrays(path: Path, /, **arrays: Any) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def load_arrays(path: Path) -> Arrays:
    try:
        with np.load(path) as arrays:
            return dict(arrays)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise TreadleError(
            f"{path} is missing or damaged; delete {path.parent} and convert again"
        ) from error


def claim(folder: Path, purpose: Mapping[str, Any]) -> None:
    """Make a folder for this purpose, or check that the one there was made for it."""
    note = folder / "purpose.json"
    folder.mkdir(parents=True, exist_ok=True)
    if note.exists():
        if changed := [key for key, value in read_json(note).items() if purpose.get(key) != value]:
            raise TreadleError(
                f"{folder} holds work for another {changed[0]}; delete it, or name another folder"
            )
    elif any(not path.name.startswith(".treadle-") for path in folder.iterdir()):
        raise TreadleError(f"{folder} holds other files; move them, or name another folder")
    else:
        with replacing(note) as draft:
            draft.write_text(json.dumps(purpose))
