"""Tokens' weights, and which of them hold a share. `cpu/weighing.py` has the same as kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.signedinteger[Any]]


def relative_probs(logits: Floats, top: float, inverse_temperature: float) -> Floats:
    """Probabilities, relative to that of the `top` logit."""
    return np.exp((logits - top) * inverse_temperature)


def mean_depth(logits: Floats, weights: Floats, top: float) -> float:
    """How far below the top a token that is drawn lies, on average."""
    depths = np.where(weights > 0, top - logits, 0)  # infinity times no weight is not a number
    return float((depths * weights).sum(dtype=float) / weights.sum(dtype=float))


def nearest(weights: Floats, centre: float, share: float) -> tuple[Ids, Floats]:
    """The places and weights of the fewest tokens that hold this share, and of any that tie.

    Those come first whose weight is nearest `centre` by ratio; if that is infinite, the heaviest.
    """
    nearness = weights
    if centre < np.inf:
        nearness = np.minimum(weights, centre**2 / np.maximum(weights, centre))
    order = nearness.argsort()[::-1]
    ends = weights[order].cumsum(dtype=float)
    kept = (nearness >= nearness[order[ends.searchsorted(share * ends[-1])]]).nonzero()[0]
    return kept, weights[kept]
