"""Which tokens run next, and in which pages and slots. It works on integers and knows no model."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import BLANK, GONE, KINDS, PAGE, WINDOWED, first_seen, pages_for


class Snapshot(NamedTuple):
    cached: int = 0
    state: int = BLANK


@dataclass(eq=False)
class Context:
    """A sequence of tokens. Its memory can be taken away at any time, and is then recomputed."""

    tokens: list[int] = field(default_factory=list)
    pages: list[list[int]] = field(default_factory=lambda: [[] for _ in KINDS])
    cached: int = 0  # how many of the tokens are in the pages and the state
    logits: NDArray[np.float32] | None = None  # after the last token, if they were kept
    is_temporary: bool = False  # nobody wants it once its job has ended
    # Slots of recurrent state: after the cached tokens, and for the coming step to write.
    state: int = BLANK
    next_state: int = BLANK
    snapshot: Snapshot = field(default_factory=Snapshot)  # to go back to

    @property
    def slots(self) -> list[int]:
        return [
            slot for slot in (self.state, self.next_state, self.snapshot.state) if slot != BLANK
        ]

    def held(self, kind: int) -> list[int]:
        return [page for page in self.pages[kind] if page != GONE]

    def extend(self, tokens: Iterable[int]) -> None:
        self.logits = None
        self.tokens += tokens


class Pool:
    """Counts the users of each page or slot. Freed ones go first, so memory grows least."""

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

    def recount(self, held: Iterable[int]) -> None:
        self.users = Counter(held)
        self._freed = [page for page in range(max(self.users, default=0)) if page not in self.users]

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


class Scheduler:
    """Serves the oldest first. For memory, it evicts idle contexts, and then the youngest.

    A model without attention has no pages, and one without recurrence only the blank state.
    """

    def __init__(
        self,
        pages: Sequence[int],
        window: int,
        states: int,
        rows: int,
        max_batch: int,
        copy_page: Callable[[int, int, int], None],
    ) -> None:
        self.pools = {kind: Pool(count) for kind, count in enumerate(pages) if count}
        self.states, self._is_recurrent, self._window = StatePool(states), states > 1, window
        self._rows, self._max_batch, self._copy_page = rows, max_batch, copy_page
        # Ordered sets, oldest first.
        self._active: dict[Context, None] = {}
        self._idle: dict[Context, None] = {}

    def recount(self) -> None:
        """Mend the accounts after Ctrl-C. At every moment, all that holds memory is listed."""
        self._idle = {context: None for context in self._idle if context not in self._active}
        contexts = [*self._active, *self._idle]
        for context in contexts:
            if GONE in context.pages[WINDOWED][self.first_page(WINDOWED, context.cached) :]:
                context.pages[WINDOWED] = []  # cut short while it was emptied or first filled
        for kind, pool in self.pools.items():
            pool.recount(page for context in contexts for page in context.held(kind))
        self.states.recount([BLANK, *(slot for context in contexts for slot in context.slots)])

    def start(self, context: Context) -> None:
        self._active[context] = None
        self._idle.pop(context, None)

    def stop(self, context: Context) -> None:
        """Unless it is temporary, the context keeps its memory until that is needed."""
        if context.is_temporary:
            self.forget(context)
        else:
            self._idle[context] = None
            self._active.pop(context, None)
            self._drop_next_state(context)

    def advance(self, context: Context, count: int) -> None:
        """Record that a step has run this many of its tokens."""
        spent, state = context.state, context.next_state
        context.cached, context.state, context.next_state = context.cached + count, state, BLANK
        self.states.give_back(spent)
        pages = context.pages[WINDOWED]
        for index in reversed(range(self.first_page(WINDOWED, context.cached))):
            if pages[index] == GONE:
                break
            passed, pages[index] = pages[index], GONE
            self.pools[WINDOWED].give_back(passed)

    def first_page(self, kind: int, cached: int) -> int:
        """The first that the next token sees."""
        return first_seen(cached, self._window) // PAGE if kind == WINDOWED else 0

    def take_snapshot(self, context: Context) -> None:
        """A state cannot be shortened, so a rewind that is to be cheap needs this first."""
        self.drop_snapshot(context)
        context.snapshot = Snapshot(context.cached, self.states.share(context.state))

    def drop_snapshot(self, context: Context) -> None:
        dropped, context.snapshot = context.snapshot, Snapshot()
        self.states.give_back(dropped.state)

    def rewind(self, context: Context, length: int, logits: NDArray[np.float32] | None) -> None:
        """Go back to when the context had this many tokens, and these logits."""
        del context.tokens[length:]
        context.logits = logits
        self._shorten(context, min(context.cached, max(0, length - (logits is None))))

    def forget(self, context: Context) -> None:
        self._evict(context)
        self._active.pop(context, None)

    def fork(self, context: Context) -> Context:
        pages = [each[: pages_for(context.cached)] for each in context.pages]
        twin = Context(context.tokens.copy(), pages, context.cached, context.logits)
        for kind, pool in self.pools.items():
            pool.users.update(twin.held(kind))
        twin.state = self.states.share(context.state)
        self._idle[twin] = None
        return twin

    def plan(self) -> list[tuple[Context, int]]:
        """The contexts of the next step, each with how many of its tokens to run."""
        planned: list[tuple[Context, int]] = []
        rows = self._rows
        for context in self._active:
            count = min(rows, len(context.tokens) - context.cached)
            if (
                not rows
                or len(planned) == self._max_batch
                or not self._reserve(context, context.cached + count)
            ):
                break
            planned.append((context, count))
            rows -= count
        return planned

    def make_room(self, context: Context, cached: int) -> bool:
        """Get a new context its first tokens' memory, for the caller to fill and `advance`."""
        context.pages[WINDOWED] = [GONE] * self.first_page(WINDOWED, cached)
        if not (has_room := self._reserve(context, cached)):
            context.pages[WINDOWED] = []
        return has_room

    def _reserve(self, context: Context, end: int) -> bool:
        """Get what a step to `end` needs, and full pages for all later tokens; or nothing."""
        writing = context.cached // PAGE

        def missing(kind: int) -> int:
            tokens = end if kind == WINDOWED else len(context.tokens)
            return max(0, pages_for(tokens) - len(context.pages[kind]))

        def shares_page(kind: int) -> bool:
            pages = context.pages[kind]
            return writing < len(pages) and self.pools[kind].users[pages[writing]] > 1

        lacks_slot = self._is_recurrent and context.next_state == BLANK
        while lacks_slot > self.states.free:
            if not self._evict_for(context, self.states, lambda other: other.slots):
                return False
        for kind, pool in self.pools.items():
            while missing(kind) + shares_page(kind) > pool.free:
                if not self._evict_for(context, pool, methodcaller("held", kind)):
                    return False
        for kind, pool in self.pools.items():
            pages = context.pages[kind]
            if shares_page(kind):
                shared, own = pages[writing], pool.take()
                self._copy_page(kind, shared, own)
                pages[writing] = own
                pool.give_back(shared)
            pages += (pool.take() for _ in range(missing(kind)))
        if lacks_slot:
            context.next_state = self.states.take()
        return True

    def _evict_for(self, needy: Context, pool: Pool, held: Callable[[Context], list[int]]) -> bool:
        younger = takewhile(lambda context: context is not needy, reversed(self._active))
        holders = list(filter(held, (*self._idle, *younger)))
        owners = (context for context in holders if any(pool.users[n] == 1 for n in held(context)))
        # Evicting the rest frees nothing until the last sharer goes; only the oldest cannot wait.
        sharer = holders[0] if holders and needy is next(iter(self._active)) else None
        if victim := next(owners, sharer):
            self._evict(victim)
        return victim is not None

    def _evict(self, context: Context) -> None:
        self._shorten(context, 0)
        self._drop_next_state(context)
        self._idle.pop(context, None)

    def _drop_next_state(self, context: Context) -> None:
        dropped, context.next_state = context.next_state, BLANK
        self.states.give_back(dropped)

    def _shorten(self, context: Context, cached: int) -> None:
        """To this many cached tokens or, for lack of their state or their window, to fewer."""
        if context.snapshot.cached > cached:
            self.drop_snapshot(context)
        if self._is_recurrent and cached < context.cached:
            cached = context.snapshot.cached
        if cached and GONE in context.pages[WINDOWED][self.first_page(WINDOWED, cached) :]:
            return self._shorten(context, 0)
        if cached < context.cached:
            dropped, state = context.state, context.snapshot.state if cached else BLANK
            context.cached, context.state = cached, self.states.share(state)
            self.states.give_back(dropped)
        for kind, pool in self.pools.items():
            while len(context.pages[kind]) > pages_for(cached):
                if (page := context.pages[kind].pop()) != GONE:
                    pool.give_back(page)
