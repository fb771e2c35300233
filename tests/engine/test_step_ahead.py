"""The step ahead, on a CPU that is made to take it, since that gives the same bits in any batch."""

import random
from collections import Counter

import pytest
from support import tiny
from support.breadth import by_default
from support.families import model_of

from treadle import LLM, Sampling
from treadle.backends.batch import sampled_by
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cuda.launched_step import LaunchedStep
from treadle.backends.sampler import sample_token

FAMILIES = by_default(["llama", "lfm2", "qwen2"], "llama", "lfm2")


class Hasty:
    """Makes the CPU run each step that is said to follow, and counts what comes of that."""

    def __init__(self, monkeypatch):
        self.ahead, self.counts, copy_page = None, Counter(), CpuBackend.copy_page

        def copy(backend, kind, source, target):
            if self.ahead and self.ahead.ends_in(kind, target):
                self.ahead = None
            copy_page(backend, kind, source, target)

        monkeypatch.setattr(CpuBackend, "runs_ahead", True)
        monkeypatch.setattr(CpuBackend, "is_ahead", property(lambda _: bool(self.ahead)))
        monkeypatch.setattr(CpuBackend, "sample", lambda *given: self.sample(*given))
        monkeypatch.setattr(CpuBackend, "copy_page", copy)

    def sample(self, backend, batch, specs):
        rows = self.ahead.rows_of(batch) if self.ahead else []
        self.counts["used" if rows else "wasted" if self.ahead else "plain"] += 1
        tokens = list(map(sample_token, self.logits[rows] if rows else backend.step(batch), specs))
        following, backend.following, self.ahead = backend.following, (), None
        if following:
            known = [own._replace(tokens=[tokens[sampled_by(own.tokens[0])]]) for own in following]
            self.logits, self.ahead = backend.step(known).copy(), LaunchedStep(following, tokens)
        return tokens


def serve(folder, arrivals, **options):
    """Each request's tokens. A request is the step it comes in, a prompt, settings and a length."""
    with LLM(folder, device="cpu", draft=None, threads=1, **options) as llm:
        runtime = llm._runtime
        jobs = [runtime.job(runtime.sequence(), *request) for _, *request in arrivals]

        def run(core):
            for step in range(10_000):
                core.add_all(
                    [job for job, own in zip(jobs, arrivals, strict=True) if own[0] == step]
                )
                if not core.step() and all(job.finished for job in jobs):
                    return

        runtime.engine.call(run)
        runtime.engine.call(lambda core: [*iter(lambda: evicts(core), False)])
        assert not any(tiny.memory_in_use(llm))
        return [job.result().tokens for job in jobs]


def evicts(core):
    return any(map(core.scheduler.prefix_cache.evict, range(3)))


def seeded(seed, **settings):
    return Sampling(temperature=1, seed=seed, **settings)


@pytest.fixture(params=FAMILIES)
def model(request, tmp_path):
    model_of(request.param).save_pretrained(tmp_path)
    return tmp_path


def test_only_prompts_are_not_run_ahead_and_no_step_is_wasted(model, monkeypatch):
    """Two cross the ends of pages, one ends early by a stop token, and one comes late."""
    arrivals = [(0, tiny.some_tokens(n, seed=n), seeded(n), 80) for n in (60, 9)]
    arrivals += [(20, tiny.some_tokens(30), seeded(1), 10)]
    expected = serve(model, arrivals)
    arrivals[1] = *arrivals[1][:2], seeded(9, stop_token_ids=[expected[1][40]]), 80
    expected[1] = expected[1][: expected[1].index(expected[1][40]) + 1]
    hasty = Hasty(monkeypatch)
    assert serve(model, arrivals) == expected
    assert (hasty.counts["used"], hasty.counts["wasted"]) == (78, 0)


@pytest.mark.parametrize("seed", by_default(range(6), 0))
def test_replies_are_the_same_under_sharing_and_preemption(model, seed, monkeypatch):
    rng, common = random.Random(seed), tiny.some_tokens(130)
    arrivals = []
    for _ in range(12):
        prompt = common[: rng.choice([1, 63, 64, 70, 128])] + common[: rng.randrange(3)]
        sampling = seeded(rng.randrange(2), stop_token_ids=rng.sample(range(200), 4))
        arrivals.append((rng.randrange(60), prompt, sampling, rng.randint(1, 70)))
    options = {"cache_size": 64 * rng.choice([5, 12]), "length": 256, "chunk_size": 48}
    options |= {"max_batch": 5, "states": rng.choice([7, 20])}
    expected = serve(model, arrivals, **options)
    hasty = Hasty(monkeypatch)
    assert serve(model, arrivals, **options) == expected
    assert hasty.counts["used"] > 10 * hasty.counts["wasted"]
