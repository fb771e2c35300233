"""The check of the GPU's sampler against the host's, on rows that each have random settings."""

from typing import Any

import numpy as np

from treadle.backends import Resources, ScheduledChunk
from treadle.backends.base import Outcome, SampleSpec, ScoredToken
from treadle.backends.cuda.device import current_device
from treadle.backends.cuda.runner import CudaRunner
from treadle.backends.edits import Allow, Edit, Scale, Shift, mask_of
from treadle.backends.sampler import Floats, sample_token
from treadle.engine.sampling.logprobs import logprobs_of, reported
from treadle.graph import ops
from treadle.weights import Dense
from treadle.weights.stored import in_memory

_ROWS = 16


def sampling_error(width: int = 128_256, steps: int = 16, seed: int = 0) -> float:
    """The share of rows that give another outcome than on the host."""
    rng = np.random.default_rng(seed)
    logits = np.stack([_logits(rng, width) for _ in range(_ROWS)])
    logits[-1, width // 2] = np.nan
    resources = Resources(pages=(0, 0), length=64, rows=_ROWS, outputs=_ROWS, threads=1)
    runner = CudaRunner(ops.Embed(in_memory(Dense(logits))), current_device(), resources)
    are_right: list[bool] = []
    for step in range(steps):
        rows = rng.permutation(_ROWS)[step % 4 :].tolist()  # some steps are padded
        specs = [_spec(rng, logits[row]) if rng.integers(20) else None for row in rows]
        outcomes = runner.sample([ScheduledChunk([row], 0, [], 1) for row in rows], specs)
        are_right += map(_is_right, outcomes, logits[rows], specs)
    return 1 - float(np.mean(are_right))


def _one_of(rng: np.random.Generator, *choices: Any) -> Any:
    return choices[rng.integers(len(choices))]


def _logits(rng: np.random.Generator, width: int) -> Floats:
    """They may be flat or peaked, full of ties, and in part forbidden by the model itself."""
    logits: Floats = rng.standard_normal(width, np.float32) * _one_of(rng, 0.02, 1, 4)
    logits[: _one_of(rng, 0, 0, width // 3)] = -np.inf
    logits[-1] = 9 * logits.max()  # it is padding under some specs
    return np.round(2 * logits) if rng.integers(4) == 0 else logits


def _spec(rng: np.random.Generator, logits: Floats) -> SampleSpec:
    size = len(logits) - _one_of(rng, 0, 1, 77, 77)
    inverse = _one_of(rng, 0, 0.6, 1, 1, 2, 1e20)
    is_late = inverse and rng.integers(5) == 0
    return SampleSpec(
        size,
        inverse_temperature=1 if is_late else inverse,
        top_k=_one_of(rng, 0, 0, 0, 1, 7, 50, 300, size // 2),
        top_p=_one_of(rng, 1, 1, 0, 0.5, 0.9, 0.999),
        min_p=_one_of(rng, 0, 0, 0, 0.05, 1),
        late_inverse_temperature=inverse if is_late else 1,
        uniform=rng.random(),
        edits=[edit for edit in _edits(rng, logits[:size]) if rng.integers(4) == 0],
        alternatives=_one_of(rng, None, None, 0, 5, 20),
    )


def _edits(rng: np.random.Generator, logits: Floats) -> list[Edit]:
    """Each is likely to change the winner."""
    size, best = len(logits), np.argsort(logits)[-9:]
    shuffled = rng.permutation(size)
    shifted = shuffled[:1300]
    return [
        Scale(mask_of(np.r_[best[::2], shuffled[::3]], size), _one_of(rng, 0.5, 1.7)),
        Shift(shifted, 3 * rng.standard_normal(len(shifted), np.float32)),
        Shift(best, -np.inf),
        Allow(mask_of(shuffled[: _one_of(rng, 0, 3, 99, 3000, 3000)], size)),
    ]


def _is_right(outcome: Outcome, logits: Floats, spec: SampleSpec | None) -> bool:
    if spec is None:
        return np.array_equal(np.asarray(outcome), logits, equal_nan=True)
    token = sample_token(logits, spec)
    if spec.alternatives is None or token < 0:
        return isinstance(outcome, int) and outcome == token
    if not isinstance(outcome, ScoredToken):
        return False
    ours = reported(outcome)
    expected = logprobs_of(logits[: spec.vocabulary], token, spec.alternatives)
    pairs = [(outcome.token, ours.chosen), *ours.top], [(token, expected.chosen), *expected.top]
    return len(ours.top) == len(expected.top) and np.allclose(*pairs, rtol=0, atol=1e-4)
