"""Giving contexts pages and states, sharing those, and taking them back. It works on integers."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from treadle.backends.kv_cache import BLANK, GONE, KINDS, PAGE, WINDOWED, first_seen, pages_for
from treadle.engine.sequence import Context


class Pool:
    """Freed ones are taken first, so memory grows least."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.users: Counter[int] = Counter()
        self._freed: list[int] = []

    @property
    def free(self) -> int:
        return self.count - len(self.users)

    def take(self) -> int:
        page = self._freed.pop() if self._freed else len(self.users)
        self.users[page] = 1
        return page

    def give_back(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            self._freed.append(page)


class StatePool(Pool):
    """The blank slot is always there, so its users are not counted."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.take()

    def share(self, slot: int) -> int:
        self.users[slot] += slot != BLANK
        return slot

    def give_back(self, page: int) -> None:
        if page != BLANK:
            super().give_back(page)


STATES = len(KINDS)  # as a kind of memory, beside the kinds of page


class Cache:
    """A model without attention has no pages, and one without recurrence only the blank state."""

    def __init__(
        self,
        pages: Sequence[int],
        window: int,
        states: int,
        copy_page: Callable[[int, int, int], None],
    ) -> None:
        self.pools = {kind: Pool(count) for kind, count in enumerate(pages) if count}
        self.states, self.is_recurrent = StatePool(states), states > 1
        self._window, self._copy_page = window, copy_page
        # A state cannot be shortened, and nor can a window that has moved on.
        self.needs_snapshots = self.is_recurrent or WINDOWED in self.pools

    def first_page(self, kind: int, cached: int) -> int:
        """The first that the next token sees."""
        return first_seen(cached, self._window) // PAGE if kind == WINDOWED else 0

    def usable(self, context: Context, length: int) -> int:
        """How many of its first `length` tokens the context's memory can stand for."""
        length = min(length, context.cached)
        first = self.first_page(WINDOWED, length)
        has_passed = context.pages[WINDOWED][first : first + 1] == [GONE]
        return 0 if has_passed or (self.is_recurrent and length < context.cached) else length

    def share(self, donor: Context, context: Context, cached: int) -> None:
        """Replace the context's memory by that of the donor's first tokens, which are usable."""
        self.shorten(context, 0)
        context.pages = [pages[: pages_for(cached)] for pages in donor.pages]
        for kind, pool in self.pools.items():
            pool.users.update(context.held(kind))
        context.cached, context.state = cached, self.states.share(donor.state)

    def shorten(self, context: Context, length: int) -> None:
        """Keep what is usable for this many tokens, and nothing that was reserved."""
        context.cached = self.usable(context, length)
        self.states.give_back(context.next_state)
        context.next_state = BLANK
        if not context.cached:
            self.states.give_back(context.state)
            context.state = BLANK
        for kind, pool in self.pools.items():
            while len(context.pages[kind]) > pages_for(context.cached):
                if (page := context.pages[kind].pop()) != GONE:
                    pool.give_back(page)

    def advance(self, context: Context, cached: int) -> None:
        """Record that a step has filled the pages up to here, and written the next state."""
        self.states.give_back(context.state)
        context.cached, context.state, context.next_state = cached, context.next_state, BLANK
        pages = context.pages[WINDOWED]
        for index in reversed(range(self.first_page(WINDOWED, cached))):
            if pages[index] == GONE:
                break
            self.pools[WINDOWED].give_back(pages[index])
            pages[index] = GONE

    def lacking(self, context: Context, end: int) -> int | None:
        """A kind of memory of which too little is free for `reserve`."""
        if self.is_recurrent and context.next_state == BLANK and not self.states.free:
            return STATES
        for kind, pool in self.pools.items():
            if self._missing(context, kind, end) + self._shares_page(context, kind) > pool.free:
                return kind
        return None

    def reserve(self, context: Context, end: int) -> None:
        """Take what a step to `end` needs, and full pages for all later tokens."""
        for kind, pool in self.pools.items():
            pages, writing = context.pages[kind], context.cached // PAGE
            if self._shares_page(context, kind):
                shared, pages[writing] = pages[writing], pool.take()
                pool.give_back(shared)
                self._copy_page(kind, shared, pages[writing])
            pages += (pool.take() for _ in range(self._missing(context, kind, end)))
        if self.is_recurrent and context.next_state == BLANK:
            context.next_state = self.states.take()

    def held(self, context: Context, kind: int) -> list[int]:
        return context.slots if kind == STATES else context.held(kind)

    def owners(self, contexts: Iterable[Context], kind: int) -> Iterable[Context]:
        """Those that are alone in using some memory of this kind."""
        users = (self.states if kind == STATES else self.pools[kind]).users
        return (each for each in contexts if any(users[n] == 1 for n in self.held(each, kind)))

    def _missing(self, context: Context, kind: int, end: int) -> int:
        tokens = end if kind == WINDOWED else max(end, len(context.tokens))
        return max(0, pages_for(tokens) - len(context.pages[kind]))

    def _shares_page(self, context: Context, kind: int) -> bool:
        """Whether the page that it writes next has to be copied first."""
        pages, writing = context.pages[kind], context.cached // PAGE
        return writing < len(pages) and self.pools[kind].users[pages[writing]] > 1
