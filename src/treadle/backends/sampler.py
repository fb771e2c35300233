"""The host's sampler: temperature, top-k, top-p, min-p, typical and XTC.

It picks by the Gumbel-max trick, as an exponential race: each token has a random time, and the
winner has the most probability for its time. The times follow from the spec and the token's id
alone, so a draft model that races with them tends to pick the same token.

A back end that samples on its device follows this. Long rows use the CPU back end's kernels.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.backends import probabilities
from treadle.backends.base import Backend, Outcomes
from treadle.backends.base import SampleSpec as SampleSpec
from treadle.backends.batch import ScheduledChunk
from treadle.backends.probabilities import Floats as Floats
from treadle.backends.probabilities import Ids

NOT_FINITE, ALL_FORBIDDEN = -1, -2  # in place of a token: by the model's logits, or by their edits
LOWEST = np.finfo(np.float32).min  # of the logits that no mask forbids
_BUCKET = 256  # tokens whose probabilities are summed together
_FEW = 4096  # tokens, which are quick enough in NumPy
_ROWS = 32  # of the grid in which `largest` lays out the logits


def sample_step(
    backend: Backend, batch: Sequence[ScheduledChunk], specs: Sequence[SampleSpec | None]
) -> Outcomes:
    """Run a step. The device samples each output that has a spec, and the others give logits."""
    return backend.sample(batch, specs) if any(specs) else backend.step(batch)


def sample_token(logits: Floats, spec: SampleSpec) -> int:
    """The token that the spec picks from a row of logits, or else why there is none."""
    logits = logits[: spec.vocabulary]
    best = int(logits.argmax())  # or the first NaN
    if not math.isfinite(logits[best]):
        return NOT_FINITE
    if spec.edits:
        logits = logits.copy()
        for edit in spec.edits:
            edit.apply(logits)
        token = sample_token(logits, spec._replace(edits=()))
        return ALL_FORBIDDEN if token == NOT_FINITE else token
    return Candidates(logits, logits[best], spec).pick() if spec.inverse_temperature else best


class Candidates:
    """The tokens that a spec's filters leave, in order of id.

    `probs` has their probabilities, relative to that of the `top` logit, so they do not sum to one.
    """

    def __init__(self, logits: Floats, top: float, spec: SampleSpec) -> None:
        self._logits, self._top, self._spec = logits, float(top), spec
        self._tokens = _shortlist(logits, top, spec)
        self.probs = relative_probs(self._own_logits(), self._top, spec.inverse_temperature)
        if spec.top_p < 1:
            self._keep_nearest(math.inf, spec.top_p)
        if spec.min_p:
            kept = (self.probs >= spec.min_p).nonzero()[0]
            self._narrow(kept, self.probs[kept])

    def token(self, index: int) -> int:
        """The id of the token at this index of `probs`."""
        return index if self._tokens is None else int(self._tokens[index])

    def ids(self) -> Ids:
        return np.arange(len(self.probs)) if self._tokens is None else self._tokens

    def keep_typical(self, share: float) -> None:
        """Keep the fewest tokens that hold this share, those nearest the mean logit first."""
        depth = _passes(self.probs).mean_depth(self._own_logits(), self.probs, self._top)
        self._keep_nearest(math.exp(-depth * self._spec.inverse_temperature), share)

    def exclude_top_choices(self, threshold: float, is_spared: Callable[[int], bool]) -> None:
        """XTC: of the tokens that are at least this likely, keep only the least likely."""
        probs = self.probs
        likely = (probs >= threshold * total(probs)).nonzero()[0].tolist()
        choices = [index for index in likely if not is_spared(self.token(index))]
        probs[sorted(choices, key=probs.__getitem__)[1:]] = 0

    def pick(self) -> int:
        """Sample one of the tokens: the winner of their race."""
        probs = self.probs
        if self._spec.late_inverse_temperature != 1:
            probs = (probs / probs.max()) ** self._spec.late_inverse_temperature
        return _passes(probs).race(probs, self._tokens, self._spec.key)

    def _own_logits(self) -> Floats:
        return self._logits if self._tokens is None else self._logits.take(self._tokens)

    def _keep_nearest(self, centre: float, share: float) -> None:
        self._narrow(*_passes(self.probs).nearest(self.probs, centre, share))

    def _narrow(self, kept: Ids, probs: Floats) -> None:
        self._tokens = kept if self._tokens is None else self._tokens.take(kept)
        self.probs = probs


class _Passes(Protocol):
    def relative_probs(self, logits: Floats, top: float, inverse_temperature: float) -> Floats: ...
    def mean_depth(self, logits: Floats, probs: Floats, top: float) -> float: ...
    def nearest(self, probs: Floats, centre: float, share: float) -> tuple[Ids, Floats]: ...
    def race(self, probs: Floats, ids: Ids | None, key: int) -> int: ...


def _passes(row: Floats) -> _Passes:
    """The functions for a row of this length: NumPy's, or the CPU's kernels for a long one.

    Greedy decoding and `top_k` make no long rows, and so load no kernel.
    """
    if len(row) <= _FEW:
        return probabilities
    from treadle.backends.cpu import probabilities as kernels

    return kernels


def relative_probs(logits: Floats, top: float, inverse_temperature: float = 1) -> Floats:
    """A softmax without its division: probabilities relative to that of the `top` logit."""
    return _passes(logits).relative_probs(logits, top, inverse_temperature)


def total(probs: Floats) -> float:
    """The sum of relative probabilities."""
    return float((_bucket_sums(probs) if len(probs) > _FEW else probs).sum(dtype=float))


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


def _shortlist(logits: Floats, top: float, spec: SampleSpec) -> Ids | None:
    """Tokens that include all which the filters keep, if they are known from the logits alone."""
    if 0 < spec.top_k < len(logits):
        return largest(logits, spec.top_k)
    if spec.min_p and spec.top_p == 1:
        with_margin = (math.log(spec.min_p) - 0.01) / spec.inverse_temperature
        return (logits >= top + with_margin).nonzero()[0]
    return None


def _partitioned(logits: Floats, count: int) -> Ids:
    least = np.partition(logits, -count)[-count] if len(logits) > count else LOWEST
    return (logits >= max(least, LOWEST)).nonzero()[0]


def _bucket_sums(probs: Floats) -> NDArray[np.float64]:
    """Each bucket's sum. `einsum` adds twice as fast as `sum`, and over a bucket loses little."""
    whole = len(probs) // _BUCKET * _BUCKET
    sums = np.empty(whole // _BUCKET + 1)
    sums[:-1] = np.einsum("ij->i", probs[:whole].reshape(-1, _BUCKET))
    sums[-1] = probs[whole:].sum()
    return sums
