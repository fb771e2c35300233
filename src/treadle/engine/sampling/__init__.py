"""From logits to a token: the sampling parameters, logits processors and the sampler."""
