"""The specs that a reply gives a device, run on the host, against the reply's own sampling."""

import numpy as np
import pytest
from support import scripted

from treadle import TreadleError
from treadle.backends.edits import MAX_EDIT_BYTES
from treadle.backends.sampler import sample_token
from treadle.engine.job import Job
from treadle.engine.sequence import TokenSequence

SIZE, END = 40, 7
MODEL = scripted.noise(SIZE, [END, 2, 20, 21], 2)
ON_THE_DEVICE = [
    {"repetition_penalty": 1.6},
    {"repetition_penalty": 0.7, "frequency_penalty": 0.9, "penalty_range": 3},
    {"presence_penalty": 1.5, "logit_bias": {2: -np.inf, 9: 2}, "top_p": 0.8},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "top_k": 3},
    {"allowed_token_ids": [2, 3, END, 39], "repetition_penalty": 1.2},
]


def job_of(prompt=(1, 2, 3), width=SIZE, **settings):
    config = {"eos_token_id": END}
    generation = scripted.start(None, list(prompt), 60, width=width, config=config, **settings)
    return Job(TokenSequence(), generation.tokens, generation)


def reply_with_drafts(job, expected):
    """Each step has drafts that are right up to a random place. Gives the share sampled here."""
    rng, on_host = np.random.default_rng(0), []
    while not job.is_complete:
        right = expected[len(job.tokens) :][: rng.integers(4)]
        drafts = right + rng.integers(SIZE + 5, size=rng.integers(3)).tolist()
        specs = job.sample_specs(1 + len(drafts), drafts)
        rows = [MODEL(job.tokens + drafts[:count]) for count in range(len(specs))]
        on_host += [spec is None for spec in specs[: 1 + len(right)]]
        pairs = zip(rows, specs, strict=True)
        job.accept([sample_token(row, spec) if spec else row for row, spec in pairs], drafts)
    return np.mean(on_host)


@pytest.mark.parametrize("settings", [*ON_THE_DEVICE, {"xtc_probability": 0.3}], ids=str)
def test_specs_give_the_tokens_of_the_hosts_sampler_under_any_drafts(settings):
    host, ours = (job_of(seed=1, min_tokens=30, **settings) for _ in range(2))
    scripted.finish(host.generation, MODEL)
    on_host = reply_with_drafts(ours, host.tokens)
    assert ours.result().accepted_drafts > 9 and ours.tokens == host.tokens
    assert on_host == 0 if settings in ON_THE_DEVICE else 0 < on_host < 1


def test_only_some_filters_and_a_vast_bias_need_the_logits():
    def needs_logits(**settings):
        return job_of(**settings).sample_specs(1, []) == [None]

    assert not needs_logits(logprobs=3)
    assert not needs_logits(temperature=0, typical_p=0.5, xtc_probability=1)
    assert needs_logits(typical_p=0.5) and needs_logits(xtc_probability=1)
    most = dict.fromkeys(range(MAX_EDIT_BYTES // 8), 1)
    assert not needs_logits(width=20_000, logit_bias=most)
    assert needs_logits(width=20_000, logit_bias=most | {19_999: 1})


def test_a_repetition_penalty_sends_as_much_after_a_long_prompt_as_after_a_short_one():
    for prompt in [1], range(8000):
        [spec] = job_of(prompt, 8000, repetition_penalty=1.1).sample_specs(1, [])
        assert [edit.nbytes for edit in spec.edits] == [1000]


def test_a_device_tells_forbidding_settings_from_broken_logits():
    for logit, cause in (0, "forbid every token"), (np.nan, "not finite"):
        job = job_of(logit_bias=dict.fromkeys(range(SIZE), -np.inf))
        job.accept([sample_token(np.full(SIZE, logit, "f4"), *job.sample_specs(1, []))])
        with pytest.raises(TreadleError, match=cause):
            job.result()


def test_a_processor_that_fails_to_give_its_edits_fails_only_its_job(monkeypatch):
    monkeypatch.setattr("treadle.engine.sampling.dry.Dry.edits", lambda *_: 1 / 0)
    job = job_of(dry_multiplier=1)
    assert job.sample_specs(2, [5]) == [None, None]
    assert isinstance(job.error, ZeroDivisionError)
