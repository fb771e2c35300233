"""Which tokens run next, and who gives up memory for them. It knows no model and no device."""

from collections.abc import Collection, Iterable
from itertools import chain, islice, takewhile

from treadle.backends.base import GONE, PAGE, WINDOWED
from treadle.engine.cache import Cache
from treadle.engine.context import Context, common_length
from treadle.engine.prefixes import Prefixes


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

    def assign(self, context: Context, tokens: list[int]) -> None:
        """Change its tokens, and keep what memory is of use for the new ones."""
        common = common_length(context.tokens, tokens)
        context.tokens, context.seeks_prefix = tokens.copy(), True
        self.cache.shorten(context, min(common, context.first_wanted))
        context.marks.clear()

    def start(self, context: Context) -> None:
        self.active[context] = None
        self._idle.pop(context, None)

    def pause(self, context: Context) -> None:
        """It keeps its memory until that is needed."""
        self.cache.shorten(context, context.cached)
        self._idle[context] = None
        self.active.pop(context, None)

    def finish(self, context: Context) -> None:
        context.watched = None
        self.pause(context)
        if context.is_temporary:
            del self._idle[context]
            self.prefixes.remember(context)
        if not self.active:
            self.prefixes.trim()

    def forget(self, context: Context) -> None:
        self._evict(context)
        self.active.pop(context, None)
        if context.fallback:
            self.prefixes.forget(context.fallback)

    def fork(self, context: Context) -> Context:
        self._idle[twin := self._twin(context)] = None
        return twin

    def keep_fallback(self, context: Context) -> None:
        """Make it cheap to come back to the tokens that are cached now."""
        if self.cache.needs_snapshots:
            if context.fallback:
                self.prefixes.adopt(context, ())  # it may have just come back to that one
                self.prefixes.forget(context.fallback)
            context.fallback = self._twin(context)
            self.prefixes.remember(context.fallback)

    def plan(self) -> list[tuple[Context, int]]:
        """The contexts of the next step, each with how many of its tokens to run."""
        oldest = list(islice(self.active, self._max_batch))
        ready = [each for n, each in enumerate(oldest) if self._is_ready(each, islice(oldest, n))]
        planned, rows, outputs = [], self._rows, self._max_batch
        for context in ready:
            if context.seeks_prefix and context.is_temporary:
                self.prefixes.mark_prompt(context, self._turn_ends)
            stops = [mark for mark in context.marks if mark > context.cached]
            wanted = max(context.cached, context.first_wanted)
            end = min(context.cached + rows, wanted + outputs, len(context.tokens), *stops)
            if not (rows and outputs) or not self._reserve(context, end):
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
            self.assign(context, context.tokens)
            self.prefixes.mark(context, right)  # so that the next rewind is short
        elif right == end or not self.cache.is_recurrent:  # otherwise the right ones run again
            self.cache.advance(context, right)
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

    def _is_ready(self, context: Context, older: Iterable[Context]) -> bool:
        if not context.seeks_prefix:
            return True
        self.prefixes.adopt(context, chain(islice(self.active, self._max_batch), self._idle))
        return not self.prefixes.is_worth_waiting(context, older)

    def _reserve(self, context: Context, end: int) -> bool:
        while (kind := self.cache.lacking(context, end)) is not None:
            if not (self.prefixes.give_way(kind) or self._evict_for(context, kind)):
                return False
        self.cache.reserve(context, end)
        return True

    def _evict_for(self, needy: Context, kind: int) -> bool:
        younger = takewhile(lambda context: context is not needy, reversed(self.active))
        holders = [each for each in (*self._idle, *younger) if self.cache.held(each, kind)]
        # Evicting the rest frees nothing until the last sharer goes; only the oldest cannot wait.
        sharer = holders[0] if holders and needy is next(iter(self.active)) else None
        if victim := next(iter(self.cache.owners(holders, kind)), sharer):
            self._evict(victim)
        return victim is not None

    def _evict(self, context: Context) -> None:
        self.cache.shorten(context, 0)
        context.seeks_prefix = True
        self._idle.pop(context, None)
