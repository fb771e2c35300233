"""Finding tokens that need not be computed, because another context has or soon will have them."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice

from treadle.backends.kv_cache import PAGE
from treadle.engine.cache.manager import Cache
from treadle.engine.sequence import Context, common_length

_MOST_REMEMBERED = 256  # each is looked at for each request
WORTH_A_STEP = 32  # tokens; saving fewer does not pay for one more pass over the weights
_SPARSE = 1024  # a multiple of the usual chunks, so that such a mark seldom splits one


class Prefixes:
    """Remembers contexts that nobody holds: finished ones, and snapshots, which are just forks."""

    def __init__(self, cache: Cache, budget: float, sizes: Sequence[int]) -> None:
        """`sizes` has the bytes of one of each kind of memory."""
        self._cache, self._budget, self._sizes = cache, budget, sizes
        self.remembered: dict[Context, None] = {}  # least recently used first

    def remember(self, context: Context) -> None:
        self._cache.shorten(context, context.cached)
        if context.cached:
            del context.tokens[context.cached :]
            self.remembered[context] = None
            self.trim(spared=1)

    def forget(self, context: Context) -> None:
        self._cache.shorten(context, 0)
        self.remembered.pop(context, None)

    def trim(self, spared: int = 0) -> None:
        """Down to the budget, or to the newest few."""
        counted: list[set[int]] = [set() for _ in self._sizes]
        for age, context in enumerate(reversed(list(self.remembered))):
            for kind, numbers in enumerate(counted):
                numbers.update(self._cache.held(context, kind))
            taken = sum(size * len(each) for size, each in zip(self._sizes, counted, strict=True))
            if age >= _MOST_REMEMBERED or (taken > self._budget and age >= spared):
                self.forget(context)

    def give_way(self, kind: int) -> bool:
        """Give up the least recently used that holds this kind of memory, or its last page."""
        holders = (each for each in self.remembered if self._cache.held(each, kind))
        if not (victim := next(holders, None)):
            return False
        if self._cache.needs_snapshots or victim.cached <= PAGE:
            self.forget(victim)
        else:
            self._cache.shorten(victim, (victim.cached - 1) // PAGE * PAGE)
        return True

    def adopt(self, context: Context, others: Iterable[Context]) -> None:
        """Give the context the longest prefix that is to be had, short of what it must run."""
        best, longest, parting = None, context.cached, 0
        for donor in chain(others, reversed(self.remembered)):
            if donor.cached > longest and (common := _shared(context, donor, longest + 1)):
                parting = max(parting, min(common, donor.cached))
                if (usable := self._cache.usable(donor, common)) > longest:
                    best, longest = donor, usable
        if best:
            self._cache.share(best, context, longest)
        if best and best in self.remembered:
            self.remembered[best] = self.remembered.pop(best)
            if longest == best.cached and not self._cache.needs_snapshots:
                self.forget(best)  # the context has all of it now
        if parting >= longest + WORTH_A_STEP:  # where two have parted, a third may
            self.mark(context, parting)

    def leader(self, context: Context, older: Iterable[Context]) -> Context | None:
        """One of these that is about to compute much of the context. It gets a mark there."""
        enough = min(context.cached + WORTH_A_STEP, context.first_wanted)
        for leader in older if enough > context.cached else ():
            if (common := _shared(context, leader, enough)) > leader.cached:
                self.mark(leader, common)
                return leader
        return None

    def mark(self, context: Context, length: int) -> None:
        if self._cache.needs_snapshots:
            context.marks.add(length)

    def mark_prompt(self, context: Context, turn_ends: Collection[int]) -> None:
        """Where a later prompt is likely to part from this one: in its last turns or at its end."""
        if not (self._budget and self._cache.needs_snapshots):
            return
        last = len(context.tokens) - 1
        turns = (n for n in range(last, context.cached, -1) if context.tokens[n - 1] in turn_ends)
        previous = context.cached
        for length in sorted([*islice(turns, 2), last // _SPARSE * _SPARSE, last]):
            if length >= previous + WORTH_A_STEP:
                context.marks.add(previous := length)


def _shared(context: Context, other: Context, least: int) -> int:
    """How many tokens the two start with, short of what the context must run; 0 if too few."""
    ours, theirs = context.tokens, other.tokens
    is_possible = (
        least <= min(context.first_wanted, len(theirs)) and context.adapter == other.adapter
    )
    if not is_possible or ours[least - 1] != theirs[least - 1]:
        return 0
    common = min(common_length(ours, theirs), context.first_wanted)
    return common if common >= least else 0
