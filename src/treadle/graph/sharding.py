"""Sharding: the one pass for tensor parallelism, layer splits and offloading.

A rank is one process with its device. Going back from the result, each rank asks an op for the
features that it needs. Where that would repeat much work, or ask a rank for an op that it has no
share of, the op is cut among the ranks, and an all-gather joins the pieces. Each feature is still
computed as in the whole op, to the bit.

A new op that mixes its features says how in `_needs`, `_grain_of` and `_sliced`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate, pairwise
from math import lcm
from operator import add

import numpy as np
from numpy.typing import NDArray

from treadle.graph import ops
from treadle.graph.maths import columns
from treadle.graph.ops import AllGather, Op
from treadle.graph.spaces import spaces
from treadle.weights import StoredMatrix, stack
from treadle.weights.stored import row_range
from treadle.weights.trellis import RowTrellisCoding, TrellisCoding

Edges = tuple[int, ...]  # rank n has the features from the nth edge to the next
Mask = NDArray[np.bool_]  # a choice of features
Shares = Mapping[Op, Sequence[float]]

_MOST_REPEATED = 1.25  # of an op's work, before an all-gather is cheaper
_MATRIX_ROWS, _TRELLIS_ROWS = 16, 128  # the grain of a matrix
_FULL_TILES = 128  # rows of a matrix that leave no lane of any back end idle


def _edges_for(width: int, grain: int, shares: Sequence[float]) -> Edges:
    """Edges at multiples of the grain that divide a width by these shares."""
    coarse = (lcm(grain, _FULL_TILES >> n) for n in range(3))
    grain = next((each for each in coarse if width >= 4 * len(shares) * each), grain)
    ends = np.rint(np.cumsum(shares) / sum(shares) * -(-width // grain)) * grain
    return 0, *(min(int(end), width) for end in ends)


class _Cuts:
    """Where each op would be cut among the ranks, given their shares of it.

    An op is divisible if it is, or follows feature by feature from, work worth dividing.
    """

    def __init__(self, order: Sequence[Op], shares: Shares) -> None:
        self._shares = shares
        self._grains: dict[Op, int] = {}  # of the divisible ops
        self._fixed: dict[Op, Edges] = {}  # of the ops with heads, and elementwise ops on them
        self._by_keys: dict[tuple[object, ...], Edges] = {}
        self._owed: dict[tuple[float, ...], np.ndarray] = defaultdict(lambda: np.zeros(1))
        for op in order:
            self._add(op)

    def is_divisible(self, op: Op) -> bool:
        return op in self._grains

    def edges(self, op: Op) -> Edges:
        grain = self._grains.get(op) or _grain_of(op)
        return self._fixed.get(op) or _edges_for(op.width, grain, self._shares[op])

    def _add(self, op: Op) -> None:
        grain, shares = _grain_of(op), self._shares[op]
        # What is normed as a whole row is on every rank already.
        means = (x for x in op.inputs if isinstance(x, ops.Elementwise) and x.group == x.width)
        whole = {y for x in means for y in x.inputs}
        divided = (x for x in op.inputs if x in self._grains and x not in whole)
        inputs = [x for x in divided if self._shares[x] == shares]
        match op:
            case ops.Attention():
                key = op.keys, *shares  # layers that share their cache are cut alike
                if key not in self._by_keys:
                    self._by_keys[key] = self._deal_heads(op.kv_heads, tuple(shares))
                self._grains[op] = grain
                self._fixed[op] = tuple(head * grain for head in self._by_keys[key])
            case ops.LinearAttention():
                self._grains[op], self._fixed[op] = grain, _edges_for(op.width, grain, shares)
            case ops.Linear(keeps_floats=False):  # the others are too small to be worth gathering
                self._grains[op] = grain
            case ops.Linear() | ops.Gather() | ops.Concat() | ops.Router():
                pass
            case _ if inputs and grain < op.width:
                fixed = next((self._fixed[x] for x in inputs if x in self._fixed), None)
                if not fixed or isinstance(op, ops.Columns):
                    self._grains[op] = lcm(grain, *(self._grains[x] for x in inputs))
                elif not any(edge % grain for edge in fixed):
                    self._grains[op], self._fixed[op] = grain, fixed

    def _deal_heads(self, heads: int, shares: tuple[float, ...]) -> Edges:
        """Edges among the KV heads. A rank short of its share gets more of the next layer."""
        owed = self._owed[shares] + heads * np.array(shares) / sum(shares)
        counts = np.zeros(len(shares), int)
        for _ in range(heads):
            counts[np.where(np.array(shares) > 0, owed - counts, -np.inf).argmax()] += 1
        self._owed[shares] = owed - counts
        return 0, *counts.cumsum().tolist()


class Sharding:
    """Which features of each op each rank computes, and which ops are all-gathered.

    It takes a simplified graph (`passes.simplified`). Rank 0 gets the result.
    """

    def __init__(self, result: Op, shares: Shares) -> None:
        self._order, self._spaces, self._shares = ops.in_order(result), spaces(result), shares
        self._cuts, ranks = _Cuts(self._order, shares), len(shares[result])
        # Ranks must choose the same experts, so they take the scores from one source.
        self._scores = {op.scores for op in self._order if isinstance(op, ops.Router)}
        self._gathered: dict[Op, tuple[Edges, tuple[int, ...]]] = {}  # with their receivers
        self._made: dict[Op, Mask] = {}  # each [rank, feature]
        wanted = {op: np.zeros((ranks, op.width), bool) for op in self._order}
        wanted[result][0] = True
        for op in reversed(self._order):
            made = asked = wanted.pop(op)
            is_gathered = op is result or self._is_gathered(op, asked)
            if is_gathered:
                receivers = tuple(np.flatnonzero(asked.any(1)).tolist())
                self._gathered[op] = self._edges(op), receivers
            if is_gathered or isinstance(op, ops.Attention | ops.LinearAttention):
                made = self._own(op)
            if is_gathered and (router := self._spaces[op].router):
                wanted[router][:] = True  # even a rank that only looks on must count the rows
            self._made[op] = np.array([_widened(op, mask) for mask in made])
            for rank in np.flatnonzero(made.any(1)):
                for x in op.inputs:
                    wanted[x][rank] |= _needs(op, self._made[op][rank], x)

    def graph(self, rank: int) -> Op:
        """The graph that one rank runs. It ends in an all-gather."""
        rows, last = cache(_rows), None  # the cache keeps a tied matrix tied
        held: dict[Op, tuple[Op, Mask]] = {}

        @cache
        def features(x: Op, mask: bytes) -> Op:
            op, has = held[x]
            return _picked(op, np.flatnonzero(np.frombuffer(mask, bool)[has]))

        def given(x: Op) -> Op:
            return features(x, _needs(op, made, x).tobytes())

        for op in self._order:
            if (made := self._made[op][rank]).any():
                held[op] = _sliced(op, made, given, rows), made
            if op not in self._gathered:
                continue
            (edges, receivers), space = self._gathered[op], self._spaces[op]
            piece: Op | None = None
            if isinstance(op, ops.Embed) and made.any():
                first, end = self._table_edges(op)[rank : rank + 2]
                piece = ops.Embed(rows(op.table, 1, first, end), first=first)
            elif made.any():
                piece = _picked(held[op][0], np.flatnonzero(self._own(op)[rank][made]))
            router = held[space.router][0] if space.router else None
            assert router is None or isinstance(router, ops.Router)
            last = AllGather(last, piece, router, edges, rank, receivers, space.outputs_only)
            if rank in receivers:
                whole = _sum_of_pieces(last) if isinstance(op, ops.Embed) else last
                held[op] = whole, np.ones(op.width, bool)
        assert last
        return last

    def _is_gathered(self, op: Op, wanted: Mask) -> bool:
        askers = wanted.any(1)
        match op:
            case ops.Embed(table, "tokens") if not isinstance(table.coding, RowTrellisCoding):
                return bool(askers.sum() > 1 or (askers != self._own(op).any(1)).any())
            case ops.Embed() | ops.InputRows() | ops.Constant() | ops.Router():
                return False
            case ops.Attention() | ops.LinearAttention():
                return bool((wanted & ~self._own(op)).any())
        if (askers & (np.array(self._shares[op]) == 0)).any():
            return True
        if op in self._scores:
            return bool(askers.sum() > 1)
        is_work = isinstance(op, ops.Linear | ops.Elementwise | ops.Combine)
        is_repeated = bool(wanted.sum() > _MOST_REPEATED * wanted.any(0).sum())
        return is_work and is_repeated and self._cuts.is_divisible(op)

    def _edges(self, op: Op) -> Edges:
        if not isinstance(op, ops.Embed):
            return self._cuts.edges(op)
        widths = (op.width if a < b else 0 for a, b in pairwise(self._table_edges(op)))
        return tuple(accumulate(widths, initial=0))

    def _table_edges(self, op: ops.Embed) -> Edges:
        """Edges among an embedding table's rows: it is cut by its tokens, as the head is."""
        return _edges_for(op.table.shape[0], _MATRIX_ROWS, self._shares[op])

    def _own(self, op: Op) -> Mask:
        own = np.zeros((len(self._shares[op]), op.width), bool)
        for mask, (start, stop) in zip(own, pairwise(self._edges(op)), strict=True):
            mask[slice(stop - start) if isinstance(op, ops.Embed) else slice(start, stop)] = True
        return own


def _sum_of_pieces(all_gather: AllGather) -> Op:
    """The rows of a sharded embedding. All pieces but one are zeros."""
    pieces = (np.arange(*pair) for pair in pairwise(all_gather.edges))
    return reduce(add, (_picked(all_gather, piece) for piece in pieces if len(piece)))


def _heads_of(op: Op) -> int:
    """How many independent heads an op has, each with its own share of every input; or 0."""
    match op:
        case ops.Attention():
            return op.kv_heads
        case ops.LinearAttention():
            return op.heads
        case ops.Linear(blocks=blocks) if blocks > 1:
            return blocks
    return 0


def _grain_of(op: Op) -> int:
    """An op's grain: how many neighbouring features can only be computed together."""
    match op:
        case _ if heads := _heads_of(op):
            return op.width // heads
        case ops.Linear():
            return _TRELLIS_ROWS if isinstance(op.matrix.coding, TrellisCoding) else _MATRIX_ROWS
        case ops.Elementwise():
            return op.group or 1
        case ops.Router() | ops.Embed() | ops.InputRows():
            return op.width
    return 1


def _widened(op: Op, wanted: Mask) -> Mask:
    """The wanted features, with all that share a grain with them."""
    grain = _grain_of(op)
    if grain == 1:
        return wanted
    return np.logical_or.reduceat(wanted, np.arange(0, op.width, grain)).repeat(grain)[: op.width]


def _needs(op: Op, made: Mask, x: Op) -> Mask:
    """The features of its input x that these of the op depend on."""
    match op:
        case _ if heads := _heads_of(op):
            return made[:: op.width // heads].repeat(x.width // heads)
        case _ if isinstance(x, ops.Router) or isinstance(op, ops.Router):
            return np.ones(x.width, bool)
        case ops.Linear() if x is op.x:
            return np.ones(x.width, bool)
        case ops.Columns(_, start, stop):
            return np.pad(made, (start, x.width - stop))
        case ops.Concat(first, _):
            return made[: x.width] if x is first else made[-x.width :]
        case ops.Gather(_, sources):
            mask = np.zeros(x.width + 1, bool)
            mask[sources[..., made]] = True
            mask[0] |= not mask[:-1].any()  # even zeros need an input, for its rows
            return mask[:-1]
    return made


def _picked(op: Op, features: NDArray[np.intp]) -> Op:
    """The op for these features of another. They are in ascending order."""
    start, stop = int(features[0]), int(features[-1]) + 1
    if isinstance(op, ops.Constant) and len(features) < op.width:
        return ops.Constant(op.values[features])
    return columns(op, start, stop) if stop - start == len(features) else ops.Gather(op, features)


def _sliced(op: Op, made: Mask, given: Callable[[Op], Op], rows: Callable[..., StoredMatrix]) -> Op:
    """The op for the features in `made`. `given(x)` has just those needed of an input."""
    match op:
        case ops.Columns(x):
            return given(x)
        case ops.Concat(first, second) if not all(_needs(op, made, x).any() for x in op.inputs):
            return given(first if _needs(op, made, first).any() else second)
    new = op.with_inputs(given) if op.inputs else op
    match new:
        case ops.Gather() if isinstance(op, ops.Gather):
            places = np.flatnonzero(_needs(op, made, op.x))
            return replace(new, sources=places.searchsorted(op.sources[..., made]))
        case _ if made.all():
            return new
        case ops.Constant(values):
            return ops.Constant(values[made])
        case ops.ExpertLookup(_, table):
            return replace(new, table=table.compress(made, 1))
        case ops.Attention(sinks=sinks) if sinks is not None:
            return replace(new, sinks=sinks[made[:: new.value_size]])
        case ops.LinearAttention():
            return replace(new, heads=int(made[:: _grain_of(op)].sum()))
        case ops.Linear(_, matrix, bias):
            edges = np.flatnonzero(np.diff(made, prepend=False, append=False)).tolist()
            return replace(
                new,
                matrix=rows(matrix, new.experts, *edges),
                bias=None if bias is None else bias[made],
                blocks=int(made[:: _grain_of(op)].sum()) if new.blocks > 1 else 1,
            )
    return new


def _rows(matrix: StoredMatrix, experts: int, *edges: int) -> StoredMatrix:
    """The rows of each expert's matrix from each even edge to the next."""
    height = matrix.shape[0] // experts
    if edges == (0, height):
        return matrix
    runs = list(zip(edges[::2], edges[1::2], strict=True))

    @cache
    def pieces() -> StoredMatrix:
        """The cut matrix, made when read, as planning cuts thousands of experts many times over."""
        firsts = range(0, matrix.shape[0], height)
        return stack([row_range(matrix, at + a, at + b) for at in firsts for a, b in runs])

    shape = experts * sum(stop - start for start, stop in runs), matrix.shape[1]
    return StoredMatrix(shape, matrix.coding, lambda a, b: pieces().read(a, b), matrix.spans)
