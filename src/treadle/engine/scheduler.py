"""Which tokens run next, and who gives up memory for them. It knows no model and no device."""

import math
from collections.abc import Collection
from itertools import chain, count, islice, takewhile
from operator import attrgetter

from treadle.backends.kv_cache import GONE, PAGE, WINDOWED
from treadle.engine.cache.manager import Cache
from treadle.engine.cache.prefix_cache import WORTH_A_STEP, Prefixes
from treadle.engine.sequence import Context, common_length


class Scheduler:
    """Admits the oldest first, and shares each step among them (see `_share_step`).

    Memory comes from the remembered, the idle, and the youngest.
    """

    def __init__(
        self,
        cache: Cache,
        prefixes: Prefixes,
        rows: int,
        max_batch: int,
        turn_ends: Collection[int] = (),
    ) -> None:
        self.cache, self.prefixes = cache, prefixes
        self._rows, self._max_batch, self._turn_ends = rows, max_batch, turn_ends
        # Ordered sets, oldest first.
        self.active: dict[Context, None] = {}
        self._idle: dict[Context, None] = {}
        self._arrivals = count()
        self._blocked: Context | None = None  # by a lack of memory, in the last plan

    def assign(self, context: Context, tokens: list[int]) -> None:
        """Change its tokens, and keep what memory is of use for the new ones."""
        common = common_length(context.tokens, tokens)
        context.tokens = tokens.copy()
        self._rewind(context, min(common, context.first_wanted))

    def start(self, context: Context) -> None:
        context.arrival = next(self._arrivals)
        self.active[context] = None
        self._idle.pop(context, None)

    def pause(self, context: Context) -> None:
        """It keeps its memory until that is needed."""
        self.cache.shorten(context, context.cached)
        self._idle[context] = None
        self.active.pop(context, None)

    def resume(self, context: Context) -> None:
        """In the place that it had."""
        self.active = dict.fromkeys(sorted([*self.active, context], key=attrgetter("arrival")))
        self._idle.pop(context, None)

    def finish(self, context: Context) -> None:
        context.watched = None
        self.pause(context)
        if context.is_temporary:
            del self._idle[context]
            self._drop_fallback(context)
            self.prefixes.remember(context)
        if not self.active:
            self.prefixes.trim()

    def forget(self, context: Context) -> None:
        self._evict(context)
        self._drop_fallback(context)
        self.active.pop(context, None)

    def fork(self, context: Context) -> Context:
        self._idle[twin := self._twin(context)] = None
        return twin

    def keep_fallback(self, context: Context, slack: int = 0) -> None:
        """Make it cheap to come back to the cached tokens: to run at most `slack` of them again."""
        old = context.fallback
        reach = self.cache.usable(old, common_length(old.tokens, context.tokens)) if old else 0
        if self.cache.needs_snapshots and context.cached > reach + slack:
            self._drop_fallback(context)
            context.fallback = self.fork(context)

    def secure(self, context: Context) -> None:
        """For a job that may be given up, or whose sequel may take its last token back."""
        self.keep_fallback(context, WORTH_A_STEP)
        if self.cache.needs_snapshots and context.first_wanted > context.cached + WORTH_A_STEP:
            context.fallback_mark = context.first_wanted - 1

    def plan(self) -> list[tuple[Context, int]]:
        """The contexts of the next step, each with how many of its tokens to run."""
        ready, self._blocked = self._ready(), None
        chunks = dict.fromkeys(ready, 1)
        if any(context.uncached > 1 for context in ready):
            # Even those that get no rows take their pages, or a younger one could take them first.
            admitted = takewhile(lambda context: self._admit(context, 0), ready)
            chunks = self._share_step({context: ready[context] for context in admitted})
        planned = []
        for context, size in chunks.items():
            if not size:
                continue
            if not self._admit(context, size):
                break
            context.seeks_prefix = False
            planned.append((context, size))
        return planned

    def room_for_drafts(self, context: Context, wanted: int) -> int:
        """How many of them fit after a planned context's last token, at no other's expense."""
        length = len(context.tokens)
        if self.cache.lacking(context, length + wanted) is not None:
            return min(wanted, -length % PAGE)
        self.cache.reserve(context, length + wanted)
        return wanted

    def advance(self, context: Context, end: int, tokens: list[int] | None = None) -> None:
        """Record a step that ran to `end`, drafts included, and any tokens that came of it.

        Those are the context's own, either cut short or extended by the right drafts and one more.
        """
        right = end if tokens is None else min(end, len(tokens) - 1)
        if tokens is not None:
            del context.tokens[len(tokens) :]
            context.tokens += tokens[len(context.tokens) :]
        if right < context.cached:
            self._rewind(context, right)
            context.fallback_mark = right * self.cache.needs_snapshots  # it may well come again
        elif right == end or not self.cache.is_recurrent:  # otherwise the right ones run again
            self.cache.advance(context, right)
            if right == context.fallback_mark:
                self.keep_fallback(context)
            if right in context.marks:
                context.marks.remove(right)
                self.prefixes.remember(self._twin(context))

    def make_room(self, context: Context, cached: int) -> bool:
        """Get a new context its first tokens' memory, for the caller to fill and advance."""
        context.pages[WINDOWED] = [GONE] * self.cache.first_page(WINDOWED, cached)
        return self._reserve(context, cached)

    def _twin(self, context: Context) -> Context:
        twin = Context(context.adapter, tokens=context.tokens[: context.cached])
        self.cache.share(context, twin, context.cached)
        return twin

    def _rewind(self, context: Context, length: int) -> None:
        self.cache.shorten(context, length)
        context.seeks_prefix, context.marks, context.fallback_mark = True, set(), 0

    def _drop_fallback(self, context: Context) -> None:
        if context.fallback:
            self._evict(context.fallback)
            context.fallback = None

    def _ready(self) -> dict[Context, int]:
        """The oldest that can run, each with the fewest tokens that lead to a reply through it.

        That is the rest of its own prompt, or of another's that waits to share its start.
        """
        oldest = list(islice(self.active, self._max_batch))
        ready: dict[Context, int] = {}
        for context in oldest:
            if context.is_parked:
                continue
            if context.seeks_prefix:
                self.prefixes.adopt(context, chain(oldest, self._idle))
                if leader := self.prefixes.leader(context, ready):
                    ready[leader] = min(ready[leader], context.uncached)
                    continue
            ready[context] = context.uncached
            if context is self._blocked:  # looking further would most likely be in vain
                break
        return ready

    def _share_step(self, remaining: dict[Context, int]) -> dict[Context, int]:
        """How many tokens each runs, when there are prompts to prefill in chunks.

        Decoding comes first. The oldest prompt then has half of the rest, so it cannot starve, and
        the other half goes to the shortest, so a newcomer need not wait for a long one.
        """
        chunks = {context: int(context.uncached == 1) for context in remaining}
        rows = self._rows - sum(chunks.values())
        outputs = self._max_batch - sum(chunks.values())

        def extend(context: Context, most_rows: int, most_outputs: int) -> None:
            nonlocal rows, outputs
            if not chunks[context] and context.seeks_prefix and context.is_temporary:
                self.prefixes.mark_prompt(context, self._turn_ends)
            start = context.cached + chunks[context]
            first_output = max(start, context.first_wanted)
            stops = [n for n in (*context.marks, context.fallback_mark) if n > context.cached]
            end = min(start + most_rows, first_output + most_outputs, len(context.tokens), *stops)
            chunks[context] = end - context.cached
            rows -= end - start
            outputs -= max(0, end - first_output)

        prompts = [context for context, size in chunks.items() if not size]
        for context in prompts[:1]:
            extend(context, math.ceil(rows / 2), math.ceil(outputs / 2))
        for context in sorted(prompts, key=remaining.__getitem__):
            if rows:
                extend(context, rows, outputs)
        return chunks

    def _admit(self, context: Context, size: int) -> bool:
        """Get it the memory to run so many tokens, or note that it is blocked."""
        if not (fits := self._reserve(context, context.cached + size)):
            self._blocked = context
        return fits

    def _reserve(self, context: Context, end: int) -> bool:
        while (kind := self.cache.lacking(context, end)) is not None:
            if not (self.prefixes.give_way(kind) or self._evict_for(context, kind)):
                return False
        self.cache.reserve(context, end)
        return True

    def _evict_for(self, needy: Context, kind: int) -> bool:
        younger = takewhile(lambda context: context is not needy, reversed(self.active))
        others = filter(attrgetter("has_memory"), chain(self._idle, younger))
        holders = [each for each in others if self.cache.held(each, kind)]
        # Evicting the rest frees nothing until the last sharer goes; only the oldest cannot wait.
        sharer = holders[0] if holders and needy is next(iter(self.active)) else None
        if victim := next(iter(self.cache.owners(holders, kind)), sharer):
            self._evict(victim)
        return victim is not None

    def _evict(self, context: Context) -> None:
        self.cache.shorten(context, 0)
        context.seeks_prefix = True
        self._idle.pop(context, None)
