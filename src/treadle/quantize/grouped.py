"""The encoder of the grouped format: LDLQ, with a search for each group's scale."""

from contextlib import closing

import numpy as np

from treadle.backends.cpu.isa import chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.thread_pool import Argument, Step, ThreadPool
from treadle.backends.packing import round_up
from treadle.errors import TreadleError
from treadle.quantize.blocks import LinearSet, slabs
from treadle.quantize.hessians import Hessians, cholesky, ldl_lower, ldlq, rotated_hessian
from treadle.weights import GroupCoding, Grouped
from treadle.weights.rounding import group_for, levels_of, reach_factors, signs
from treadle.weights.wrapped import Floats, rotated

_REACHES = np.linspace(-1.4, 0.9, 64, dtype=np.float32)[:, None]
# An embedding's errors count alike in all directions, also in those that the head never sees.
_TIED_DAMPING = 1.0


def input_scales(linears: LinearSet, hessians: Hessians) -> Floats:
    """Scales for the inputs that even out the weights' columns and tame the largest inputs."""
    columns = np.zeros(linears.width)
    for op in linears.ops:
        squares = sum(np.square(slab).sum(0) for slab in slabs(op.matrix))
        if not np.isfinite(squares).all():
            raise TreadleError("the model's weights are not finite; download it again")
        columns += squares / (np.mean(squares) or 1)
    inputs = hessians.mean_squares()
    scales = (columns + 0.01) ** 0.5 / (inputs + (np.median(inputs) or 1)) ** 0.125
    scales *= signs(linears.width) / np.median(scales)
    return np.asarray(scales.astype(np.float16), np.float32)


def trials_for(wanted: Floats, coding: GroupCoding) -> Floats:
    """A row of float16 scales for each trial."""
    factors = reach_factors(coding, _REACHES)
    if coding.table:
        sizes = np.sqrt(np.einsum("ij,ij->j", wanted, wanted) / coding.group)
        factors[::2] *= -1  # its mirror image is another table
    else:
        low, high = wanted.min(0), wanted.max(0)
        sizes = np.where(high > -low, high, low)
    return np.asarray((factors * sizes).astype(np.float16), np.float32)


class ScaleSearch:
    """Finds the scale under which a group of weights rounds best.

    With error feedback, even a slightly different scale rounds the group afresh, so many are tried.
    """

    def __init__(self, coding: GroupCoding, outputs: int, threads: int) -> None:
        isa, group = chosen_isa(), coding.group
        width = isa.tile.cols * isa.lanes
        stride = round_up(outputs, width) + 16  # so that rows fall in different cache sets
        heights = {"wanted": group, "trials": len(_REACHES), "levels": group, "scales": 1}
        arrays = {name: np.zeros((rows, stride), np.float32) for name, rows in heights.items()}
        self._wanted, self._trials, self._levels, self._scales = (
            array[:, :outputs] for array in arrays.values()
        )
        self._coding, self._feedback = coding, np.zeros((group, group), np.float32)
        sizes = {"trial_count": len(_REACHES), "stride": stride, "group": group}
        arguments: dict[str, Argument] = {**arrays, **sizes, "feedback": self._feedback}
        spec = Spec("rounding.best_trial", (isa.tile.cols, levels_of(coding), coding.zero))
        step = Step(spec, np.ones(1, np.int64), -(-outputs // width), arguments)
        self._pool = ThreadPool([step], isa, threads, 3 * group * width)
        self.close = self._pool.close

    def __call__(self, wanted: Floats, factor: Floats) -> tuple[Floats, Floats]:
        """Levels and scales for `[in, out]` weights, whose Hessian has this Cholesky factor."""
        self._wanted[:], self._trials[:] = wanted, trials_for(wanted, self._coding)
        self._feedback[:] = ldl_lower(factor)
        np.fill_diagonal(self._feedback, factor.diagonal() / factor.diagonal().max())
        self._pool.run(0, 1)
        return self._levels, self._scales[0]


class Encoder:
    """Rounds the matrices whose inputs have one Hessian, given the scales of those inputs."""

    def __init__(self, linears: LinearSet, hessians: Hessians, expert: int, scales: Floats) -> None:
        group = group_for(linears.width)
        damping = _TIED_DAMPING if linears.is_tied else 0
        hessian = rotated_hessian(hessians.damped(expert, damping), scales, group)
        # A group with a huge input is near the limit of float32.
        hessian[np.diag_indices_from(hessian)] *= 1 + 2e-5
        factor = cholesky(hessian)
        del hessian
        starts = range(0, linears.width, group)
        # Each group's own corner of the Cholesky factor.
        self.corners = [factor[at : at + group, at : at + group].copy() for at in starts]
        self.scales, self.lower = scales, ldl_lower(factor, group)

    def encode(self, weights: Floats, coding: GroupCoding, threads: int) -> Grouped:
        levels = np.empty(weights.T.shape, np.float32)
        scales = np.empty((len(self.corners), len(weights)), np.float32)
        by_group = levels.reshape(len(scales), coding.group, -1)

        def round_group(wanted: Floats, index: int) -> Floats:
            by_group[index], scales[index] = search(wanted, self.corners[index])
            return np.asarray(by_group[index] * scales[index])

        with closing(ScaleSearch(coding, len(weights), threads)) as search:
            by_input = rotated(weights / self.scales, coding.group).T.copy()
            ldlq(by_input, self.lower, coding.group, round_group)
        codes = (levels.T + coding.zero).astype(np.uint8, order="C")
        if coding.table:
            inverse = np.searchsorted(coding.table[: 1 << coding.bits], np.arange(256))
            codes = inverse.astype(np.uint8).take(codes)
        return Grouped(coding, codes, scales.T.astype(np.float16).reshape(len(codes), -1, 1))

    def typical_errors(self, rows: int, rng: np.random.Generator) -> Floats:
        """What `encode` would leave in a matrix if each rounding had an error of variance 1."""

        def disturb(wanted: Floats, index: int) -> Floats:
            noise = rng.standard_normal(wanted.shape, np.float32)
            return wanted + np.linalg.solve(ldl_lower(self.corners[index]).T, noise)

        group, zeros = len(self.corners[0]), np.zeros((len(self.scales), rows), np.float32)
        return rotated(ldlq(zeros, self.lower, group, disturb).T, group) * self.scales
