"""The GPU's sampler against the host's: on a GPU if there is one, or else in the interpreter."""

from functools import partial
from pathlib import Path

import pytest
import tokenizers
from support import heads, tiny

from treadle import LLM, Sampling
from treadle.util.files import CACHE_VARIABLE

pytest.importorskip("triton")

from treadle.backends.cuda import sampler
from treadle.backends.cuda.backend import CudaBackend

EXHAUSTIVE = pytest.mark.exhaustive
SAMPLINGS = [
    Sampling(seed=1, top_k=9, repetition_penalty=1.5, frequency_penalty=0.3, logprobs=2),
    Sampling(seed=2, regex="[a-z ]{40}", top_p=0.8, logit_bias={70: 2}),
    Sampling(temperature=0, dry_multiplier=0.1, ignore_eos=True),
]
load = partial(LLM, device="cuda", chunk_size=16, length=64, prefix_cache=0)


@pytest.fixture(autouse=True)
def empty_autotune_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # one row has a NaN
@pytest.mark.parametrize(("steps", "seed"), [(2, 0), pytest.param(12, 1, marks=EXHAUSTIVE)])
def test_rows_with_random_settings_give_the_hosts_outcomes(monkeypatch, steps, seed):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gpu_sampling import sampling_error

    monkeypatch.setattr(sampler, "_TILE", 8)  # so that a short row has several
    assert sampling_error(2200, steps, seed) == 0


@pytest.fixture
def spelling_folder(tmp_path):
    """A model of one layer, with a token for each byte."""
    tiny.llama(num_hidden_layers=1, vocab_size=256).save_pretrained(folder := tmp_path / "model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: token for token, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def generate(llm, samplings, count=4):
    """A result for each sampling, all from one batch. Each prompt is its sampling's index."""
    runtime = llm._runtime
    jobs = [runtime.job(runtime.sequence(), [n], each, count) for n, each in enumerate(samplings)]
    runtime.engine.run(jobs)
    return [job.result() for job in jobs]


@EXHAUSTIVE
@pytest.mark.parametrize("typical_p", [1, 0.9])
def test_a_batch_with_every_setting_generates_as_it_does_on_the_host(
    spelling_folder, monkeypatch, typical_p
):
    samplings, steps = [*SAMPLINGS, Sampling(seed=3, typical_p=typical_p)], []
    sample = CudaBackend.sample

    def watched(self, batch, specs):
        steps.append((self.is_ahead, [spec is None for spec in specs]))
        return sample(self, batch, specs)

    monkeypatch.setattr(CudaBackend, "sample", watched)
    with load(spelling_folder, draft=None) as llm:
        ours = generate(llm, samplings)
        monkeypatch.setattr(CudaBackend, "has_sampler", False)
        expected = generate(llm, samplings)
    needs_logits = typical_p < 1
    assert steps[1] == (not needs_logits, [False, False, False, needs_logits])
    assert [each.tokens for each in ours] == [each.tokens for each in expected]
    for scored, host in zip(ours[0].logprobs, expected[0].logprobs, strict=True):
        assert scored.chosen == pytest.approx(host.chosen, abs=1e-4)
        assert dict(scored.top) == pytest.approx(dict(host.top), abs=1e-4)


@EXHAUSTIVE
def test_a_heads_drafts_are_checked_under_penalties_beside_a_row_for_the_host(tmp_path):
    (model := tiny.llama(num_hidden_layers=3)).save_pretrained(tmp_path / "model")
    samplings = [SAMPLINGS[0], Sampling(seed=3, typical_p=0.9)]
    with load(tmp_path / "model", draft=heads.save_eagle(model, tmp_path / "head")) as llm:
        llm._engine.call(lambda core: setattr(core._speculation, "_may_draft", lambda *_: False))
        expected = [each.tokens for each in generate(llm, samplings, 5)]

        def right_token(chain):
            return expected[chain.context[0]][len(chain.context) - 1 + len(chain.tokens)]

        heads.forced_chains(llm, right_token)
        results = generate(llm, samplings, 5)
    assert [each.tokens for each in results] == expected
    assert [each.accepted_drafts for each in results] == [heads.DEPTH] * 2
