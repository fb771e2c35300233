"""Filters that follow those of a `Draw`, and run only on the host."""

import math
from collections.abc import Callable

import numpy as np

from treadle.backends.drawing import LOWEST, Candidates, Floats, cutoff, total


def keep_typical(candidates: Candidates, share: float) -> None:
    """Keep the fewest tokens that hold this share, taking first those nearest the mean logit."""
    whole = total(candidates.weights)
    mean = _weighted_sum(candidates.logits, candidates.weights) / whole
    # What lies further below the mean than the top lies above it comes after all the rest.
    depth = max(float(candidates.top) - mean, 0)
    candidates.shed_light(whole, share, math.exp(-2 * depth * candidates.draw.sharpness))
    nearness = candidates.logits - mean
    np.negative(np.abs(nearness, out=nearness), out=nearness)
    candidates.keep(nearness >= cutoff(nearness, candidates.weights, share * whole))


def exclude_top_choices(
    candidates: Candidates, threshold: float, is_spared: Callable[[int], bool]
) -> None:
    """XTC: of the tokens that are at least this likely, keep only the least likely."""
    weights = candidates.weights
    likely = (weights >= threshold * total(weights)).nonzero()[0].tolist()
    choices = [index for index in likely if not is_spared(candidates.token(index))]
    weights[sorted(choices, key=weights.__getitem__)[1:]] = 0


def _weighted_sum(logits: Floats, weights: Floats) -> float:
    if logits.min() < LOWEST:  # infinity times no weight is not a number
        logits = logits.clip(LOWEST, -LOWEST)
    return total(logits * weights)
