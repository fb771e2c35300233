"""The sampler of one reply: its seeded random numbers, and the filters that only the host has."""

import hashlib
import math
import secrets
from collections.abc import Callable

from treadle.backends.sampler import NOT_FINITE, Candidates, Floats, SampleSpec, sample_token


class Sampler:
    """A draw depends only on the seed, the choice and the position, never on the batch."""

    def __init__(
        self,
        sampling: Sampling,
        vocabulary: int,
        choice: int = 0,
        is_spared: Callable[[int], bool] = lambda token: False,
    ) -> None:
        """XTC leaves alone each token that `is_spared`."""
        self.vocabulary, self._sampling, self._is_spared = vocabulary, sampling, is_spared
        self._key = f"{secrets.randbits(64) if sampling.seed is None else sampling.seed} {choice}"
        inverse_temperature = (
            1 / min(max(sampling.temperature, 1e-20), 1e20) if sampling.temperature else 0.0
        )
        is_late = sampling.temperature_last and inverse_temperature
        self._settings = (
            vocabulary,
            1.0 if is_late else inverse_temperature,
            min(sampling.top_k or 0, vocabulary) % vocabulary,
            1.0 if sampling.top_p is None else float(sampling.top_p),
            float(sampling.min_p or 0),
            inverse_temperature if is_late else 1.0,
        )
        self._retries = 0
        has_more_filters = sampling.typical_p < 1 or sampling.xtc_probability > 0
        self.needs_logits = has_more_filters and inverse_temperature > 0

    def sample(self, position: int, is_last: bool = True) -> SampleSpec:
        following = None if is_last else self._uniform(position + 1)
        return SampleSpec(*self._settings, self._uniform(position), following)

    def choose(self, logits: Floats, position: int) -> int:
        """As `sample_token`, with the filters that no device has."""
        sample, sampling = self.sample(position), self._sampling
        if not self.needs_logits:
            return sample_token(logits, sample)
        if not math.isfinite(top := logits.max()):
            return NOT_FINITE
        candidates = Candidates(logits, top, sample)
        if sampling.typical_p < 1:
            candidates.keep_typical(sampling.typical_p)
        if self._uniform(position, " xtc") < sampling.xtc_probability:
            candidates.exclude_top_choices(sampling.xtc_threshold, self._is_spared)
        return candidates.pick()

    def retry(self) -> None:
        """Change the random numbers. The same ones would favour a rejected token's neighbours."""
        self._retries += 1

    def _uniform(self, position: int, purpose: str = "") -> float:
        key = f"{self._key} {position}{purpose}" + (f" {self._retries}" if self._retries else "")
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) / 2**48
