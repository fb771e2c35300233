"""Drafting a chain of tokens from logits, as a small model or a draft head gives them."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from time import perf_counter

from treadle.backends.probabilities import race_times
from treadle.backends.sampler import Candidates, Floats, SampleSpec
from treadle.engine.job import Job
from treadle.engine.speculative.costs import Timing
from treadle.engine.speculative.drafter import Drafter, Drafts, Odds, Prices
from treadle.engine.speculative.ngrams import NgramDrafter

# For 1, the log-odds of a token's probability, and the logarithm of its lead over the runner-up.
# They were fitted on chat, with SmolLM2-135M drafting for SmolLM2-1.7B.
_WEIGHTS = (-0.88, 0.31, 0.43)
_UNLIKELY = 0.005  # times the top probability; such a token makes a poor draft even if it wins
_MOST_CANDIDATES = 128  # a row of very many would load the sampler's kernels in mid-reply
_GREEDY_SCALE = 1.8  # the inverse temperature by which a greedy draft's probability is judged
_SHARPENING = 1.25  # a weaker model is less sure than the one that it guesses at
_QUOTING = 0.8  # an n-gram with this chance is not worth the time of a second opinion
_STAKE = 0.5  # of the spare time, so that one loss does not end all drafting
_HOPED_HIT_RATE = 0.8
_KEPT_BY_VERDICT, _KEPT_BY_STEP = 0.96, 0.99


class _HitRate:
    """The share of recent drafts that were right. While there are none, it returns to a hope."""

    def __init__(self) -> None:
        self._right = self._judged = 0.0

    @property
    def value(self) -> float:
        return (self._right + _HOPED_HIT_RATE) / (self._judged + 1)

    def record(self, is_right: bool) -> None:
        self.fade(_KEPT_BY_VERDICT)
        self._right, self._judged = self._right + is_right, self._judged + 1

    def fade(self, kept: float) -> None:
        self._right, self._judged = self._right * kept, self._judged * kept


class ChainDrafter(Drafter):
    """Drafts a token at a time, while the next is expected to save more than it costs.

    N-grams stand in for it where they are all but sure, and wherever it drafts nothing.
    """

    def __init__(self) -> None:
        self._ngrams, self._odds, self._hit_rate = NgramDrafter(), Odds(_WEIGHTS), _HitRate()
        self._step = Timing()  # of `next_logits`, and of choosing tokens by them
        self._unjudged: list[Drafts] = []

    @abstractmethod
    def next_logits(self, chains: Sequence[Drafts]) -> Sequence[Floats | None]:
        """The logits after each reply's tokens and drafts, or None if it cannot be drafted for.

        A row may stop short of the vocabulary's end. Each call of a step has one draft more.
        """

    def prepare(self, chains: list[Drafts], prices: Prices) -> list[Drafts]:
        """Do any work that comes before a step's first draft. Gives the chains that are ready."""
        return chains

    def propose(self, jobs: Sequence[Job], prices: Prices) -> list[Drafts]:
        self._learn()
        self._hit_rate.fade(_KEPT_BY_STEP)
        self._step.fade()
        quotes = self._ngrams.propose(jobs, prices)
        self._unjudged = chains = [Drafts(job, self._odds) for job in jobs]
        going = [chain for chain, quote in zip(chains, quotes, strict=True) if not _is_sure(quote)]
        rows = 0  # drafts so far, of all chains
        if going := self._worth_more(going, rows, prices):
            going = self.prepare(going, prices)
        while going:
            started = perf_counter()
            pairs = zip(going, self.next_logits(going), strict=True)
            going = [chain for chain, row in pairs if row is not None and self._extend(chain, row)]
            if going:
                self._step.record(perf_counter() - started)
            rows += len(going)
            going = self._worth_more(going, rows, prices)
        return [own if own.tokens else quote for own, quote in zip(chains, quotes, strict=True)]

    def forget(self, job: Job) -> None:
        self._learn()
        self._ngrams.forget(job)

    def _learn(self) -> None:
        for chain in self._unjudged:
            for is_right in chain.judge():
                self._hit_rate.record(is_right)
        self._unjudged = []

    def _worth_more(self, chains: list[Drafts], rows: int, prices: Prices) -> list[Drafts]:
        """Those whose next draft pays for its row, if together they pay for the drafter's step."""
        most, seconds = len(prices.steps) - 1, self._step.seconds
        chains = [chain for chain in chains if chain.has_room(most)]
        chains.sort(key=lambda chain: -chain.chance)
        best, best_saving, expected = 0, 0.0, 0.0
        for count, chain in enumerate(chains[: most - rows], 1):
            expected += chain.chance * self._hit_rate.value
            with_row = prices.steps[rows + count]
            at_risk = with_row - prices.steps[0] + seconds * (len(chain.tokens) + 1)
            if at_risk > _STAKE * prices.spare:
                break
            cost = seconds + with_row - prices.steps[rows]
            if (saving := expected * prices.token - cost) > best_saving:
                best, best_saving = count, saving
        return chains[:best]

    def _extend(self, chain: Drafts, logits: Floats) -> bool:
        """Add the token that wins the reply's own race by these logits, unless they are faulty."""
        spec = chain.generation.draft_spec(len(chain.tokens))
        logits = logits[: spec.vocabulary]
        if not math.isfinite(top := logits.max()):
            return False
        token, probability, rival = _guess(logits, top, spec)
        log_odds = math.log((probability + _UNLIKELY) / (1 + _UNLIKELY - probability))
        features = 1, log_odds, -math.log(max(rival, _UNLIKELY))
        # A useless drafter may be very sure of itself.
        chain.add(token, features, most_chance=2 * self._hit_rate.value)
        return True


def _is_sure(quote: Drafts) -> bool:
    return bool(quote.tokens) and quote.chances[0] > _QUOTING


def _guess(logits: Floats, top: float, spec: SampleSpec) -> tuple[int, float, float]:
    """The likely sample, its probability, and the runner-up's score as a share of its own."""
    inverse = min(spec.inverse_temperature * spec.late_inverse_temperature * _SHARPENING, 1e20)
    own = SampleSpec(len(logits), _GREEDY_SCALE, _MOST_CANDIDATES, min_p=_UNLIKELY)
    if inverse:  # but without top-p, which takes time and seldom changes the winner
        top_k = min(spec.top_k or _MOST_CANDIDATES, _MOST_CANDIDATES)
        own = SampleSpec(len(logits), inverse, top_k, min_p=max(spec.min_p, _UNLIKELY))
    candidates = Candidates(logits, top, own)
    ids, probs = candidates.ids(), candidates.probs
    scores = probs / (race_times(ids, spec.key) if inverse else 1)
    best = scores[winner := scores.argmax()]
    scores[winner] = 0
    return int(ids[winner]), float(probs[winner] / probs.sum()), float(scores.max() / best)
