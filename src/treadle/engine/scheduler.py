"""Which tokens run next, and in which pages. It works on integers and knows no model."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import PAGE, pages_for


@dataclass(eq=False)
class Context:
    """A sequence of tokens. Its pages can be taken away at any time, and are then recomputed."""

    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of the tokens are in the pages
    logits: NDArray[np.float32] | None = None  # after the last token, if they were kept
    is_temporary: bool = False  # nobody wants it once its job has ended

    def extend(self, tokens: Iterable[int]) -> None:
        self.logits = None
        self.tokens += tokens


class PagePool:
    """Counts each page's users. Freed pages are reused first, so that memory grows least."""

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


class Scheduler:
    """Serves the oldest first. For pages, it evicts idle contexts, and then the youngest."""

    def __init__(
        self, pages: int, rows: int, max_batch: int, copy_page: Callable[[int, int], None]
    ) -> None:
        self.pool = PagePool(pages)
        self._rows, self._max_batch, self._copy_page = rows, max_batch, copy_page
        # Ordered sets, oldest first.
        self._active: dict[Context, None] = {}
        self._idle: dict[Context, None] = {}

    def start(self, context: Context) -> None:
        self._idle.pop(context, None)
        self._active[context] = None

    def stop(self, context: Context) -> None:
        """Unless it is temporary, the context keeps its pages until they are needed."""
        if context.is_temporary:
            self.forget(context)
        else:
            self._active.pop(context, None)
            self._idle[context] = None

    def rewind(self, context: Context, length: int, logits: NDArray[np.float32] | None) -> None:
        """Go back to when the context had this many tokens, and these logits."""
        del context.tokens[length:]
        context.logits = logits
        self._shorten(context, min(context.cached, max(0, length - (logits is None))))

    def forget(self, context: Context) -> None:
        self._active.pop(context, None)
        self._evict(context)

    def fork(self, context: Context) -> Context:
        pages = context.pages[: pages_for(context.cached)]
        self.pool.users.update(pages)
        twin = Context(context.tokens.copy(), pages, context.cached, context.logits)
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
        """Get pages of its own for all of a context's new tokens, or none of them."""
        pages, writing = context.pages, context.cached // PAGE

        def shares_page() -> bool:
            return writing < len(pages) and self.pool.users[pages[writing]] > 1

        missing = pages_for(len(context.tokens)) - len(pages)
        while missing + shares_page() > self.pool.free:
            if not (victim := self._victim(context)):
                return False
            self._evict(victim)
        if shares_page():
            shared, own = pages[writing], self.pool.take()
            self._copy_page(shared, own)
            pages[writing] = own
            self.pool.give_back(shared)
        pages += (self.pool.take() for _ in range(missing))
        return True

    def _victim(self, needy: Context) -> Context | None:
        younger = takewhile(lambda context: context is not needy, reversed(self._active))
        holders = [context for context in (*self._idle, *younger) if context.pages]
        for context in holders:
            if self.pool.users[context.pages[-1]] == 1:
                return context
        # Evicting the rest frees nothing until the last sharer goes; only the oldest cannot wait.
        return holders[0] if holders and needy is next(iter(self._active)) else None

    def _evict(self, context: Context) -> None:
        self._idle.pop(context, None)
        self._shorten(context, 0)

    def _shorten(self, context: Context, cached: int) -> None:
        context.cached = cached
        while len(context.pages) > pages_for(cached):
            self.pool.give_back(context.pages.pop())
