"""The scheduler alone, over pages and states that hold token ids."""

from collections import Counter
from itertools import product

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from treadle.backends.base import BLANK, GONE, PAGE, WINDOWED
from treadle.engine.scheduler import Context, Scheduler

PAGES, ROWS, MAX_BATCH, WINDOW = 5, 100, 3, 20


class Scheduling(RuleBasedStateMachine):
    pages, slots = (PAGES, 0), 1

    def __init__(self):
        super().__init__()
        self.cache = np.zeros((2, PAGES, PAGE), int)
        self.states = [[] for _ in range(self.slots)]
        self.scheduler = Scheduler(
            self.pages, WINDOW * bool(self.pages[1]), self.slots, ROWS, MAX_BATCH, self.copy_page
        )
        self.contexts, self.active, self.serial = [Context()], [], 0

    def copy_page(self, kind, source, target):
        self.cache[kind, target] = self.cache[kind, source]

    def pick(self, index):
        return self.contexts[index % len(self.contexts)]

    @rule(index=st.integers(0, 9), count=st.sampled_from([1, 2, 63, 64, 130]))
    def feed(self, index, count):
        context = self.pick(index)
        if context not in self.active and len(context.tokens) + count <= PAGES * PAGE:
            context.extend(range(self.serial, self.serial + count))
            self.serial += count
            self.active.append(context)
            self.scheduler.start(context)

    @rule(index=st.integers(0, 9))
    def fork(self, index):
        self.contexts.append(self.scheduler.fork(self.pick(index)))

    @rule(index=st.integers(0, 9))
    def take_snapshot(self, index):
        self.scheduler.take_snapshot(self.pick(index))

    @rule(index=st.integers(0, 9))
    def replace(self, index):
        context = self.pick(index)
        self.scheduler.forget(context)
        self.active = [each for each in self.active if each is not context]
        self.contexts[self.contexts.index(context)] = Context()

    @rule(index=st.integers(0, 9), dropped=st.sampled_from([1, 70]))
    def rewind(self, index, dropped):
        if (context := self.pick(index)) not in self.active:
            self.scheduler.rewind(context, max(0, len(context.tokens) - dropped), None)

    @precondition(lambda self: self.active)
    @rule()
    def step(self):
        planned = self.scheduler.plan()
        assert planned[0][0] is self.active[0], "the oldest never waits"
        assert len(planned) <= MAX_BATCH
        assert sum(count for _, count in planned) <= ROWS
        for context, count in planned:
            places = range(context.cached, context.cached + count)
            for kind, place in product(self.scheduler.pools, places):
                page = context.pages[kind][place // PAGE]
                self.cache[kind, page, place % PAGE] = context.tokens[place]
            if self.slots > 1:
                new = [context.tokens[place] for place in places]
                self.states[context.next_state] = self.states[context.state] + new
            self.scheduler.advance(context, count)
            if context.cached == len(context.tokens):
                self.active.remove(context)
                self.scheduler.stop(context)

    @invariant()
    def pages_balance(self):
        for kind, pool in self.scheduler.pools.items():
            held = Counter(page for context in self.contexts for page in context.held(kind))
            assert held == pool.users
            assert pool.free == self.pages[kind] - len(held)

    @invariant()
    def slots_balance(self):
        slots = (n for c in self.contexts for n in (c.state, c.next_state, c.snapshot.state) if n)
        assert Counter([BLANK, *slots]) == self.scheduler.states.users
        assert max(self.scheduler.states.users) < self.slots

    @invariant()
    def each_context_sees_its_own_tokens(self):
        for context in self.contexts:
            for kind in self.scheduler.pools:
                first = max(0, context.cached + 1 - WINDOW) if kind == WINDOWED else 0
                assert GONE not in context.pages[kind][first // PAGE :]
                seen = self.cache[kind, context.pages[kind]].ravel()[first : context.cached]
                assert seen.tolist() == context.tokens[first : context.cached]
            assert self.slots == 1 or self.states[context.state] == context.tokens[: context.cached]


class Recurrent(Scheduling):
    pages, slots = (0, 0), 4


class Sliding(Scheduling):
    pages = (0, 4)


class Hybrid(Scheduling):
    pages, slots = (PAGES, 4), 6


TestSliding = Sliding.TestCase
TestScheduling, TestRecurrent, TestHybrid = Scheduling.TestCase, Recurrent.TestCase, Hybrid.TestCase
