"""A session: a sequence that is kept between calls, and its file. See docs/session-files.md."""

import weakref
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.engine import cache_transfer
from treadle.engine.core import still_generating
from treadle.engine.generation import Piece
from treadle.engine.job import Job, Result
from treadle.engine.sampling.params import Sampling
from treadle.engine.sequence import TokenSequence
from treadle.errors import TreadleError
from treadle.runtime import Prompt, Runtime
from treadle.text.placeholders import PromptImage, from_numbered, to_numbered
from treadle.util.files import as_path, replacing
from treadle.util.images import ImageData


class Session:
    """All that was fed and generated so far. `LLM.session` makes one.

    Threads may share it: their calls take turns. While a stream is open, calls that would compute
    are refused, as its reader might never come back.
    """

    def __init__(
        self,
        runtime: Runtime,
        sequence: TokenSequence,
        tokens: list[int],
        logits: NDArray[np.float32] | None = None,
    ) -> None:
        # The sequence is only a cache: a job may run ahead of its reader, or be given up.
        self._runtime, self._sequence, self._tokens, self._logits = (
            runtime,
            sequence,
            tokens,
            logits,
        )
        self._is_streaming, self._lock = False, RLock()
        weakref.finalize(self, runtime.engine.abandon, sequence)

    @property
    def tokens(self) -> list[int]:
        return self._tokens.copy()

    @property
    def logits(self) -> NDArray[np.float32]:
        """The scores of the next token."""
        with self._lock:
            if self._logits is None:
                self._read(self._tokens)
            return np.array(self._logits)

    def feed(self, prompt: Prompt, *, add_bos: bool | None = None) -> "Session":
        """Read text or token ids. If that fails or is interrupted, none of them is added."""
        with self._lock:
            added = self._runtime.tokens(prompt, add_bos, after=len(self._tokens))
            self._read(self._tokens + added)
        return self

    def generate(
        self, sampling: Sampling | None = None, *, max_tokens: int | None = None
    ) -> Result:
        with self._lock:
            job = self._job(sampling, max_tokens)
            self._runtime.engine.run([job])
            if job.pieces:
                self._tokens, self._logits = job.tokens, None
        return job.result()

    def stream(
        self, sampling: Sampling | None = None, *, max_tokens: int | None = None
    ) -> Iterator[Piece]:
        with self._lock:
            job = self._job(sampling, max_tokens)
            tokens, self._is_streaming = job.tokens.copy(), True
        try:
            with closing(self._runtime.engine.stream([job])) as pieces:
                for piece in pieces:
                    with self._lock:
                        tokens.append(piece.token)
                        self._tokens, self._logits = tokens, None
                    yield piece
        finally:
            self._is_streaming = False  # with no lock, as the collector may run this on any thread

    def fork(self) -> "Session":
        """An independent copy. The two share the memory that they have in common."""
        with self._lock:
            twin = self._runtime.engine.fork(self._sequence)
            return Session(self._runtime, twin, self.tokens, self._logits)

    def save(self, path: str | Path) -> None:
        with self._lock:
            _save(self._runtime, self._sequence, self.tokens, self._logits, as_path(path))

    def _read(self, tokens: list[int]) -> None:
        self._check_ready(tokens)
        self._runtime.engine.run([job := Job(self._sequence, tokens)])
        self._tokens, self._logits = tokens, job.logits

    def _job(self, sampling: Sampling | None, max_tokens: int | None) -> Job:
        self._check_ready(self._tokens)
        job = self._runtime.job(self._sequence, self._tokens, sampling, max_tokens)
        job.logits = self._logits if job.tokens == self._tokens else None  # unless it is healed
        return job

    def _check_ready(self, tokens: list[int]) -> None:
        if not tokens:
            raise TreadleError("the session is empty; feed it a prompt first")
        if self._is_streaming:
            raise still_generating()


Logits = NDArray[np.float32] | None

FORMAT, VERSION = "treadle-session", "2"
_READABLE_VERSIONS = "1", "2"
_PAGE_NAMES = "pages", "window_pages"


def _save(
    runtime: Runtime, sequence: TokenSequence, tokens: list[int], logits: Logits, path: Path
) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    memory = runtime.engine.call(
        cache_transfer.export, sequence, tokens[:-1] if logits is None else tokens
    )
    numbered, images = to_numbered(tokens)
    tensors = {
        "tokens": np.array(numbered, np.int32),
        "cached": np.array([memory.cached], np.int32),
        **dict(zip(_PAGE_NAMES, memory.pages, strict=True)),
        "state": memory.state,
        **{f"image.{n}": np.frombuffer(each.data.data, np.uint8) for n, each in enumerate(images)},
    }
    if logits is not None:
        tensors["logits"] = logits
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "model": runtime.model_files.sample,
        "settings": runtime.state_settings(sequence, tokens),
        "checksum": _checksum(tensors),
    }
    if digest := runtime.model_files.digest():
        metadata["weights"] = digest
    try:
        with replacing(path) as draft:
            save_file(tensors, draft, metadata)
    except (OSError, SafetensorError, ValueError) as error:
        raise TreadleError(f"cannot write {path} ({error}); choose another place") from error


def load_session(runtime: Runtime, sequence: TokenSequence, path: Path) -> tuple[list[int], Logits]:
    """Read a file into a new sequence. Memory of other settings is left out, and so recomputed."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_format(path, metadata)
            is_same_model = _check_model(runtime, path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != _checksum(tensors):
            raise ValueError("its checksum does not match")
        tokens = _read_tokens(runtime, path, tensors) if tensors["tokens"].size else []
        pages, logits = [tensors[name] for name in _PAGE_NAMES], tensors.get("logits")
        memory = cache_transfer.Memory(int(tensors["cached"].item()), pages, tensors["state"])
        is_alike = metadata["settings"] == runtime.state_settings(sequence, tokens)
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
    runtime.engine.call(cache_transfer.restore, sequence, tokens, memory)
    return tokens, logits


def _read_tokens(runtime: Runtime, path: Path, tensors: dict[str, NDArray[Any]]) -> list[int]:
    @cache
    def image(number: int) -> PromptImage:
        data = tensors[f"image.{number}"].tobytes()
        return PromptImage(ImageData(data, f"an image in {path}"), runtime.images.encoder)

    return runtime.tokens(from_numbered(tensors["tokens"].tolist(), image))


def _fits(runtime: Runtime, length: int, logits: Logits, memory: cache_transfer.Memory) -> bool:
    shapes = [each.shape for each in (*memory.pages, memory.state)]
    return (
        0 <= memory.cached <= length
        and shapes == runtime.engine.call(cache_transfer.shapes, memory.cached)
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
