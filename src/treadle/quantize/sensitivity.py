"""Measuring how much each unit's rounding matters.

A probe is a copy of a short text in which one unit's outputs carry the noise that rounding would
give them. It goes through the rest of the model beside a clean copy, and the KL divergence between
the two at the end is that unit's sensitivity.
"""

from collections.abc import Callable, Iterator

import numpy as np

from treadle.backends.reference.experts import dispatch, row_experts
from treadle.graph.ops import Linear, Op
from treadle.quantize.blocks import Values
from treadle.quantize.grouped import Encoder, input_scales, slabs
from treadle.quantize.hessians import Moments
from treadle.quantize.layers import Family
from treadle.weights.wrapped import Floats

Noises = dict[Op, Callable[[Values], Floats]]

PROBE_TOKENS = 128
_VARIANCE = 0.01  # of the weights', as at about 4 bits
_RANK = 128  # each row's error is a random mixture of this many typical ones


def noises_of(family: Family, moments: Moments) -> Iterator[Noises]:
    """For each unit, what to add to its products."""
    rng, scales = np.random.default_rng(family.number), input_scales(family, moments)
    # The busiest expert stands for all.
    encoder = Encoder.of(family, moments, int(moments.counts.argmax()), scales)
    errors = encoder.typical_errors(_RANK, rng)

    def noise_of(op: Linear) -> Callable[[Values], Floats]:
        sizes = np.concatenate([np.square(slab / scales).mean(1) for slab in slabs(op.matrix)])
        sizes = np.sqrt(sizes * (_VARIANCE / _RANK)).reshape(op.experts, -1)
        mixtures = rng.standard_normal((_RANK, op.width // op.blocks), np.float32)

        def noise(values: Values) -> Floats:
            x, router = values[op.x], op.router
            x = dispatch(router, x, values[router]) if router else x
            own_sizes = sizes[row_experts(values[router])] if router else sizes
            mixed = x.reshape(-1, family.width) @ errors.T @ mixtures
            return np.asarray(mixed.reshape(len(x), -1) * own_sizes)

        return noise

    for unit in family.units:
        yield {op: noise_of(op) for op in unit}


def sensitivity(clean: Floats, probed: Floats) -> float:
    """The mean KL divergence between these logits, for each unit of relative variance."""
    chances = np.exp(clean - clean.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    # To second order, which loses nothing to cancellation.
    changes = probed - clean
    changes -= np.vecdot(chances, changes)[:, None]
    return float(np.vecdot(chances, np.square(changes)).mean()) / 2 / _VARIANCE
