"""The kernels for long rows of logits, against their twins in NumPy."""

import math
import subprocess
import sys
from functools import cache
from itertools import product

import numpy as np
import pytest

from treadle.backends import probabilities as twins
from treadle.backends.cpu import probabilities as kernels
from treadle.backends.cpu.isa import ISA_VARIABLE, runnable_isas

SIZES = 1, 31, 32, 1025, 20_001
_BEST, *_OTHERS = (isa.name for isa in runnable_isas())


@pytest.fixture(
    params=[_BEST, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in _OTHERS)]
)
def isa(request, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, request.param)
    monkeypatch.setattr(kernels, "_kernel", cache(kernels._kernel.__wrapped__))


@pytest.mark.parametrize("inverse_temperature", [1e-20, 0.3, 4, 1e20])
def test_probabilities_and_their_mean(isa, inverse_temperature):
    for size in SIZES:
        logits = np.random.default_rng(size).standard_normal(2 * size, np.float32)[::2] * 4
        logits[1::3] = -np.inf
        top = float(logits.max())
        probs, expected = (
            each.relative_probs(logits, top, inverse_temperature) for each in (kernels, twins)
        )
        np.testing.assert_allclose(probs, expected, rtol=2e-5, atol=2e-38)
        assert probs.max() == 1
        assert not probs[1::3].any()
        mean = twins.mean_depth(logits, probs, top)
        assert kernels.mean_depth(logits, probs, top) == pytest.approx(mean, rel=1e-5)


def rows(size):
    """Whole numbers, so that sums are exact. Some are laid out to mislead the survey."""
    rng = np.random.default_rng(size)
    mixed = rng.integers(1, 1000, size).astype(np.float32)
    is_surveyed, is_first = np.arange(size) % 127 == 0, np.arange(size) == 0
    yield from (mixed, np.sort(mixed), np.sort(mixed)[::-1], np.ones(size, np.float32))
    yield mixed * (is_first | (rng.random(size) < 0.01))
    for surveyed in 0, 1, 5000:
        yield np.where(is_surveyed & ~is_first, np.float32(surveyed), mixed)
    yield np.where(is_surveyed, mixed + 1000, mixed)


@pytest.mark.parametrize("centre", [math.inf, 300.3, 1.0])
@pytest.mark.parametrize("share", [0, 0.3, 0.9, 0.9999])
def test_the_same_tokens_are_nearest(isa, centre, share):
    for size in SIZES:
        for probs in rows(size):
            actual, expected = (each.nearest(probs, centre, share) for each in (kernels, twins))
            np.testing.assert_array_equal(actual, expected)


def test_the_same_token_wins_the_race(isa):
    keys = [0, 2**32 - 1, *np.random.default_rng(0).integers(2**32, size=8).tolist()]
    for size in SIZES:
        for probs, ids, key in product(rows(size), [None, 3 * np.arange(size) + 1], keys):
            assert kernels.race(probs, ids, key) == twins.race(probs, ids, key)


def test_greedy_decoding_and_top_k_load_no_kernel():
    script = """
import sys, numpy as np
from treadle.backends.sampler import SampleSpec, sample_token
logits = np.linspace(0, 9, 50_000, dtype=np.float32)
for settings in (), (1, 50, 0.9), (1,):
    sample_token(logits, SampleSpec(50_000, *settings))
    print("llvmlite" in sys.modules, "numba" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["False False", "False False", "True False"]
