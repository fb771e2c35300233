"""Choosing a token from logits, in NumPy. A back end that does so on its device follows this."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

NOT_FINITE = -1  # in place of a token
_BLOCK = 256


class Draw(NamedTuple):
    """The stages run in the order of these fields."""

    vocabulary: int  # logits past this are padding
    sharpness: float = 0  # 1 / temperature; 0 is greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    late_sharpness: float = 1  # for the tokens that are left
    fraction: float = 0  # the random number, below 1
    next_fraction: float | None = None  # of the sequence's next draw, if there may be one


def draw_token(logits: Floats, draw: Draw) -> int:
    logits = logits[: draw.vocabulary]
    best = int(logits.argmax())  # or the first NaN
    top = logits[best]
    if not math.isfinite(top):
        return NOT_FINITE
    if not draw.sharpness:
        return best
    tokens = None
    if 0 < draw.top_k < len(logits):
        tokens = _largest(logits, draw.top_k)
        logits = logits[tokens]
    weights = logits - top
    weights *= draw.sharpness
    np.exp(weights, out=weights)

    floor = max(draw.min_p, _nucleus_floor(weights, draw.top_p) if draw.top_p < 1 else 0)
    if floor:
        kept = np.flatnonzero(weights >= floor)
        weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
    if draw.late_sharpness != 1:
        weights **= draw.late_sharpness
    index = _pick(weights, draw.fraction)
    return index if tokens is None else int(tokens[index])


def _largest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the largest logits and of any that tie, found without sorting the vocabulary."""
    width = 16 * count + _BLOCK
    bound = -np.inf
    if len(logits) > width:  # the largest of some columns' maxima bound the largest of all
        maxima = logits[: len(logits) // width * width].reshape(-1, width).max(0)
        bound = np.partition(maxima, -count)[-count]
    candidates = np.flatnonzero(logits >= bound)
    values = logits[candidates]
    kept: NDArray[np.intp] = candidates[values >= np.partition(values, -count)[-count]]
    return kept


def _nucleus_floor(weights: Floats, share: float) -> float:
    """The least weight among the fewest largest that add up to `share` of all."""
    wanted = share * float(weights.sum())
    for cut in (1e-2, 1e-4, 1e-6, 0):
        heavy = weights[weights > cut]
        if heavy.sum() >= wanted:
            break
    heavy = np.sort(heavy)[::-1]
    return float(heavy[min(int(heavy.cumsum(dtype=float).searchsorted(wanted)), len(heavy) - 1)])


def _pick(weights: Floats, fraction: float) -> int:
    """The index at this fraction of the total weight: first its block, then within that."""
    is_long = len(weights) > _BLOCK
    parts = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)) if is_long else weights
    ends = parts.cumsum(dtype=float)
    point = fraction * ends[-1]
    index = int(ends.searchsorted(point, "right"))
    if not is_long:
        return index
    start = ends[index - 1] if index else 0.0
    within = min((point - start) / (ends[index] - start), 1 - 2**-48)
    return index * _BLOCK + _pick(weights[index * _BLOCK : (index + 1) * _BLOCK], within)
