"""Choosing a token from logits, in NumPy. A back end that does so on its device follows this."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.introspect import opt_func_info
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

NOT_FINITE = -1  # in place of a token
LOWEST = np.finfo(np.float32).min  # of the logits that no mask forbids
_BLOCK = 256
_FEW = 4096  # tokens, which are quick to gather and to sort
_STRIDE = 64  # between the tokens of a sample
_ROWS = 32
_HAS_VECTOR_EXP2 = any(
    not loop["current"].startswith("baseline")
    for loop in opt_func_info("^exp2$", "float32").get("exp2", {}).values()
)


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
    if not math.isfinite(logits[best]):
        return NOT_FINITE
    return Candidates(logits, logits[best], draw).pick() if draw.sharpness else best


class Candidates:
    """The tokens that a draw's filters leave, in order of id. The `top` logit has a weight of 1.

    While they are many, a token that is dropped stays in the arrays, with no weight.
    """

    def __init__(self, logits: Floats, top: float, draw: Draw) -> None:
        self.top, self.draw = top, draw
        self._tokens = _shortlist(logits, top, draw)
        self.logits = logits if self._tokens is None else logits[self._tokens]
        self.weights = weigh(self.logits, top, draw.sharpness)
        floor = draw.min_p
        if draw.top_p < 1:
            whole = total(self.weights)
            self.shed_light(whole, draw.top_p)
            floor = max(floor, cutoff(self.weights, self.weights, draw.top_p * whole))
        if floor:
            self.keep(self.weights >= floor)

    def token(self, index: int) -> int:
        return index if self._tokens is None else int(self._tokens[index])

    def keep(self, is_kept: NDArray[np.bool_]) -> None:
        if np.count_nonzero(is_kept) <= _FEW:
            self._gather(is_kept.nonzero()[0])
        else:
            self.weights *= is_kept

    def shed_light(self, whole: float, share: float, below: float = 1) -> None:
        """A shortcut for peaked logits: keep just a few heavy tokens, if they hold the share.

        Only a token that weighs less than `below` may go.
        """
        if len(self.weights) <= _FEW:
            return
        for part in (1e-3, 1e-4):  # of the weight that may go
            is_heavy = self.weights >= min(part * (1 - share) * whole, below)
            if np.count_nonzero(is_heavy) > _FEW:
                return
            heavy = is_heavy.nonzero()[0]
            if total(self.weights[heavy]) >= share * whole:
                self._gather(heavy)
                return

    def pick(self) -> int:
        weights = self.weights
        if self.draw.late_sharpness != 1:
            weights = (weights / weights.max()) ** self.draw.late_sharpness
        return self.token(_pick(weights, self.draw.fraction))

    def _gather(self, kept: Ids) -> None:
        self.logits, self.weights = self.logits[kept], self.weights[kept]
        self._tokens = kept if self._tokens is None else self._tokens[kept]


def weigh(logits: Floats, top: float, sharpness: float = 1) -> Floats:
    weights = logits - top
    # In vectors, `exp2` is twice as fast as `exp`, but many times slower where it underflows.
    if len(weights) > _FEW and _HAS_VECTOR_EXP2 and float(weights.min()) * sharpness > -85:
        weights *= sharpness / math.log(2)
        np.exp2(weights, out=weights)
    else:
        weights *= sharpness
        np.exp(weights, out=weights)
    return weights


def total(weights: Floats) -> float:
    return float((_block_sums(weights) if len(weights) > _FEW else weights).sum(dtype=float))


def largest(logits: Floats, count: int) -> Ids:
    """The ids of the largest logits and of any that tie, found without sorting the vocabulary."""
    width = len(logits) // _ROWS
    if width < 2 * count:
        return _partitioned(logits, count)
    # They all lie in the columns with the largest maxima, or past the last row.
    columns = _partitioned(logits[: _ROWS * width].reshape(_ROWS, width).max(0), count)
    inside = np.arange(0, _ROWS * width, width)[:, None] + columns
    ids = np.concatenate([inside.ravel(), np.arange(_ROWS * width, len(logits))])
    return ids[_partitioned(logits[ids], count)]


def cutoff(scores: Floats, weights: Floats, wanted: float) -> float:
    """The lowest score among the fewest best-scored tokens that together weigh `wanted`."""
    wanted = max(wanted, 1e-30)  # so at least one that has any weight
    if len(scores) > _FEW:
        band, wanted = _band(scores, weights, wanted)
        scores, weights = scores[band], weights[band]
    order = scores.argsort()[::-1]
    ends = weights[order].cumsum(dtype=float)
    return float(scores[order[ends.searchsorted(min(wanted, ends[-1]))]])


def _band(scores: Floats, weights: Floats, wanted: float) -> tuple[Ids, float]:
    """Some tokens whose scores lie around the cutoff, and the weight that is wanted of them."""
    # A sample misses the few heavy tokens, but tells well what the many light ones add up to.
    order = scores[::_STRIDE].argsort() * _STRIDE
    spare = total(weights) - wanted
    guess = int(weights[order].cumsum(dtype=float).searchsorted(spare / _STRIDE))
    reach = 8 + 2 * math.isqrt(len(order) - guess)  # about twice the error of that guess
    while True:
        has_low, has_high = guess - reach >= 0, guess + reach < len(order)
        is_inside = scores > (scores[order[guess - reach]] if has_low else -np.inf)
        missing = wanted
        if has_high:
            is_above = scores > scores[order[guess + reach]]
            missing -= total(weights * is_above)
            is_inside ^= is_above
        band = is_inside.nonzero()[0]
        held = total(weights[band])
        if missing > 0 and (held >= missing or (not has_low and (held or not has_high))):
            return band, missing
        reach *= 4


def _shortlist(logits: Floats, top: float, draw: Draw) -> Ids | None:
    """Tokens that include all which the filters keep, if they are known without any weights."""
    if 0 < draw.top_k < len(logits):
        return largest(logits, draw.top_k)
    if draw.min_p and draw.top_p == 1:
        with_margin = (math.log(draw.min_p) - 0.01) / draw.sharpness
        return (logits >= top + with_margin).nonzero()[0]
    return None


def _partitioned(logits: Floats, count: int) -> Ids:
    least = np.partition(logits, -count)[-count] if len(logits) > count else LOWEST
    return (logits >= max(least, LOWEST)).nonzero()[0]


def _block_sums(weights: Floats) -> NDArray[np.float64]:
    """`einsum` adds twice as fast as `sum` or `reduceat`, and over a block it loses little."""
    whole = len(weights) // _BLOCK * _BLOCK
    sums = np.empty(whole // _BLOCK + 1)
    sums[:-1] = np.einsum("ij->i", weights[:whole].reshape(-1, _BLOCK))
    sums[-1] = weights[whole:].sum()
    return sums


def _pick(weights: Floats, fraction: float) -> int:
    """The index at this fraction of the total weight: first its block, then within that."""
    is_long = len(weights) > _BLOCK
    ends = (_block_sums(weights) if is_long else weights).cumsum(dtype=float)
    point = fraction * ends[-1]
    index = int(ends.searchsorted(point, "right"))
    if not is_long:
        return index
    start = ends[index - 1] if index else 0.0
    within = min((point - start) / (ends[index] - start), 1 - 2**-48)
    return index * _BLOCK + _pick(weights[index * _BLOCK : (index + 1) * _BLOCK], within)
