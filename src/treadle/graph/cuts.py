"""Cuts: where each op's features would be divided among the ranks, given their shares of it.

A new op that mixes its features says how in `heads_of` or `grain_of`.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import lcm

import numpy as np

from treadle.graph import ops
from treadle.graph.ops import Op
from treadle.weights.stored import column_grain
from treadle.weights.trellis import TrellisCoding

Edges = tuple[int, ...]  # rank n has the features from the nth edge to the next
Shares = tuple[float, ...]  # of each rank

MATRIX_ROWS, _TRELLIS_ROWS = 16, 128  # the grain of a matrix
_FULL_TILES = 128  # rows of a matrix that leave no lane of any back end idle
_FEW_GRAINS = 8  # for each rank; rounding fewer the same way in each layer would fill one rank


def edges_for(width: int, grain: int, shares: Shares) -> Edges:
    """Edges at multiples of the grain that divide a width by these shares."""
    coarse = (lcm(grain, _FULL_TILES >> n) for n in range(3))
    grain = next((each for each in coarse if width >= 4 * len(shares) * each), grain)
    ends = np.rint(np.cumsum(shares) / sum(shares) * -(-width // grain)) * grain
    return 0, *(min(int(end), width) for end in ends)


def heads_of(op: Op) -> int:
    """How many independent heads an op has, each with its own share of every input; or 0."""
    match op:
        case ops.Attention():
            return op.kv_heads
        case ops.LinearAttention():
            return op.heads
        case ops.Linear(blocks=blocks) if blocks > 1:
            return blocks
    return 0


def grain_of(op: Op) -> int:
    """An op's grain: how many neighbouring features can only be computed together."""
    match op:
        case _ if heads := heads_of(op):
            return op.width // heads
        case ops.Linear():
            return _TRELLIS_ROWS if isinstance(op.matrix.coding, TrellisCoding) else MATRIX_ROWS
        case ops.Elementwise():
            return op.group or 1
        case ops.Router() | ops.Embed() | ops.InputRows():
            return op.width
    return 1


class Cuts:
    """The cuts of a graph's ops, which are added in order.

    An op is divisible if it is, or follows feature by feature from, work worth dividing.
    """

    def __init__(self, gpus: Sequence[bool]) -> None:
        """`gpus` says of each rank whether it is one."""
        self.shares: dict[Op, Shares] = {}
        self._gpus = gpus
        self._grains: dict[Op, int] = {}  # of the divisible ops
        self._fixed: dict[Op, Edges] = {}  # of the ops with heads, and elementwise ops on them
        self._as_inputs: dict[Op, Edges] = {}  # of the inputs of matmuls that are cut by them
        self._by_keys: dict[tuple[object, ...], Edges] = {}
        self._owed: dict[tuple[object, ...], np.ndarray] = defaultdict(lambda: np.zeros(1))

    def is_divisible(self, op: Op) -> bool:
        return op in self._grains

    def is_among_gpus(self, shares: Shares) -> bool:
        """Whether these shares are of several ranks, which are all GPUs."""
        sharing = [is_gpu for is_gpu, share in zip(self._gpus, shares, strict=True) if share]
        return len(sharing) > 1 and all(sharing)

    def edges(self, op: Op) -> Edges:
        grain = self._grains.get(op) or grain_of(op)
        return self._fixed.get(op) or edges_for(op.width, grain, self.shares[op])

    def add(self, op: Op, shares: Shares, may_divide: bool = True) -> None:
        """Note an op, after its inputs. Without `may_divide`, it does not count as divisible."""
        self.shares[op], grain = shares, grain_of(op)
        if not may_divide:
            return
        # What is normed as a whole row is on every rank already.
        means = (x for x in op.inputs if isinstance(x, ops.Elementwise) and x.group == x.width)
        whole = {y for x in means for y in x.inputs}
        divided = (x for x in op.inputs if x in self._grains and x not in whole)
        inputs = [x for x in divided if self.shares[x] == shares]
        fixed = next((self._fixed[x] for x in inputs if x in self._fixed), None)
        match op:
            case ops.Attention():
                key = op.keys, *shares  # layers that share their cache are cut alike
                if key not in self._by_keys:
                    self._by_keys[key] = self._deal("heads", op.kv_heads, shares)
                self._grains[op] = grain
                self._fixed[op] = tuple(head * grain for head in self._by_keys[key])
            case ops.LinearAttention():
                self._grains[op], self._fixed[op] = grain, edges_for(op.width, grain, shares)
            case ops.Linear(keeps_floats=False):  # the others are too small to be worth gathering
                self._grains[op] = grain
            case ops.Gather(x, _, None) if inputs and not fixed and self.is_among_gpus(shares):
                self._grains[op] = self._grains[x]  # a rank makes whichever features it gathers
            case ops.Linear() | ops.Gather() | ops.Concat() | ops.Router():
                pass
            case _ if inputs and grain < op.width:
                if not fixed or isinstance(op, ops.Columns):
                    self._grains[op] = lcm(grain, *(self._grains[x] for x in inputs))
                elif not any(edge % grain for edge in fixed):
                    self._grains[op], self._fixed[op] = grain, fixed

    def cut_by_inputs(self, op: ops.Linear, shares: Shares) -> Edges | None:
        """Edges among a matmul's inputs, if GPUs can each multiply those that they have made."""
        x, grain = op.x, column_grain(op.matrix.coding)
        is_divided = self.is_divisible(x) and self.shares[x] == shares
        if not (is_divided and self.is_among_gpus(shares)) or op.blocks > 1:
            return None
        if op.keeps_floats:  # an adapter's matrix follows its layer's
            return self._as_inputs.get(x)
        edges = self._fixed.get(x) or self._input_edges(x, lcm(grain, self._grains[x]), shares)
        if any(edge % grain for edge in edges):
            return None
        sources = x.inputs if isinstance(x, ops.Elementwise) else ()
        self._as_inputs |= dict.fromkeys((x, *sources), edges)
        return edges

    def _input_edges(self, x: Op, grain: int, shares: Shares) -> Edges:
        if (count := -(-x.width // grain)) >= _FEW_GRAINS * len(shares):
            return edges_for(x.width, grain, shares)
        return tuple(min(edge * grain, x.width) for edge in self._deal(x.width, count, shares))

    def _deal(self, kind: object, count: int, shares: Shares) -> Edges:
        """Edges among a few things. A rank short of its share gets more of that kind next time."""
        owed = self._owed[kind, shares] + count * np.array(shares) / sum(shares)
        counts = np.zeros(len(shares), int)
        for _ in range(count):
            counts[np.where(np.array(shares) > 0, owed - counts, -np.inf).argmax()] += 1
        self._owed[kind, shares] = owed - counts
        return 0, *counts.cumsum().tolist()
