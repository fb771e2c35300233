"""The ops with a state, one token at a time. Each changes its state in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.backends.reference.formulas import Floats
from treadle.graph import ops


def scan(
    op: ops.Stateful, state: Floats, inputs: Sequence[Floats], snapshots: Sequence[Floats]
) -> Floats:
    """A stateful op's result for each token of a chunk. The first tokens' states are kept too."""
    advance: Any = _STEPS[type(op)]
    results = []
    for index, rows in enumerate(zip(*inputs, strict=True)):
        results.append(advance(op, state, *rows))
        if index < len(snapshots):
            snapshots[index][:] = state
    return np.stack(results)


def _token_shift(op: ops.TokenShift, state: Floats, x: Floats) -> Floats:
    before, state[:] = state.copy(), x
    return before


def _linear_attention(op: ops.LinearAttention, state: Floats, *rows: Floats) -> Any:
    queries, keys, values, decays, *delta = (row.reshape(op.heads, -1, 1) for row in rows)
    matrices = state.reshape(op.heads, op.key_size, op.value_size)
    new = decays * matrices + keys * values.mT
    if delta:
        delta_a, delta_b = delta
        new += delta_b * (delta_a.mT @ matrices)
    result = queries.mT @ (matrices if op.reads_first else new)
    matrices[:] = new
    return result.ravel()


def _wkv4(
    op: ops.Wkv4, state: Floats, keys: Floats, values: Floats, fading: Floats, bonus: Floats
) -> Any:
    total, weight, peak = sums = state.reshape(3, -1)
    peak = np.where(weight == 0, -1e30, peak)

    def joined(old_peak: Floats, key: Floats) -> Any:
        top = np.maximum(old_peak, key)
        old, new = np.exp(old_peak - top), np.exp(key - top)
        return old * total + new * values, old * weight + new, top

    numerator, denominator, _ = joined(peak, keys + bonus)
    sums[:] = joined(peak + fading, keys)
    return numerator / denominator


_STEPS = {ops.TokenShift: _token_shift, ops.LinearAttention: _linear_attention, ops.Wkv4: _wkv4}
