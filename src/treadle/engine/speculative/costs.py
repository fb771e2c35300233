"""What steps cost, learnt from the time that they take."""

import math
from collections import deque

import numpy as np

MAX_ROWS = 16  # of a step with drafts

_FADING = 0.002  # of a belief in each step, so that a bad moment rules no choice out for good
_FADE_EVERY = 64  # steps
_SMOOTHING = 0.25
_NOISE = 0.08  # in the logarithm of the ratio of two steps' times
_OUTLIER = 2  # standard deviations

# Until it is measured, a draft adds a tenth to the step of one job, give or take as much again.
_USUAL_ROW_COST, _DRAFTS = 0.1, np.arange(MAX_ROWS)
_USUAL_COVARIANCE = 0.15**2 * np.log2(1 + np.minimum.outer(_DRAFTS, _DRAFTS))


class StepCosts:
    """The time of the model's step for some number of jobs, by how many drafts it verifies.

    A step's time moves with the context's length and the machine's load, so only the ratio of one
    step's time to the next's is trusted. A Kalman filter learns the logarithm of each number's
    cost from those ratios. Neighbours share what is learnt, but the curve may have any shape.
    """

    def __init__(self, jobs: int) -> None:
        self.plain_seconds = 0.0
        self.ratios: list[float] = []  # to a plain step's time, for each number of drafts
        self._usual = np.log1p(_USUAL_ROW_COST / math.sqrt(jobs) * _DRAFTS)
        self._mean, self._covariance = self._usual.copy(), _USUAL_COVARIANCE.copy()
        self._last_drafts, self._last_seconds, self._steps = 0, 0.0, 0
        self.most_drafts = jobs  # grows as they are tried, since a guess far ahead may be far out
        self._tabulate()

    def record(self, drafts: int, seconds: float) -> None:
        seconds, self.most_drafts = max(seconds, 1e-9), max(self.most_drafts, 2 * drafts + 1)
        self._steps += 1
        if not self._steps % _FADE_EVERY:
            self._fade(1 - _FADING * _FADE_EVERY)
        if drafts != self._last_drafts:
            self._learn(drafts, self._last_drafts, math.log(seconds / self._last_seconds))
        self._last_drafts, self._last_seconds = drafts, seconds
        # Disturbances only ever add time, so a much quicker step is believed at once.
        plain, old = seconds / self.ratios[drafts], self.plain_seconds or math.inf
        self.plain_seconds = plain if plain < old / 2 else old + _SMOOTHING * min(plain - old, old)

    def _learn(self, drafts: int, others: int, log_ratio: float) -> None:
        error = log_ratio - (self._mean[drafts] - self._mean[others])
        effect = self._covariance[drafts] - self._covariance[others]
        variance = effect[drafts] - effect[others] + _NOISE**2
        variance *= max(1, abs(error) / (_OUTLIER * math.sqrt(variance)))  # Huber's weight
        self._mean += effect * (error / variance)
        self._covariance -= effect[:, None] * (effect / variance)
        self._tabulate()

    def _fade(self, kept: float) -> None:
        self._mean = self._usual + kept * (self._mean - self._usual)
        self._covariance = _USUAL_COVARIANCE + kept**2 * (self._covariance - _USUAL_COVARIANCE)
        self._tabulate()

    def _tabulate(self) -> None:
        self.ratios = np.exp(np.maximum.accumulate(self._mean)).tolist()


class Timing:
    """The time of a drafter's own work: the least of the last few, as some runs are held up."""

    RUNS = 3

    def __init__(self) -> None:
        self.seconds = 0.0
        self._recent = deque([0.0], maxlen=self.RUNS)  # so the first runs count for nothing

    def record(self, seconds: float) -> None:
        self._recent.append(seconds)
        self.seconds = min(self._recent)

    def fade(self) -> None:
        """Call this in each step, so that work that was too slow is tried again some time."""
        self.seconds *= 1 - _FADING
