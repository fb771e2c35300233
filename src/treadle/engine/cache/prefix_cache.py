"""Prefix caching: finding tokens that another sequence has computed, or soon will."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice

from treadle.backends.kv_cache import PAGE
from treadle.engine.cache.manager import CacheManager
from treadle.engine.sequence import TokenSequence, common_length

_MAX_ENTRIES = 256  # each is looked at for each request
WORTH_A_STEP = 32  # tokens; saving fewer does not pay for one more pass over the weights
_SPARSE = 1024  # a multiple of the usual chunks, so that such a mark seldom splits one


class PrefixCache:
    """Keeps sequences that nobody holds: finished ones, and snapshots, which are just forks.

    A recurrent state or a sliding window cannot be cut back, so for those a snapshot is taken at
    each `mark`: a length at which a later prompt is likely to part from this one.
    """

    def __init__(self, cache: CacheManager, budget: float, sizes: Sequence[int]) -> None:
        """`sizes` has the bytes of one of each kind of memory."""
        self._cache, self._budget, self._sizes = cache, budget, sizes
        self.entries: dict[TokenSequence, None] = {}  # least recently used first

    def insert(self, sequence: TokenSequence) -> None:
        self._cache.shorten(sequence, sequence.cached)
        if sequence.cached:
            del sequence.tokens[sequence.cached :]
            if sequence.images:  # plain ids hold no image's file
                sequence.tokens, sequence.images = list(map(int, sequence.tokens)), None
            self.entries[sequence] = None
            self.trim(spared=1)

    def forget(self, sequence: TokenSequence) -> None:
        self._cache.shorten(sequence, 0)
        self.entries.pop(sequence, None)

    def trim(self, spared: int = 0) -> None:
        """Evict down to the budget, but spare the newest few."""
        counted: list[set[int]] = [set() for _ in self._sizes]
        for age, sequence in enumerate(reversed(list(self.entries))):
            for kind, numbers in enumerate(counted):
                numbers.update(self._cache.held(sequence, kind))
            taken = sum(size * len(each) for size, each in zip(self._sizes, counted, strict=True))
            if age >= _MAX_ENTRIES or (taken > self._budget and age >= spared):
                self.forget(sequence)

    def evict(self, kind: int) -> bool:
        """Evict the least recently used that holds this kind of memory, or just its last page."""
        holders = (each for each in self.entries if self._cache.held(each, kind))
        if not (victim := next(holders, None)):
            return False
        if self._cache.needs_snapshots or victim.cached <= PAGE:
            self.forget(victim)
        else:
            self._cache.shorten(victim, (victim.cached - 1) // PAGE * PAGE)
        return True

    def adopt(self, sequence: TokenSequence, others: Iterable[TokenSequence]) -> None:
        """Give the sequence the longest prefix that is to be had, short of what it must run."""
        best, longest, parting = None, sequence.cached, 0
        for donor in chain(others, reversed(self.entries)):
            if donor.cached > longest and (common := _shared(sequence, donor, longest + 1)):
                parting = max(parting, min(common, donor.cached))
                if (usable := self._cache.usable(donor, common)) > longest:
                    best, longest = donor, usable
        if best:
            self._cache.share(best, sequence, longest)
        if best and best in self.entries:
            self.entries[best] = self.entries.pop(best)
            if longest == best.cached and not self._cache.needs_snapshots:
                self.forget(best)  # the sequence has all of it now
        if parting >= longest + WORTH_A_STEP:  # where two have parted, a third may
            self.mark(sequence, parting)

    def leader(
        self, sequence: TokenSequence, older: Iterable[TokenSequence]
    ) -> TokenSequence | None:
        """An older sequence that is about to compute much of this one. It gets a mark there."""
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
        """Mark where a later prompt may part from this one.

        That is in its last turns, after its last image, or at its end.
        """
        if not (self._budget and self._cache.needs_snapshots):
            return
        last = len(sequence.tokens) - 1
        turns = (n for n in range(last, sequence.cached, -1) if sequence.tokens[n - 1] in turn_ends)
        previous, image_end = sequence.cached, sequence.images.end if sequence.images else 0
        for length in sorted([*islice(turns, 2), image_end, last // _SPARSE * _SPARSE, last]):
            if length >= previous + WORTH_A_STEP:
                sequence.marks.add(previous := length)


def _shared(sequence: TokenSequence, other: TokenSequence, least: int) -> int:
    """How many tokens the two start with, short of what the sequence must run; 0 if too few."""
    ours, theirs = sequence.tokens, other.tokens
    is_possible = (
        least <= min(sequence.first_wanted, len(theirs)) and sequence.adapter == other.adapter
    )
    if not is_possible or ours[least - 1] != theirs[least - 1]:
        return 0
    common = min(common_length(ours, theirs), sequence.first_wanted)
    return common if common >= least else 0
