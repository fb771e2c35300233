"""Choosing how many draft tokens a step verifies, from their chances and the cost of steps.

A draft counts only if it is the very token that is then sampled, so the output never changes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import merge
from itertools import accumulate, islice, repeat

from treadle.engine.job import Job
from treadle.engine.speculative.drafter import Drafter

USUAL_ROW_COST = 0.12  # as a share of a plain step, until it has been measured
MAX_DRAFTING_JOBS = 8  # with more, a step is bound by arithmetic and has no rows to spare
_MAX_ROWS = 16
_MARGIN = 1.05  # of gain, for the estimates' errors
_LEAST_ROW_COST = 0.01
_SMOOTHING, _FADING = 0.25, 0.002


class _Estimate:
    """A cost that fades to the usual one, so that a bad moment rules no choice out for good."""

    def __init__(self) -> None:
        self._excess, self._step = 0.0, 0

    def get(self, usual: float, step: int) -> float:
        return usual + self._excess * (1 - _FADING) ** (step - self._step)

    def update(self, usual: float, step: int, measured: float) -> None:
        self._excess, self._step = _smoothed(self.get(usual, step), measured) - usual, step


class _Costs:
    """The cost of steps for a number of jobs. Kernels take rows in tiles, so it is not a line."""

    def __init__(self) -> None:
        self.plain_seconds, self._step = 0.0, 0
        self._row_cost = _Estimate()
        self._ratios: defaultdict[int, _Estimate] = defaultdict(_Estimate)

    def ratio(self, drafts: int) -> float:
        """The time of a step with this many drafts, as a multiple of a plain step's."""
        return max(1, self._ratios[drafts].get(self._on_the_line(drafts), self._step))

    def record(self, drafts: int, seconds: float) -> None:
        self._step += 1
        if not drafts:
            self.plain_seconds = _smoothed(self.plain_seconds or seconds, seconds)
            return
        ratio = max(1, seconds / self.plain_seconds)
        self._row_cost.update(
            USUAL_ROW_COST, self._step, max(_LEAST_ROW_COST, (ratio - 1) / drafts)
        )
        self._ratios[drafts].update(self._on_the_line(drafts), self._step, ratio)

    def _on_the_line(self, drafts: int) -> float:
        return 1 + self._row_cost.get(USUAL_ROW_COST, self._step) * drafts


def _smoothed(old: float, new: float) -> float:
    return old + (min(new, 3 * abs(old)) - old) * _SMOOTHING


class Speculation:
    """Asks a drafter for tokens, and keeps as many as are expected to pay."""

    def __init__(self, drafter: Drafter, replays: bool, most_jobs: int = MAX_DRAFTING_JOBS) -> None:
        """A model that `replays` has to run the right drafts again after a wrong one."""
        self._drafter, self._replays = drafter, replays
        self._costs = {jobs: _Costs() for jobs in range(1, most_jobs + 1)}

    def propose(self, jobs: Sequence[Job], spare_rows: int) -> list[list[int]]:
        """Each job's draft tokens for the next step."""
        most, costs = min(spare_rows, _MAX_ROWS - len(jobs)), self._costs.get(len(jobs))
        replies = [job.generation for job in jobs if job.generation]
        if not (costs and costs.plain_seconds and most) or len(replies) < len(jobs):
            return [[] for _ in jobs]
        proposed = self._drafter.propose(replies, most, costs.plain_seconds)
        owned = (zip(each.chances, repeat(index)) for index, each in enumerate(proposed))
        likeliest = list(islice(merge(*owned, reverse=True), most))
        chosen = self._best_count([chance for chance, _ in likeliest], len(jobs), costs)
        counts = Counter(index for _, index in likeliest[:chosen])
        return [each.tokens[: counts[index]] for index, each in enumerate(proposed)]

    def _best_count(self, chances: Sequence[float], jobs: int, costs: _Costs) -> int:
        best, best_rate = 0, jobs * _MARGIN
        for count, expected in enumerate(accumulate(chances), 1):
            cost = costs.ratio(count)
            if self._replays:
                cost += (1 - chances[count - 1]) * (costs.ratio(round(expected + 0.5)) - 1)
            if (rate := (jobs + expected) / cost) > best_rate:
                best, best_rate = count, rate
        return best

    def record(self, jobs: int, drafts: int, seconds: float) -> None:
        if costs := self._costs.get(jobs):
            costs.record(drafts, seconds)

    def forget(self, job: Job) -> None:
        if job.generation:
            self._drafter.forget(job.generation)

    def close(self) -> None:
        self._drafter.close()
