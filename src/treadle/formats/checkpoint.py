"""What every format is read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.weights import StoredMatrix, Weights
from treadle.weights.spans import Span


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
    # How a folder's packed tensors are to be read, which may be said outside of its config.
    quantization: dict[str, Any] = field(default_factory=dict)


def spans_of(tensors: Mapping[str, StoredMatrix]) -> list[Span]:
    return [span for tensor in tensors.values() for span in tensor.spans]
