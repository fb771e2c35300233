"""The KV cache's manager: which sequence holds which pages and states. It works on integers."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from treadle.backends.kv_cache import (
    BLANK_STATE,
    NO_PAGE,
    PAGE,
    PAGE_KINDS,
    WINDOWED,
    first_seen,
    pages_for,
)
from treadle.engine.sequence import TokenSequence


class Pool:
    """The free list and reference counts of pages or states. Freed ones are reused first."""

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

    def release(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            self._freed.append(page)


class StatePool(Pool):
    """The recurrent states. The blank one is always there, so its users are not counted."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self.take()

    def share(self, state: int) -> int:
        self.users[state] += state != BLANK_STATE
        return state

    def release(self, page: int) -> None:
        if page != BLANK_STATE:
            super().release(page)


STATES = len(PAGE_KINDS)  # as a kind of memory, beside the kinds of page


class CacheManager:
    """Allocates, shares and frees the memory of sequences, with copy on write.

    A model without attention has no pages, and one without recurrence only the blank state.
    """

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
        """The first page that the next token sees."""
        return first_seen(cached, self._window) // PAGE if kind == WINDOWED else 0

    def usable(self, sequence: TokenSequence, length: int) -> int:
        """How many of its first `length` tokens the sequence's memory can stand for."""
        length = min(length, sequence.cached)
        first = self.first_page(WINDOWED, length)
        has_passed = sequence.pages[WINDOWED][first : first + 1] == [NO_PAGE]
        return 0 if has_passed or (self.is_recurrent and length < sequence.cached) else length

    def share(self, donor: TokenSequence, sequence: TokenSequence, cached: int) -> None:
        """Replace the sequence's memory by that of the donor's first tokens, which are usable."""
        self.shorten(sequence, 0)
        sequence.pages = [pages[: pages_for(cached)] for pages in donor.pages]
        for kind, pool in self.pools.items():
            pool.users.update(sequence.held(kind))
        sequence.cached, sequence.state = cached, self.states.share(donor.state)

    def shorten(self, sequence: TokenSequence, length: int) -> None:
        """Keep what is usable for this many tokens, and nothing that was reserved."""
        sequence.cached = self.usable(sequence, length)
        self._release_next_states(sequence)
        if not sequence.cached:
            self.states.release(sequence.state)
            sequence.state = BLANK_STATE
        for kind, pool in self.pools.items():
            while len(sequence.pages[kind]) > pages_for(sequence.cached):
                if (page := sequence.pages[kind].pop()) != NO_PAGE:
                    pool.release(page)

    def can_advance(self, sequence: TokenSequence, cached: int, end: int) -> bool:
        """Whether a step that ran to `end` has left all that stands for this many tokens."""
        has_state = cached == end or 0 < cached - sequence.cached <= len(sequence.draft_states)
        return has_state or not self.is_recurrent

    def advance(self, sequence: TokenSequence, cached: int, has_wrong_draft: bool = False) -> None:
        """Record that a step has filled the pages up to here, and written the state after that."""
        state = sequence.next_state
        if has_wrong_draft and self.is_recurrent:
            state = sequence.draft_states[cached - sequence.cached - 1]
        self.states.release(sequence.state)
        sequence.cached, sequence.state = cached, self.states.share(state)
        # A step ahead may be writing the first of the draft states, as its next one.
        ahead = BLANK_STATE if has_wrong_draft else next(iter(sequence.draft_states), BLANK_STATE)
        self.states.share(ahead)
        self._release_next_states(sequence)
        sequence.next_state = ahead
        pages = sequence.pages[WINDOWED]
        for index in reversed(range(self.first_page(WINDOWED, cached))):
            if pages[index] == NO_PAGE:
                break
            self.pools[WINDOWED].release(pages[index])
            pages[index] = NO_PAGE

    def lacking(self, sequence: TokenSequence, end: int) -> int | None:
        """A kind of memory of which too little is free for `reserve`."""
        if self.is_recurrent and sequence.next_state == BLANK_STATE and not self.states.free:
            return STATES
        for kind, pool in self.pools.items():
            if self._missing(sequence, kind, end) + self._shares_page(sequence, kind) > pool.free:
                return kind
        return None

    def reserve(self, sequence: TokenSequence, end: int) -> None:
        """Take what a step to `end` needs, and full pages for all later tokens."""
        for kind, pool in self.pools.items():
            pages, writing = sequence.pages[kind], sequence.cached // PAGE
            if self._shares_page(sequence, kind):
                shared, pages[writing] = pages[writing], pool.take()
                pool.release(shared)
                self._copy_page(kind, shared, pages[writing])
            pages += (pool.take() for _ in range(self._missing(sequence, kind, end)))
        if self.is_recurrent and sequence.next_state == BLANK_STATE:
            sequence.next_state = self.states.take()

    def reserve_draft_states(self, sequence: TokenSequence, drafts: int) -> int:
        """Take a free state to go back to for each draft. Gives how many drafts have one."""
        missing = min(drafts - len(sequence.draft_states), self.states.free)
        sequence.draft_states += (self.states.take() for _ in range(missing))
        return min(drafts, len(sequence.draft_states))

    def held(self, sequence: TokenSequence, kind: int) -> list[int]:
        """The pages of this kind, or the states, that a sequence has."""
        return sequence.states if kind == STATES else sequence.held(kind)

    def owners(self, sequences: Iterable[TokenSequence], kind: int) -> Iterable[TokenSequence]:
        """The sequences that are alone in using some memory of this kind."""
        users = (self.states if kind == STATES else self.pools[kind]).users
        return (each for each in sequences if any(users[n] == 1 for n in self.held(each, kind)))

    def _release_next_states(self, sequence: TokenSequence) -> None:
        for state in sequence.next_state, *sequence.draft_states:
            self.states.release(state)
        sequence.next_state, sequence.draft_states = BLANK_STATE, []

    def _missing(self, sequence: TokenSequence, kind: int, end: int) -> int:
        tokens = end if kind == WINDOWED else max(end, len(sequence.tokens))
        return max(0, pages_for(tokens) - len(sequence.pages[kind]))

    def _shares_page(self, sequence: TokenSequence, kind: int) -> bool:
        """Whether the page that it writes next has to be copied first."""
        pages, writing = sequence.pages[kind], sequence.cached // PAGE
        return writing < len(pages) and self.pools[kind].users[pages[writing]] > 1
