"""The sampler of one reply: its seeded random numbers, and the filters that only the host has."""

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from functools import partial

from treadle.backends.edits import Edit
from treadle.backends.sampler import NOT_FINITE, Candidates, Floats, SampleSpec, sample_token
from treadle.engine.sampling.params import Sampling


class Sampler:
    """Chooses a reply's tokens. Its random numbers follow from the seed, choice and position."""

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
        temperature = sampling.temperature
        inverse = 1 / min(max(temperature, 1e-20), 1e20) if temperature else 0.0
        is_late = sampling.temperature_last and inverse > 0
        top_k = sampling.top_k or 0
        self._spec = partial(
            SampleSpec,
            vocabulary,
            inverse_temperature=1.0 if is_late else inverse,
            top_k=top_k if top_k < vocabulary else 0,
            top_p=1.0 if sampling.top_p is None else float(sampling.top_p),
            min_p=float(sampling.min_p or 0),
            late_inverse_temperature=inverse if is_late else 1.0,
        )
        self._retries = 0

    def needs_logits(self, position: int) -> bool:
        """Whether this token goes through a filter that no device has."""
        sampling = self._sampling
        return bool(sampling.temperature) and (sampling.typical_p < 1 or self._has_xtc(position))

    def spec(
        self, position: int, edits: Sequence[Edit] = (), alternatives: int | None = None
    ) -> SampleSpec:
        uniform = self._uniform(position) if self._sampling.temperature else 0
        return self._spec(uniform=uniform, edits=edits, alternatives=alternatives)

    def choose(self, logits: Floats, position: int) -> int:
        """As `sample_token`, with the filters that no device has."""
        spec, sampling = self.spec(position), self._sampling
        if not self.needs_logits(position):
            return sample_token(logits, spec)
        if not math.isfinite(top := logits.max()):
            return NOT_FINITE
        candidates = Candidates(logits, top, spec)
        if sampling.typical_p < 1:
            candidates.keep_typical(sampling.typical_p)
        if self._has_xtc(position):
            candidates.exclude_top_choices(sampling.xtc_threshold, self._is_spared)
        return candidates.pick()

    def retry(self) -> None:
        """Change the random numbers. The same ones would favour a rejected token's neighbours."""
        self._retries += 1

    def _has_xtc(self, position: int) -> bool:
        chance = self._sampling.xtc_probability
        return chance > 0 and self._uniform(position, " xtc") < chance

    def _uniform(self, position: int, purpose: str = "") -> float:
        key = f"{self._key} {position}{purpose}" + (f" {self._retries}" if self._retries else "")
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) / 2**48
