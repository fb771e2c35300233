"""Timing prefill and decode through the engine, sampling included."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from treadle.backends import PAGE
from treadle.backends.kv_cache import BLANK_STATE, PAGE_KINDS, pages_for, window_of
from treadle.engine.batcher import Batcher
from treadle.engine.cache_transfer import Memory, restore
from treadle.engine.job import Job
from treadle.engine.sampling.params import Sampling
from treadle.engine.sequence import TokenSequence
from treadle.load.plan import LoadPlan
from treadle.runtime import Runtime


@dataclass(frozen=True)
class PrefillRate:
    length: int
    tokens_per_second: float


@dataclass(frozen=True)
class DecodeRate:
    context: int
    batch: int
    tokens_per_second: float  # of all sequences together
    gb_per_second: float  # of weights and cache


def doublings(first: int, last: int) -> list[int]:
    """`first`, twice that and so on, ending with `last`."""
    return [*(first << n for n in range(last.bit_length()) if first << n < last), last]


class Benchmark:
    def __init__(self, plan: LoadPlan, decode_tokens: int = 100) -> None:
        started = perf_counter()
        self._plan, self._runtime = plan, Runtime(plan, speculates=False)
        self.load_seconds = perf_counter() - started
        self._engine, self._rng = self._runtime.engine, np.random.default_rng(0)
        self._decode_tokens = min(decode_tokens, self._runtime.length - 1)
        self.warmup, self.close = self._runtime.warmup, self._engine.close

    @property
    def largest_batch(self) -> int:
        resources, each = self._plan.resources, pages_for(self._decode_tokens + 1)
        return min([resources.outputs, *(pages // each for pages in resources.pages if pages)])

    def prefill(self, lengths: list[int]) -> Iterator[PrefillRate]:
        """A prompt starts with the same chunks as a shorter one, so those are timed just once."""
        context, seconds = TokenSequence(), 0.0
        tokens: list[int] = []
        for length in lengths:
            if len(tokens) % self._plan.resources.rows:
                tokens, seconds = [], 0.0
            tokens = tokens + self._random_tokens(length - len(tokens))
            seconds += self._time([Job(context, tokens)])
            yield PrefillRate(length, length / seconds)
        self._engine.abandon(context)

    def decode(self, cached: int, batch: int = 1) -> DecodeRate:
        """Over a cache of random values. At the model's limit, the context is a little shorter."""
        steps = self._decode_tokens
        cached = min(cached, self._runtime.length - steps - 1)
        greedy = Sampling(temperature=0, repetition_penalty=1, ignore_eos=True)
        footprint = self._plan.footprint
        contexts = {TokenSequence(): self._random_tokens(cached + 1) for _ in range(batch)}
        for each in contexts.items():
            self._engine.call(self._fill, *each)
        seconds = self._time([self._runtime.job(*each, greedy, steps) for each in contexts.items()])
        for context in contexts:
            self._engine.abandon(context)
        weights = self._plan.bytes_read(1)
        tokens, (full, windowed) = cached + steps / 2, footprint.pages
        pages = (tokens * full + min(tokens, window_of(self._plan.graph)) * windowed) / PAGE
        cache = batch * (pages + footprint.state)
        rate = steps / seconds
        return DecodeRate(cached, batch, rate * batch, rate * (weights + cache) / 1e9)

    def _fill(self, batcher: Batcher, context: TokenSequence, tokens: list[int]) -> None:
        pages = [batcher.backend.random_page(kind, self._rng) for kind in PAGE_KINDS]
        memory = Memory(len(tokens) - 1, pages, batcher.backend.read_state(BLANK_STATE))
        restore(batcher, context, tokens, memory)

    def _random_tokens(self, count: int) -> list[int]:
        return list(map(int, self._rng.integers(self._runtime.vocabulary, size=count)))

    def _time(self, jobs: list[Job]) -> float:
        started = perf_counter()
        self._engine.run(jobs)
        return perf_counter() - started
