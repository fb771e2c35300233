"""The sampler's passes over a row, in NumPy. `cpu/probabilities.py` has the same as kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.signedinteger[Any]]

# A token's hash: its id times the stride, plus a key, mixed as MurmurHash3 ends.
HASH_STRIDE, HASH_FIRST, HASH_SECOND = 0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35


def relative_probs(logits: Floats, top: float, inverse_temperature: float) -> Floats:
    """Probabilities, relative to that of the `top` logit."""
    return np.exp((logits - top) * inverse_temperature)


def mean_depth(logits: Floats, probs: Floats, top: float) -> float:
    """How far below the top a token that is sampled lies, on average."""
    depths = np.where(probs > 0, top - logits, 0)  # infinity times zero is not a number
    return float((depths * probs).sum(dtype=float) / probs.sum(dtype=float))


def nearest(probs: Floats, centre: float, share: float) -> tuple[Ids, Floats]:
    """The places and probabilities of the fewest tokens that hold this share, and of any that tie.

    Those come first whose probability is nearest `centre` by ratio. With an infinite centre the
    likeliest do, which is top-p.
    """
    nearness = probs
    if centre < np.inf:
        nearness = np.minimum(probs, centre**2 / np.maximum(probs, centre))
    order = nearness.argsort()[::-1]
    ends = probs[order].cumsum(dtype=float)
    kept = (nearness >= nearness[order[ends.searchsorted(share * ends[-1])]]).nonzero()[0]
    return kept, probs[kept]


def race_times(ids: Ids, key: int) -> NDArray[np.float64]:
    """An exponentially distributed time for each token, which follows from its id and the key."""
    bits = ids.astype(np.uint32) * HASH_STRIDE + key
    bits = (bits ^ bits >> 16) * HASH_FIRST
    bits = (bits ^ bits >> 13) * HASH_SECOND
    return -np.log1p(((bits ^ bits >> 16) >> 1 | 1) * -(2.0**-31))


def race(probs: Floats, ids: Ids | None, key: int) -> int:
    """The token with the most probability for its time. Without `ids`, a token is its place."""
    ids = np.arange(len(probs)) if ids is None else ids
    return int(ids[(probs / race_times(ids, key)).argmax()])
