"""Choosing a token from logits."""

import hashlib
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.checks import check_number, check_whole
from treadle.errors import TreadleError

Floats = NDArray[np.float32]

_TUNABLE = ("temperature", "top_k", "top_p", "min_p")
_BLOCK = 256


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen, and when to stop. What is None comes from the model.

    The stages run in the order of these fields. A temperature of 0 is greedy; 0, 1 and 0 turn
    `top_k`, `top_p` and `min_p` off.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0)
        check_whole("top_k", self.top_k, 0)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_whole("seed", self.seed)
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
            raise TreadleError(f"stop is {self.stop!r:.60}; use a string or a list of strings")
        object.__setattr__(self, "stop", tuple(stops))

    def completed(self, generation_config: Mapping[str, Any], choices: int = 1) -> "Sampling":
        """With the model's defaults. Unless either side asks for chance, that is greedy."""
        theirs = {k: v for k in _TUNABLE if (v := generation_config.get(k)) is not None}
        ours = {k: v for k in _TUNABLE if (v := getattr(self, k)) is not None}
        asked = ours or self.seed is not None or choices > 1
        if not (asked or generation_config.get("do_sample", bool(theirs))):
            return replace(self, temperature=0)
        if theirs.get("top_k") == -1:  # another spelling of "off"
            del theirs["top_k"]
        return replace(self, **{"temperature": 1.0} | theirs | ours)


class Sampler:
    """A draw depends only on the seed, the choice and the position, never on the batch."""

    def __init__(self, sampling: Sampling, choice: int = 0) -> None:
        self._sampling = sampling
        self._key = f"{secrets.randbits(64) if sampling.seed is None else sampling.seed} {choice}"

    def __call__(self, logits: Floats, position: int) -> int:
        sampling = self._sampling
        best = int(logits.argmax())  # or the first NaN
        top = logits[best]
        check_finite(math.isfinite(top))
        if not sampling.temperature:
            return best
        tokens = None
        if sampling.top_k and sampling.top_k < len(logits):
            tokens = _largest(logits, sampling.top_k)
            logits = logits[tokens]
        weights = logits - top
        weights *= 1 / min(max(sampling.temperature, 1e-20), 1e20)
        np.exp(weights, out=weights)

        floor = sampling.min_p or 0.0
        if sampling.top_p is not None and sampling.top_p < 1:
            floor = max(floor, _nucleus_floor(weights, sampling.top_p))
        if floor:
            kept = np.flatnonzero(weights >= floor)
            weights, tokens = weights[kept], kept if tokens is None else tokens[kept]
        digest = hashlib.blake2b(f"{self._key} {position}".encode(), digest_size=6).digest()
        index = _pick(weights, int.from_bytes(digest) / 2**48)
        return index if tokens is None else int(tokens[index])


def check_finite(is_finite: bool | np.bool_) -> None:
    if not is_finite:
        raise TreadleError(
            "the model's logits are not finite numbers; its weights are probably damaged, so "
            "download or convert them again"
        )


def _largest(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the largest logits, found without ordering the vocabulary."""
    width = 16 * count + _BLOCK
    bound = -np.inf
    if len(logits) > width:  # the largest of some columns' maxima bound the largest of all
        maxima = logits[: len(logits) // width * width].reshape(-1, width).max(0)
        bound = np.partition(maxima, -count)[-count]
    candidates = np.flatnonzero(logits >= bound)
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]]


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
