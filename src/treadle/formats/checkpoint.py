"""What every format is read into."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.spans import Span
from treadle.weights import StoredMatrix, Weights

_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Checkpoint:
    """A model as its headers describe it. Names are Hugging Face's, or for RWKV its authors'."""

    config: dict[str, Any]
    weights: Weights
    generation_config: dict[str, Any] = field(default_factory=dict)
    # A folder with tokenizer files, or GGUF metadata.
    vocabulary: Path | dict[str, Any] = field(default_factory=dict)
    # Every tensor as its files have it, before any is renamed, cut up or left out.
    stored: Sequence[Span] = ()

    def fingerprint(self) -> str:
        """Tells checkpoints apart. Saved sessions hold it, so it may depend on the files alone."""
        digest = hashlib.sha256()
        for span in sorted(self.stored, key=lambda span: span.name):
            digest.update(span.name.encode(errors="replace"))
            digest.update(span.read(0, min(span.size, _SAMPLE_BYTES)).data)
        return digest.hexdigest()


def spans_of(tensors: Mapping[str, StoredMatrix]) -> list[Span]:
    return [span for tensor in tensors.values() for span in tensor.spans]
