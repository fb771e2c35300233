"""Copying a sequence's memory out of a back end, and into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.kv_cache import BLANK_STATE, PAGE, PAGE_KINDS, pages_for
from treadle.engine.cache.manager import CacheManager
from treadle.engine.core import EngineCore
from treadle.engine.sequence import TokenSequence, common_length


class Memory(NamedTuple):
    """What a back end holds of a sequence's first `cached` tokens."""

    cached: int
    pages: Sequence[NDArray[Any]]  # for each kind, those that the next token sees
    state: NDArray[np.float32]


def export(core: EngineCore, sequence: TokenSequence, tokens: list[int]) -> Memory:
    """Copy out what the back end holds of the sequence for these tokens."""
    backend, cache = core.backend, core.scheduler.cache
    cached = cache.usable(sequence, common_length(sequence.tokens, tokens))
    pages = [backend.read_pages(k, sequence.pages[k][_seen(cache, k, cached)]) for k in PAGE_KINDS]
    for kind in cache.pools if cached % PAGE else ():
        backend.erase(kind, pages[kind][-1], cached % PAGE)
    return Memory(cached, pages, backend.read_state(sequence.state if cached else BLANK_STATE))


def shapes(core: EngineCore, cached: int) -> list[tuple[int, ...]]:
    """The shapes of each kind's pages, and of the state, in the memory of so many tokens."""
    backend, cache = core.backend, core.scheduler.cache
    counts = [
        (pages_for(cached) - cache.first_page(k, cached)) * (k in cache.pools) for k in PAGE_KINDS
    ]
    pages = [(n, *backend.read_pages(kind, []).shape[1:]) for kind, n in enumerate(counts)]
    return [*pages, backend.read_state(BLANK_STATE).shape]


def restore(core: EngineCore, sequence: TokenSequence, tokens: list[int], memory: Memory) -> None:
    """Give a new sequence its memory. One page's content may stand for all of its kind."""
    backend, scheduler, cached = core.backend, core.scheduler, memory.cached
    scheduler.assign(sequence, tokens)
    scheduler.start(sequence)
    try:
        if cached and scheduler.make_room(sequence, cached):
            for kind in scheduler.cache.pools:
                pages = sequence.pages[kind][_seen(scheduler.cache, kind, cached)]
                backend.write_pages(kind, pages, memory.pages[kind])
            backend.write_state(sequence.next_state, memory.state)
            scheduler.advance(sequence, cached)
    finally:
        scheduler.pause(sequence)


def _seen(cache: CacheManager, kind: int, cached: int) -> slice:
    return slice(cache.first_page(kind, cached), pages_for(cached))
