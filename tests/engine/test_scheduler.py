"""The engine over a mock model, whose next token follows from all that its memory holds."""

from collections import Counter
from concurrent.futures import Future
from itertools import count
from types import SimpleNamespace
from zlib import crc32

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from treadle.backends.batch import sampled_by
from treadle.backends.cuda.launched_step import LaunchedStep
from treadle.backends.kv_cache import BLANK_STATE, FULL, NO_PAGE, PAGE, WINDOWED, first_seen
from treadle.engine.cache.manager import CacheManager
from treadle.engine.cache.prefix_cache import PrefixCache
from treadle.engine.core import EngineCore
from treadle.engine.generation import Piece
from treadle.engine.job import Job
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import TokenSequence
from treadle.engine.speculative.drafter import Drafter, Drafts, Odds
from treadle.engine.speculative.speculation import Speculation

PAGES, ROWS, OUTPUTS, WINDOW, TURN_END = 5, 100, 8, 20, 7
LENGTH = PAGES * PAGE


def next_token(tokens, adapter):
    return crc32(bytes([adapter, *tokens])) % 50


class Reply:
    """Stands for a generation. At some lengths it takes tokens back, once, or its mask is late."""

    def __init__(self, prompt, room, adapter, rewinds, is_late):
        self._is_late = is_late
        self.tokens, self.adapter, self._end = prompt.copy(), adapter, len(prompt) + room
        self._rewinds = (
            {len(prompt) + n: back for n, back in ((2, 0), (9, 5), (30, 25))} if rewinds else {}
        )

    samples, pending = 0, None
    room = property(lambda self: self._end - len(self.tokens))
    finished = False

    def sample_specs(self, drafts):
        return [True] * (1 + len(drafts))

    def accept_token(self, token):
        assert token == next_token(self.tokens, self.adapter), "it differs from its run alone"
        assert not self.pending
        self.samples += 1
        if self._is_late and self.samples in (1, 4):
            self.pending = Future()
        if (length := len(self.tokens)) in self._rewinds:
            del self.tokens[length - self._rewinds.pop(length) :]
        else:
            self.tokens.append(token)

    def settle(self):
        assert not self.pending
        self.finished = not self.room
        return [Piece("", self.tokens[-1])]

    def close(self):
        pass


class Model:
    """Pages and states hold each token's hash, which covers the adapter and all tokens before."""

    resources, has_sampler = SimpleNamespace(outputs=OUTPUTS), True
    runs_ahead, following, _ahead = False, (), None
    is_ahead = property(lambda self: bool(self._ahead))

    def __init__(self, pages, slots):
        self.kinds = [kind for kind, number in enumerate(pages) if number]
        self.pages, self.states = np.zeros((2, PAGES, PAGE), int), np.zeros(slots, int)
        self.is_recurrent, self.tokens_run = slots > 1, 0

    def copy_page(self, kind, source, target):
        if self._ahead and self._ahead.ends_in(kind, target):
            self._ahead = None
        self.pages[kind, target] = self.pages[kind, source]

    def sample(self, batch, samples):
        assert sum(len(chunk.tokens) for chunk in batch) <= ROWS
        assert len(samples) <= OUTPUTS
        if self._ahead and (rows := self._ahead.rows_of(batch)):
            tokens = [self._tokens_ahead[row] for row in rows]
        else:
            tokens = [token for chunk in batch for token in self._run(chunk)]
        following, self.following = self.following, ()
        known = (own._replace(tokens=[tokens[sampled_by(own.tokens[0])]]) for own in following)
        self._tokens_ahead = [token for chunk in known for token in self._run(chunk)]
        self._ahead = LaunchedStep(following, tokens) if following else None
        return tokens

    def step(self, batch):
        return self.sample(batch, [])

    def _run(self, chunk):
        start, hashes = chunk.start, []
        sources = {self.stored(chunk.pages, kind, start - 1) for kind in self.kinds if start}
        sources |= {self.states[chunk.state]} if start and self.is_recurrent else set()
        [latest] = sources or [crc32(bytes([chunk.adapter]))]
        for place, token in enumerate(chunk.tokens, start):
            hashes.append(latest := crc32(bytes([token]), latest))
            for kind in self.kinds:
                self.pages[kind, chunk.pages[kind][place // PAGE], place % PAGE] = latest
        self.states[chunk.next_state] = latest
        self.states[list(chunk.snapshots)] = hashes[: len(chunk.snapshots)]
        self.tokens_run += len(hashes)
        return [each % 50 for each in hashes[len(hashes) - chunk.outputs :]]

    def stored(self, pages, kind, place):
        assert pages[kind][place // PAGE] != NO_PAGE
        return self.pages[kind, pages[kind][place // PAGE], place % PAGE]


class Oracle(Drafter):
    """Its drafts are right up to a place that moves on each time, from the first to none."""

    def __init__(self):
        self._turns = count()

    def propose(self, jobs, prices):
        proposed = [Drafts(job, Odds([99])) for job in jobs]
        for drafts in proposed:
            reply, wrong = drafts.generation, next(self._turns) % 6
            while drafts.has_room(min(len(prices.steps) - 1, 4)):
                token = next_token(reply.tokens + drafts.tokens, reply.adapter)
                drafts.add(token + (len(drafts.tokens) == wrong), [1])
        return proposed

    def forget(self, job):
        pass


class Eager(Speculation):
    def record(self, jobs, drafts, seconds):
        super().record(jobs, drafts, 1e3)


def progress(job):
    return job.sequence.cached, job.generation.samples, job.finished


class Scheduling(RuleBasedStateMachine):
    pages, slots = (PAGES, 0), 1

    def __init__(self):
        super().__init__()
        self.model = Model(self.pages, self.slots)
        window = WINDOW * bool(self.pages[WINDOWED])
        self.cache = CacheManager(self.pages, window, self.slots, self.model.copy_page)
        self.prefix_cache = PrefixCache(self.cache, 8, [1, 1, 1])
        self.scheduler = Scheduler(self.cache, self.prefix_cache, ROWS, 3, [TURN_END])
        self.core = EngineCore(self.model, self.scheduler, Eager(Oracle()))
        self.jobs, self.sessions, self.texts = [], [TokenSequence()], [[1]]

    @initialize(runs_ahead=st.booleans(), drafts=st.booleans())
    def choose_manner(self, runs_ahead, drafts):
        self.model.runs_ahead = runs_ahead
        if runs_ahead and not drafts:
            self.core = EngineCore(self.model, self.scheduler)

    @property
    def running(self):
        return [job for job in self.jobs if not job.finished]

    def start(self, sequence, prompt, room, rewinds, is_late):
        prompt = prompt[: LENGTH - room]
        reply = Reply(prompt, room, sequence.adapter, rewinds, is_late)
        self.jobs.append(job := Job(sequence, prompt, reply))
        self.texts.append(job.tokens)
        self.core.add(job)
        return job

    @rule(
        text=st.integers(0, 99),
        dropped=st.sampled_from([0, 1, 40, 70]),
        added=st.sampled_from([0, 1, 62, 64, 130]),
        room=st.sampled_from([1, 3, 40]),
        holder=st.sampled_from([0, 1, 2, "plain", "plain", "adapted"]),
        rewinds=st.booleans(),
        is_late=st.booleans(),
    )
    def submit(self, text, dropped, added, room, holder, rewinds, is_late):
        """Continue or edit an earlier text, in a session or on its own."""
        earlier = self.texts[-1 - text % len(self.texts)]
        new = np.random.default_rng(len(self.jobs)).integers(50, size=added).tolist()
        if isinstance(holder, str):
            sequence = TokenSequence(int(holder == "adapted"), is_temporary=True)
        else:
            sequence = self.sessions[holder % len(self.sessions)]
        if sequence not in self.scheduler.active:
            prompt = earlier[: max(1, len(earlier) - dropped)] + new
            self.start(sequence, prompt, room, rewinds, is_late)

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, 9))
    def cancel(self, index):
        self.core.remove(self.running[index % len(self.running)])

    @rule(index=st.integers(0, 9))
    def fork(self, index):
        self.sessions.insert(0, self.scheduler.fork(self.sessions[index % len(self.sessions)]))

    @precondition(lambda self: self.sessions[1:] and self.sessions[-1] not in self.scheduler.active)
    @rule()
    def drop(self):
        self.scheduler.forget(self.sessions.pop())

    @precondition(lambda self: self.running)
    @rule(steps=st.sampled_from([1, 2, 10]))
    def step(self, steps):
        for _ in range(steps):
            if self.running:
                oldest = self.running[0]
                before, is_late = progress(oldest), oldest.pending
                was_ahead = self.model.is_ahead
                self.core.step()
                if was_ahead and not self.model.is_ahead and progress(oldest) == before:
                    self.core.step()  # it may have had to let the step ahead end
                assert is_late or progress(oldest) != before, "it waits for nothing but its mask"

    @rule()
    def bring_masks(self):
        for job in self.running:
            job.generation.pending = None

    @rule()
    def finish(self):
        while self.running:
            self.bring_masks()
            self.step(1)

    @property
    def sequences(self):
        running = (job.sequence for job in self.running)
        held = {*self.sessions, *running}
        return (
            held | {each.fallback for each in held if each.fallback} | {*self.prefix_cache.entries}
        )

    @invariant()
    def no_job_fails(self):
        assert not any(job.error for job in self.jobs)

    @invariant()
    def pages_and_states_balance(self):
        for kind, pool in self.cache.pools.items():
            held = Counter(page for sequence in self.sequences for page in sequence.held(kind))
            assert held == pool.users
            assert pool.free == self.pages[kind] - len(held) >= 0
        slots = (slot for sequence in self.sequences for slot in sequence.states)
        assert Counter([BLANK_STATE, *slots]) == self.cache.states.users
        assert max(self.cache.states.users) < self.slots

    @invariant()
    def each_context_sees_its_own_tokens(self):
        for sequence in self.sequences:
            hashes = [crc32(bytes([sequence.adapter]))]
            hashes += (crc32(bytes([token]), hashes[-1]) for token in sequence.tokens)
            if self.model.is_recurrent and sequence.cached:
                assert self.model.states[sequence.state] == hashes[sequence.cached]
            for kind in self.cache.pools:
                first = 0 if kind == FULL else first_seen(sequence.cached, WINDOW)
                for place in range(first, sequence.cached):
                    assert self.model.stored(sequence.pages, kind, place) == hashes[place + 1]


class Recurrent(Scheduling):
    pages, slots = (0, 0), 4


class Sliding(Scheduling):
    pages = (0, 4)


class Hybrid(Scheduling):
    pages, slots = (PAGES, 4), 6


@pytest.mark.parametrize("kind", [Scheduling, Recurrent, Sliding, Hybrid])
def test_no_step_ahead_is_wasted_at_a_new_page_or_when_others_come_and_go(kind):
    machine = type("Roomy", (kind,), {"slots": 12 if kind.slots > 1 else 1})()
    machine.choose_manner(runs_ahead=True, drafts=False)
    jobs = []
    for step in range(35):
        if step in (0, 5, 10):
            prompt = [step] * (9 if step else PAGE - 2)
            jobs.append(machine.start(TokenSequence(), prompt, 30 - 2 * step, False, False))
        if step == 15:
            machine.core.remove(jobs[1])
        is_decode = all(job.pieces for job in jobs)
        assert machine.model.is_ahead or not (is_decode and machine.running)
        machine.core.step()
    assert all(job.finished and not job.error for job in jobs)
    assert machine.model.tokens_run == sum(len(job.tokens) - 1 for job in jobs) + 1  # removed


TestScheduling, TestRecurrent = Scheduling.TestCase, Recurrent.TestCase
TestSliding, TestHybrid = Sliding.TestCase, Hybrid.TestCase
for case in (TestScheduling, TestRecurrent, TestSliding, TestHybrid):
    case.settings = settings(max_examples=60, stateful_step_count=40)
del case  # or pytest would run the last one twice
