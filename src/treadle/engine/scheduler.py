"""Which tokens run next, and in which pages and slots. It works on integers and knows no model."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import BLANK, PAGE, pages_for


class Snapshot(NamedTuple):
    cached: int = 0
    state: int = BLANK


@dataclass(eq=False)
class Context:
    """A sequence of tokens. Its memory can be taken away at any time, and is then recomputed."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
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
        pages: int,
        states: int,
        rows: int,
        max_batch: int,
        copy_page: Callable[[int, int], None],
    ) -> None:
        self.pool, self.states = Pool(pages), StatePool(states)
        self.is_paged, self.is_recurrent = pages > 0, states > 1
        self._rows, self._max_batch, self._copy_page = rows, max_batch, copy_page
        # Ordered sets, oldest first.
        self._active: dict[Context, None] = {}
        self._idle: dict[Context, None] = {}

    def recount(self) -> None:
        """Mend the accounts after Ctrl-C. At every moment, all that holds memory is listed."""
        self._idle = {context: None for context in self._idle if context not in self._active}
        contexts = [*self._active, *self._idle]
        self.pool.recount(page for context in contexts for page in context.pages)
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
        pages = context.pages[: pages_for(context.cached)]
        self.pool.users.update(pages)
        twin = Context(context.tokens.copy(), pages, context.cached, context.logits)
        twin.state = self.states.share(context.state)
        self._idle[twin] = None
        return twin

    def plan(self) -> list[tuple[Context, int]]:
        """The contexts of the next step, each with how many of its tokens to run."""
        planned: list[tuple[Context, int]] = []
        rows = self._rows
        for context in self._active:
            if not rows or len(planned) == self._max_batch or not self.reserve(context):
                break
            count = min(rows, len(context.tokens) - context.cached)
            planned.append((context, count))
            rows -= count
        return planned

    def reserve(self, context: Context) -> bool:
        """Get a slot and pages of its own for all of a context's new tokens, or none of them."""
        pages, writing = context.pages, context.cached // PAGE

        def shares_page() -> bool:
            return writing < len(pages) and self.pool.users[pages[writing]] > 1

        missing = pages_for(len(context.tokens)) - len(pages) if self.is_paged else 0
        lacks_slot = self.is_recurrent and context.next_state == BLANK
        while missing + shares_page() > self.pool.free or lacks_slot > self.states.free:
            if not (victim := self._victim(context, for_slot=lacks_slot > self.states.free)):
                return False
            self._evict(victim)
        if shares_page():
            shared, own = pages[writing], self.pool.take()
            self._copy_page(shared, own)
            pages[writing] = own
            self.pool.give_back(shared)
        pages += (self.pool.take() for _ in range(missing))
        if lacks_slot:
            context.next_state = self.states.take()
        return True

    def _victim(self, needy: Context, for_slot: bool) -> Context | None:
        def held(context: Context) -> list[int]:
            return context.slots if for_slot else context.pages[-1:]

        users = (self.states if for_slot else self.pool).users
        younger = takewhile(lambda context: context is not needy, reversed(self._active))
        holders = list(filter(held, (*self._idle, *younger)))
        for context in holders:
            if any(users[each] == 1 for each in held(context)):
                return context
        # Evicting the rest frees nothing until the last sharer goes; only the oldest cannot wait.
        return holders[0] if holders and needy is next(iter(self._active)) else None

    def _evict(self, context: Context) -> None:
        self._shorten(context, 0)
        self._drop_next_state(context)
        self._idle.pop(context, None)

    def _drop_next_state(self, context: Context) -> None:
        dropped, context.next_state = context.next_state, BLANK
        self.states.give_back(dropped)

    def _shorten(self, context: Context, cached: int) -> None:
        """To this many cached tokens or, for lack of their state, to fewer."""
        if context.snapshot.cached > cached:
            self.drop_snapshot(context)
        if self.is_recurrent and cached < context.cached:
            dropped, (cached, state) = context.state, context.snapshot
            context.cached, context.state = cached, self.states.share(state)
            self.states.give_back(dropped)
        context.cached = cached
        while len(context.pages) > pages_for(cached):
            self.pool.give_back(context.pages.pop())
