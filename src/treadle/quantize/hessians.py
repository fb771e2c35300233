"""Adding up what a family's inputs are like."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle.backends.reference.experts import row_experts
from treadle.quantize.blocks import Values
from treadle.quantize.gpu import Gpu, beside, fetched, held
from treadle.quantize.layers import Family
from treadle.weights.wrapped import Floats

_PANEL = 512


@dataclass(frozen=True)
class Moments:
    """Sums of outer products: one for each expert with inputs of its own, or else just one."""

    width: int
    sums: Floats  # they are symmetric, so each panel of rows ends at the diagonal
    counts: NDArray[np.int64]

    @classmethod
    def empty(cls, family: Family, gpu: Gpu = None) -> Self:
        count = family.router.experts if family.router else 1
        size = sum((stop - start) * stop for start, stop in _edges(family.width))
        sums = held(np.zeros((count, size), np.float32), gpu)
        return cls(family.width, sums, np.zeros(count, np.int64))

    def add(self, family: Family, values: Values) -> None:
        x = values[family.x].reshape(-1, self.width)
        owners = row_experts(values[family.router]) if family.router else np.zeros(len(x), np.intp)
        for owner in np.unique(owners):
            rows = beside(self.sums, x[owners == owner])
            self.counts[owner] += len(rows)
            for start, stop, panel in self._panels(owner):
                panel += rows[:, start:stop].T @ rows[:, :stop]

    def fetched(self) -> Self:
        """Sums on a GPU can only be added to."""
        return replace(self, sums=fetched(self.sums))

    def mean_squares(self) -> Floats:
        """Of each input, over all experts."""
        total = np.zeros(self.width, np.float32)
        for owner in range(len(self.counts)):
            total += np.concatenate([panel.diagonal(at) for at, _, panel in self._panels(owner)])
        return total / np.float32(self.counts.sum())

    def hessian(self, owner: int, doubt: float = 0) -> Floats:
        """Few samples show correlations that are not there, so its diagonal is raised for those."""
        count = max(1, int(self.counts[owner]))
        result = np.empty((self.width, self.width), np.float32)
        for start, stop, panel in self._panels(owner):
            result[start:stop, :stop] = panel
            result[:start, start:stop] = panel[:, :start].T
        result /= count
        share, diagonal = doubt + 0.01 + 0.4 * self.width / count, result.diagonal()
        # Not the mean, which a few huge inputs would decide.
        usual = np.median(diagonal) or diagonal.mean() or 1
        result[np.diag_indices_from(result)] += share * (diagonal / 4 + usual)
        return result

    def _panels(self, owner: int) -> Iterator[tuple[int, int, Floats]]:
        rest = self.sums[owner]
        for start, stop in _edges(self.width):
            size = (stop - start) * stop
            yield start, stop, rest[:size].reshape(-1, stop)
            rest = rest[size:]


def _edges(width: int) -> list[tuple[int, int]]:
    return [(start, min(start + _PANEL, width)) for start in range(0, width, _PANEL)]
