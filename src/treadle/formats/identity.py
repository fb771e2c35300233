"""A model's identity: two hashes of its tensors. Sessions store both, so neither may change."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

from treadle.errors import TreadleError
from treadle.weights.spans import Span

_SAMPLE_BYTES = 4096
_PIECE_BYTES = 1 << 20  # small enough to be hashed from the processor's cache


class Identity:
    """Hashes of every tensor in a model's files, used or not, however they are sharded."""

    def __init__(self, stored: Sequence[Span]) -> None:
        self._spans = sorted(stored, key=lambda span: span.name)
        self._digest: str | None = None
        self._is_closed = False
        self._lock = Lock()

    def sample(self) -> str:
        """A quick hash of the start of each tensor. It can only prove that two models differ."""
        digest = hashlib.sha256()
        for span in self._spans:
            digest.update(span.name.encode(errors="replace"))
            digest.update(span.read(0, min(span.size, _SAMPLE_BYTES)).data)
        return digest.hexdigest()

    def digest(self, threads: int) -> str:
        """A hash of every byte. The first call reads the whole model."""
        from xxhash import xxh3_128

        def entry(span: Span) -> list[object]:
            digest = xxh3_128()
            for start in range(0, span.size, _PIECE_BYTES):
                digest.update(span.read(start, min(start + _PIECE_BYTES, span.size)).data)
            return [span.name, span.form, digest.hexdigest()]

        with self._lock:
            if self._digest is None:
                if self._is_closed:
                    raise TreadleError("the model was closed; load it again")
                with ThreadPoolExecutor(threads) as pool:
                    entries = list(pool.map(entry, self._spans))
                self._digest = xxh3_128(json.dumps(entries).encode()).hexdigest()
            return self._digest

    def close(self) -> None:
        """Close the files, once any hashing has ended."""
        with self._lock:
            self._is_closed = True
            for span in self._spans:
                span.file.close()


class ModelFiles:
    """A loaded model's files, kept open so that it can be identified when a session needs that."""

    def __init__(self, identity: Identity, threads: int) -> None:
        self.sample = identity.sample()
        self._identity, self._threads = identity, threads

    def digest(self) -> str | None:
        """The hash of the model that was loaded, or None if its bytes can no longer be read."""
        try:
            return self._identity.digest(self._threads)
        except TreadleError:
            return None

    def close(self) -> None:
        self._identity.close()
