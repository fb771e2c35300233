"""N-gram drafting (prompt lookup): what followed the last few tokens before may come again."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from treadle.engine.job import Job
from treadle.engine.speculative.drafter import Drafter, Drafts, Odds, Prices

_REACH = 32_768  # tokens that are searched, so that a step's cost has a bound
_SIZES = (1, 2, 3, 4, 6, 10, 16)  # of the matches that are looked for
_TRUSTED = 6  # tokens; a match of this length is followed for as long as it holds
_VOTERS = 8  # of the latest places where a match occurs
# For 1, and the logarithms of the match's length and of its votes for and against. Fitted on chat.
_WEIGHTS = (-1.9, 1.6, 1.1, -0.8)
_BIGRAM_WEIGHTS = (-1.9, 1.35, -0.8)  # the same, without a length
_COUNTED, _MOST_PAIRS = 512, 50_000  # tokens at the end of a reply, and pairs in all
_HOPELESS = 0.05


class _Lookup:
    """The search in one reply. Tokens are kept as characters, which `rfind` searches quickly."""

    def __init__(self, job: Job, odds: Odds) -> None:
        self._job, self._odds = job, odds
        self.start = len(job.tokens)  # all tokens from here on are the reply's
        self._text, self._length = "", 0  # the last tokens, and how many there were in all
        self._distance = self._matched = 0  # back to the match, and its length

    def propose(self, most: int) -> Drafts:
        drafts = Drafts(self._job, self._odds)
        tokens, votes = self._job.tokens, (1, 0)
        if not self._follow(tokens):
            votes = self._search()
        while self._matched and drafts.has_room(most) and drafts.chance > _HOPELESS:
            place = len(drafts.tokens) - self._distance  # a match may run on into its own drafts
            length = min(self._matched + len(drafts.tokens), 4 * _SIZES[-1])
            features = 1, math.log(length), math.log(votes[0]), math.log1p(votes[1])
            token = tokens[place] if place < 0 else drafts.tokens[place]
            drafts.add(token, features)
            votes = 1, 0
        return drafts

    def _follow(self, tokens: list[int]) -> bool:
        """Take in the new tokens. Says whether a long match holds through them."""
        if len(tokens) <= self._length:  # some were taken back
            self._text, self._length, self._matched = "", 0, 0
        new = tokens[max(self._length, len(tokens) - _REACH) :]
        self._text = (self._text + "".join([chr(n % sys.maxunicode) for n in new]))[-_REACH:]
        self._length, text = len(tokens), self._text
        holds = self._matched and text.endswith(text[-len(new) :], 0, -self._distance)
        self._matched = self._matched + len(new) if holds else 0
        return self._matched >= _TRUSTED

    def _search(self) -> tuple[int, int]:
        """Find the longest match, and its commonest sequel. Gives the votes for and against."""
        text, self._matched = self._text, 0
        end = len(text) - 1
        for size in _SIZES:
            if (start := text.rfind(text[-size:], 0, end)) < 0:
                break
            end, self._matched = start + size, size
        if not (size := self._matched):
            return 0, 0
        ends = [end]
        while len(ends) < _VOTERS and (start := text.rfind(text[-size:], 0, ends[-1] - 1)) >= 0:
            ends.append(start + size)
        sequels = [text[end] for end in ends]
        winner = max(sequels, key=sequels.count)
        self._distance, votes = len(text) - ends[sequels.index(winner)], sequels.count(winner)
        return votes, len(sequels) - votes


class _Bigrams:
    """The commonest sequel of each token in earlier replies, which holds the language's habits."""

    def __init__(self) -> None:
        self._odds = Odds(_BIGRAM_WEIGHTS)
        self._counts: Counter[int] = Counter()
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._sequels: dict[int, int] = {}

    def count(self, reply: Sequence[int]) -> None:
        if len(self._pairs) > _MOST_PAIRS:
            self._counts, self._pairs, self._sequels = Counter(), Counter(), {}
        for token, sequel in pairwise(reply):
            self._counts[token] += 1
            self._pairs[token, sequel] += 1
            if self._pairs[token, sequel] >= self._pairs[token, self._sequels.get(token, sequel)]:
                self._sequels[token] = sequel

    def propose(self, job: Job, most: int) -> Drafts:
        drafts, token = Drafts(job, self._odds), job.tokens[-1]
        while token in self._sequels and drafts.has_room(most) and drafts.chance > _HOPELESS:
            votes = self._pairs[token, self._sequels[token]]
            features = 1, math.log(votes), math.log1p(self._counts[token] - votes)
            drafts.add(token := self._sequels[token], features)
        return drafts


class NgramDrafter(Drafter):
    """Drafts from earlier places in each reply's own tokens, or from pairs in earlier replies."""

    def __init__(self, remembers: bool = False) -> None:
        """Unless it `remembers`, it keeps no token of a reply that has ended."""
        self._lookups: dict[Job, _Lookup] = {}
        self._odds, self._bigrams, self._remembers = Odds(_WEIGHTS), _Bigrams(), remembers
        self._unjudged: list[Drafts] = []

    def propose(self, jobs: Sequence[Job], prices: Prices) -> list[Drafts]:
        self._learn()
        most, proposed = len(prices.steps) - 1, []
        for job in jobs:
            if job not in self._lookups:
                self._lookups[job] = _Lookup(job, self._odds)
            both = self._lookups[job].propose(most), self._bigrams.propose(job, most)
            self._unjudged += both
            proposed.append(max(both, key=lambda drafts: sum(drafts.chances)))
        return proposed

    def forget(self, job: Job) -> None:
        self._learn()
        if (lookup := self._lookups.pop(job, None)) and self._remembers:
            self._bigrams.count(job.tokens[lookup.start :][-_COUNTED:])

    def _learn(self) -> None:
        while self._unjudged:
            self._unjudged.pop().judge()
