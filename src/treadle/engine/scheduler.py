"""Which tokens run next, and who gives up memory for them. It knows no model and no device."""

from collections.abc import Collection, Iterator
from itertools import chain, count, islice, takewhile
from operator import attrgetter

from treadle.backends.base import GONE, PAGE, WINDOWED
from treadle.engine.cache import Cache
from treadle.engine.context import Context, common_length
from treadle.engine.prefixes import WORTH_A_STEP, Prefixes


class Scheduler:
    """Serves the oldest first. Memory comes from the remembered, the idle, and the youngest."""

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
        planned, rows, outputs = [], self._rows, self._max_batch
        ready, self._blocked = list(self._ready()), None
        for context in ready:
            if context.seeks_prefix and context.is_temporary:
                self.prefixes.mark_prompt(context, self._turn_ends)
            stops = [n for n in (*context.marks, context.fallback_mark) if n > context.cached]
            wanted = max(context.cached, context.first_wanted)
            end = min(context.cached + rows, wanted + outputs, len(context.tokens), *stops)
            if not (rows and outputs):
                break
            if not self._reserve(context, end):
                self._blocked = context
                break
            context.seeks_prefix = False
            planned.append((context, end - context.cached))
            rows, outputs = rows - (end - context.cached), outputs - max(1, end - wanted)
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

    def _ready(self) -> Iterator[Context]:
        """The oldest, given their prefixes, but for those whose prefixes are still to come."""
        oldest = list(islice(self.active, self._max_batch))
        for place, context in enumerate(oldest):
            if context.seeks_prefix:
                self.prefixes.adopt(context, chain(oldest, self._idle))
                if self.prefixes.is_worth_waiting(context, oldest[:place]):
                    continue
            yield context
            if context is self._blocked:  # looking further would most likely be in vain
                return

    def _reserve(self, context: Context, end: int) -> bool:
        while (kind := self.cache.lacking(context, end)) is not None:
            if not (self.prefixes.give_way(kind) or self._evict_for(context, kind)):
                return False
        self.cache.reserve(context, end)
        return True

    def _evict_for(self, needy: Context, kind: int) -> bool:
        younger = takewhile(lambda context: context is not needy, reversed(self.active))
        others = filter(attrgetter("cached"), chain(self._idle, younger))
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
