"""The scheduler alone, over pages that hold token ids."""

from collections import Counter

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from treadle.backends import PAGE
from treadle.engine.scheduler import Context, Scheduler

PAGES, ROWS, MAX_BATCH = 5, 100, 3


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache = np.zeros((PAGES, PAGE), int)
        self.scheduler = Scheduler(PAGES, ROWS, MAX_BATCH, self.copy_page)
        self.contexts, self.active, self.serial = [Context()], [], 0

    def copy_page(self, source, target):
        self.cache[target] = self.cache[source]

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
            for place in range(context.cached, context.cached + count):
                self.cache[context.pages[place // PAGE], place % PAGE] = context.tokens[place]
            context.cached += count
            if context.cached == len(context.tokens):
                self.active.remove(context)
                self.scheduler.stop(context)

    @invariant()
    def pages_balance(self):
        held = Counter(page for context in self.contexts for page in context.pages)
        assert held == self.scheduler.pool.users
        assert self.scheduler.pool.free == PAGES - len(held)

    @invariant()
    def each_context_sees_its_own_tokens(self):
        for context in self.contexts:
            seen = self.cache[context.pages].ravel()[: context.cached]
            assert seen.tolist() == context.tokens[: context.cached]


TestScheduling = Scheduling.TestCase
