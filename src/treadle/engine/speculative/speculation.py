"""Choosing how many draft tokens a step verifies, from their chances and the cost of steps.

A draft counts only if it is the very token that is then sampled, so the output never changes.
"""

from collections.abc import Sequence
from itertools import accumulate
from time import perf_counter

from treadle.engine.job import Job
from treadle.engine.speculative.costs import MAX_ROWS, StepCosts
from treadle.engine.speculative.drafter import Drafter, Drafts, Prices

MAX_DRAFTING_JOBS = 8  # with more, a step is bound by arithmetic and has no rows to spare
# The account, in plain steps. A reply inherits little, or it could lose what others had gained.
_FIRST_BALANCE, _MOST_INHERITED, _MOST_BALANCE, _MOST_DEBT = 2.0, 3.0, 8.0, 1.0
_ALLOWANCE = 0.01
_LOW_BALANCE, _THRIFTY_INTERVAL = 0.7, 8
_STALL = 1.5  # times its usual time; a step's drafts are not to blame for more
_SMOOTHING = 0.05
_MOST_SPEEDUP = 2.0  # that is counted on; a quotation's rate says little of what comes after it
_FIRST_RUN, _LONGEST_RUN = 2, 64  # of steps with drafts, before a plain one is timed again
_WORTH_A_STEP_AHEAD = 0.5  # right drafts for each job; weaker ones seldom have good successors


class _Account:
    """The time that speculation has saved, counted in plain steps. It stops while in debt.

    Each step adds a small allowance, which is thus the most that it loses in the long run, however
    wrong its estimates are.
    """

    def __init__(self) -> None:
        self.balance = _FIRST_BALANCE
        self._made = self._spent = 1.0  # recent means

    @property
    def speedup(self) -> float:
        return min(max(1, self._made / self._spent), _MOST_SPEEDUP)

    def settle(self, made: float, spent: float) -> None:
        """Enter a step that gave each job so many tokens, in the time of so many plain steps."""
        # No step risks as much, so any more was a stall of the machine.
        spent = min(spent, made + self.balance + _MOST_DEBT)
        self.balance = min(self.balance + made - spent + _ALLOWANCE, _MOST_BALANCE)
        self._made += _SMOOTHING * (made - self._made)
        self._spent += _SMOOTHING * (spent - self._spent)


class Speculation:
    """Asks a drafter for tokens, and keeps as many as are expected to pay."""

    def __init__(self, drafter: Drafter, most_jobs: int = MAX_DRAFTING_JOBS) -> None:
        self._drafter, self._account = drafter, _Account()
        self._costs = {jobs: StepCosts(jobs) for jobs in range(1, most_jobs + 1)}
        self._run = self._plain_run = 0  # how many steps in a row have had drafts, or none
        self._longest_run = _FIRST_RUN
        # Of the last step: each job's drafts and how many were chosen, and what it all cost.
        self._chosen: list[tuple[Drafts, int]] = []
        self._drafting_seconds = self._spent = 0.0
        # Whether drafts have stopped the steps ahead, and whether the last step was one of those.
        self._has_interrupted = self._is_underway = False

    def propose(
        self, jobs: Sequence[Job], spare_rows: int, is_underway: bool = False
    ) -> list[list[int]]:
        """Each job's draft tokens for the next step.

        If that step `is_underway` without them, they only say that drafts are worth giving up the
        next step ahead for.
        """
        started = perf_counter()
        self._settle()
        self._is_underway = is_underway
        most, costs = min(spare_rows, MAX_ROWS - len(jobs)), self._costs.get(len(jobs))
        if not (costs and most and self._may_draft(jobs, costs)):
            return [[] for _ in jobs]
        plain = costs.plain_seconds
        prices = Prices(
            steps=[plain * ratio for ratio in costs.ratios[: 1 + min(most, costs.most_drafts)]],
            token=plain / len(jobs) / self._account.speedup,
            spare=plain * self._account.balance,
        )
        proposed = self._drafter.propose(jobs, prices)
        self._chosen = _choose(proposed, prices)
        if is_underway:
            self._has_interrupted = _expected(self._chosen) >= _WORTH_A_STEP_AHEAD * len(jobs)
            if not self._has_interrupted:
                self._chosen = [(drafts, 0) for drafts in proposed]
        self._drafting_seconds = perf_counter() - started
        return [drafts.tokens[:count] for drafts, count in self._chosen]

    def record(self, jobs: int, drafts: int, seconds: float) -> None:
        """Note the time of the step that was last proposed for, which had room for these drafts."""
        started = perf_counter()
        if not (costs := self._costs.get(jobs)):
            return
        plain = costs.plain_seconds or seconds
        # The first plain step after an interruption waits for the host, which drafts must pay for.
        if restarts := self._has_interrupted and not (drafts or self._is_underway):
            self._has_interrupted = False
        else:
            costs.record(drafts, seconds)
        self._run, self._plain_run = (self._run + 1, 0) if drafts else (0, self._plain_run + 1)
        if drafts:
            seconds = min(seconds, _STALL * costs.ratios[drafts] * plain) + perf_counter() - started
        else:
            seconds, self._chosen = min(seconds, _STALL * plain) if restarts else plain, []
        self._spent = (self._drafting_seconds + seconds) / plain

    def forget(self, job: Job) -> None:
        self._settle()
        self._account.balance = min(self._account.balance, _MOST_INHERITED)
        self._drafter.forget(job)

    def warmup(self) -> None:
        self._drafter.warmup()

    def close(self) -> None:
        self._drafter.close()

    def _may_draft(self, jobs: Sequence[Job], costs: StepCosts) -> bool:
        if self._run >= self._longest_run:
            self._longest_run = min(4 * self._longest_run, _LONGEST_RUN)
            return False
        # Merely asking takes time, and asking in every step could keep a low balance low.
        least = _LOW_BALANCE if self._plain_run % _THRIFTY_INTERVAL else 0
        is_ready = self._account.balance > least and costs.plain_seconds > 0
        return is_ready and all(job.generation for job in jobs)

    def _settle(self) -> None:
        """Enter the last step in the account, now that its tokens are known."""
        if self._spent:
            right = [min(drafts.right(), count) for drafts, count in self._chosen]
            self._account.settle(1 + sum(right) / max(1, len(right)), self._spent)
        self._chosen, self._drafting_seconds, self._spent = [], 0.0, 0.0


def _expected(chosen: Sequence[tuple[Drafts, int]]) -> float:
    """How many of the chosen drafts are likely to be right."""
    return sum(sum(drafts.chances[:count]) for drafts, count in chosen)


def _choose(proposed: Sequence[Drafts], prices: Prices) -> list[tuple[Drafts, int]]:
    """How many of each job's drafts to verify: the likeliest, as many as save the most time."""
    owned = [(chance, index) for index, own in enumerate(proposed) for chance in own.chances]
    likeliest = sorted(owned, reverse=True)
    expected = accumulate([chance for chance, _ in likeliest], initial=0.0)
    savings = [
        tokens * prices.token - seconds
        for tokens, seconds in zip(expected, prices.steps, strict=False)
        if seconds <= prices.steps[0] + prices.spare
    ]
    owners = [index for _, index in likeliest[: savings.index(max(savings))]]
    return [(drafts, owners.count(index)) for index, drafts in enumerate(proposed)]
