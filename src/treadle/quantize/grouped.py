"""The encoder of treadle's own format."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from treadle.errors import TreadleError
from treadle.quantize.hessians import Moments
from treadle.quantize.layers import Family
from treadle.quantize.ldlq import cholesky, feedback, rotated_hessian, round_with_feedback
from treadle.quantize.scale_search import ScaleSearch
from treadle.weights import GroupCoding, Grouped, StoredMatrix
from treadle.weights.rounding import group_for, signs
from treadle.weights.wrapped import Floats, rotated

_SLAB_ROWS = 2048
# An embedding's errors count alike in all directions, also in those that the head never sees.
_TIED_DOUBT = 1.0


def slabs(matrix: StoredMatrix, first: int = 0, end: int = 0) -> Iterator[Floats]:
    end = end or matrix.shape[0]
    for start in range(first, end, _SLAB_ROWS):
        yield matrix.read(start, min(start + _SLAB_ROWS, end)).dequantize()


def input_scales(family: Family, moments: Moments) -> Floats:
    """They even out the weights' columns, and take the edge off the largest inputs."""
    columns = np.zeros(family.width)
    for op in family.products:
        squares = sum(np.square(slab).sum(0) for slab in slabs(op.matrix))
        if not np.isfinite(squares).all():
            raise TreadleError("the model's weights are not finite; download it again")
        columns += squares / (np.mean(squares) or 1)
    inputs = moments.mean_squares()
    scales = (columns + 0.01) ** 0.5 / (inputs + (np.median(inputs) or 1)) ** 0.125
    scales *= signs(family.width) / np.median(scales)
    return np.asarray(scales.astype(np.float16), np.float32)


@dataclass(frozen=True)
class Encoder:
    """For matrices whose inputs have one Hessian."""

    scales: Floats
    corners: list[Floats]  # the Cholesky factor's blocks along its diagonal, one for each group
    lower: Floats

    @classmethod
    def of(cls, family: Family, moments: Moments, owner: int, scales: Floats) -> "Encoder":
        group = group_for(family.width)
        hessian = rotated_hessian(
            moments.hessian(owner, _TIED_DOUBT * family.is_tied), scales, group
        )
        # A group with a huge input is near the limit of float32.
        hessian[np.diag_indices_from(hessian)] *= 1 + 2e-5
        factor = cholesky(hessian)
        del hessian
        starts = range(0, family.width, group)
        corners = [factor[at : at + group, at : at + group].copy() for at in starts]
        return cls(scales, corners, feedback(factor, group))

    def encode(self, weights: Floats, coding: GroupCoding, threads: int) -> Grouped:
        levels = np.empty(weights.T.shape, np.float32)
        scales = np.empty((len(self.corners), len(weights)), np.float32)
        by_group = levels.reshape(len(scales), coding.group, -1)

        def round_group(wanted: Floats, index: int) -> Floats:
            by_group[index], scales[index] = search(wanted, self.corners[index])
            return np.asarray(by_group[index] * scales[index])

        with closing(ScaleSearch(coding, len(weights), threads)) as search:
            self._pass(rotated(weights / self.scales, coding.group).T.copy(), round_group)
        return _from_levels(levels.T, scales.T, coding)

    def typical_errors(self, rows: int, rng: np.random.Generator) -> Floats:
        """What `encode` would leave in a matrix if each rounding had an error of variance 1."""

        def disturb(wanted: Floats, index: int) -> Floats:
            noise = rng.standard_normal(wanted.shape, np.float32)
            return wanted + np.linalg.solve(feedback(self.corners[index]).T, noise)

        errors = self._pass(np.zeros((len(self.scales), rows), np.float32), disturb)
        return rotated(errors.T, len(self.corners[0])) * self.scales

    def _pass(self, weights: Floats, round_group: Callable[[Floats, int], Floats]) -> Floats:
        group = len(self.corners[0])
        return round_with_feedback(
            weights, self.lower, group, lambda wanted, start: round_group(wanted, start // group)
        )


def _from_levels(levels: Floats, scales: Floats, coding: GroupCoding) -> Grouped:
    codes = (levels + coding.zero).astype(np.uint8, order="C")
    if coding.table:
        inverse = np.searchsorted(coding.table[: 1 << coding.bits], np.arange(256))
        codes = inverse.astype(np.uint8).take(codes)
    return Grouped(coding, codes, scales.astype(np.float16).reshape(len(codes), -1, 1))
