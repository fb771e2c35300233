"""A session on disk: a safetensors file whose metadata names its version and its model."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.engine import memory as memories
from treadle.engine.job import Job
from treadle.engine.sequence import TokenSequence
from treadle.errors import TreadleError
from treadle.runtime import Runtime
from treadle.util.files import replacing

Logits = NDArray[np.float32] | None

FORMAT, VERSION = "treadle-session", "2"
_READABLE_VERSIONS = "1", "2"
_PAGE_NAMES = "pages", "window_pages"


def save(
    runtime: Runtime, sequence: TokenSequence, tokens: list[int], logits: Logits, path: Path
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    memory = runtime.engine.call(
        memories.export, sequence, tokens[:-1] if logits is None else tokens
    )
    tensors = {
        "tokens": np.array(tokens, np.int32),
        "cached": np.array([memory.cached], np.int32),
        **dict(zip(_PAGE_NAMES, memory.pages, strict=True)),
        "state": memory.state,
    }
    if logits is not None:
        tensors["logits"] = logits
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "model": runtime.model_files.sample,
        "settings": runtime.state_settings(sequence),
        "checksum": _checksum(tensors),
    }
    if digest := runtime.model_files.digest():
        metadata["weights"] = digest
    try:
        with replacing(path) as draft:
            save_file(tensors, draft, metadata)
    except (OSError, SafetensorError, ValueError) as error:
        raise TreadleError(f"cannot write {path} ({error}); choose another place") from error


def load(runtime: Runtime, sequence: TokenSequence, path: Path) -> tuple[list[int], Logits]:
    """Into a new context. Memory of other settings or shapes is left out, and so recomputed."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            is_same_model = _check_model(runtime, path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != _checksum(tensors):
            raise ValueError("its checksum does not match")
        tokens = runtime.tokens(tensors["tokens"]) if tensors["tokens"].size else []
        pages, logits = [tensors[name] for name in _PAGE_NAMES], tensors.get("logits")
        memory = memories.Memory(int(tensors["cached"].item()), pages, tensors["state"])
        is_alike = metadata["settings"] == runtime.state_settings(sequence)
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        raise TreadleError(f"cannot load the session {path} ({error}); save it again") from error
    if tokens and not is_same_model:
        # Only the tokens can be trusted. They are read now, so that the session opens ready.
        try:
            runtime.engine.run([job := Job(sequence, tokens)])
        except BaseException:
            runtime.engine.abandon(sequence)
            raise
        return tokens, job.logits
    if not (is_same_model and is_alike and _fits(runtime, len(tokens), logits, memory)):
        return tokens, None
    runtime.engine.call(memories.restore, sequence, tokens, memory)
    return tokens, logits


def _fits(runtime: Runtime, length: int, logits: Logits, memory: memories.Memory) -> bool:
    shapes = [each.shape for each in (*memory.pages, memory.state)]
    return (
        0 <= memory.cached <= length
        and shapes == runtime.engine.call(memories.shapes, memory.cached)
        and (logits is None or logits.shape == (runtime.vocabulary,))
    )


def _check_format(path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise TreadleError(f"{path} is not a session; give a file written by Session.save")
    if metadata["version"] not in _READABLE_VERSIONS:
        raise TreadleError(
            f"{path} is a session of version {metadata['version']:.20}, and this treadle reads "
            f"up to version {VERSION}; upgrade treadle"
        )


def _check_model(runtime: Runtime, path: Path, metadata: dict[str, str]) -> bool:
    """Refuse another model's session. Returns whether it is known to be this model's."""
    files = runtime.model_files
    if metadata["model"] == files.sample:
        if "weights" not in metadata or not (digest := files.digest()):
            return False
        if metadata["weights"] == digest:
            return True
    raise TreadleError(f"{path} was saved from another model; load it with that one")


def _checksum(tensors: dict[str, NDArray[Any]]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return f"{checksum:08x}"
