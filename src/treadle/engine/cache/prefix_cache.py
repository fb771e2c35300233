"""Finding tokens that need not be computed, because another context has or soon will have them."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice

from treadle.backends.kv_cache import PAGE
from treadle.engine.cache.manager import CacheManager
from treadle.engine.sequence import TokenSequence, common_length

_MOST_REMEMBERED = 256  # each is looked at for each request
WORTH_A_STEP = 32  # tokens; saving fewer does not pay for one more pass over the weights
_SPARSE = 1024  # a multiple of the usual chunks, so that such a mark seldom splits one


class PrefixCache:
    """Remembers contexts that nobody holds: finished ones, and snapshots, which are just forks."""

    def __init__(self, cache: CacheManager, budget: float, sizes: Sequence[int]) -> None:
        """`sizes` has the bytes of one of each kind of memory."""
        self._cache, self._budget, self._sizes = cache, budget, sizes
        self.remembered: dict[TokenSequence, None] = {}  # least recently used first

    def remember(self, sequence: TokenSequence) -> None:
        self._cache.shorten(sequence, sequence.cached)
        if sequence.cached:
            del sequence.tokens[sequence.cached :]
            self.remembered[sequence] = None
            self.trim(spared=1)

    def forget(self, sequence: TokenSequence) -> None:
        self._cache.shorten(sequence, 0)
        self.remembered.pop(sequence, None)

    def trim(self, spared: int = 0) -> None:
        """Down to the budget, or to the newest few."""
        counted: list[set[int]] = [set() for _ in self._sizes]
        for age, sequence in enumerate(reversed(list(self.remembered))):
            for kind, numbers in enumerate(counted):
                numbers.update(self._cache.held(sequence, kind))
            taken = sum(size * len(each) for size, each in zip(self._sizes, counted, strict=True))
            if age >= _MOST_REMEMBERED or (taken > self._budget and age >= spared):
                self.forget(sequence)

    def evict(self, kind: int) -> bool:
        """Give up the least recently used that holds this kind of memory, or its last page."""
        holders = (each for each in self.remembered if self._cache.held(each, kind))
        if not (victim := next(holders, None)):
            return False
        if self._cache.needs_snapshots or victim.cached <= PAGE:
            self.forget(victim)
        else:
            self._cache.shorten(victim, (victim.cached - 1) // PAGE * PAGE)
        return True

    def adopt(self, sequence: TokenSequence, others: Iterable[TokenSequence]) -> None:
        """Give the context the longest prefix that is to be had, short of what it must run."""
        best, longest, parting = None, sequence.cached, 0
        for donor in chain(others, reversed(self.remembered)):
            if donor.cached > longest and (common := _shared(sequence, donor, longest + 1)):
                parting = max(parting, min(common, donor.cached))
                if (usable := self._cache.usable(donor, common)) > longest:
                    best, longest = donor, usable
        if best:
            self._cache.share(best, sequence, longest)
        if best and best in self.remembered:
            self.remembered[best] = self.remembered.pop(best)
            if longest == best.cached and not self._cache.needs_snapshots:
                self.forget(best)  # the context has all of it now
        if parting >= longest + WORTH_A_STEP:  # where two have parted, a third may
            self.mark(sequence, parting)

    def leader(
        self, sequence: TokenSequence, older: Iterable[TokenSequence]
    ) -> TokenSequence | None:
        """One of these that is about to compute much of the context. It gets a mark there."""
        enough = min(sequence.cached + WORTH_A_STEP, sequence.first_wanted)
        for leader in older if enough > sequence.cached else ():
            if (common := _shared(sequence, leader, enough)) > leader.cached:
                self.mark(leader, common)
                return leader
        return None

    def mark(self, sequence: TokenSequence, length: int) -> None:
        if self._cache.needs_snapshots:
            sequence.marks.add(length)

    def mark_prompt(self, sequence: TokenSequence, turn_ends: Collection[int]) -> None:
        """Where a later prompt is likely to part from this one: in its last turns or at its end."""
        if not (self._budget and self._cache.needs_snapshots):
            return
        last = len(sequence.tokens) - 1
        turns = (n for n in range(last, sequence.cached, -1) if sequence.tokens[n - 1] in turn_ends)
        previous = sequence.cached
        for length in sorted([*islice(turns, 2), last // _SPARSE * _SPARSE, last]):
            if length >= previous + WORTH_A_STEP:
                sequence.marks.add(previous := length)


def _shared(sequence: TokenSequence, other: TokenSequence, least: int) -> int:
    """How many tokens the two start with, short of what the context must run; 0 if too few."""
    ours, theirs = sequence.tokens, other.tokens
    is_possible = (
        least <= min(sequence.first_wanted, len(theirs)) and sequence.adapter == other.adapter
    )
    if not is_possible or ours[least - 1] != theirs[least - 1]:
        return 0
    common = min(common_length(ours, theirs), sequence.first_wanted)
    return common if common >= least else 0
