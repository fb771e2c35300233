"""Log-probabilities: how likely the model found a token, and its alternatives."""

import math
from dataclasses import dataclass

import numpy as np

from treadle.backends.base import ScoredToken
from treadle.backends.sampler import Floats, largest, relative_probs, total

_LEAST = -9999.0  # stands for minus infinity, which JSON lacks


@dataclass(frozen=True)
class Logprobs:
    """One token's log-probability, and the likeliest alternatives'.

    They are natural logarithms, from the model's own logits, and always finite.
    """

    chosen: float
    top: tuple[tuple[int, float], ...]  # tokens with theirs, the likeliest first


def reported(scored: ScoredToken) -> Logprobs:
    """Log-probabilities as users get them, from the host's sampler or a device's."""
    top = tuple((token, max(logprob, _LEAST)) for token, logprob in scored.top)
    return Logprobs(max(scored.logprob, _LEAST), top)


def logprobs_of(logits: Floats, token: int, alternatives: int) -> Logprobs:
    best = largest(logits, alternatives) if alternatives else np.array([logits.argmax()])
    best = best[np.argsort(-logits[best], kind="stable")]
    top = float(logits[best[0]])
    normalizer = top + math.log(total(relative_probs(logits, top)))
    tokens = [token, *best[:alternatives].tolist()]
    chosen, *others = (logit - normalizer for logit in logits[tokens].tolist())
    return reported(ScoredToken(token, chosen, list(zip(tokens[1:], others, strict=True))))
