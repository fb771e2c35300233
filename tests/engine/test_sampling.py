import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.breadth import by_default
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from treadle import Sampling, TreadleError
from treadle.backends.probabilities import race_times
from treadle.backends.sampler import NOT_FINITE, sample_token
from treadle.engine.sampling.sampler import Sampler


def choose(logits, position=0, **settings):
    return Sampler(Sampling(**settings), len(logits)).choose(logits, position)


def random_logits(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32) * 4


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 7}, [TopKLogitsWarper(7)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"typical_p": 0.6}, [TypicalLogitsWarper(0.6)]),
        ({"top_p": 0.999, "typical_p": 0.3}, [TopPLogitsWarper(0.999), TypicalLogitsWarper(0.3)]),
        ({"min_p": 0.05}, [MinPLogitsWarper(0.05)]),
        (
            {"top_k": 30, "top_p": 0.9, "min_p": 0.02},
            [TopKLogitsWarper(30), TopPLogitsWarper(0.9), MinPLogitsWarper(0.02)],
        ),
    ],
)
@pytest.mark.parametrize("size", by_default([3001, 9001], 9001))  # for NumPy, and for kernels
def test_samples_follow_the_distribution_of_transformers(settings, warpers, size):
    logits, samples = random_logits(size), 8000
    scores = torch.tensor(logits[None]) / 1.3
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy() * samples
    tokens = [
        choose(logits, place, temperature=1.3, seed=1, **settings) for place in range(samples)
    ]
    counts = np.bincount(tokens, minlength=len(logits))
    assert not counts[expected == 0].any()
    assert counts[expected > 12].all()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize("stride", [1, 2, 256, 4096])
def test_the_times_of_a_race_are_independent(stride):
    """Each pair of ids then comes first and second as often as any other."""
    keys = np.random.default_rng(0).integers(2**32, size=(300_000, 1), dtype=np.uint32)
    first, second = race_times(np.arange(6) * stride, keys).argsort()[:, :2].T
    counts = np.bincount(6 * first + second, minlength=36)[~np.eye(6, dtype=bool).ravel()]
    assert ((counts - 10_000) ** 2 / 10_000).sum() < 60  # chi-squared, with 29 degrees of freedom


def test_two_models_agree_nearly_as_often_as_any_coupling_lets_them():
    logits = random_logits(300) / 4
    near = logits + random_logits(300, seed=1) / 16
    probs = torch.tensor(np.stack([logits, near])).softmax(1)
    distance = (probs[0] - probs[1]).abs().sum().item() / 2
    pairs = [[choose(row, n, temperature=1, seed=0) for row in (logits, near)] for n in range(1000)]
    assert np.mean([a == b for a, b in pairs]) > (1 - distance) / (1 + distance)


@given(
    st.integers(1, 9000),
    st.sampled_from(
        [{"temperature": 1e-300}, {"top_p": 0}, {"top_p": 1e-4}, {"min_p": 1}, {"top_k": 1}]
    ),
)
def test_the_narrowest_settings_are_greedy(size, settings):
    logits = random_logits(size, size)
    assert choose(logits, **{"temperature": 1} | settings) == logits.argmax()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(value, temperature):
    logits = random_logits(500)
    logits[300] = value
    assert choose(logits, temperature=temperature) == NOT_FINITE


@pytest.mark.parametrize(
    ("given_settings", "config", "temperature", "top_p"),
    [
        ({}, {}, 0, None),
        ({}, {"do_sample": False, "temperature": 0.6}, 0, None),
        ({}, {"do_sample": True}, 1, None),
        ({}, {"do_sample": True, "temperature": 0.6, "top_p": 0.9}, 0.6, 0.9),
        ({"temperature": 0.2}, {"temperature": 0.6, "top_p": 0.9}, 0.2, 0.9),
        ({"top_p": 0.5}, {}, 1, 0.5),
        ({"seed": 0}, {}, 1, None),
    ],
)
def test_defaults_come_from_the_model(given_settings, config, temperature, top_p):
    sampling = Sampling(**given_settings).completed(config)
    assert (sampling.temperature, sampling.top_p) == (temperature, top_p)


@pytest.mark.parametrize(
    "setting",
    [("temperature", -1), ("temperature", np.nan), ("top_p", 1.5), ("top_k", 2.5), ("stop", [1])],
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(TreadleError, match=setting[0]):
        Sampling(**dict([setting]))


@pytest.mark.parametrize("temperature", [0.3, 4])
def test_a_late_temperature_reweighs_only_what_top_p_kept(temperature):
    chances = np.array([0.05, 0.5, 0.15, 0.3], np.float32)
    sampler = Sampler(
        Sampling(temperature=temperature, top_p=0.7, temperature_last=True, seed=0), 4
    )
    tokens = [sample_token(np.log(chances), sampler.spec(position)) for position in range(4000)]
    expected = (chances * [0, 1, 0, 1]) ** (1 / temperature)
    np.testing.assert_allclose(np.bincount(tokens) / 4000, expected / expected.sum(), atol=0.02)
