"""Whether a folder's head is its embedding. As in transformers, the tensors overrule the config."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.weights import Dense, StoredMatrix, Wrapped
from treadle.weights.dense import BF16, F16, F32

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_TIED = "tie_word_embeddings"
_SLAB_WEIGHTS = 1 << 18  # few enough to be compared within the processor's cache


def untied_if_different(
    config: dict[str, Any], head: StoredMatrix | None, embedding: StoredMatrix | None
) -> dict[str, Any]:
    """The config, corrected where a merge or a quantizer gave a tied model a head of its own."""
    if head and embedding and _may_be_tied(config) and not _are_equal_floats(head, embedding):
        return config | {_TIED: False}
    return config


def with_embedding(
    config: Mapping[str, Any], tensors: dict[str, StoredMatrix]
) -> dict[str, StoredMatrix]:
    """The tensors, with a tied matrix that was saved under the head's name alone renamed."""
    if EMBEDDING in tensors or not _may_be_tied(config):
        return tensors
    return {EMBEDDING if name == HEAD else name: tensor for name, tensor in tensors.items()}


def _may_be_tied(config: Mapping[str, Any]) -> bool:
    """Where the config is silent, the family's default decides later."""
    return config.get(_TIED) in (None, True)


def _are_equal_floats(first: StoredMatrix, second: StoredMatrix) -> bool:
    """Whether all weights are equal. A fine-tune may have changed only a few tokens' rows."""
    if first.shape != second.shape or not (_is_float(first) and _is_float(second)):
        return False
    rows, columns = first.shape
    step = max(1, _SLAB_WEIGHTS // columns)
    for start in range(0, rows, step):
        ours, theirs = (each.read(start, min(start + step, rows)) for each in (first, second))
        assert isinstance(ours, Dense) and isinstance(theirs, Dense)
        if first.coding == second.coding:  # then the bits tell, and much faster
            is_equal = np.array_equal(ours.values.view(np.uint16), theirs.values.view(np.uint16))
        else:
            is_equal = np.array_equal(ours.dequantize(), theirs.dequantize())
        if not is_equal:
            return False
    return True


def _is_float(matrix: StoredMatrix) -> bool:
    return matrix.coding in (F32, F16, BF16) and not isinstance(matrix, Wrapped)
