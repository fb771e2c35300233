"""What a conversion writes: the model's folder, the files that it resumes from, and its progress.

Each file is there whole or not at all.
"""

import json
import sys
import time
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from treadle.errors import TreadleError
from treadle.formats import Checkpoint
from treadle.formats.hf.folder import GENERATION_CONFIG, GGUF_TOKENIZER, INDEX
from treadle.formats.hub import TOKENIZER_FILES
from treadle.quantize.blocks import slabs
from treadle.util.files import read_bytes, read_json, replacing
from treadle.weights import FloatCoding, StoredMatrix
from treadle.weights.dense import F16, F32

Arrays = dict[str, NDArray[Any]]

_SHARD_BYTES = 500_000_000


def small_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The tokenizer, its chat templates and the settings for sampling, by their files' names."""
    source, sampling = checkpoint.vocabulary, checkpoint.generation_config
    files = {GENERATION_CONFIG: as_json(sampling)} if sampling else {}
    if isinstance(source, Path):
        paths = {name: source / name for name in TOKENIZER_FILES}
        return files | {name: read_bytes(path) for name, path in paths.items() if path.exists()}
    metadata = {key: value for key, value in source.items() if key.startswith("tokenizer.")}
    if metadata and "general.name" in source:  # by which Phi-3's tokenizer is known
        metadata["general.name"] = source["general.name"]
    return files | ({GGUF_TOKENIZER: json.dumps(metadata).encode()} if metadata else {})


def as_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def plain_coding(matrix: StoredMatrix) -> FloatCoding:
    """The float type in which a tensor that is not quantized is written."""
    return matrix.float_coding or (F32 if matrix.shape[0] == 1 else F16)


def plain_tensor(matrix: StoredMatrix) -> NDArray[Any]:
    values = np.concatenate([slab.astype(plain_coding(matrix).dtype) for slab in slabs(matrix)])
    return values[0] if len(values) == 1 else values


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as draft:
            draft.write_bytes(content)


def write_shards(folder: Path, batches: Iterable[Arrays]) -> None:
    """Write tensors to safetensors files, with one shard in memory at a time."""
    contents: list[list[str]] = []
    shard: Arrays = {}
    total = 0

    def flush() -> None:
        write_files(folder, {str(len(contents)): save(shard, {"format": "pt"})})
        contents.append(list(shard))
        shard.clear()

    for batch in batches:
        size = sum(tensor.nbytes for tensor in batch.values())
        if shard and size + sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            flush()
        shard |= {name: np.asarray(tensor, order="C") for name, tensor in batch.items()}
        total += size
    flush()
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for index, names in enumerate(contents):
        file = f"model-{index + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    listing = {"metadata": {"total_size": total}, "weight_map": places}
    write_files(folder, {INDEX: as_json(listing)})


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


def reporter(activity: str, total: int, done: int = 0) -> Callable[[int], None]:
    """A function to call with each amount of work done. It prints lines that also suit a log."""
    started, before, shown = time.monotonic(), done, -1

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if (percent := 100 * done // total) == shown:
            return
        shown, line = percent, f"{activity}: {percent}%"
        if before < done < total:
            seconds = (time.monotonic() - started) * (total - done) / (done - before)
            left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
            line += f", about {left} left"
        if sys.stderr.isatty():
            print(f"{line:50}", end="\r" if done < total else "\n", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    advance(0)
    return advance
