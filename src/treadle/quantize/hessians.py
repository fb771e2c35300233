"""Hessians, and LDLQ: rounding with error feedback under them, as in GPTQ and QuIP.

A layer's Hessian H is the mean outer product of its inputs with themselves, so an error e in a row
of weights adds `e @ H @ e` to the mean square error of that output.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle.backends.reference.experts import row_experts
from treadle.quantize.blocks import LinearSet, Values
from treadle.quantize.gpu import Gpu, beside, held, matmul
from treadle.weights.wrapped import Floats, rotated

_SUM_PANEL = 512  # rows of a sum that are stored together
_RUN = 128  # inputs whose errors are passed on in one matmul
_PANEL = 256  # columns factored at once


@dataclass(frozen=True)
class Hessians:
    """Sums of the inputs' outer products: one for each expert with inputs of its own, or one."""

    width: int
    sums: Floats  # they are symmetric, so each panel of rows ends at the diagonal
    counts: NDArray[np.int64]

    @classmethod
    def empty(cls, linears: LinearSet, gpu: Gpu = None) -> Self:
        count = linears.router.experts if linears.router else 1
        size = sum((stop - start) * stop for start, stop in _edges(linears.width))
        sums = held(np.zeros((count, size), np.float32), gpu)
        return cls(linears.width, sums, np.zeros(count, np.int64))

    def add(self, linears: LinearSet, values: Values) -> None:
        x = values[linears.x].reshape(-1, self.width)
        experts = (
            row_experts(values[linears.router]) if linears.router else np.zeros(len(x), np.intp)
        )
        for expert in np.unique(experts):
            rows = beside(self.sums, x[experts == expert])
            self.counts[expert] += len(rows)
            for start, stop, panel in self._panels(expert):
                panel += matmul(rows[:, start:stop].T, rows[:, :stop])

    def mean_squares(self) -> Floats:
        """The mean square of each input, over all experts."""
        total = np.zeros(self.width, np.float32)
        for expert in range(len(self.counts)):
            total += np.concatenate([panel.diagonal(at) for at, _, panel in self._panels(expert)])
        return total / np.float32(self.counts.sum())

    def damped(self, expert: int, damping: float = 0) -> Floats:
        """An expert's Hessian with its diagonal raised, more so the fewer its samples.

        Few samples show correlations that are not there.
        """
        count = max(1, int(self.counts[expert]))
        result = np.empty((self.width, self.width), np.float32)
        for start, stop, panel in self._panels(expert):
            result[start:stop, :stop] = panel
            result[:start, start:stop] = panel[:, :start].T
        result /= count
        share, diagonal = damping + 0.01 + 0.4 * self.width / count, result.diagonal()
        # Not the mean, which a few huge inputs would decide.
        usual = np.median(diagonal) or diagonal.mean() or 1
        result[np.diag_indices_from(result)] += share * (diagonal / 4 + usual)
        return result

    def _panels(self, expert: int) -> Iterator[tuple[int, int, Floats]]:
        rest = self.sums[expert]
        for start, stop in _edges(self.width):
            size = (stop - start) * stop
            yield start, stop, rest[:size].reshape(-1, stop)
            rest = rest[size:]


def _edges(width: int) -> list[tuple[int, int]]:
    return [(start, min(start + _SUM_PANEL, width)) for start in range(0, width, _SUM_PANEL)]


def rotated_hessian(hessian: Floats, scales: Floats, size: int) -> Floats:
    """The Hessian of the inputs `rotated(x * scales, size)`. Further scales are for zeros."""
    result = np.pad(hessian, (0, len(scales) - len(hessian)))
    for start in range(0, len(result), size):
        rows = result[start : start + size]
        across = rotated(rows * scales * scales[start : start + size, None], size)
        rows[:] = rotated(across.T, size).T
    return result


def cholesky(hessian: Floats) -> Floats:
    """The lower factor of a damped Hessian. NumPy's own would work on copies in float64."""
    factor = np.zeros_like(hessian)
    for start in range(0, len(hessian), _PANEL):
        own, known = slice(start, start + _PANEL), factor[start:, :start]
        panel = hessian[start:, own] - known @ known[:_PANEL].T
        corner = np.linalg.cholesky(panel[:_PANEL])
        factor[start:, own] = panel @ np.linalg.inv(corner).T
        factor[own, own] = corner
    return factor


def ldl_lower(factor: Floats, group: int = 1) -> Floats:
    """The L of `H = L D L.T`, from a Cholesky factor.

    Along its diagonal are identity matrices of the group's size.
    """
    if group == 1:
        return factor / factor.diagonal()
    columns = [
        factor[:, at : at + group] @ np.linalg.inv(factor[at : at + group, at : at + group])
        for at in range(0, len(factor), group)
    ]
    return np.hstack(columns)


def ldlq(
    weights: Floats, lower: Floats, group: int, nearest: Callable[[Floats, int], Floats]
) -> Floats:
    """Round `[in, out]` weights, a group of inputs at a time, from the last to the first.

    `nearest(wanted, index)` rounds one group. What is wanted of it makes up for the errors so
    far, through `lower`, which is from `ldl_lower` for the same group. The errors before a run of
    inputs reach it in one matmul.
    """
    errors = np.zeros_like(weights)
    for first in reversed(range(0, len(weights), _RUN)):
        end = min(first + _RUN, len(weights))
        run = weights[first:end] + lower[end:, first:end].T @ errors[end:]
        for start in reversed(range(first, end, group)):
            own, later = slice(start, start + group), slice(start + group, end)
            wanted = run[start - first :][:group] + lower[later, own].T @ errors[later]
            errors[own] = weights[own] - nearest(wanted, start // group)
    return weights - errors
