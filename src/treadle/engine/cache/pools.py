"""Counting who uses each page of the cache and each slot of recurrent state."""

from collections import Counter

from treadle.backends.base import BLANK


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
