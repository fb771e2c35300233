"""Where each op would be cut among ranks, given their shares of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import lcm

import numpy as np

from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.graph.slicing import grain_of

Edges = tuple[int, ...]  # rank n has the features from the nth edge to the next
Shares = Mapping[Op, Sequence[float]]

_FULL_TILES = 128  # rows of a matrix that leave no lane of any back end idle


def edges_for(width: int, grain: int, shares: Sequence[float]) -> Edges:
    coarse = (lcm(grain, _FULL_TILES >> n) for n in range(3))
    grain = next((each for each in coarse if width >= 4 * len(shares) * each), grain)
    ends = np.rint(np.cumsum(shares) / sum(shares) * -(-width // grain)) * grain
    return 0, *(min(int(end), width) for end in ends)


class Cuts:
    """An op is divisible if it is, or follows feature by feature from, work worth dividing."""

    def __init__(self, order: Sequence[Op], shares: Shares) -> None:
        self._shares = shares
        self._grains: dict[Op, int] = {}  # of the divisible ops
        self._fixed: dict[Op, Edges] = {}  # of the ops with heads, and the maps of their results
        self._by_keys: dict[tuple[object, ...], Edges] = {}
        self._owed: dict[tuple[float, ...], np.ndarray] = defaultdict(lambda: np.zeros(1))
        for op in order:
            self._add(op)

    def is_divisible(self, op: Op) -> bool:
        return op in self._grains

    def edges(self, op: Op) -> Edges:
        grain = self._grains.get(op) or grain_of(op)
        return self._fixed.get(op) or edges_for(op.width, grain, self._shares[op])

    def _add(self, op: Op) -> None:
        grain, shares = grain_of(op), self._shares[op]
        # What is normed as a whole row is on every rank already.
        means = (x for x in op.inputs if isinstance(x, ops.Elementwise) and x.group == x.width)
        whole = {y for x in means for y in x.inputs}
        inputs = [
            x
            for x in op.inputs
            if x in self._grains and self._shares[x] == shares and x not in whole
        ]
        match op:
            case ops.Attention():
                key = op.keys, *shares  # layers that share their cache are cut alike
                if key not in self._by_keys:
                    self._by_keys[key] = self._dealt(op.kv_heads, tuple(shares))
                self._grains[op] = grain
                self._fixed[op] = tuple(head * grain for head in self._by_keys[key])
            case ops.LinearAttention():
                self._grains[op], self._fixed[op] = grain, edges_for(op.width, grain, shares)
            case ops.Linear(keeps_floats=False):  # the others are too small to be worth an exchange
                self._grains[op] = grain
            case ops.Linear() | ops.Gather() | ops.Concat() | ops.Router():
                pass
            case _ if inputs and grain < op.width:
                fixed = next((self._fixed[x] for x in inputs if x in self._fixed), None)
                if not fixed or isinstance(op, ops.Columns):
                    self._grains[op] = lcm(grain, *(self._grains[x] for x in inputs))
                elif not any(edge % grain for edge in fixed):
                    self._grains[op], self._fixed[op] = grain, fixed

    def _dealt(self, heads: int, shares: tuple[float, ...]) -> Edges:
        """A rank that got less than its share of one layer gets more of the next."""
        owed = self._owed[shares] + heads * np.array(shares) / sum(shares)
        counts = np.zeros(len(shares), int)
        for _ in range(heads):
            counts[np.where(np.array(shares) > 0, owed - counts, -np.inf).argmax()] += 1
        self._owed[shares] = owed - counts
        return 0, *counts.cumsum().tolist()
