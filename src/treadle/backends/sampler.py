"""Choosing a token from logits on the host. A back end that does so on its device follows this."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.backends import probabilities
from treadle.backends.probabilities import Floats as Floats
from treadle.backends.probabilities import Ids

NOT_FINITE = -1  # in place of a token
LOWEST = np.finfo(np.float32).min  # of the logits that no mask forbids
_BLOCK = 256
_FEW = 4096  # tokens, which are quick to weigh and to sort in NumPy
_ROWS = 32


class SampleSpec(NamedTuple):
    """The stages run in the order of these fields."""

    vocabulary: int  # logits past this are padding
    inverse_temperature: float = 0  # 1 / temperature; 0 is greedy
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    late_inverse_temperature: float = 1  # for the tokens that are left
    uniform: float = 0  # the random number, below 1
    next_uniform: float | None = None  # of the sequence's next draw, if there may be one


def sample_token(logits: Floats, sample: SampleSpec) -> int:
    logits = logits[: sample.vocabulary]
    best = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[best]):
        return NOT_FINITE
    return Candidates(logits, logits[best], sample).pick() if sample.inverse_temperature else best


class Candidates:
    """The tokens that a draw's filters leave, in order of id. The `top` logit has a weight of 1."""

    def __init__(self, logits: Floats, top: float, sample: SampleSpec) -> None:
        self._logits, self._top, self._draw = logits, float(top), sample
        self._tokens = _shortlist(logits, top, sample)
        self.weights = relative_probs(self._own_logits(), self._top, sample.inverse_temperature)
        if sample.top_p < 1:
            self._keep_nearest(math.inf, sample.top_p)
        if sample.min_p:
            kept = (self.weights >= sample.min_p).nonzero()[0]
            self._narrow(kept, self.weights[kept])

    def token(self, index: int) -> int:
        return index if self._tokens is None else int(self._tokens[index])

    def keep_typical(self, share: float) -> None:
        """Keep the fewest tokens that hold this share, those nearest the mean logit first."""
        depth = _passes(self.weights).mean_depth(self._own_logits(), self.weights, self._top)
        self._keep_nearest(math.exp(-depth * self._draw.inverse_temperature), share)

    def exclude_top_choices(self, threshold: float, is_spared: Callable[[int], bool]) -> None:
        """XTC: of the tokens that are at least this likely, keep only the least likely."""
        weights = self.weights
        likely = (weights >= threshold * total(weights)).nonzero()[0].tolist()
        choices = [index for index in likely if not is_spared(self.token(index))]
        weights[sorted(choices, key=weights.__getitem__)[1:]] = 0

    def pick(self) -> int:
        weights = self.weights
        if self._draw.late_inverse_temperature != 1:
            weights = (weights / weights.max()) ** self._draw.late_inverse_temperature
        return self.token(_pick(weights, self._draw.uniform))

    def _own_logits(self) -> Floats:
        return self._logits if self._tokens is None else self._logits.take(self._tokens)

    def _keep_nearest(self, centre: float, share: float) -> None:
        self._narrow(*_passes(self.weights).nearest(self.weights, centre, share))

    def _narrow(self, kept: Ids, weights: Floats) -> None:
        self._tokens = kept if self._tokens is None else self._tokens.take(kept)
        self.weights = weights


class _Passes(Protocol):
    def relative_probs(self, logits: Floats, top: float, inverse_temperature: float) -> Floats: ...
    def mean_depth(self, logits: Floats, weights: Floats, top: float) -> float: ...
    def nearest(self, weights: Floats, centre: float, share: float) -> tuple[Ids, Floats]: ...


def _passes(row: Floats) -> _Passes:
    """Greedy decoding and `top_k` make no long rows, and so load no kernel."""
    if len(row) <= _FEW:
        return probabilities
    from treadle.backends.cpu import probabilities as kernels

    return kernels


def relative_probs(logits: Floats, top: float, inverse_temperature: float = 1) -> Floats:
    return _passes(logits).relative_probs(logits, top, inverse_temperature)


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


def _shortlist(logits: Floats, top: float, sample: SampleSpec) -> Ids | None:
    """Tokens that include all which the filters keep, if they are known without any weights."""
    if 0 < sample.top_k < len(logits):
        return largest(logits, sample.top_k)
    if sample.min_p and sample.top_p == 1:
        with_margin = (math.log(sample.min_p) - 0.01) / sample.inverse_temperature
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


def _pick(weights: Floats, uniform: float) -> int:
    """The index at this fraction of the total weight: first its block, then within that."""
    is_long = len(weights) > _BLOCK
    ends = (_block_sums(weights) if is_long else weights).cumsum(dtype=float)
    point = uniform * ends[-1]
    index = int(ends.searchsorted(point, "right"))
    if not is_long:
        return index
    start = ends[index - 1] if index else 0.0
    within = min((point - start) / (ends[index] - start), 1 - 2**-48)
    return index * _BLOCK + _pick(weights[index * _BLOCK : (index + 1) * _BLOCK], within)
