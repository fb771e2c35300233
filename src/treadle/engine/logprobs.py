"""How likely the model found a token, and its alternatives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Logprobs:
    """Natural logarithms, from the model's own logits. They are always finite."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # tokens with theirs, the likeliest first
