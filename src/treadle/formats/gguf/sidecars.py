"""Sidecars: the GGUF files beside a model that are no model themselves.

They are multimodal projectors, drafters, importance matrices, adapters and bare vocabularies.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from treadle.errors import TreadleError
from treadle.formats.gguf.gguf_header import read_header

_SIDECAR_NAME = re.compile(
    r"""
      mmproj
    | (^|/) (mtp|eagle3|dflash|dspark|ggml-vocab) [-_./]
    | (^|/) imatrix [^/]* $
    | \.imatrix \.\w+ $
    | ^ (?!.*q\d) .* imatrix \.\w+ $  # with a type such as Q4_K, it is a model made with one
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SIDECAR_ARCHITECTURE = re.compile("clip|assistant|mtp|eagle|dflash|dspark|draft")
DRAFT_WORDS = {"draft", "drafter"}
# Models have these in their names too, as one does that holds its MTP layers or a merged LoRA.
DOUBTFUL_WORDS = DRAFT_WORDS | {
    *("mtp", "assistant", "eagle3", "dflash", "dspark"),
    *("lora", "adapter", "vocab", "projector", "proj", "vision", "encoder"),
}


def has_sidecar_name(name: str) -> bool:
    """Whether this path within a repository is one that only sidecars have."""
    return bool(_SIDECAR_NAME.search(name))


def without_marked(names: Sequence[str], marks: Collection[str]) -> list[str]:
    """The GGUF files' names less those that have such a word where another name does without it.

    A word that all of them have is part of the model's name. Other formats' names all stay.
    """
    found = {name: words_of(name).intersection(marks) for name in names if name.endswith(".gguf")}
    marked = {name for name in found if any(other < found[name] for other in found.values())}
    return [name for name in names if name not in marked]


def words_of(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def is_sidecar(path: Path) -> bool:
    """Whether a file is no model, by its header if it has a GGUF's, and otherwise by its name."""
    try:
        metadata, tensors = read_header(path)
    except TreadleError:
        return has_sidecar_name(path.name)
    if metadata.get("general.type", "model") != "model":
        return True
    if _SIDECAR_ARCHITECTURE.search(str(metadata.get("general.architecture"))):
        return True
    if metadata.get("split.count") not in (None, 0, 1):
        return False  # its tensors may be in any part
    # A file of MTP layers has the embedding, but only the blocks that follow the model's last.
    has_first_block = any(name.startswith("blk.0.") for name in tensors)
    return not (has_first_block and "token_embd.weight" in tensors)
