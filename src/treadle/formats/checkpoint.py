"""What every format is read into."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    """A model as its headers describe it. Names are Hugging Face's, or for RWKV its authors'."""

    config: dict[str, Any]
    weights: Weights
    generation_config: dict[str, Any] = field(default_factory=dict)
    # A folder with tokenizer files, or GGUF metadata.
    vocabulary: Path | dict[str, Any] = field(default_factory=dict)
