"""A session on disk: a safetensors file whose metadata names its version and its model."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import BLANK
from treadle.engine.engine import Memory
from treadle.engine.scheduler import Context
from treadle.errors import TreadleError
from treadle.files import replacing
from treadle.runtime import Runtime

FORMAT, VERSION = "treadle-session", "1"
_PAGE_NAMES = "pages", "window_pages"


def save(runtime: Runtime, context: Context, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    context, memory = runtime.engine.export(context)
    tensors = {
        "tokens": np.array(context.tokens, np.int32),
        "cached": np.array([memory.cached], np.int32),
        **dict(zip(_PAGE_NAMES, memory.pages, strict=True)),
        "state": memory.state,
    }
    if context.logits is not None:
        tensors["logits"] = context.logits
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "model": runtime.fingerprint,
        "settings": runtime.state_settings,
        "checksum": _checksum(tensors),
    }
    try:
        with replacing(path) as draft:
            save_file(tensors, draft, metadata)
    except (OSError, SafetensorError, ValueError) as error:
        raise TreadleError(f"cannot write {path} ({error}); choose another place") from error


def load(runtime: Runtime, path: Path) -> Context:
    """Memory made under other settings is left out, and so recomputed from the tokens."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_origin(runtime, path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != _checksum(tensors):
            raise ValueError("its checksum does not match")
        context = Context(runtime.tokens(tensors["tokens"]) if tensors["tokens"].size else [])
        if metadata["settings"] != runtime.state_settings:
            return context
        context.logits = tensors.get("logits")
        memory = Memory(
            int(tensors["cached"].item()), [tensors[name] for name in _PAGE_NAMES], tensors["state"]
        )
        _check_fit(runtime, context, memory)
    except (OSError, SafetensorError, ValueError, TypeError, KeyError) as error:
        raise TreadleError(f"cannot load the session {path} ({error}); save it again") from error
    runtime.engine.restore(context, memory)
    return context


def _check_fit(runtime: Runtime, context: Context, memory: Memory) -> None:
    backend, cached, logits = runtime.engine.backend, memory.cached, context.logits
    counts = runtime.engine.page_counts(cached)
    shapes = [(n, *backend.read_pages(kind, []).shape[1:]) for kind, n in enumerate(counts)]
    fits = 0 <= cached <= len(context.tokens) - (logits is None and cached > 0)
    if not fits or [pages.shape for pages in memory.pages] != shapes:
        raise ValueError("its pages do not match its tokens")
    if memory.state.shape != backend.read_state(BLANK).shape:
        raise ValueError("its state does not match the model")
    if logits is not None and logits.shape != (runtime.vocabulary,):
        raise ValueError("its logits do not match the vocabulary")


def _check_origin(runtime: Runtime, path: Path, metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise TreadleError(f"{path} is not a session; give a file written by Session.save")
    if metadata["version"] != VERSION:
        raise TreadleError(f"{path} is a session of version {metadata['version']}; upgrade treadle")
    if metadata["model"] != runtime.fingerprint:
        raise TreadleError(f"{path} was saved from another model; load it with that one")


def _checksum(tensors: dict[str, NDArray[Any]]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return f"{checksum:08x}"
