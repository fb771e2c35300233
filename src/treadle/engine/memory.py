"""Copying a context's memory out of a back end, and into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.kv_cache import BLANK, KINDS, PAGE, pages_for
from treadle.engine.batcher import Batcher
from treadle.engine.cache.manager import Cache
from treadle.engine.sequence import Context, common_length


class Memory(NamedTuple):
    """What a back end holds of a context's first `cached` tokens."""

    cached: int
    pages: Sequence[NDArray[Any]]  # for each kind, those that the next token sees
    state: NDArray[np.float32]


def export(batcher: Batcher, context: Context, tokens: list[int]) -> Memory:
    """As much as the context has of these tokens."""
    backend, cache = batcher.backend, batcher.scheduler.cache
    cached = cache.usable(context, common_length(context.tokens, tokens))
    pages = [backend.read_pages(k, context.pages[k][_seen(cache, k, cached)]) for k in KINDS]
    for kind in cache.pools if cached % PAGE else ():
        backend.erase(kind, pages[kind][-1], cached % PAGE)
    return Memory(cached, pages, backend.read_state(context.state if cached else BLANK))


def shapes(batcher: Batcher, cached: int) -> list[tuple[int, ...]]:
    """Of the pages of each kind and of the state, in the memory of this many tokens."""
    backend, cache = batcher.backend, batcher.scheduler.cache
    counts = [(pages_for(cached) - cache.first_page(k, cached)) * (k in cache.pools) for k in KINDS]
    pages = [(n, *backend.read_pages(kind, []).shape[1:]) for kind, n in enumerate(counts)]
    return [*pages, backend.read_state(BLANK).shape]


def restore(batcher: Batcher, context: Context, tokens: list[int], memory: Memory) -> None:
    """Give a new context its memory. One page's content may stand for all of its kind."""
    backend, scheduler, cached = batcher.backend, batcher.scheduler, memory.cached
    scheduler.assign(context, tokens)
    scheduler.start(context)
    try:
        if cached and scheduler.make_room(context, cached):
            for kind in scheduler.cache.pools:
                pages = context.pages[kind][_seen(scheduler.cache, kind, cached)]
                backend.write_pages(kind, pages, memory.pages[kind])
            backend.write_state(context.next_state, memory.state)
            scheduler.advance(context, cached)
    finally:
        scheduler.pause(context)


def _seen(cache: Cache, kind: int, cached: int) -> slice:
    return slice(cache.first_page(kind, cached), pages_for(cached))
