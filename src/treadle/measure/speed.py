"""Timing prefill and decode through the engine, sampling included."""

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from treadle.backends import PAGE
from treadle.backends.kv_cache import BLANK_STATE, PAGE_KINDS, pages_for, window_of
from treadle.engine.cache_transfer import Memory, restore
from treadle.engine.core import EngineCore
from treadle.engine.job import Job
from treadle.engine.sampling.params import Sampling
from treadle.engine.sequence import TokenSequence
from treadle.load.plan import LoadPlan
from treadle.runtime import Runtime


@dataclass(frozen=True)
class PrefillRate:
    """The speed of reading a prompt of some length."""

    length: int
    tokens_per_second: float


@dataclass(frozen=True)
class DecodeRate:
    """The speed of decoding a batch of sequences that each start with `context` tokens."""

    context: int
    batch: int
    tokens_per_second: float  # of all sequences together
    gb_per_second: float  # of weights, KV cache and states


def doublings(first: int, last: int) -> list[int]:
    """`first`, twice that and so on, ending with `last`."""
    return [*(first << n for n in range(last.bit_length()) if first << n < last), last]


class Benchmark:
    """A loaded model that is timed on random tokens, without speculative decoding."""

    def __init__(self, plan: LoadPlan, decode_tokens: int = 100) -> None:
        plan.check_generates()
        started = perf_counter()
        self._plan, self._runtime = plan, Runtime(plan, speculates=False)
        self.load_seconds = perf_counter() - started
        self._engine, self._rng = self._runtime.engine, np.random.default_rng(0)
        self._decode_tokens = min(decode_tokens, self._runtime.length - 1)
        self.warmup, self.close = self._runtime.warmup, self._runtime.close

    @property
    def largest_batch(self) -> int:
        """The most sequences that can decode at once."""
        resources, each = self._plan.resources, pages_for(self._decode_tokens + 1)
        return min([resources.outputs, *(pages // each for pages in resources.pages if pages)])

    def prefill(self, lengths: list[int]) -> Iterator[PrefillRate]:
        """Time prompts of these rising lengths.

        A prompt starts with the same chunks as a shorter one, so those are timed just once.
        """
        sequence, seconds = TokenSequence(), 0.0
        tokens: list[int] = []
        for length in lengths:
            if len(tokens) % self._plan.resources.rows:
                tokens, seconds = [], 0.0
            tokens = tokens + self._random_tokens(length - len(tokens))
            seconds += self._time([Job(sequence, tokens)])
            yield PrefillRate(length, length / seconds)
        self._engine.abandon(sequence)

    def decode(self, cached: int, batch: int = 1) -> DecodeRate:
        """Time decoding after `cached` tokens of random keys and values, or as many as fit."""
        steps = self._decode_tokens
        cached = min(cached, self._runtime.length - steps - 1)
        greedy = Sampling(temperature=0, repetition_penalty=1, ignore_eos=True)
        sequences, jobs = [TokenSequence() for _ in range(batch)], []
        for sequence in sequences:
            tokens = self._random_tokens(cached + 1)
            self._engine.call(self._fill, sequence, tokens)
            jobs.append(self._runtime.job(sequence, tokens, greedy, steps))
        steps_per_second = steps / self._time(jobs)
        for sequence in sequences:
            self._engine.abandon(sequence)
        gigabytes = self._bytes_read(cached + steps / 2, batch) / 1e9
        return DecodeRate(cached, batch, steps_per_second * batch, steps_per_second * gigabytes)

    def _bytes_read(self, length: float, batch: int) -> float:
        """What a decode step reads: the weights once, and each sequence's KV cache and state."""
        footprint, window = self._plan.footprint, window_of(self._plan.graph)
        full, windowed = footprint.pages
        kv_cache = (length * full + min(length, window) * windowed) / PAGE
        return self._plan.bytes_read(batch) + batch * (kv_cache + footprint.state)

    def _fill(self, core: EngineCore, sequence: TokenSequence, tokens: list[int]) -> None:
        """Give a sequence random keys and values for all but its last token."""
        pages = [core.backend.random_page(kind, self._rng) for kind in PAGE_KINDS]
        memory = Memory(len(tokens) - 1, pages, core.backend.read_state(BLANK_STATE))
        restore(core, sequence, tokens, memory)

    def _random_tokens(self, count: int) -> list[int]:
        return list(map(int, self._rng.integers(self._runtime.vocabulary, size=count)))

    def _time(self, jobs: list[Job]) -> float:
        started = perf_counter()
        self._engine.run(jobs)
        return perf_counter() - started
