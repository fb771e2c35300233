"""A recurrent model goes back to a snapshot of its state when a draft is wrong."""

from importlib.util import find_spec
from itertools import cycle

import numpy as np
import pytest
from support import ranks, tiny
from support.breadth import by_default
from support.cases import CASES

from treadle import LLM, Sampling
from treadle.backends import Resources, ScheduledChunk, backend_for
from treadle.engine.core import EngineCore
from treadle.engine.speculative.speculation import Speculation

DEVICES = ["reference", "cpu", *["cuda"] * bool(find_spec("triton"))]
SEEDED = Sampling(temperature=1, seed=3, ignore_eos=True)
PROMPT = tiny.some_tokens(50)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", ["shift", "recurrence 2 x 64 x 64", "recurrence 3 x 10 x 21", "wkv4"]
)
def test_snapshots_are_the_states_of_plain_decoding(case, device):
    backend = backend_for(device)(CASES[case][0], Resources([0, 0], 64, 8, 8, 2, states=11))
    for state, token in enumerate([5, 6, 7, 8]):
        backend.step([ScheduledChunk([token], state, [], 1, state, state + 1)])
    plain = ScheduledChunk([5, 6], 0, [], 1, 0, 5)
    drafted = ScheduledChunk([6, 7, 8], 1, [], 3, 1, 6, snapshots=[9, 7])
    backend.step([plain, drafted])
    for state, expected in (5, 2), (9, 2), (7, 3), (6, 4):
        actual, expected = backend.read_state(state), backend.read_state(expected)
        assert expected.any()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=0 if device == "cpu" else 1e-5)
    assert not any(backend.read_state(untouched).any() for untouched in (0, 8, 10))
    backend.close()


@pytest.fixture
def drafting(monkeypatch):
    """Drafts three tokens of a known text, of which none, one, two and all are right in turn."""

    def start(text):
        places, steps, run = cycle(range(4)), [], EngineCore._run

        def propose(self, jobs, spare_rows, is_underway):
            [job], wrong = jobs, next(places)
            coming = text[len(job.tokens) : -1][: min(3, spare_rows)]
            return [[token ^ (place == wrong) for place, token in enumerate(coming)]]

        def watched(self, jobs, batch):
            steps.extend(batch)
            return run(self, jobs, batch)

        monkeypatch.setattr(Speculation, "propose", propose)
        monkeypatch.setattr(Speculation, "record", lambda *given: None)
        monkeypatch.setattr(EngineCore, "_run", watched)
        return steps

    return start


def reply_and_logits(llm):
    session = llm.session().feed(PROMPT[:-1]).feed(PROMPT[-1:])
    result = session.generate(SEEDED, max_tokens=32)
    return result, session.feed([1]).logits


@pytest.mark.parametrize("kind", by_default(["hybrid", "rwkv"], "hybrid"))
@pytest.mark.parametrize("split", by_default([None, "3,2"], None))
def test_no_token_runs_twice_and_the_bits_are_those_of_plain_decoding(
    tmp_path, drafting, kind, split
):
    path = ranks.write_model(tmp_path, kind)
    with LLM(path, device="cpu", draft=None) as llm:
        plain, logits = reply_and_logits(llm)
    steps = drafting(PROMPT + plain.tokens)
    divided = {"tensor_parallel": True, "gpu_split": split} if split else {}
    with LLM(path, device="cpu", draft="ngram", **divided) as llm:
        result, own_logits = reply_and_logits(llm)
    assert (result.tokens, own_logits.tobytes()) == (plain.tokens, logits.tobytes())
    assert result.accepted_drafts >= 15
    # A token that ran again would have no output.
    decodes = [chunk for chunk in steps[:-1] if chunk.start >= len(PROMPT)]
    assert all(chunk.outputs == len(chunk.tokens) for chunk in decodes)


def test_a_full_prefix_cache_leaves_states_for_drafts_and_keeps_its_half(tmp_path, drafting):
    with LLM(ranks.write_model(tmp_path, "hybrid"), device="cpu", draft="ngram", states=12) as llm:
        expected = llm.generate(PROMPT, SEEDED, max_tokens=32).tokens
        for token in range(12):
            llm.generate([token] * 5, max_tokens=1)
        drafting(PROMPT + expected)
        result = llm.generate(PROMPT, SEEDED, max_tokens=32)
        assert (result.tokens, result.accepted_drafts >= 15) == (expected, True)
        assert llm.generate([9] * 6, max_tokens=1).cached_tokens == 5
