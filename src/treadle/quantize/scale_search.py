"""Finding the scale under which a group of weights rounds best.

With error feedback, even a slightly different scale rounds the group afresh, so many are tried.
"""

import numpy as np

from treadle.backends.cpu.isa import chosen_isa
from treadle.backends.cpu.jit import Spec
from treadle.backends.cpu.thread_pool import Argument, Step, ThreadPool
from treadle.backends.packing import round_up
from treadle.quantize.ldlq import feedback
from treadle.weights import GroupCoding
from treadle.weights.rounding import levels_of, reach_factors
from treadle.weights.wrapped import Floats

_REACHES = np.linspace(-1.4, 0.9, 64, dtype=np.float32)[:, None]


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
        self._team = ThreadPool([step], isa, threads, 3 * group * width)
        self.close = self._team.close

    def __call__(self, wanted: Floats, factor: Floats) -> tuple[Floats, Floats]:
        """Levels and scales for `[in, out]` weights, whose Hessian has this Cholesky factor."""
        self._wanted[:], self._trials[:] = wanted, trials_for(wanted, self._coding)
        self._feedback[:] = feedback(factor)
        np.fill_diagonal(self._feedback, factor.diagonal() / factor.diagonal().max())
        self._team.run(0, 1)
        return self._levels, self._scales[0]
