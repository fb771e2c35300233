"""Whether speculation pays: the real engine and drafters, over mock models and a mock clock."""

from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np
import pytest
from support.breadth import by_default

from treadle import Sampling
from treadle.backends import Resources
from treadle.engine import core
from treadle.engine.cache.manager import CacheManager
from treadle.engine.cache.prefix_cache import PrefixCache
from treadle.engine.generation import Generation
from treadle.engine.job import Job
from treadle.engine.sampling.sampler import Sampler
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence
from treadle.engine.speculative import chain, draft_model, speculation
from treadle.engine.speculative.costs import StepCosts
from treadle.engine.speculative.drafter import Prices
from treadle.engine.speculative.ngrams import NgramDrafter

VOCABULARY, LENGTH = 4096, 8192
# The time of a step of so many rows, where one row takes 1.
MACHINES = {
    "wide": lambda rows: 1 if rows == 1 else 1.15 * max(1, rows / 6),
    "narrow": lambda rows: 1 if rows == 1 else 1.2 * max(1, rows / 3),
    "tiled": lambda rows: 1 if rows == 1 else 2.1 * -(-rows // 4),
    "gpu": lambda rows: 1 + rows / 100,
}
# The time of a step as a share of the model's, and the share of tokens that it gets right.
DRAFTS = {
    "ngram": None,
    "good": (0.1, 0.7),
    "useless": (0.1, 0),
    "mediocre": (0.3, 0.35),
    "slow": (1, 1),
    "slower": (4, 0.7),
    "head": (0.08, 0.8),
    "useless head": (0.08, 0),
}


class Work(NamedTuple):
    prompt: int  # tokens
    reply: int
    rounds: int = 1
    batch: int = 1
    text: str = "novel"


WORKS = {
    "chat": Work(40, 150),
    "chats": Work(40, 100, rounds=4),
    "long prompts": Work(3000, 60, rounds=3),
    "short replies": Work(300, 6, rounds=30),
    "batch": Work(100, 150, batch=3),
    "full batch": Work(40, 150, batch=8),
    "quoting": Work(300, 200, text="quoted"),
    "misquoting": Work(2000, 200, text="misleading"),
}


class Clock:
    """It moves when a model steps, and a little at each look, for the time that Python takes."""

    def __init__(self, noise):
        self.now, self._noise, self._random = 0.0, noise, Random(0)

    def __call__(self):
        self.now += 0.001
        return self.now

    def spend(self, time):
        self.now += time * (1 + self._noise * (self._random.random() - 0.5))


class Counter:
    """A model that counts, and is as sure of itself when it errs as when it is right."""

    resources = Resources([1024, 0], LENGTH, 512, 64, 1)
    has_sampler = True
    runs_ahead = is_ahead = False

    def __init__(self, clock, machine, size=1, accuracy=1):
        self._clock, self._machine, self._size = clock, MACHINES[machine], size
        is_wrong = np.random.default_rng(0).random(VOCABULARY) >= accuracy
        self._next = (np.arange(VOCABULARY) + 1 + is_wrong) % VOCABULARY

    def follow(self, tokens, rows):
        self._clock.spend(self._size * self._machine(rows))
        return self._next[tokens].tolist()

    def sample(self, batch, specs=()):
        last = [token for chunk in batch for token in chunk.tokens[::-1][: chunk.outputs][::-1]]
        return self.follow(last, sum(len(chunk.tokens) for chunk in batch))

    def step(self, batch):
        return one_hot(self.sample(batch))

    def scheduler(self):
        cache = CacheManager(self.resources.pages, 0, 1, lambda *pages: None)
        return Scheduler(cache, PrefixCache(cache, 0, [1, 1, 1]), 512, 64)


class CounterAhead(Counter):
    """The same on a GPU, where the host's time is hidden only by a step ahead."""

    runs_ahead, following, HOST_TIME = True, (), 0.3

    def follow(self, tokens, rows):
        self._clock.spend(0 if self.is_ahead else self.HOST_TIME)
        self.is_ahead, self.following = bool(self.following), ()
        return super().follow(tokens, rows)


def one_hot(tokens):
    logits = np.zeros((len(tokens), VOCABULARY), np.float32)
    logits[range(len(tokens)), tokens] = 20
    return logits


class Head(chain.ChainDrafter):
    def __init__(self, model):
        super().__init__()
        self._model = model

    def next_logits(self, chains):
        last = [(each.tokens or each.job.tokens)[-1] for each in chains]
        return one_hot(self._model.follow(last, len(last)))


def drafter_of(draft, clock, machine):
    if draft == "ngram":
        return NgramDrafter(remembers=True)
    small = Counter(clock, machine, *DRAFTS[draft])
    if "head" in draft:
        return Head(small)
    return draft_model.ModelDrafter(small, small.scheduler(), VOCABULARY)


def job_of(work, number):
    """Its reply counts on from the prompt's last token, and the rest may foretell that."""
    first = 100 + number * work.reply % 1500
    coming = range(first, first + work.reply)
    if work.text == "novel":
        prompt = np.random.default_rng(number).integers(2000, VOCABULARY, work.prompt).tolist()
    elif work.text == "quoted":
        prompt = list(range(first, first + work.prompt))
    else:  # any six tokens of the reply have come before, with another after them
        prompt = [token for end in coming for token in (*range(end - 5, end + 1), 0)]
    sampler = Sampler(Sampling(temperature=0.7, seed=number), VOCABULARY)
    generation = Generation([*prompt, first], sampler, work.reply, (), None)
    return Job(TokenSequence(is_temporary=True), generation.tokens, generation)


class Simulation:
    def __init__(self, patch, machine, draft, noise=0.1, kind=Counter):
        self.clock = Clock(noise)
        for module in core, speculation, chain, draft_model:
            patch.setattr(module, "perf_counter", self.clock)
        model = kind(self.clock, machine)
        self.policy = draft and speculation.Speculation(drafter_of(draft, self.clock, machine))
        self._core = core.EngineCore(model, model.scheduler(), self.policy)

    def decode_time(self, work):
        """The time of all replies, each from its first token to its last."""
        total = 0
        for turn in range(work.rounds):
            jobs = [job_of(work, turn * work.batch + n) for n in range(work.batch)]
            self._core.add_all(jobs)
            while not all(job.pieces for job in jobs):
                self._core.step()
            started = self.clock.now
            while self._core.step():
                pass
            total += self.clock.now - started
            for job in jobs:
                assert (np.diff(job.tokens[-work.reply - 1 :]) == 1).all()
                assert len(job.result().tokens) == work.reply
        return total


@cache
def plain_time(machine, work):
    with pytest.MonkeyPatch.context() as patch:
        return Simulation(patch, machine, None).decode_time(WORKS[work])


def speedup(simulation, machine, work):
    return plain_time(machine, work) / simulation.decode_time(WORKS[work])


def settled_speedup(simulation, machine, work):
    """The speedup of a second run. Bad luck in the very first drafts holds the first one back."""
    simulation.decode_time(WORKS[work])
    return speedup(simulation, machine, work)


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("machine", by_default(list(MACHINES), "narrow"))
def test_it_keeps_97_percent_of_the_plain_rate_from_the_first_reply_on(monkeypatch, machine, draft):
    rates = {
        work: speedup(Simulation(monkeypatch, machine, draft), machine, work) for work in WORKS
    }
    assert min(rates.values()) >= 0.97, rates


@pytest.mark.parametrize(
    ("machine", "draft", "work", "least"),
    [
        ("wide", "good", "chats", 1.5),
        ("wide", "good", "long prompts", 1.4),
        ("narrow", "good", "chats", 1.3),
        ("gpu", "head", "batch", 1.8),
        ("wide", "ngram", "quoting", 3.5),
        ("tiled", "ngram", "quoting", 1.6),
        ("wide", "useless", "quoting", 3),
        ("wide", "slow", "quoting", 3),
    ],
)
def test_good_drafts_pay(monkeypatch, machine, draft, work, least):
    assert settled_speedup(Simulation(monkeypatch, machine, draft), machine, work) > least


@pytest.mark.parametrize(("work", "least"), [("chats", 0.98), ("misquoting", 0.97), ("quoting", 4)])
def test_ngrams_interrupt_the_step_ahead_only_where_that_pays(monkeypatch, work, least):
    plain, drafting = (
        Simulation(monkeypatch, "gpu", draft, kind=CounterAhead).decode_time(WORKS[work])
        for draft in (None, "ngram")
    )
    assert plain / drafting > least


@pytest.mark.parametrize("draft", ["ngram", "good"])
@pytest.mark.parametrize("earlier", ["quoting", "chats"])
def test_earlier_gains_are_not_gambled_away(monkeypatch, draft, earlier):
    simulation = Simulation(monkeypatch, "narrow", draft)
    simulation.decode_time(WORKS[earlier])
    assert speedup(simulation, "narrow", "misquoting") >= 0.97


@pytest.mark.parametrize("remembers", [False, True])
def test_earlier_replies_help_only_where_they_may_be_remembered(monkeypatch, remembers):
    simulation = Simulation(monkeypatch, "wide", "ngram")
    simulation.policy._drafter = NgramDrafter(remembers)
    simulation.decode_time(WORKS["chat"])
    assert (speedup(simulation, "wide", "chat") > 1.05) == remembers


def test_a_draft_model_goes_on_past_the_end_of_its_context(monkeypatch):
    monkeypatch.setattr(draft_model, "MAX_CONTEXT", 64)
    assert settled_speedup(Simulation(monkeypatch, "wide", "good"), "wide", "chats") > 1.5


def test_a_model_so_quick_that_lookups_cost_it_dear_still_quotes_fast(monkeypatch):
    simulation, propose = Simulation(monkeypatch, "wide", "ngram"), NgramDrafter.propose
    monkeypatch.setattr(
        NgramDrafter, "propose", lambda *given: simulation.clock.spend(0.05) or propose(*given)
    )
    assert speedup(simulation, "wide", "chats") >= 0.97
    assert speedup(simulation, "wide", "quoting") > 3


@pytest.mark.parametrize("alternatives", [None, 1], ids=["sampled", "needing logits"])
def test_a_drafter_with_the_models_own_logits_foresees_most_samples(alternatives):
    logits = np.random.default_rng(0).standard_normal((1, 50), np.float32)
    sampler = Sampler(Sampling(temperature=1, seed=0), 50)
    generation = Generation([0], sampler, 300, (), None, alternatives=alternatives)
    job, drafter, hits = Job(TokenSequence(), [0], generation), Head(None), 0
    drafter.next_logits = lambda chains: logits
    for _ in range(200):
        [drafts] = drafter.propose([job], Prices([1e3, 1e3], 1e3, 1e3))
        generation.accept_logits(logits[0])
        hits += drafts.right()
    assert hits > 150  # a greedy draft would have about 15


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_drafter_that_is_at_a_loss_needs_no_kernel(monkeypatch, temperature):
    monkeypatch.setattr("treadle.backends.cpu.probabilities._kernel", None)
    logits = 0.1 * np.random.default_rng(0).standard_normal((1, 50_000), np.float32)
    generation = Generation([0], Sampler(Sampling(temperature=temperature), 50_000), 9, (), None)
    drafter = Head(None)
    drafter.next_logits = lambda chains: logits
    [drafts] = drafter.propose([Job(TokenSequence(), [0], generation)], Prices([1, 1], 1e3, 1e3))
    assert len(drafts.tokens) == 1


def test_it_recovers_from_a_bad_text_and_from_a_busy_machine(monkeypatch):
    simulation, spend, stalls = Simulation(monkeypatch, "wide", "good"), Clock.spend, Random(1)
    with monkeypatch.context() as busy:
        busy.setattr(Clock, "spend", lambda own, time: spend(own, time * stalls.choice([1, 3, 30])))
        simulation.decode_time(WORKS["misquoting"])
    simulation.decode_time(WORKS["chats"])
    assert speedup(simulation, "wide", "chats") > 1.4


@pytest.mark.parametrize("machine", MACHINES)
def test_costs_are_learnt_through_noise_drift_and_stalls(machine):
    costs, random, cost = StepCosts(1), Random(0), MACHINES[machine]
    costs.record(0, 1)
    for step in range(1500):
        drafts, level = random.choice([0, 0, 1, 2, 3, 5]), 1 + step / 500
        stall = 20 if step % 97 == 0 else 1
        costs.record(drafts, level * stall * cost(drafts + 1) * random.uniform(0.95, 1.05))
    for drafts in 1, 2, 3, 5:
        assert costs.ratios[drafts] == pytest.approx(cost(drafts + 1) / cost(1), rel=0.1)
    assert costs.plain_seconds == pytest.approx(level * cost(1), rel=0.1)
